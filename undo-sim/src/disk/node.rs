//! The system calls of `undo-fs` on the simulated machine.

use std::any::Any;
use std::io;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::MutexGuard;
use rustix::io::Errno;
use undo_disk::{Disk, Handle, Node, Stat};
use undo_fs::{FileType, RenameFlag, Timestamp};

use super::change::{NodeId, ROOT, Update};
use super::kernel::{READ, WRITE, refuse_if};
use super::{Call, Machine, State};

#[derive(Debug)]
struct Descriptor {
    machine: Machine,
    id: NodeId,
    /// What it was opened for.
    access: u32,
}

fn text(name: &[u8]) -> io::Result<&str> {
    str::from_utf8(name).map_err(|_| Errno::ILSEQ.into())
}

fn descriptor(node: &dyn Node) -> io::Result<&Descriptor> {
    (node as &dyn Any).downcast_ref().ok_or(Errno::XDEV.into())
}

impl Machine {
    fn handle(&self, id: NodeId, access: u32) -> Handle {
        Arc::new(Descriptor { machine: self.clone(), id, access })
    }

    /// What another program gets by opening `path`, whatever the modes on the way.
    pub fn node(&self, path: &str) -> io::Result<Handle> {
        let id = self.lock().image.tree.resolve(path).ok_or(Errno::NOENT)?;
        Ok(self.handle(id, READ | WRITE))
    }

    fn sync_tree(&self, only: Option<NodeId>) -> io::Result<()> {
        let state = &mut *self.lock();
        state.counts.flushes += 1;
        state.counts.full_syncs += u64::from(only.is_none());
        if let Err(error) = state.call(Call::Change) {
            let lost = state.image.tree.lose_writes(only, &mut state.rng);
            state.image.untold.as_mut().filter(|_| only.is_none() && !state.is_off).ok_or(error)?.extend(lost);
        }
        if only.zip(state.image.untold.as_mut()).is_some_and(|(id, untold)| untold.remove(&id)) {
            state.counts.faults += 1;
            state.note(|| format!("    FAULT of an earlier sync is told for {only:?}"));
            return Err(Errno::IO.into());
        }
        state.note(|| format!("    sync {only:?}"));
        state.image.tree.sync(only);
        Ok(())
    }
}

impl Disk for Machine {
    fn root(&self) -> Handle {
        self.handle(ROOT, READ)
    }

    fn path(&self) -> &Path {
        Path::new("/simulated")
    }

    fn uid(&self) -> u32 {
        self.lock().image.uid
    }

    fn may_use_group(&self, _: u32) -> bool {
        true
    }

    fn now(&self) -> SystemTime {
        self.lock().image.now
    }

    fn boot(&self) -> Option<u128> {
        self.lock().image.boot
    }

    fn side_by_side(&self, own: &mut dyn FnMut(), other: &mut (dyn FnMut() + Send)) {
        self.lock().counts.second_threads += 1;
        own();
        other();
    }

    fn is_short_of_handles(&self) -> bool {
        self.lock().image.is_short_of_handles
    }

    fn handle_budget(&self) -> usize {
        if self.is_short_of_handles() { 16 } else { usize::MAX }
    }

    fn sync(&self, nodes: &[Handle]) -> io::Result<bool> {
        for node in nodes {
            let &Descriptor { id, access, .. } = descriptor(&**node)?;
            let state = self.lock();
            if access == 0 && (state.object(id).kind == FileType::Symlink || state.permit(id, READ).is_err()) {
                return Ok(false);
            }
            drop(state);
            self.sync_tree(Some(id))?;
        }
        Ok(true)
    }

    fn sync_everything(&self) -> io::Result<()> {
        self.sync_tree(None)
    }

    fn unsynced_bytes(&self) -> Option<u64> {
        self.lock().image.foreign_bytes
    }

    fn syncfs_reports_errors(&self) -> bool {
        self.lock().image.untold.is_none()
    }
}

