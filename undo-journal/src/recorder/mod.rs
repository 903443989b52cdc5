//! The writer of one recording's stretches.

mod carry;
mod names;
mod open;
mod save;
mod seal;
mod strays;

use std::io::{self, Result};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lru::LruCache;
use rustix::fs::{Mode, OFlags};
use undo_disk::{Id, Identity, Obj, RenameFlag, Syncer, Unsynced};
use undo_state::Timestamp;

use crate::Spool;
use crate::control::Recordings;
use crate::finder::MAX_HANDLES;
use crate::journal::Note;
use crate::spool::nanoseconds;
use crate::stretch::Tracked;
use open::{Key, Open};
pub(crate) use seal::seal_abandoned;
use strays::Stray;

/// A stretch is cut once it has this many names and objects, since they are kept in memory.
const MAX_KEYS: usize = 500_000;

/// A name beneath the root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// Its path from the root, with no symlink on the way.
    pub path: PathBuf,
    /// Its directory, if that is known. It saves a walk.
    pub dir: Option<Identity>,
}

/// What a call may be about to do. It may also fail, and do nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Change {
    /// Put a new object at a free name. It `is_built` if the caller is part of a build.
    Make { at: Target, is_built: bool, appends: bool },
    /// Give a file a further name. It has no `from` if it lies outside, or has no name.
    Link { from: Option<Target>, to: Target, arrival: Option<Arrival> },
    /// Move an object. An end that lies outside is `None`.
    Rename { from: Option<Target>, to: Option<Target>, is_exchange: bool, arrival: Option<Arrival> },
    /// Remove a name.
    Remove(Target),
    /// Change a file's bytes, now or through a descriptor.
    Write { file: Target, is_built: bool, appends: bool },
    /// Change an object's attributes. It `shuts` a directory if its owner can then no longer look into it.
    Alter { object: Target, sets_mtime: bool, shuts: bool },
    /// The same for an object that the stretch [holds](Recorder::holds), through a descriptor or a name outside.
    AlterRemoved { object: Identity, sets_mtime: bool },
}

/// An object that a call brings in from where changes are not recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// Which it is.
    pub object: Identity,
    /// Whether the command has made it there, in this stretch.
    pub is_own: bool,
}

impl Change {
    /// The names that it is about.
    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        match self {
            Change::Make { at, .. } | Change::Remove(at) => [Some(at), None],
            Change::Write { file: at, .. } | Change::Alter { object: at, .. } => [Some(at), None],
            Change::Link { from, to, .. } => [Some(to), from.as_ref()],
            Change::Rename { from, to, .. } => [from.as_ref(), to.as_ref()],
            Change::AlterRemoved { .. } => [None, None],
        }
        .into_iter()
        .flatten()
    }
}

/// Why a change is not ready to be made.
#[derive(Debug)]
pub enum Unsaved {
    /// The stretch cannot take it, as when another program has changed the same thing. Cut, and try again.
    NeedsCut,
    /// What it displaces cannot be saved.
    Failed(io::Error),
}

impl From<io::Error> for Unsaved {
    fn from(error: io::Error) -> Unsaved {
        Unsaved::Failed(error)
    }
}

impl std::fmt::Display for Unsaved {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Unsaved::Failed(error) = self { error.fmt(f) } else { f.write_str("another program keeps changing it") }
    }
}

impl std::error::Error for Unsaved {}

/// How to end a stretch.
pub struct Cut<'a> {
    /// For the entry of the stretch that ends.
    pub epilogue: Vec<u8>,
    /// For that of the next. `None` ends the recording.
    pub next_tag: Option<Vec<u8>>,
    /// Whether the command has the file with this inode number open. It is asked where the kernel does not say.
    pub is_open: &'a dyn Fn(u64) -> bool,
}

/// What has come of a cut.
#[derive(Debug)]
pub struct Ended {
    /// Whether the stretch has changed anything.
    pub leaves_entry: bool,
    /// The files that are still open for writing, and could not be saved for the next.
    pub unsaved: Vec<PathBuf>,
    /// The directories that have come into the tree whole. It knows nothing of the files that are open beneath them.
    pub arrived: Vec<PathBuf>,
}

/// One recording. Its caller serves the command's calls one at a time, and lets none be under way at a cut.
pub struct Recorder {
    spool: Spool,
    syncer: Arc<Syncer>,
    token: u64,
    /// It bears the lock which shows that the recording lives.
    _lock: OwnedFd,
    /// The present stretch, once it has noted anything, and its tag.
    open: Option<Open>,
    tag: Vec<u8>,
    /// The next stretch's directory. It is made ahead, so that no call waits for it to be [anchored](undo_disk::Node::anchor).
    spare: Option<Obj>,
    stretches: u64,
    last_end: u64,
    /// The last few directories, all of which the present stretch has noted.
    dirs: LruCache<PathBuf, Obj>,
    /// What the stretches that have ended have left unsynced.
    unsynced: Unsynced,
    strays: Vec<Stray>,
}

