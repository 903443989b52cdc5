//! Opening a store.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use undo_disk::{Disk, Linux};
use undo_format::image::holds_file_bytes;
use undo_home::{Home, Marker, Placement, Reach, SpaceReserve, Watch, explain_denial, find_root, is_unfinished, owner};
use undo_recovery::Mode;
use undo_tree::namespace::files::Files;
use undo_txn::{Config, Engine, ResourceManager};
use undo_wal::storage::{Backend, Storage};

use crate::archive::directory::Directory;
use crate::{Error, Result, Store};

/// The segment size of an idle store outside its tree. It is small because a user has such a store for every directory
/// that they have worked in.
const SMALL_SEGMENT: u32 = 256 << 10;

/// How often opening looks for a store that other processes keep detaching or removing, before it gives up.
const MAX_SEARCHES: usize = 64;

/// How to open a [`Store`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    config: Config,
    workers: usize,
    drain_on_close: bool,
    recovery: Mode,
    backend: Backend,
    placement: Placement,
    log_ahead_after: Option<usize>,
    log_contents_ahead: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            config: Config::default(),
            workers: 2,
            drain_on_close: true,
            recovery: Mode::Deferred,
            backend: Backend::Auto,
            placement: Placement::InTree,
            log_ahead_after: Some(4),
            log_contents_ahead: false,
        }
    }
}

impl Options {
    /// How many threads revert and clean up in the background. Default 2.
    pub fn workers(self, workers: usize) -> Self {
        Options { workers, ..self }
    }

    /// Whether [`Store::close`], and dropping the last handle, first [drain](Store::drain). Default true.
    ///
    /// Without it, closing does not wait for undo. Other programs then see rolled-back changes until the next opening
    /// has reverted them.
    pub fn drain_on_close(self, drain_on_close: bool) -> Self {
        Options { drain_on_close, ..self }
    }

    /// Whether what a crash caught is undone after opening, which is the default, or before.
    pub fn recovery(self, recovery: Mode) -> Self {
        Options { recovery, ..self }
    }

    /// Whether io_uring is used, for the log and to sync a commit's files side by side.
    pub fn backend(self, backend: Backend) -> Self {
        Options { backend, ..self }
    }

    /// Puts a new store in `dir`, and not in the root's `.undo`. A root that has a store keeps it where it is.
    ///
    /// `dir` must be missing or empty, on the root's mount, in its encryption policy and quota project, and beneath no
    /// root. The root must take an xattr.
    pub fn store_in(self, dir: impl Into<PathBuf>) -> Self {
        Options { placement: Placement::At(dir.into()), ..self }
    }

    /// Puts a new store under `$XDG_STATE_HOME/undo/`, if the process owns the root and [`Options::store_in`] would
    /// work there. Otherwise it goes in the root's `.undo`, as it does by default.
    pub fn store_in_state_home(self) -> Self {
        Options { placement: Placement::StateHome, ..self }
    }

    /// A transaction with this many bytes of undo or more is reverted in the background. Default 65536.
    pub fn instant_abort_threshold(mut self, bytes: u64) -> Self {
        self.config.instant_abort_threshold = bytes;
        self
    }

    /// How long a change waits for other transactions. Default 10 s.
    pub fn lock_timeout(mut self, timeout: Duration) -> Self {
        self.config.lock_timeout = timeout;
        self
    }

    /// The most undo that one transaction may log. Default: no limit.
    pub fn max_undo_bytes(mut self, bytes: Option<u64>) -> Self {
        self.config.max_undo_bytes = bytes;
        self
    }

    /// After so many single changes a transaction logs ahead: it logs what the directories near its work hold, and its
    /// changes there then wait for no flush. Default 4. With `None` each change waits.
    ///
    /// After a power cut, undo cannot tell such changes from those that other programs have made there within a few
    /// seconds. It takes back both, and keeps them among the [rescued](Store::rescued) files.
    pub fn log_ahead_after(self, changes: Option<usize>) -> Self {
        Options { log_ahead_after: changes, ..self }
    }

    /// Whether to log ahead the bytes of small files too, so that writes in place wait for no flush. Default false.
    ///
    /// That opens and closes files which the transaction never touches, and a close releases this process's POSIX locks
    /// on its file. So set it only in a program that holds none beneath the root. SQLite takes such locks.
    pub fn log_contents_ahead(self, log_contents_ahead: bool) -> Self {
        Options { log_contents_ahead, ..self }
    }

    /// For tests: replaces all the engine's settings.
    #[doc(hidden)]
    pub fn config(self, config: Config) -> Self {
        Options { config, ..self }
    }

    /// Opens and recovers the store of `root`, making the directory and the store if need be.
    ///
    /// Fails with [`crate::ErrorKind::Busy`] while it is open elsewhere.
    pub fn open(&self, root: impl AsRef<Path>) -> Result<Store> {
        let root = root.as_ref();
        let open = || {
            let absolute = std::path::absolute(root)?;
            let made = make_root(&absolute)?;
            self.open_real(root).inspect_err(|_| {
                // `remove_dir` takes only empty directories, so the clean-up stops at one that holds a store or
                // anything else.
                let _kept = absolute.ancestors().take(made).try_for_each(std::fs::remove_dir);
            })
        };
        open().map_err(|error| {
            error.is(Errno::ACCESS).then(|| explain_denial(root)).flatten().map_or(error, Error::from).at(root)
        })
    }

