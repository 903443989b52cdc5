//! A filesystem as its users see it, as it is on the disk, and the changes that lie between the two.
//!
//! Unsynced changes reach the disk in any order that leaves a valid tree. Syncing a directory makes the changes of
//! its names durable, with those that they depend on. Syncing an object does not make its name durable.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use undo_fs::{FileType, Timestamp};

use super::change::{Change, Data, Edit, Inode, Inodes, NodeId, ROOT, Update};
use crate::object::{Object, pieces};

const SECTOR: u64 = 512;

/// Something that one change of names brings about and a later one relies on.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fact {
    Slot(NodeId, String),
    Made(NodeId),
    /// Where a directory is. Moves that disregard it could form a ring.
    Moved(NodeId),
    /// What a directory holds, which must be nothing when it is removed.
    Entries(NodeId),
    Freed(u64),
}

#[derive(Debug)]
struct Unsynced {
    change: Change,
    time: Timestamp,
    needs: Vec<Fact>,
    gives: Vec<Fact>,
}

#[derive(Clone, Debug)]
pub(super) struct Volume {
    live: Inodes,
    durable: Inodes,
    unsynced: Vec<Arc<Unsynced>>,
    next_id: NodeId,
    next_ino: u64,
    free_inos: Vec<u64>,
}

impl Volume {
    pub(super) fn new(owner: u32, now: Timestamp) -> Volume {
        let (live, durable, unsynced, free_inos) = Default::default();
        let mut volume = Volume { live, durable, unsynced, next_id: ROOT, next_ino: 1, free_inos };
        volume.add(Object::new(FileType::Dir, 0o755, owner, now), 1);
        volume
    }

    pub(super) fn inode(&self, id: NodeId) -> &Inode {
        self.live.get(id)
    }

    /// How many blocks the files that have a name take.
    pub(super) fn blocks(&self) -> usize {
        self.live.0.values().filter(|inode| inode.links > 0).map(|inode| inode.object.content.blocks()).sum()
    }

    pub(super) fn child(&self, dir: NodeId, name: &str) -> Option<NodeId> {
        self.inode(dir).entries.get(name).copied()
    }

    pub(super) fn resolve(&self, path: &str) -> Option<NodeId> {
        path.split('/').filter(|&name| name != ".").try_fold(ROOT, |dir, name| self.child(dir, name))
    }