impl Descriptor {
    fn reading(&self) -> io::Result<MutexGuard<'_, State>> {
        self.machine.call(Call::Read)
    }

    fn changing(&self) -> io::Result<MutexGuard<'_, State>> {
        self.machine.call(Call::Change)
    }

    fn opened_for(&self, access: u32) -> io::Result<()> {
        refuse_if(self.access & access == 0, Errno::BADF)
    }

    fn resize(&self, update: Update) -> io::Result<()> {
        self.opened_for(WRITE)?;
        let mut state = self.changing()?;
        state.modify(self.id)?;
        if matches!(update, Update::SetLen(0)) && state.has_been_full {
            let born = state.stat(self.id).born;
            state.image.emptied.push(born);
        }
        state.update(self.id, update)
    }

    fn make_named(&self, name: &[u8], kind: FileType, mode: u32, target: &[u8]) -> io::Result<()> {
        let mut state = self.changing()?;
        refuse_if(state.find(self.id, text(name)?)?.is_some(), Errno::EXIST)?;
        let id = state.make(self.id, kind, mode, target)?;
        state.link(self.id, text(name)?, id)
    }
}

impl Node for Descriptor {
    fn stat(&self) -> io::Result<Stat> {
        Ok(self.reading()?.stat(self.id))
    }

    fn is_open(&self) -> bool {
        self.access != 0
    }

    fn lookup(&self, name: &[u8]) -> io::Result<(Handle, Stat)> {
        let state = self.reading()?;
        let id = state.find(self.id, text(name)?)?.ok_or(Errno::NOENT)?;
        Ok((self.machine.handle(id, 0), state.stat(id)))
    }

