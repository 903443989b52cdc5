//! The simulated machine: a volume for the tree, one for the log, a clock, and a plan of what goes wrong.

mod change;
mod kernel;
mod node;
mod storage;
mod volume;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;
use undo_fs::{Options, Store, Timestamp};
use undo_home::STORE_DIR;

use crate::object::{Object, Snapshot, join};
use change::{Change, Data, NodeId, ROOT, Update};
use volume::Volume;

/// An object's birth time, which no other shares.
pub(crate) type Birth = Timestamp;

/// How a machine stops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Crash {
    /// The process dies. What it has not synced stays readable, and unsynced.
    Kill,
    /// The power fails.
    PowerCut {
        /// The chance that an unsynced change to the log survives.
        log: f32,
        /// The same for the tree.
        tree: f32,
        /// Whether a renamed file can be left under both names, and an exchange can lose a new file, as on btrfs.
        doubles: bool,
    },
}

impl Crash {
    /// Loses all that is not synced.
    pub const LOSE_ALL: Crash = Crash::PowerCut { log: 0.0, tree: 0.0, doubles: false };
    /// Keeps every change to the tree, and no unsynced record of one.
    pub const LOSE_LOG: Crash = Crash::PowerCut { log: 0.0, tree: 1.0, doubles: false };
    /// Keeps every record, and no unsynced change to the tree.
    pub const LOSE_TREE: Crash = Crash::PowerCut { log: 1.0, tree: 0.0, doubles: false };
    /// Keeps about half of everything.
    pub const LOSE_HALF: Crash = Crash::PowerCut { log: 0.5, tree: 0.5, doubles: true };
    /// One of each sort.
    pub const ALL: [Crash; 5] = [Crash::Kill, Crash::LOSE_ALL, Crash::LOSE_LOG, Crash::LOSE_TREE, Crash::LOSE_HALF];
}

/// Calls that are going to fail.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// How many calls succeed first.
    pub after: u64,
    /// How many fail then.
    pub times: u64,
    /// `ENOSPC`, which spares reads, in place of `EIO`.
    pub is_full: bool,
}

/// The work that a machine has been given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Calls of any kind.
    pub calls: u64,
    /// Bytes read from any file.
    pub bytes_read: u64,
    /// Names read from any directory of the tree.
    pub names_read: u64,
    /// Syncs of any kind.
    pub flushes: u64,
    /// Syncs of the whole filesystem.
    pub full_syncs: u64,
    /// Times that a real disk would have started a second thread.
    pub second_threads: u64,
    /// Calls that were made to fail.
    pub faults: u64,
    /// Those of them that were to write or sync the log's files.
    pub log_faults: u64,
}

/// A machine's disks and page cache at one moment.
#[derive(Clone)]
pub struct Image {
    tree: Volume,
    log: Volume,
    now: SystemTime,
    uid: u32,
    /// How many power cuts there have been, if the kernel gives a proof of that.
    boot: Option<u128>,
    /// Files that have lost a write, of which no sync has told. `None` where a sync of everything does tell.
    untold: Option<BTreeSet<NodeId>>,
    /// What other programs are said to have written and not synced.
    foreign_bytes: Option<u64>,
    is_short_of_handles: bool,
    has_lost_power: bool,
    /// Files that a process has cut to nothing after it met a full disk.
    emptied: Vec<Birth>,
    history: Option<Vec<Arc<str>>>,
}