impl From<Unsaved> for io::Error {
    fn from(unsaved: Unsaved) -> io::Error {
        if let Unsaved::Failed(error) = unsaved { error } else { io::Error::other(unsaved) }
    }
}

impl Recorder {
    /// Begins a recording, whose first entry is to have `tag`.
    pub fn start(spool: Spool, tag: Vec<u8>) -> Result<Recorder> {
        let token = (nanoseconds(SystemTime::now().into()) ^ u64::from(std::process::id()) << 40) >> 2;
        let dir = spool.dir.node.descriptor().ok_or(io::ErrorKind::Unsupported)?;
        let lock = rustix::fs::openat(dir, c".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        undo_disk::lock_byte(&lock, token)?;
        let (syncer, dirs) = (Arc::new(Syncer::new(spool.disk.clone())), LruCache::new(MAX_HANDLES));
        let (open, spare, stretches, last_end, unsynced, strays) = Default::default();
        let mut recorder = Recorder {
            spool,
            syncer,
            token,
            _lock: lock,
            open,
            tag,
            spare,
            stretches,
            last_end,
            dirs,
            unsynced,
            strays,
        };
        let spare = recorder.next_dir()?;
        recorder.spare.insert(spare).node.anchor()?;
        Ok(recorder)
    }

    /// Where its stretches go.
    pub fn spool(&self) -> &Spool {
        &self.spool
    }

    /// Makes the socket on which others [reach](crate::control) it.
    pub fn listen(&self) -> Result<UnixListener> {
        self.spool.listen(self.token)
    }

    /// Removes that socket.
    pub fn stop_listening(&self) -> Result<()> {
        self.spool.remove_socket(self.token)
    }

    /// The root's other recordings.
    pub fn others(&self, patience: Duration) -> Recordings {
        let mut others = Recordings::new(self.spool.clone(), patience);
        others.own = Some(self.token);
        others
    }

    /// The directory for the next stretch: the spare one, or else a new one.
    fn next_dir(&mut self) -> Result<Obj> {
        if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        self.stretches += 1;
        self.spool.dir.own_dir(format!("{}.{}.open", self.token, self.stretches).as_bytes())
    }

    fn begin(&mut self, tag: Vec<u8>) -> Result<Open> {
        let dir = self.next_dir()?;
        Open::create(&self.spool, &self.syncer, dir, tag)
    }

    /// Saves what `change` may displace. `thread` is about to make it.
    pub fn before(&mut self, change: &Change, thread: u32) -> std::result::Result<(), Unsaved> {
        let open = self.open.take().map_or_else(|| self.begin(self.tag.clone()), Ok)?;
        let open = self.open.insert(open);
        if open.stretch.slots.len() + open.stretch.objects.len() >= MAX_KEYS {
            return Err(Unsaved::NeedsCut);
        }
        open.last_call = SystemTime::now();
        let saved = save::Saving { open, dirs: &mut self.dirs, thread }.before(change);
        open.write()?;
        saved
    }

    /// Call it at each of the command's calls. It learns what the earlier ones have made, and `thread`'s last is over.
    pub fn catch_up(&mut self, thread: u32) -> Result<()> {
        self.open.as_mut().map_or(Ok(()), |open| open.adopt(|waiting| waiting.thread == thread))
    }

    /// Whether any change to this object needs nothing saved: the stretch has made it, and is still at work on it.
    pub fn is_free(&mut self, object: Identity) -> bool {
        self.open.as_mut().is_some_and(|open| open.prolong_if_made(Id::new(object.ino, object.born)))
    }

    /// Whether the stretch has made this object.
    pub fn has_made(&self, object: Identity) -> bool {
        self.tracked(object).is_some_and(Tracked::is_made)
    }

    /// Whether the stretch has kept a link to this object, for a name that was about to go.
    pub fn holds(&self, object: Identity) -> bool {
        self.tracked(object).is_some_and(|it| it.shelved > 0)
    }

    fn tracked(&self, object: Identity) -> Option<&Tracked> {
        self.open.as_ref()?.stretch.objects.get(&Id::new(object.ino, object.born))
    }

    /// Whether the stretch counts on some file being only appended to.
    pub fn trusts_appends(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.has_appenders)
    }

    /// Whether the stretch counts on that of this file.
    pub fn trusts_appends_to(&self, file: Identity) -> bool {
        self.tracked(file).is_some_and(|file| file.appends == Some(true))
    }

