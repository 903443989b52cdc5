//! The log's files on the simulated machine.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;
use undo_fs::FileType;
use undo_wal::storage::{File, Storage};

use super::change::{Change, Edit, NodeId, ROOT, Update};
use super::{Call, Machine, State};
use crate::object::Object;

#[derive(Debug)]
struct LogFile(Machine, NodeId);

impl State {
    fn change_log(&mut self, change: Change) {
        self.image.log.change(change, Default::default());
    }

    fn log_file(&self, name: &str) -> io::Result<NodeId> {
        self.image.log.child(ROOT, name).ok_or(Errno::NOENT.into())
    }
}

impl Storage for Machine {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.call(Call::Read)?.image.log.inode(ROOT).entries.keys().cloned().collect())
    }

    fn create(&self, name: &str, reserve: u64) -> io::Result<Arc<dyn File>> {
        let mut state = self.call(Call::Change)?;
        let id = state.log_file(name).unwrap_or_else(|_| {
            let id = state.image.log.make(Object::new(FileType::File, 0o600, 0, Default::default()));
            state.change_log(Change::Names(vec![Edit(ROOT, name.into(), Some(id))]));
            id
        });
        state.change_log(Change::Object(id, Update::SetLen(0)));
        if reserve > 0 {
            state.call(Call::Change)?;
            state.change_log(Change::Object(id, Update::SetLen(reserve)));
        }
        Ok(Arc::new(LogFile(self.clone(), id)))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(LogFile(self.clone(), self.call(Call::Read)?.log_file(name)?)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.call(Call::Change)?;
        let id = state.log_file(from)?;
        state.note(|| format!("    log: {from} becomes {to}"));
        state.change_log(Change::Names(vec![Edit(ROOT, to.into(), Some(id)), Edit(ROOT, from.into(), None)]));
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.call(Call::Change)?;
        state.log_file(name)?;
        state.note(|| format!("    log: remove {name}"));
        state.change_log(Change::Names(vec![Edit(ROOT, name.into(), None)]));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.call(Call::Change)?;
        state.counts.flushes += 1;
        state.image.log.sync(Some(ROOT));
        Ok(())
    }

    fn salt(&self) -> u64 {
        self.lock().rng.u64(..)
    }
}

impl File for LogFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.call(Call::Read)?.image.log.inode(self.1).object.content.size)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut state = self.0.call(Call::Read)?;
        let len = state.image.log.inode(self.1).object.content.read(buffer, offset);
        state.counts.bytes_read += len as u64;
        if len == buffer.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.0.lock();
        let outcome = state.call(Call::LogWrite);
        let len = if outcome.is_ok() { bytes.len() } else { state.rng.usize(..=bytes.len()) };
        state.image.log.write(self.1, &bytes[..len], offset).for_each(|change| state.change_log(change));
        outcome
    }

    fn write_and_sync(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_at(bytes, offset)?;
        let state = &mut *self.0.lock();
        state.counts.flushes += 1;
        state.call(Call::LogWrite).inspect_err(|_| _ = state.image.log.lose_writes(Some(self.1), &mut state.rng))?;
        state.note(|| format!("    log: sync {} with {} bytes at {offset}", self.1, bytes.len()));
        state.image.log.sync(Some(self.1));
        Ok(())
    }

    fn data_end(&self) -> io::Result<u64> {
        Ok(self.0.call(Call::Read)?.image.log.inode(self.1).object.content.data_end())
    }
}