impl Image {
    /// A machine that starts from what `crash` leaves of this one. `seed` decides what is left to chance.
    pub fn restart(&self, crash: Crash, seed: u64) -> Machine {
        let (mut rng, history) = (Rng::with_seed(seed), self.history.clone());
        let mut image = match crash {
            Crash::Kill => {
                let may_have_lost_records = self.boot.is_none() || self.log.child(ROOT, undo_wal::FAILED).is_some();
                Image { has_lost_power: self.has_lost_power || may_have_lost_records, ..self.clone() }
            }
            Crash::PowerCut { log, tree, doubles } => {
                let (log, tree) = (self.log.cut(log, false, &mut rng), self.tree.cut(tree, doubles, &mut rng));
                let untold = self.untold.as_ref().map(|_| BTreeSet::new());
                Image {
                    log,
                    tree,
                    history,
                    untold,
                    has_lost_power: true,
                    boot: self.boot.map(|boot| boot + 1),
                    emptied: self.emptied.clone(),
                    ..*self
                }
            }
        };
        image.now += Duration::from_millis(1);
        let machine = Machine::start(image, rng);
        machine.note(|| format!("CRASH {crash:?}, which leaves {}", machine.lock().image.tree.outline(ROOT)));
        machine
    }
}

/// What a call does, which decides how it can fail and whether a crash before it differs from one after.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    Read,
    Change,
    LogWrite,
}

struct State {
    image: Image,
    rng: Rng,
    counts: Counts,
    fault: Option<Fault>,
    /// Objects that refuse every change.
    frozen: Vec<NodeId>,
    /// The file that another program has open for writing.
    held_open: Option<NodeId>,
    /// How long each call takes.
    latency: Duration,
    capture_chance: f32,
    captured: Vec<Image>,
    is_off: bool,
    has_been_full: bool,
    /// The most blocks that the tree's files may take.
    capacity: Option<usize>,
    /// The count of calls at which the work under way has taken too many.
    call_limit: Option<u64>,
    /// The files that have been made or written.
    written: BTreeSet<Birth>,
}

impl State {
    fn call(&mut self, call: Call) -> io::Result<()> {
        if self.is_off {
            return Err(Errno::IO.into());
        }
        self.counts.calls += 1;
        self.image.now += self.latency;
        assert!(self.call_limit != Some(self.counts.calls), "the work takes more calls than its size accounts for");
        if call != Call::Read && self.rng.f32() < self.capture_chance {
            self.captured.push(self.image.clone());
        }
        match &mut self.fault {
            Some(fault) if fault.is_full && call == Call::Read => Ok(()),
            Some(Fault { after: after @ 1.., .. }) => {
                *after -= 1;
                Ok(())
            }
            Some(Fault { times: times @ 1.., is_full, .. }) => {
                *times -= 1;
                let errno = if *is_full { Errno::NOSPC } else { Errno::IO };
                self.has_been_full |= *is_full;
                self.counts.faults += 1;
                self.counts.log_faults += u64::from(call == Call::LogWrite);
                self.note(|| format!("    FAULT {errno}"));
                Err(errno.into())
            }
            _ => Ok(()),
        }
    }

    fn note(&mut self, line: impl FnOnce() -> String) {
        if let Some(history) = &mut self.image.history {
            history.push(line().into());
        }
    }

    fn now(&self) -> Timestamp {
        self.image.now.into()
    }

    fn change_tree(&mut self, change: Change) {
        self.note(|| format!("    {change:?}"));
        self.image.tree.change(change, self.image.now.into());
    }
}

/// A simulated computer, with one tree on it. Clones share it.
#[derive(Clone)]
pub struct Machine(Arc<Mutex<State>>);

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Machine")
    }
}

