//! The changes that reach a disk one by one, and what applying each does.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use undo_fs::Timestamp;

use crate::object::Object;

/// Unlike an inode number, it is never reused.
pub(super) type NodeId = usize;
pub(super) const ROOT: NodeId = 0;

#[derive(Clone, Debug)]
pub(super) struct Inode {
    pub(super) object: Arc<Object>,
    pub(super) born: Timestamp,
    pub(super) ctime: Timestamp,
    pub(super) links: u64,
    /// It means something only for a directory.
    pub(super) parent: NodeId,
    pub(super) entries: BTreeMap<String, NodeId>,
}

/// One version of every object. Clones share what they have not changed.
#[derive(Clone, Debug, Default)]
pub(super) struct Inodes(pub(super) BTreeMap<NodeId, Arc<Inode>>);

/// Makes a name in a directory hold an object, or nothing.
#[derive(Clone, Debug)]
pub(super) struct Edit(pub(super) NodeId, pub(super) String, pub(super) Option<NodeId>);

#[derive(Clone)]
pub(super) struct Data(pub(super) Vec<u8>);

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

#[derive(Clone, Debug)]
pub(super) enum Update {
    /// The only change that can be torn.
    Write(u64, Data),
    Grow(u64),
    SetLen(u64),
    Punch(Range<u64>),
    Mode(u32),
    Owner(u32, u32),
    Mtime(Timestamp),
    Xattr(Vec<u8>, Option<Vec<u8>>),
}

#[derive(Clone, Debug)]
pub(super) enum Change {
    /// All or none of these happen. A rename's destination comes first.
    Names(Vec<Edit>),
    Object(NodeId, Update),
}

impl Inodes {
    pub(super) fn get(&self, id: NodeId) -> &Inode {
        &self.0[&id]
    }

    fn get_mut(&mut self, id: NodeId) -> &mut Inode {
        Arc::make_mut(self.0.get_mut(&id).expect("only a power cut frees objects, and no handle outlives one"))
    }

    pub(super) fn object_mut(&mut self, id: NodeId) -> &mut Object {
        Arc::make_mut(&mut self.get_mut(id).object)
    }

    pub(super) fn apply(&mut self, change: &Change, time: Timestamp) {
        match change {
            Change::Names(edits) => edits.iter().for_each(|edit| self.edit(edit, time)),
            Change::Object(id, update) => self.update(*id, update, time),
        }
    }

    pub(super) fn edit(&mut self, Edit(dir, name, new): &Edit, time: Timestamp) {
        let entries = &mut self.get_mut(*dir).entries;
        let old = match *new {
            Some(new) => entries.insert(name.clone(), new),
            None => entries.remove(name),
        };
        if let Some(old) = old.map(|old| self.get_mut(old)) {
            (old.links, old.ctime) = (old.links - 1, time);
        }
        if let Some(new) = new.map(|new| self.get_mut(new)) {
            (new.links, new.ctime, new.parent) = (new.links + 1, time, *dir);
        }
    }

    fn update(&mut self, id: NodeId, update: &Update, time: Timestamp) {
        self.get_mut(id).ctime = time;
        let object = self.object_mut(id);
        match update {
            Update::Write(offset, Data(bytes)) => object.content.store(bytes, *offset),
            Update::Grow(size) => object.content.size = object.content.size.max(*size),
            Update::SetLen(len) => object.content.set_len(*len),
            Update::Punch(range) => object.content.punch(range.clone()),
            Update::Mode(mode) => object.mode = *mode,
            Update::Owner(uid, gid) => (object.uid, object.gid) = (*uid, *gid),
            Update::Mtime(mtime) => object.mtime = *mtime,
            Update::Xattr(name, Some(value)) => drop(object.xattrs.insert(name.clone(), value.clone())),
            Update::Xattr(name, None) => drop(object.xattrs.remove(name)),
        }
    }

    /// What a mount finds: only what has a name, and no data past the end of a file.
    pub(super) fn mounted(&self) -> Inodes {
        let (mut found, mut rest) = (Inodes::default(), vec![ROOT]);
        while let Some(id) = rest.pop() {
            let inode = &self.0[&id];
            let is_new = found.0.insert(id, inode.clone()).is_none();
            assert!(is_new || !inode.object.is_dir(), "the simulated disk has a directory under two names");
            rest.extend(inode.entries.values());
            if inode.object.content.overhangs() {
                found.object_mut(id).content.set_len(inode.object.content.size);
            }
        }
        let is_lost = |(id, inode): (&NodeId, &Arc<Inode>)| inode.links > 0 && !found.0.contains_key(id);
        assert!(!self.0.iter().any(is_lost), "the simulated disk has cut a directory off from the root");
        found
    }
}
