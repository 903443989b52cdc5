//! A list that is read back once, and moves to a temporary file when it is long.

use std::io::{self, BufReader, BufWriter, Seek};
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::SpooledTempFile;

const MAX_IN_MEMORY: usize = 4 << 20;

/// Rows that wait to be printed, as when the widths of their columns are not yet known.
pub struct Spool<T>(BufWriter<SpooledTempFile>, PhantomData<T>);

impl<T> Default for Spool<T> {
    fn default() -> Self {
        Spool(BufWriter::new(SpooledTempFile::new(MAX_IN_MEMORY)), PhantomData)
    }
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    /// Adds an item at the end.
    pub fn push(&mut self, item: &T) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, item).map_err(|error| unwritten(error.into()))
    }

    /// The items, in order.
    pub fn into_items(self) -> io::Result<impl Iterator<Item = io::Result<T>>> {
        let mut file = self.0.into_inner().map_err(|error| unwritten(error.into_error()))?;
        file.rewind()?;
        Ok(serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter().map(|item| Ok(item?)))
    }
}

fn unwritten(error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write to a temporary file: {error}"))
}
