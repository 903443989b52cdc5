//! The kernel's rules: who may do what, and what else a change brings with it.

use std::io;

use rustix::io::Errno;
use undo_disk::Stat;
use undo_fs::{FileType, RenameFlag};

use super::State;
use super::change::{Change, Edit, Inode, NodeId, Update};
use crate::object::{Object, SET_ID};

pub(super) const READ: u32 = 0o400;
pub(super) const WRITE: u32 = 0o200;
pub(super) const SEARCH: u32 = 0o100;
const UMASK: u32 = 0o022;

pub(super) fn refuse_if(is_refused: bool, errno: Errno) -> io::Result<()> {
    if is_refused { Err(errno.into()) } else { Ok(()) }
}

impl State {
    pub(super) fn object(&self, id: NodeId) -> &Object {
        &self.image.tree.inode(id).object
    }

    pub(super) fn stat(&self, id: NodeId) -> Stat {
        let &Inode { ref object, born, ctime, links, .. } = self.image.tree.inode(id);
        let Object { kind, ino, mode, uid, gid, mtime, .. } = **object;
        let size = object.content.size + object.target.len() as u64;
        Stat { kind, mode, uid, gid, size, ino, nlink: links, born, mtime, ctime }
    }

    /// An ordinary user owns everything on its machine.
    pub(super) fn permit(&self, id: NodeId, access: u32) -> io::Result<()> {
        refuse_if(access & WRITE != 0 && self.frozen.contains(&id), Errno::PERM)?;
        refuse_if(self.image.uid != 0 && self.object(id).mode & access != access, Errno::ACCESS)
    }

    pub(super) fn find(&self, dir: NodeId, name: &str) -> io::Result<Option<NodeId>> {
        refuse_if(!self.object(dir).is_dir(), Errno::NOTDIR)?;
        self.permit(dir, SEARCH)?;
        let inode = self.image.tree.inode(dir);
        Ok(if name == ".." { (inode.links > 0).then_some(inode.parent) } else { self.image.tree.child(dir, name) })
    }

    fn may_edit(&self, dir: NodeId) -> io::Result<()> {
        refuse_if(self.image.tree.inode(dir).links == 0, Errno::NOENT)?;
        self.permit(dir, WRITE | SEARCH)
    }

    pub(super) fn update(&mut self, id: NodeId, update: Update) -> io::Result<()> {
        refuse_if(self.frozen.contains(&id), Errno::PERM)?;
        self.change_tree(Change::Object(id, update));
        Ok(())
    }

    pub(super) fn drop_privileges(&mut self, id: NodeId) -> io::Result<()> {
        let &Object { kind, mode, .. } = self.object(id);
        if kind == FileType::File && mode & SET_ID != 0 {
            self.update(id, Update::Mode(mode & !SET_ID))
        } else {
            Ok(())
        }
    }

    /// What comes before any change to a file's contents.
    pub(super) fn modify(&mut self, id: NodeId) -> io::Result<()> {
        self.written.insert(self.image.tree.inode(id).born);
        self.drop_privileges(id)?;
        self.update(id, Update::Mtime(self.now()))
    }

    /// Makes an object for `dir`, with no name yet.
    pub(super) fn make(&mut self, dir: NodeId, kind: FileType, mode: u32, target: &[u8]) -> io::Result<NodeId> {
        self.may_edit(dir)?;
        let mode = if kind == FileType::Symlink { mode } else { mode & !UMASK };
        let object = Object { target: target.into(), ..Object::new(kind, mode, self.image.uid, self.now()) };
        let id = self.image.tree.make(object);
        self.written.insert(self.image.tree.inode(id).born);
        Ok(id)
    }

    pub(super) fn link(&mut self, dir: NodeId, name: &str, id: NodeId) -> io::Result<()> {
        refuse_if(self.find(dir, name)?.is_some(), Errno::EXIST)?;
        self.may_edit(dir)?;
        self.change_tree(Change::Names(vec![Edit(dir, name.into(), Some(id))]));
        Ok(())
    }

    fn may_remove(&self, id: NodeId, as_dir: bool) -> io::Result<()> {
        refuse_if(self.frozen.contains(&id), Errno::PERM)?;
        refuse_if(self.object(id).is_dir() != as_dir, if as_dir { Errno::NOTDIR } else { Errno::ISDIR })?;
        refuse_if(!self.image.tree.inode(id).entries.is_empty(), Errno::NOTEMPTY)
    }

    pub(super) fn remove(&mut self, dir: NodeId, name: &str, as_dir: bool) -> io::Result<()> {
        let id = self.find(dir, name)?.ok_or(Errno::NOENT)?;
        self.may_edit(dir)?;
        self.may_remove(id, as_dir)?;
        self.change_tree(Change::Names(vec![Edit(dir, name.into(), None)]));
        Ok(())
    }

    pub(super) fn rename(&mut self, from: (NodeId, &str), to: (NodeId, &str), flag: RenameFlag) -> io::Result<()> {
        let (id, other) = (self.find(from.0, from.1)?.ok_or(Errno::NOENT)?, self.find(to.0, to.1)?);
        let swapped = if flag == RenameFlag::Exchange { Some(other.ok_or(Errno::NOENT)?) } else { None };
        refuse_if(flag == RenameFlag::NoReplace && other.is_some(), Errno::EXIST)?;
        let moves = || [(id, to.0)].into_iter().chain(swapped.map(|other| (other, from.0)));
        refuse_if(moves().any(|(id, dir)| self.image.tree.ancestry(dir).any(|above| above == id)), Errno::INVAL)?;
        if other == Some(id) {
            return Ok(());
        }
        self.may_edit(from.0)?;
        self.may_edit(to.0)?;
        for (id, _) in moves() {
            refuse_if(self.frozen.contains(&id), Errno::PERM)?;
            // Its `..` changes.
            self.permit(id, if self.object(id).is_dir() && from.0 != to.0 { WRITE } else { 0 })?;
        }
        if let (Some(replaced), None) = (other, swapped) {
            self.may_remove(replaced, self.object(id).is_dir())?;
        }
        self.change_tree(Change::Names(vec![Edit(to.0, to.1.into(), Some(id)), Edit(from.0, from.1.into(), swapped)]));
        Ok(())
    }
}
