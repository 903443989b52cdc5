//! A list that is read back once, and moves to a temporary file when it is long.

use std::io::{BufReader, BufWriter, Seek};
use std::marker::PhantomData;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::SpooledTempFile;

const MAX_IN_MEMORY: usize = 4 << 20;

pub(crate) struct Spool<T>(BufWriter<SpooledTempFile>, PhantomData<T>);

impl<T> Default for Spool<T> {
    fn default() -> Self {
        Spool(BufWriter::new(SpooledTempFile::new(MAX_IN_MEMORY)), PhantomData)
    }
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    pub(crate) fn push(&mut self, item: &T) -> Result<()> {
        serde_json::to_writer(&mut self.0, item).context("cannot write to a temporary file")
    }

    pub(crate) fn into_items(self) -> Result<impl Iterator<Item = Result<T>>> {
        let mut file =
            self.0.into_inner().map_err(|error| error.into_error()).context("cannot write to a temporary file")?;
        file.rewind()?;
        Ok(serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter().map(|item| Ok(item?)))
    }
}