    fn open_real(&self, root: &Path) -> Result<Store> {
        let disk = Arc::new(Linux::open(root, self.backend)?);
        let (mut home, log) = self.find_and_lock(&disk)?;
        if matches!(home.check(&*log)?, Marker::Foreign | Marker::Vacant) {
            home.probe(&*log)?;
        }
        if disk.uid() == 0 {
            owner::take_over(&home, &*disk, &log)?;
        }
        home.reach = Reach::of(disk.path(), &home.path(disk.path()))?;
        home.watch = Some(log.clone());
        self.recover(disk, home, log)
    }

    /// Finds the store and locks its log. Until the log is locked, another process may detach or remove the store, and
    /// the search then starts again.
    fn find_and_lock(&self, disk: &Linux) -> Result<(Home, Arc<Watch>)> {
        let attempt = || {
            let home = Home::find(disk, &self.placement)?;
            owner::admit(&home, disk.uid())?;
            let log = Watch::open(disk.path(), &home, self.backend).map_err(busy_if_locked)?;
            Ok((home, Arc::new(log)))
        };
        let has_left = |error: &Error| error.is(Errno::NOENT) || matches!(error, Error::Missing(_));
        let mut attempts = std::iter::repeat_with(attempt).take(MAX_SEARCHES - 1);
        attempts.find(|outcome| !outcome.as_ref().is_err_and(has_left)).unwrap_or_else(attempt)
    }

    /// For tests: opens a store on any disk. `open_log` must also lock the store.
    #[doc(hidden)]
    pub fn open_on(
        &self,
        disk: Arc<dyn Disk>,
        open_log: impl FnOnce() -> io::Result<Arc<dyn Storage>>,
    ) -> Result<Store> {
        let home = Home::open(&*disk)?;
        self.recover(disk, home, open_log().map_err(busy_if_locked)?)
    }

    fn recover(&self, disk: Arc<dyn Disk>, home: Home, log: Arc<dyn Storage>) -> Result<Store> {
        let marker = home.check(&*log)?;
        if marker == Marker::Vacant {
            home.discard_log(&*disk, &*log)?;
        }
        let mut config = self.config.clone();
        // A failed write of the log can lose records as a power cut does.
        let has_failed = undo_disk::unless(Errno::NOENT, log.open(undo_wal::FAILED))?.is_some();
        (config.must_erase, config.boot) = (holds_file_bytes, disk.boot().filter(|_| !has_failed));
        if home.outside.is_some() {
            config.least_segment_size = Some(SMALL_SEGMENT.min(config.segment_size));
        }
        // The reserve is a segment and a half: room for a new segment, and for some restores.
        let [size, idle_size] =
            [None, config.least_segment_size].map(|size| u64::from(size.unwrap_or(config.segment_size)) * 3 / 2);
        let reserve = SpaceReserve::new(log.clone(), size, idle_size);
        let inspect = |engine: &Engine<Files>| {
            update_marker(engine, marker)?;
            engine.resource().home.watch.as_ref().map_or(Ok(()), |watch| watch.arm())?;
            engine.redo_promised()?;
            crate::reconcile::settle_covers(engine)?;
            if has_failed {
                engine.read(|view| view.flush_log())?;
                log.remove(undo_wal::FAILED)?;
            }
            Ok(())
        };
        let archive = Box::new(Directory::open(&home, &*disk)?);
        let mut files = Files::new(disk, home, archive, reserve, self.config.revert_slice)?;
        (files.log_ahead_after, files.logs_contents_ahead) = (self.log_ahead_after, self.log_contents_ahead);
        let engine = undo_recovery::recover(log.clone(), files, config, self.recovery, inspect)?;
        Store::start(engine, self.workers, self.drain_on_close)
    }
}

fn busy_if_locked(error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::WouldBlock { Error::Busy } else { error.into() }
}

/// Makes the marker durably this tree's and this format's, before anything new is logged.
fn update_marker(engine: &Engine<Files>, marker: Marker) -> Result<()> {
    let files @ Files { home, disk, .. } = engine.resource();
    if marker == Marker::Current {
        return Ok(home.finish_marker(&**disk)?);
    }
    let is_unfinished_copy = marker != Marker::Outdated && engine.status().transactions.iter().any(is_unfinished);
    let take = || home.take_tree(&**disk, is_unfinished_copy).map_err(Error::from);
    // An outdated store may have undo to finish on a full disk, so room is made for the marker if need be.
    take().or_else(|error| if files.make_room(&error) { take() } else { Err(error) })
}

/// Durably makes `root` if it is missing. Refuses a new root within another. Counts the directories made.
fn make_root(root: &Path) -> Result<usize> {
    let missing = root.ancestors().take_while(|dir| !dir.exists()).count();
    let existing = root.ancestors().nth(missing).unwrap_or(root).canonicalize()?;
    if let Some(outer) = find_root(&existing).filter(|nearest| missing > 0 || *nearest != existing) {
        return Err(Error::Refused(format!(
            "it lies within the root {outer:?}, and no root is made within another; if that one is a mistake, and idle, run `undo-bin detach` there"
        )));
    }
    if missing > 0 {
        std::fs::create_dir_all(root)?;
        root.ancestors().take(missing + 1).try_for_each(|dir| std::fs::File::open(dir)?.sync_all())?;
    }
    Ok(missing)
}
