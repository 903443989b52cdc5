//! What the tree should hold. A transaction is a layer of changes that a commit lays over the committed one.
//!
//! It knows nothing of logs, locks or undo: what is rolled back is simply thrown away.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use undo_fs::{FileType, Op, RenameFlag, Timestamp};

use crate::object::{Object, SET_ID, Snapshot, join};

type Id = u64;
/// A directory and a name in it. Names are one letter long.
type Slot = (Id, u8);
const ROOT: Id = 0;

/// A whole tree, or changes to one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layer {
    slots: BTreeMap<Slot, Option<Id>>,
    objects: BTreeMap<Id, Arc<Object>>,
}

/// All that must outlive a crash.
#[derive(Clone, Debug)]
pub(crate) struct Promised {
    pub(crate) tree: Layer,
    pub(crate) prepared: BTreeMap<String, Layer>,
}

impl Layer {
    /// The tree of which `empty` is the snapshot.
    pub(crate) fn root(empty: &Snapshot) -> Layer {
        Layer { slots: BTreeMap::new(), objects: [(ROOT, empty.0["."].clone())].into() }
    }

    pub(crate) fn with(&self, changes: &Layer) -> Layer {
        let mut both = self.clone();
        both.slots.extend(&changes.slots);
        both.slots.retain(|_, occupant| occupant.is_some());
        both.objects.extend(changes.objects.clone());
        both
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.objects.is_empty()
    }

    fn children(&self, dir: Id) -> impl Iterator<Item = (u8, Id)> {
        self.slots.range((dir, 0)..=(dir, u8::MAX)).filter_map(|(&(_, name), &id)| Some((name, id?)))
    }

    fn paths(&self) -> Vec<(String, Id)> {
        let (mut found, mut rest) = (Vec::new(), vec![(".".to_string(), ROOT)]);
        while let Some((path, id)) = rest.pop() {
            rest.extend(self.children(id).map(|(name, id)| (join(&path, char::from(name).encode_utf8(&mut [0])), id)));
            found.push((path, id));
        }
        found
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        Snapshot(self.paths().into_iter().map(|(path, id)| (path, self.objects[&id].clone())).collect())
    }
}

/// Works out what operations do.
pub(crate) struct Editor<'a> {
    /// The committed tree with `changes`.
    pub(crate) view: Layer,
    pub(crate) changes: Layer,
    pub(crate) now: Timestamp,
    pub(crate) uid: u32,
    pub(crate) next_id: &'a mut Id,
}

fn holds(condition: bool) -> Option<()> {
    condition.then_some(())
}