    /// The directory itself first.
    pub(super) fn ancestry(&self, dir: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(dir), |&dir| (dir != ROOT).then(|| self.inode(dir).parent))
    }

    /// The names beneath `id`, each with the number that a history knows its object by.
    pub(super) fn outline(&self, id: NodeId) -> String {
        let Inode { entries, object, .. } = self.inode(id);
        let entries: Vec<_> = entries.iter().map(|(name, &child)| format!("{name}={}", self.outline(child))).collect();
        if object.is_dir() { format!("{id}[{}]", entries.join(" ")) } else { id.to_string() }
    }

    /// Makes an object with no name. It takes the inode number that was freed last.
    pub(super) fn make(&mut self, object: Object) -> NodeId {
        self.add(object, 0)
    }

    fn add(&mut self, object: Object, links: u64) -> NodeId {
        let (id, ctime) = (self.next_id, object.mtime);
        let ino = self.free_inos.pop().unwrap_or(self.next_ino);
        (self.next_id, self.next_ino) = (id + 1, self.next_ino.max(ino + 1));
        // The clock moves in milliseconds, so this keeps birth times apart. Like the kernel's, they are never ahead of it.
        let now = UNIX_EPOCH + Duration::new(ctime.sec as u64, ctime.nsec);
        let born = Timestamp::from(now - Duration::from_millis(1) + Duration::from_nanos(id as u64));
        let object = Arc::new(Object { ino, ..object });
        let inode = Arc::new(Inode { object, born, ctime, links, parent: ROOT, entries: Default::default() });
        self.live.0.insert(id, inode.clone());
        self.durable.0.insert(id, inode);
        id
    }

    pub(super) fn change(&mut self, change: Change, time: Timestamp) {
        let (mut needs, mut gives) = (Vec::new(), Vec::new());
        let edits = if let Change::Names(edits) = &change { &edits[..] } else { &[] };
        let mut displaced = Vec::new();
        for Edit(dir, name, new) in edits {
            needs.extend([Fact::Slot(*dir, name.clone()), Fact::Made(*dir)]);
            gives.extend([Fact::Slot(*dir, name.clone()), Fact::Entries(*dir)]);
            displaced.extend(self.child(*dir, name));
            let Some((id, inode)) = new.map(|id| (id, self.inode(id))) else { continue };
            if inode.links == 0 {
                needs.push(Fact::Freed(inode.object.ino));
                gives.push(Fact::Made(id));
            } else if inode.object.is_dir() {
                needs.extend(self.ancestry(*dir).flat_map(|above| [Fact::Moved(above), Fact::Made(above)]));
                gives.push(Fact::Moved(id));
            } else {
                needs.push(Fact::Made(id));
            }
        }
        self.live.apply(&change, time);
        for id in displaced.into_iter().filter(|&id| self.live.get(id).links == 0) {
            let ino = self.live.get(id).object.ino;
            needs.push(Fact::Entries(id));
            gives.push(Fact::Freed(ino));
            self.free_inos.push(ino);
        }
        self.unsynced.push(Arc::new(Unsynced { change, time, needs, gives }));
    }

    /// The changes that writing `bytes` makes.
    pub(super) fn write(&self, id: NodeId, bytes: &[u8], offset: u64) -> impl Iterator<Item = Change> + use<> {
        let end = offset + bytes.len() as u64;
        let grow = (end > self.inode(id).object.content.size && !bytes.is_empty()).then_some(Update::Grow(end));
        [Update::Write(offset, Data(bytes.into()))].into_iter().chain(grow).map(move |it| Change::Object(id, it))
    }

    /// Makes one object durable, or all of them.
    pub(super) fn sync(&mut self, only: Option<NodeId>) {
        let (mut needed, mut is_due) = (BTreeSet::new(), Vec::new());
        for Unsynced { change, needs, gives, .. } in self.unsynced.iter().rev().map(|it| &**it) {
            let is_wanted = only.is_none_or(|only| match change {
                Change::Names(edits) => edits.iter().any(|edit| edit.0 == only),
                Change::Object(id, _) => *id == only,
            });
            let due = is_wanted || gives.iter().any(|fact| needed.contains(fact));
            if due && only.is_some() {
                needed.extend(needs);
            }
            is_due.push(due);
        }
        for due in self.unsynced.extract_if(.., |_| is_due.pop() == Some(true)) {
            self.durable.apply(&due.change, due.time);
        }
    }

    pub(super) fn unsynced_writes(&self) -> usize {
        self.unsynced.iter().filter(|it| matches!(it.change, Change::Object(_, Update::Write(..)))).count()
    }

    /// After a failed sync the kernel may call pages clean that it never wrote. Returns whose they are.
    pub(super) fn lose_writes(&mut self, only: Option<NodeId>, rng: &mut Rng) -> Vec<NodeId> {
        let mut losers = Vec::new();
        self.unsynced.retain(|unsynced| match unsynced.change {
            Change::Object(id, Update::Write(..)) if only.is_none_or(|only| only == id) && !rng.bool() => {
                losers.push(id);
                false
            }
            _ => true,
        });
        losers
    }

    /// Makes the bytes of a file what the disk has, and those that are yet to be written.
    pub(super) fn drop_cache(&mut self, id: NodeId) {
        let mut disk = Inodes([(id, self.durable.0[&id].clone())].into());
        let own = self.unsynced.iter().filter(|it| matches!(it.change, Change::Object(its, _) if its == id));
        own.for_each(|it| disk.apply(&it.change, it.time));
        self.live.object_mut(id).content = disk.get(id).object.content.clone();
    }

    /// If `edits` exchange an older file with one that has never had a durable name, what btrfs can leave of that: the
    /// older file has moved, and the new one is gone.
    fn torn_exchange(&self, edits: &[Edit]) -> Option<Change> {
        let [Edit(_, _, Some(first)), Edit(_, _, Some(second))] = edits else { return None };
        let is_new = |id: &NodeId| self.durable.get(*id).links == 0;
        let are_files = [first, second].iter().all(|&&id| self.durable.get(id).object.kind == FileType::File);
        let torn = edits.iter().map(|Edit(dir, name, id)| Edit(*dir, name.clone(), id.filter(|id| !is_new(id))));
        (are_files && is_new(first) != is_new(second)).then(|| Change::Names(torn.collect()))
    }

    /// What a power cut leaves, if each unsynced change survives with the chance `keep`.
    pub(super) fn cut(&self, keep: f32, doubles: bool, rng: &mut Rng) -> Volume {
        let (mut disk, mut lost) = (self.durable.clone(), BTreeSet::new());
        // With a stream of their own, exchanges that are not torn leave the other choices of a seed as they are.
        let mut tears = rng.clone().fork();
        for Unsynced { change, time, needs, gives } in self.unsynced.iter().map(|it| &**it) {
            match change {
                Change::Object(id, Update::Write(offset, Data(bytes))) if rng.bool() => {
                    for sector in pieces(*offset..offset + bytes.len() as u64, SECTOR).filter(|_| rng.f32() < keep) {
                        let part = &bytes[(sector.start - offset) as usize..(sector.end - offset) as usize];
                        disk.object_mut(*id).content.store(part, sector.start);
                    }
                }
                _ if rng.f32() >= keep || needs.iter().any(|fact| lost.contains(fact)) => lost.extend(gives),
                Change::Names(edits) if doubles && is_file_move(&disk, edits) && rng.u8(..3) == 0 => {
                    disk.edit(&edits[0], *time);
                    lost.extend(gives);
                }
                Change::Names(edits)
                    if let Some(torn) = self.torn_exchange(edits).filter(|_| doubles && tears.u8(..3) == 0) =>
                {
                    disk.apply(&torn, *time);
                    lost.extend(gives);
                }
                _ => disk.apply(change, *time),
            }
        }
        let disk = disk.mounted();
        let used: BTreeSet<u64> = disk.0.values().map(|inode| inode.object.ino).collect();
        let free_inos = (1..self.next_ino).rev().filter(|ino| !used.contains(ino)).collect();
        Volume { live: disk.clone(), durable: disk, unsynced: Vec::new(), free_inos, ..*self }
    }
}

fn is_file_move(disk: &Inodes, edits: &[Edit]) -> bool {
    matches!(edits, [Edit(_, _, Some(id)), Edit(_, _, None)] if disk.get(*id).object.kind == FileType::File)
}