impl Machine {
    /// A machine with an empty tree, whose process runs as `uid`. Any but 0 is held to the owner's permissions.
    pub fn new(uid: u32) -> Machine {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000);
        let volume = Volume::new(uid, now.into());
        Machine::start(
            Image {
                tree: volume.clone(),
                log: volume,
                now,
                uid,
                boot: Some(0),
                has_lost_power: false,
                untold: None,
                foreign_bytes: None,
                is_short_of_handles: false,
                emptied: Vec::new(),
                history: None,
            },
            Rng::with_seed(0),
        )
    }

    fn start(image: Image, rng: Rng) -> Machine {
        let (counts, fault, frozen, capture_chance, captured, is_off, capacity, call_limit, written) =
            Default::default();
        let state = State {
            image,
            rng,
            counts,
            fault,
            frozen,
            held_open: None,
            latency: Duration::ZERO,
            capture_chance,
            captured,
            is_off,
            has_been_full: false,
            capacity,
            call_limit,
            written,
        };
        Machine(Arc::new(Mutex::new(state)))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    fn call(&self, call: Call) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.lock();
        state.call(call).map(|()| state)
    }

    /// Opens the store, with no workers. Dropping it leaves its undo pending.
    pub fn open(&self, options: &Options) -> undo_fs::Result<Store> {
        options.clone().workers(0).drain_on_close(false).open_on(Arc::new(self.clone()), || Ok(Arc::new(self.clone())))
    }

    /// The disks as they are now.
    pub fn image(&self) -> Image {
        self.lock().image.clone()
    }

    /// From now on, takes an image with this chance before each call that writes or syncs.
    pub fn capture(&self, chance: f32) {
        self.lock().capture_chance = chance;
    }

    /// Runs `work` with no images taken.
    pub(crate) fn uncaptured<T>(&self, work: impl FnOnce() -> T) -> T {
        let chance = std::mem::take(&mut self.lock().capture_chance);
        let result = work();
        self.capture(chance);
        result
    }

    /// Hands over the images taken so far.
    pub fn captured(&self) -> Vec<Image> {
        std::mem::take(&mut self.lock().captured)
    }

    /// Replaces the plan of which calls fail.
    pub fn fail(&self, fault: Option<Fault>) {
        self.lock().fault = fault;
    }

    /// Makes the objects at `paths`, and no others, refuse changes as `chattr +i` does.
    pub fn freeze(&self, paths: &[&str]) {
        let mut state = self.lock();
        state.frozen = paths.iter().filter_map(|path| state.image.tree.resolve(path)).collect();
    }

    /// Has another program keep the file at `path` open for writing, until the machine stops.
    pub(crate) fn hold_open(&self, path: &str) {
        let mut state = self.lock();
        state.held_open = state.image.tree.resolve(path);
    }

    /// From now on other programs always seem to have so many bytes unsynced.
    pub fn set_foreign_bytes(&self, bytes: u64) {
        self.lock().image.foreign_bytes = Some(bytes);
    }

    /// From now on each call takes so long.
    pub fn slow_down(&self, latency: Duration) {
        self.lock().latency = latency;
    }

    /// From now on the store is told to keep few handles open.
    pub fn ration_handles(&self) {
        self.lock().image.is_short_of_handles = true;
    }

    /// From now on a sync of the whole filesystem reports no error, as on overlayfs.
    pub fn hide_sync_errors(&self) {
        self.lock().image.untold = Some(BTreeSet::new());
    }

    /// From now on the kernel cannot prove that a crash has been a mere kill.
    pub fn hide_boot(&self) {
        self.lock().image.boot = None;
    }

    /// Whether any crash so far has been a power cut, or a kill that the store cannot tell from one: the kernel gives no
    /// proof, or a write of the log has failed.
    pub(crate) fn has_lost_power(&self) -> bool {
        self.lock().image.has_lost_power
    }

    /// Runs `work`, and panics as soon as it makes more than `calls` calls.
    pub fn within<T>(&self, calls: u64, work: impl FnOnce() -> T) -> T {
        let limit = self.counts().calls + calls + 1;
        self.lock().call_limit = Some(limit);
        let result = work();
        self.lock().call_limit = None;
        result
    }

    /// From now on the tree's files can take no more blocks than they do.
    pub fn fill_up(&self) {
        let state = &mut *self.lock();
        state.capacity = Some(state.image.tree.blocks());
    }

    /// Flips a byte in one of the index's files, if it has any.
    pub fn damage_index(&self) {
        let state = &mut *self.lock();
        let files = &state.image.log.inode(ROOT).entries;
        let runs: Vec<NodeId> = files.iter().filter(|(name, _)| name.ends_with(".run")).map(|(_, &id)| id).collect();
        let Some(run) = state.rng.choice(runs) else { return };
        let (content, mut byte) = (&state.image.log.inode(run).object.content, [0]);
        let offset = state.rng.u64(..content.size.max(1));
        if content.read(&mut byte, offset) == 1 {
            state.note(|| format!("DAMAGE to index file {run} at {offset}"));
            state
                .image
                .log
                .change(Change::Object(run, Update::Write(offset, Data(vec![!byte[0]]))), Default::default());
        }
    }

    /// Whether all that has been written to the log's files is synced, but for the seal that follows a flush.
    pub fn is_log_durable(&self) -> bool {
        self.lock().image.log.unsynced_writes() <= 1
    }

    /// Has the kernel fail to write the log's unsynced pages, at a time when there is nobody to tell.
    pub fn lose_log_writes(&self) {
        let state = &mut *self.lock();
        while state.image.log.unsynced_writes() > 0 {
            state.image.log.lose_writes(None, &mut state.rng);
        }
    }

    /// The work done since the machine started.
    pub fn counts(&self) -> Counts {
        self.lock().counts
    }

    /// Moves the clock, which otherwise stands still. Returns the new time.
    pub fn wait(&self, time: Duration) -> Timestamp {
        let mut state = self.lock();
        state.image.now += time;
        state.now()
    }

    /// The tree as a program that reads it directly sees it, less the store's own directory.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.objects(".").into_iter().map(|(path, _, object)| (path, object)).collect())
    }

    /// What is at `top` and beneath it, by path. The store's own directory is left out unless `top` lies in it.
    pub(crate) fn objects(&self, top: &str) -> Vec<(String, Birth, Arc<Object>)> {
        let (state, mut found) = (self.lock(), Vec::new());
        let mut rest: Vec<_> = state.image.tree.resolve(top).map(|id| (top.to_string(), id)).into_iter().collect();
        while let Some((path, id)) = rest.pop() {
            let inode = state.image.tree.inode(id);
            let entries = inode.entries.iter().filter(|(name, _)| id != ROOT || *name != STORE_DIR);
            rest.extend(entries.map(|(name, &child)| (join(&path, name), child)));
            found.push((path, inode.born, inode.object.clone()));
        }
        found
    }

    /// The files that have been made or written since the last call.
    pub(crate) fn take_written(&self) -> BTreeSet<Birth> {
        std::mem::take(&mut self.lock().written)
    }

    /// Whether any life so far has emptied the file to make room.
    pub(crate) fn has_emptied(&self, file: Birth) -> bool {
        self.lock().image.emptied.contains(&file)
    }

    /// The names in the directory at `path`, if there is one.
    pub fn list(&self, path: &str) -> Vec<String> {
        let tree = &self.lock().image.tree;
        tree.resolve(path).into_iter().flat_map(|dir| tree.inode(dir).entries.keys().cloned()).collect()
    }

    pub(crate) fn outline(&self, path: &str) -> String {
        let tree = &self.lock().image.tree;
        tree.resolve(path).map(|id| tree.outline(id)).unwrap_or_default()
    }

    pub(crate) fn ino(&self, path: &str) -> Option<u64> {
        let tree = &self.lock().image.tree;
        tree.resolve(path).map(|id| tree.inode(id).object.ino)
    }

    /// Fails every later call, so that dropping a store costs nothing.
    pub(crate) fn switch_off(&self) {
        self.lock().is_off = true;
    }

    pub(crate) fn keep_history(&self) {
        self.lock().image.history = Some(Vec::new());
    }

    /// Takes on the history of a machine that has come from this one.
    pub(crate) fn adopt_history(&self, later: &Machine) {
        self.lock().image.history = later.lock().image.history.clone();
    }

    pub(crate) fn note(&self, line: impl FnOnce() -> String) {
        if self.lock().image.history.is_some() {
            let line = line();
            self.lock().note(|| line);
        }
    }

    pub(crate) fn history(&self) -> String {
        self.lock().image.history.as_ref().map(|lines| lines.join("\n")).unwrap_or_default()
    }
}