impl Editor<'_> {
    /// Applies `op`, or changes nothing and returns `None` if it must fail.
    pub(crate) fn apply(&mut self, op: &Op) -> Option<()> {
        match op {
            Op::Create { path, data, mode } => self.free(path).and_then(|_| self.put(path, data, *mode)),
            Op::Put { path, data, mode } => self.put(path, data, *mode),
            Op::Write { path, data, offset } => self.modify(path, |file| {
                file.content.write(data, offset.unwrap_or(file.content.size));
            }),
            Op::Truncate { path, length } => self.modify(path, |file| file.content.set_len(*length)),
            Op::Chmod { path, mode } => {
                self.alter(path, |it| holds(it.kind != FileType::Symlink).map(|()| it.mode = *mode))
            }
            Op::Chown { path, uid, gid } => self.alter(path, |it| {
                (it.uid, it.gid) = (uid.unwrap_or(it.uid), gid.unwrap_or(it.gid));
                it.mode &= if it.is_dir() { !0 } else { !SET_ID };
                Some(())
            }),
            Op::SetMtime { path, mtime } => self.alter(path, |it| {
                it.mtime = *mtime;
                Some(())
            }),
            Op::SetXattr { path, name, data } => self.alter(path, |it| {
                it.xattrs.insert(name.clone(), data.clone());
                holds(it.kind != FileType::Symlink)
            }),
            Op::RemoveXattr { path, name } => self.alter(path, |it| it.xattrs.remove(name).map(drop)),
            Op::Mkdir { path, mode, parents } => self.mkdir(path, mode.unwrap_or(0o755), *parents),
            Op::Symlink { path, target } => {
                let target = target.as_os_str().as_encoded_bytes().into();
                let link = Object { target, ..Object::new(FileType::Symlink, 0o777, self.uid, self.now) };
                self.free(path).map(|slot| self.make(slot, link))
            }
            Op::Link { from, to } => {
                let id = self.find(from).filter(|id| !self.view.objects[id].is_dir())?;
                self.free(to).map(|slot| self.fill(slot, Some(id)))
            }
            Op::Rename { from, to, flag } => self.rename(from, to, *flag),
            Op::Unlink { path } => self.remove(path, |view, id| !view.objects[&id].is_dir()),
            Op::Rmdir { path } => {
                self.remove(path, |view, id| view.objects[&id].is_dir() && view.children(id).count() == 0)
            }
            Op::RemoveTree { path } => self.remove(path, |_, _| true),
            Op::Lock { path } => self.slot(path).map(drop),
            Op::Expect { path, data: None } => self.free(path).map(drop),
            Op::Expect { path, data: Some(data) } => {
                let file = &self.view.objects[&self.find(path)?];
                holds(file.kind == FileType::File && file.content.bytes() == *data)
            }
            _ => None,
        }
    }

    /// Takes down the inode numbers of new objects, which only the disk can choose.
    pub(crate) fn learn_inos(&mut self, ino_at: impl Fn(&str) -> Option<u64>) {
        for (path, id) in self.view.paths() {
            if self.view.objects[&id].ino == 0 {
                self.set(id, Object { ino: ino_at(&path).unwrap_or(u64::MAX), ..(*self.view.objects[&id]).clone() });
            }
        }
    }

    fn slot(&self, path: &Path) -> Option<Slot> {
        let dir = self.find(path.parent()?).filter(|dir| self.view.objects[dir].is_dir())?;
        Some((dir, path.file_name()?.as_encoded_bytes()[0]))
    }

    fn occupant(&self, slot: Slot) -> Option<Id> {
        *self.view.slots.get(&slot)?
    }

    fn find(&self, path: &Path) -> Option<Id> {
        if path.file_name().is_none() { Some(ROOT) } else { self.occupant(self.slot(path)?) }
    }

    fn free(&self, path: &Path) -> Option<Slot> {
        self.slot(path).filter(|&slot| self.occupant(slot).is_none())
    }

    fn fill(&mut self, slot: Slot, occupant: Option<Id>) {
        self.view.slots.insert(slot, occupant);
        self.changes.slots.insert(slot, occupant);
    }

    fn set(&mut self, id: Id, object: Object) {
        let object = Arc::new(object);
        self.view.objects.insert(id, object.clone());
        self.changes.objects.insert(id, object);
    }

    fn make(&mut self, slot: Slot, object: Object) {
        *self.next_id += 1;
        self.set(*self.next_id, object);
        self.fill(slot, Some(*self.next_id));
    }

    fn alter(&mut self, path: &Path, change: impl FnOnce(&mut Object) -> Option<()>) -> Option<()> {
        let id = self.find(path)?;
        let mut object = (*self.view.objects[&id]).clone();
        change(&mut object).map(|()| self.set(id, object))
    }

    fn modify(&mut self, path: &Path, change: impl FnOnce(&mut Object)) -> Option<()> {
        let now = self.now;
        self.alter(path, |file| {
            change(file);
            (file.mtime, file.mode) = (now, file.mode & !SET_ID);
            holds(file.kind == FileType::File)
        })
    }

    fn put(&mut self, path: &Path, data: &[u8], mode: Option<u32>) -> Option<()> {
        let (slot, mut file) = (self.slot(path)?, Object::new(FileType::File, 0o644, self.uid, self.now));
        match self.occupant(slot).map(|old| &self.view.objects[&old]) {
            Some(old) if old.is_dir() => return None,
            Some(old) if old.kind == FileType::File => {
                (file.mode, file.uid, file.gid, file.xattrs) = (old.mode, old.uid, old.gid, old.xattrs.clone());
            }
            _ => {}
        }
        file.mode = mode.unwrap_or(file.mode);
        file.content.write(data, 0);
        self.make(slot, file);
        Some(())
    }

    fn mkdir(&mut self, path: &Path, mode: u32, parents: bool) -> Option<()> {
        if parents {
            match self.find(path) {
                Some(found) => return holds(self.view.objects[&found].is_dir()),
                None => self.mkdir(path.parent()?, 0o755, true)?,
            }
        }
        self.free(path).map(|slot| self.make(slot, Object::new(FileType::Dir, mode, self.uid, self.now)))
    }

    fn remove(&mut self, path: &Path, is_fit: impl Fn(&Layer, Id) -> bool) -> Option<()> {
        let slot = self.slot(path)?;
        holds(is_fit(&self.view, self.occupant(slot)?)).map(|()| self.fill(slot, None))
    }

    fn rename(&mut self, from: &Path, to: &Path, flag: RenameFlag) -> Option<()> {
        let (source, destination) = (self.slot(from)?, self.slot(to)?);
        let (id, other) = (self.occupant(source)?, self.occupant(destination));
        let is_dir = |id| self.view.objects[&id].is_dir();
        match (flag, other) {
            (RenameFlag::NoReplace, Some(_)) | (RenameFlag::Exchange, None) => return None,
            _ if other == Some(id) => return Some(()),
            _ if to.starts_with(from) || from.starts_with(to) => return None,
            (RenameFlag::Replace, Some(other)) => {
                holds(is_dir(id) == is_dir(other) && self.view.children(other).count() == 0)?;
            }
            _ => {}
        }
        self.fill(destination, Some(id));
        self.fill(source, other.filter(|_| flag == RenameFlag::Exchange));
        Some(())
    }
}
