//! `undo_starts` in the data directory: the server's last starts, a line for each.
//!
//! A cluster that is restored from a copy gives the same transaction ids out again, often on the same timeline. The copy
//! has this file too, so the file shows where that cluster's past has parted from the root's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use crate::backend;
use crate::error::{Error, Result};
use crate::name::Start;

const MOST: usize = 1000;

fn path() -> PathBuf {
    backend::data_directory().join("undo_starts")
}

fn failure(error: io::Error) -> Error {
    Error::new(pgrx::PgSqlErrorCode::ERRCODE_IO_ERROR, format!("{:?}: {error}", path()))
}

/// A line that is damaged is left out. The transactions of that start are then in doubt.
fn read() -> Result<Vec<Start>> {
    let text = match fs::read(path()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        text => text.map_err(failure)?,
    };
    let parse = |line: &str| {
        let (time, position) = line.split_once(' ')?;
        Some(Start { time: time.parse().ok()?, position: position.parse().ok()? })
    };
    Ok(String::from_utf8_lossy(&text).lines().filter_map(parse).collect())
}

/// The starts, once the worker has recorded the present one.
pub(crate) fn recorded() -> Result<Option<Vec<Start>>> {
    Ok(Some(read()?).filter(|starts| starts.last().is_some_and(|last| last.time == backend::start_time())))
}

/// Durably adds the present start, unless it is there already.
pub(crate) fn record() -> Result<Vec<Start>> {
    let (mut starts, time) = (read()?, backend::start_time());
    if starts.last().is_none_or(|last| last.time != time) {
        starts.push(Start { time, position: backend::checkpoint_position() });
    }
    starts.drain(..starts.len().saturating_sub(MOST));
    let text: String = starts.iter().map(|Start { time, position }| format!("{time} {position}\n")).collect();
    let replace = || {
        let unfinished = path().with_extension("tmp");
        let mut file = File::create(&unfinished)?;
        file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
        fs::rename(unfinished, path())?;
        File::open(backend::data_directory())?.sync_all()
    };
    replace().map(|()| starts).map_err(failure)
}