    /// Whether the stretch has changed `path`, or something that it depends on. No call on that name may be under way.
    pub fn has_changed(&mut self, path: &std::path::Path) -> Result<bool> {
        self.open.as_mut().map_or(Ok(false), |open| open.has_changed(path))
    }

    /// Lets half a second pass. What no call has touched for a whole such tick is then due to be sealed. A new
    /// `epilogue` is noted, in case the recording dies.
    pub fn tick(&mut self, epilogue: Option<Vec<u8>>) -> Result<()> {
        // A handle of a removed directory would hold up its watchers' events.
        self.dirs.clear();
        self.open.as_mut().map_or(Ok(()), |open| open.tick(epilogue))?;
        self.spare = Some(self.next_dir()?);
        Ok(())
    }

    /// Seals a little of what is due. Returns whether more is.
    pub fn seal_some(&mut self) -> Result<bool> {
        self.open.as_mut().map_or(Ok(false), Open::seal_some)
    }

    /// A job that makes all that has been noted durable. It may run on another thread while the recording goes on.
    pub fn sync_job(&mut self) -> impl FnOnce() -> Result<()> + use<> {
        let (syncer, mut unsynced) = (self.syncer.clone(), std::mem::take(&mut self.unsynced));
        self.open.iter_mut().for_each(|open| unsynced.absorb(std::mem::take(&mut open.unsynced)));
        // Whatever is unsynced began with a stretch, which has noted the spool's directories.
        let spool = (!unsynced.is_empty()).then(|| self.spool.clone());
        self.spool.made_in.retain(|_| spool.is_none());
        let spare = self.spare.clone();
        move || {
            syncer.sync(unsynced)?;
            spool.as_ref().map_or(Ok(()), Spool::note_synced)?;
            spare.map_or(Ok(()), |dir| dir.node.anchor())
        }
    }

    /// Ends the stretch. After an error it goes on.
    pub fn cut(&mut self, Cut { epilogue, next_tag, is_open }: Cut) -> Result<Ended> {
        let (now, mut next, mut unsaved, mut carried) = (SystemTime::now(), None, Vec::new(), Vec::new());
        let (mut leaves_entry, mut arrived) = (false, Vec::new());
        self.dirs.clear();
        if let Some(mut open) = self.open.take() {
            let carry = |open: &mut Open, file: &Obj| {
                carried.push(file.id());
                let Some(tag) = &next_tag else { return open.seal(file, None) };
                let begun = next.take().map_or_else(|| self.begin(tag.clone()), Ok)?;
                if !carry::carry(open, next.insert(begun), file)? {
                    unsaved.push(file.trail.path());
                }
                Ok(())
            };
            let ended = open.seal_all(is_open, carry).and_then(|()| next.as_mut().map_or(Ok(()), Open::write));
            let ended = ended.and_then(|()| open.arrived_dirs()).map(|dirs| arrived = dirs);
            leaves_entry = !open.stretch.is_void();
            if let Err(error) = ended.and_then(|()| self.end(&mut open, epilogue, now.into())) {
                carried.into_iter().for_each(|file| open.touch(Key::Object(file)));
                self.open = Some(open);
                return Err(next.and_then(|mut next| next.delete().err()).unwrap_or(error));
            }
            self.strays.append(&mut open.strays);
            self.strays.iter_mut().for_each(|stray| stray.catch_up_with(&open.stretch));
        }
        self.open = next;
        if let Some(spare) = self.spare.take_if(|_| next_tag.is_none()) {
            self.spool.dir.node.remove_dir(&spare.trail.name)?;
        }
        self.tag = next_tag.unwrap_or_default();
        Ok(Ended { leaves_entry, unsaved, arrived })
    }

    fn end(&mut self, open: &mut Open, epilogue: Vec<u8>, time: Timestamp) -> Result<()> {
        // One that cannot be deleted here is left to the store, which can set it aside.
        if open.stretch.is_void() && open.stretch.moved_ctimes().next().is_none() && open.delete().is_ok() {
            return Ok(());
        }
        open.note_written();
        open.note(Note::Epilogue(epilogue));
        open.note(Note::Ended(time));
        open.write()?;
        // Entries are numbered by this time, so an idle recording's work must not come after what others have done since.
        // The clock may be set back, and one recording's entries must stay in order.
        self.last_end = nanoseconds(open.last_change().min(time)).max(self.last_end + 1);
        let (spool, name) = (&self.spool.dir.node, format!("{}.{}.ended", self.token, self.last_end));
        spool.rename(&open.dir.trail.name, &**spool, name.as_bytes(), RenameFlag::NoReplace)?;
        self.spool.touch(&self.syncer, &mut self.unsynced);
        self.unsynced.absorb(std::mem::take(&mut open.unsynced));
        // Many stretches can end between two syncs, and each would keep its descriptors open.
        self.unsynced.close_if_many();
        Ok(())
    }
}
