//! Naming the version of a file's bytes, so that a read in several parts can tell that it has only one.
//!
//! A file's times cannot do that alone: the clock is coarse, a transaction can set the mtime, and the ctime also moves
//! with uncommitted writes and their undo. So the store gives a *serial* to the bytes of each file that is being read
//! in parts, and another to the bytes that an open transaction has written there. That one's commit puts the second in
//! the place of the first. All of this happens under the latch. A file that nobody reads in parts costs one lookup in
//! memory.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use parking_lot::Mutex;
use undo_disk::{Id, Obj};
use undo_format::key::Role;
use undo_state::Timestamp;
use undo_txn::{Standing, Xid};

use super::committed::Committed;
use crate::Result;
use crate::namespace::locations::{Lru, lru};

/// So many files' serials are remembered. A file that drops out gets a new serial, unless it has been at rest. That can
/// cause a conflict, and never hides one.
const MAX_FILES: usize = 16 << 10;
/// No filesystem's clock is so coarse that a write could leave a ctime of this age as it is.
const AT_REST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
struct Serials {
    committed: u64,
    /// The last transaction to write to the file, unless it has committed, and the serial of what that one reads.
    written: Option<(Xid, u64)>,
}

#[derive(Debug)]
pub struct Versions(Mutex<State>);

#[derive(Debug)]
struct State {
    files: Lru<Id, Serials>,
    /// Each [`Serials::written`], by transaction. The `None` of a range's bound sorts before all of that one's files.
    writers: BTreeSet<(Xid, Option<Id>)>,
    /// Serials start at a random number, so that another opening of the store does not give the same ones.
    last_serial: u64,
}

impl Default for Versions {
    fn default() -> Self {
        let last_serial = RandomState::new().hash_one(());
        Versions(Mutex::new(State { files: lru(MAX_FILES), writers: BTreeSet::new(), last_serial }))
    }
}

impl State {
    fn new_serial(&mut self) -> u64 {
        self.last_serial = self.last_serial.wrapping_add(1);
        self.last_serial
    }

    fn set(&mut self, id: Id, serials: Serials) {
        if let Some((id, Serials { written: Some((xid, _)), .. })) = self.files.push(id, serials) {
            self.writers.remove(&(xid, Some(id)));
        }
        self.writers.extend(serials.written.map(|(xid, _)| (xid, Some(id))));
    }

    fn written_by(&self, xid: Xid) -> Vec<(Id, Serials)> {
        let own = self.writers.range((xid, None)..).take_while(|(writer, _)| *writer == xid);
        own.filter_map(|&(_, id)| Some((id?, *self.files.peek(&id?)?))).collect()
    }

    fn note_write(&mut self, id: Id, serials: Serials, xid: Xid) {
        let written = Some((xid, self.new_serial()));
        self.set(id, Serials { written, ..serials });
    }
}

impl Versions {
    /// Call it before transaction `xid` changes the bytes of a file.
    pub fn note_write(&self, id: Id, xid: Xid) {
        let mut state = self.0.lock();
        if let Some(&serials) = state.files.peek(&id) {
            state.note_write(id, serials, xid);
        }
    }

    /// Call it before transaction `xid` goes back to a savepoint.
    pub fn note_rewind(&self, xid: Xid) {
        let mut state = self.0.lock();
        state.written_by(xid).into_iter().for_each(|(id, serials)| state.note_write(id, serials, xid));
    }

    pub fn note_commit(&self, xid: Xid) {
        let mut state = self.0.lock();
        for (id, Serials { committed, written }) in state.written_by(xid) {
            state.set(id, Serials { committed: written.map_or(committed, |(_, serial)| serial), written: None });
        }
    }
}

impl Committed<'_> {
    /// Names the bytes of `file` as this reader sees them. The size and mtime are there for another program's writes.
    pub fn version(&self, file: &Obj) -> Result<String> {
        let Serials { committed, written } = self.serials(file)?;
        let serial = written.filter(|&(xid, _)| xid == self.tree.view.xid()).map_or(committed, |(_, serial)| serial);
        let (size, mtime) =
            self.committed(file)?.map_or((file.stat.size, file.stat.mtime), |was| (was.size, was.mtime));
        let (ino, born) = (file.stat.ino, file.stat.born);
        Ok(format!("{ino}-{}.{:09}-{size}-{}.{:09}-{serial:x}", born.sec, born.nsec, mtime.sec, mtime.nsec))
    }

    fn serials(&self, file: &Obj) -> Result<Serials> {
        let (log, id) = (&self.tree.log, file.id());
        // The lock is held throughout, so that two readers of one file do not both give it a serial.
        let mut state = self.tree.files.part::<Versions>().0.lock();
        if let Some(&known) = state.files.get(&id) {
            return Ok(known);
        }
        let mut written = None;
        for locker in log.lockers(id)? {
            if locker.standing == Standing::Open && log.has_role(id, locker.xid, Role::Written)? {
                written = Some((locker.xid, state.new_serial()));
            }
        }
        // A file at rest takes its ctime as its serial. The next process to open the store gives it the same one, so a
        // read in parts can go on there.
        let long_ago = self.tree.files.disk.now().checked_sub(AT_REST).map(Timestamp::from);
        let is_at_rest = written.is_none() && long_ago.is_some_and(|long_ago| file.stat.ctime < long_ago);
        let ctime = (file.stat.ctime.sec as u64) << 30 | u64::from(file.stat.ctime.nsec);
        let serials = Serials { committed: if is_at_rest { ctime } else { state.new_serial() }, written };
        state.set(id, serials);
        Ok(serials)
    }
}