    fn names(&self, visit: &mut dyn FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<()> {
        let mut state = self.reading()?;
        refuse_if(!state.object(self.id).is_dir(), Errno::NOTDIR)?;
        state.permit(self.id, READ)?;
        let names: Vec<String> = state.image.tree.inode(self.id).entries.keys().cloned().collect();
        state.counts.names_read += names.len() as u64;
        drop(state);
        // A real directory is not sorted either.
        _ = names.iter().rev().try_for_each(|name| visit(name.as_bytes()));
        Ok(())
    }

    fn target(&self) -> io::Result<Vec<u8>> {
        Ok(self.reading()?.object(self.id).target.clone())
    }

    fn xattr_names(&self) -> io::Result<Vec<Vec<u8>>> {
        Ok(self.reading()?.object(self.id).xattrs.keys().cloned().collect())
    }

    fn xattr(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        let state = self.reading()?;
        state.permit(self.id, READ)?;
        state.object(self.id).xattrs.get(name).cloned().ok_or(Errno::NODATA.into())
    }

    fn set_xattr(&self, name: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        let mut state = self.changing()?;
        refuse_if(state.object(self.id).kind == FileType::Symlink, Errno::PERM)?;
        state.permit(self.id, WRITE)?;
        refuse_if(value.is_none() && !state.object(self.id).xattrs.contains_key(name), Errno::NODATA)?;
        state.update(self.id, Update::Xattr(name.into(), value.map(Vec::from)))
    }

    fn chmod(&self, mode: u32) -> io::Result<()> {
        let mut state = self.changing()?;
        refuse_if(state.object(self.id).kind == FileType::Symlink, Errno::OPNOTSUPP)?;
        state.update(self.id, Update::Mode(mode))
    }

    fn chown(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let mut state = self.changing()?;
        let was = state.stat(self.id);
        refuse_if(state.image.uid != 0 && uid.is_some_and(|uid| uid != was.uid), Errno::PERM)?;
        state.drop_privileges(self.id)?;
        state.update(self.id, Update::Owner(uid.unwrap_or(was.uid), gid.unwrap_or(was.gid)))
    }

    fn set_mtime(&self, mtime: Timestamp) -> io::Result<()> {
        self.changing()?.update(self.id, Update::Mtime(mtime))
    }

    fn make_file(&self, mode: u32) -> io::Result<Handle> {
        Ok(self.machine.handle(self.changing()?.make(self.id, FileType::File, mode, b"")?, READ | WRITE))
    }

    fn make_dir(&self, name: &[u8], mode: u32) -> io::Result<()> {
        self.make_named(name, FileType::Dir, mode & 0o1777, b"")
    }

    fn make_symlink(&self, name: &[u8], target: &[u8]) -> io::Result<()> {
        self.make_named(name, FileType::Symlink, 0o777, target)
    }

    fn link(&self, name: &[u8], node: &dyn Node) -> io::Result<()> {
        let (mut state, &Descriptor { id, access, .. }) = (self.changing()?, descriptor(node)?);
        refuse_if(state.object(id).is_dir(), Errno::PERM)?;
        // Only a file that was made without a name can get its first.
        refuse_if(state.stat(id).nlink == 0 && access != READ | WRITE, Errno::NOENT)?;
        state.link(self.id, text(name)?, id)
    }

    fn rename(&self, name: &[u8], to: &dyn Node, to_name: &[u8], flag: RenameFlag) -> io::Result<()> {
        self.changing()?.rename((self.id, text(name)?), (descriptor(to)?.id, text(to_name)?), flag)
    }

    fn unlink(&self, name: &[u8]) -> io::Result<()> {
        self.changing()?.remove(self.id, text(name)?, false)
    }

    fn remove_dir(&self, name: &[u8]) -> io::Result<()> {
        self.changing()?.remove(self.id, text(name)?, true)
    }

    fn open(&self, write: bool) -> io::Result<Handle> {
        let (state, access) = (self.reading()?, if write { WRITE } else { READ });
        refuse_if(state.object(self.id).kind != FileType::File, Errno::ISDIR)?;
        state.permit(self.id, access)?;
        Ok(self.machine.handle(self.id, access))
    }

    fn open_for_update(&self) -> io::Result<Option<Handle>> {
        let state = self.reading()?;
        refuse_if(state.object(self.id).kind != FileType::File, Errno::ISDIR)?;
        Ok(state.permit(self.id, READ | WRITE).ok().map(|()| self.machine.handle(self.id, READ | WRITE)))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.opened_for(READ)?;
        let mut state = self.reading()?;
        let len = state.object(self.id).content.read(buffer, offset);
        state.counts.bytes_read += len as u64;
        Ok(len)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.opened_for(WRITE)?;
        if bytes.is_empty() {
            return Ok(());
        }
        let mut state = self.machine.lock();
        let needs_a_block = state.object(self.id).content.next_hole(offset) < offset + bytes.len() as u64;
        refuse_if(state.capacity.is_some_and(|most| needs_a_block && state.image.tree.blocks() >= most), Errno::NOSPC)?;
        let outcome = state.call(Call::Change);
        let len = if outcome.is_ok() { bytes.len() } else { state.rng.usize(..bytes.len()) };
        state.modify(self.id)?;
        state.image.tree.write(self.id, &bytes[..len], offset).for_each(|change| state.change_tree(change));
        outcome
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.reading().map(|mut state| state.image.tree.drop_cache(self.id))
    }

    fn has_writer(&self) -> io::Result<Option<bool>> {
        Ok(Some(self.reading()?.held_open == Some(self.id)))
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.resize(Update::SetLen(len))
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        self.resize(Update::Punch(range))
    }

    fn next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        self.opened_for(READ | WRITE)?;
        Ok(self.reading()?.object(self.id).content.next_data(offset))
    }

    fn next_hole(&self, offset: u64) -> io::Result<u64> {
        self.opened_for(READ | WRITE)?;
        Ok(self.reading()?.object(self.id).content.next_hole(offset))
    }
}
