//! Telling whether another user's or another tree's store is idle, without acting on anything that its log says.
//!
//! Recovery runs on a view of the log that drops every write, with a resource that has no files, and is stopped
//! before any undo.

use std::io;
use std::path::Path;
use std::sync::Arc;

use undo_disk::{Backend, Handle, Linux, Obj};
use undo_recovery::Mode as RecoveryMode;
use undo_state::FileType;
use undo_txn::{Config, Engine, ResourceManager, Undo, View};
use undo_wal::storage::{File, Storage};

use crate::{Error, Result};

/// The largest file that is read from the log. No real one is this large, and some are read into memory whole.
const MAX_FILE: u64 = 1 << 30;

/// Whether the log in the directory `log`, which must be locked, has nothing left to finish.
pub(super) fn is_idle(log: &Obj) -> Result<bool> {
    // A read first undoes any pending system action, which `NoFiles` refuses. So the read fails if one is pending.
    ask(log, |engine| engine.status().transactions.is_empty() && engine.read(|_| Ok(())).is_ok())
}

/// Whether the log in the directory `log` has a transaction whose changes are in the tree, and not committed.
pub(super) fn has_unfinished_work(log: &Path) -> Result<bool> {
    let log = super::top_of(&Linux::open(log, Backend::Sync)?)?;
    ask(&log, |engine| engine.status().transactions.iter().any(super::is_unfinished))
}

fn ask(log: &Obj, question: impl FnOnce(&Engine<NoFiles>) -> bool) -> Result<bool> {
    let mut answer = None;
    let inspect = |engine: &Engine<NoFiles>| {
        answer = Some(question(engine));
        Err(Error::Busy)
    };
    let storage = Arc::new(ReadOnly(log.clone()));
    let stopped = undo_recovery::recover(storage, NoFiles, Config::default(), RecoveryMode::Deferred, inspect);
    answer.map_or_else(|| stopped.map(|_| false), Ok)
}

#[derive(Debug)]
struct NoFiles;

impl ResourceManager for NoFiles {
    type Error = Error;
    type Dirty = ();

    fn restore(&self, _: &View<Self>, _: &Undo, (): &mut ()) -> Result<()> {
        Err(Error::Busy)
    }

    fn sync(&self, (): ()) -> Result<()> {
        Err(Error::Busy)
    }

    fn undo_system_action(&self, _: &View<Self>, _: &[u8]) -> Result<()> {
        Err(Error::Busy)
    }
}

#[derive(Debug)]
struct ReadOnly<T>(T);

impl Storage for ReadOnly<Obj> {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.names()?.iter().map(|name| String::from_utf8_lossy(name).into()).collect())
    }

    fn create(&self, _: &str, _: u64) -> io::Result<Arc<dyn File>> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let (node, stat) = self.0.node.lookup(name.as_bytes())?;
        if stat.kind != FileType::File || stat.size > MAX_FILE {
            return Err(io::Error::other(format!("{name} is not a file of a log")));
        }
        Ok(Arc::new(ReadOnly(node.open(false)?)))
    }

    fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl File for ReadOnly<Handle> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.stat()?.size.min(MAX_FILE))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        if self.0.read_at(buffer, offset)? == buffer.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        Ok(())
    }

    fn write_and_sync(&self, _: &[u8], _: u64) -> io::Result<()> {
        Ok(())
    }
}
