//! The committed state of a store as a read-only filesystem, so that any program gets constant-time rollback.
//!
//! ```no_run
//! let store = undo_fs::Store::open("/srv/site")?;
//! let _mount = undo_mount::Mount::new(store.nodes(), "/srv/public", &undo_mount::Options::default())?;
//!
//! let mut txn = store.begin();
//! txn.put("index.html", "<h1>New</h1>")?; // Readers of /srv/public still get the old page.
//! txn.commit()?; // From here on they get the new one.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Neither an open transaction nor its rollback changes the committed state, so the kernel may cache all that it is
//! told, and a warm read never reaches this process. The work lies in taking back what a commit has made untrue.
//!
//! | module | job |
//! |---|---|
//! | `serve`, `listings` | Answer the kernel's requests |
//! | `table` | Remember what the kernel has been told |
//! | `handles` | Get from the kernel's number for an object to the object |
//! | `invalidate`, `kernel` | Take back what has changed |
//! | `watch` | Learn of other programs' direct changes |
//! | `point`, `guard` | Mount and unmount, also after a crash |

mod error;
mod guard;
mod handles;
mod invalidate;
mod kernel;
mod listings;
mod point;
mod serve;
mod table;
mod watch;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use fuser::{MountOption, Session, SessionACL};
use parking_lot::Mutex;
use undo_fs::nodes::Nodes;

pub use error::{Error, Result};
use guard::Guard;
use kernel::Kernel;
pub use point::{clear_dead, is_mounted};
use table::Table;
use watch::Inotify;

/// Requests that wait for the disk overlap, so this is more than a small machine has cores.
const THREADS: usize = 4;

/// How to mount.
#[derive(Clone, Debug, Default)]
pub struct Options {
    allow_other: bool,
}

impl Options {
    /// Opens the mount to other users, as far as each file's own permissions allow. Without root, that needs
    /// `user_allow_other` in `/etc/fuse.conf`.
    #[must_use]
    pub fn allow_other(mut self, allow: bool) -> Options {
        self.allow_other = allow;
        self
    }
}

/// What the threads of one mount share.
#[derive(Debug)]
struct Shared {
    nodes: Nodes,
    /// This lock is never held across a read of the store or a call into the kernel's cache, which can wait for a
    /// request.
    table: Mutex<Table>,
    inotify: Arc<Inotify>,
    /// Set before the first request is answered.
    kernel: OnceLock<Kernel>,
}

/// A mounted filesystem. Dropping it unmounts, and files that are still open there fail from then on.
#[derive(Debug)]
pub struct Mount {
    dir: PathBuf,
    device: point::Device,
    inotify: Arc<Inotify>,
    shared: Option<Arc<Shared>>,
    guard: Option<Guard>,
    session: Option<JoinHandle<()>>,
    watcher: Option<JoinHandle<()>>,
}

impl Mount {
    /// Serves what `nodes` reads at `dir`, on threads of its own. It takes the place of a mount whose process has died.
    ///
    /// `dir` must exist, and lie neither beneath the root nor above it.
    pub fn new(nodes: Nodes, dir: impl AsRef<Path>, options: &Options) -> Result<Mount> {
        let dir = point::prepare(dir.as_ref(), nodes.store())?;
        let failed = |cause| Error::Failed { dir: dir.clone(), cause };
        let inotify = Arc::new(Inotify::new().map_err(failed)?);
        let table = Mutex::new(Table::new(nodes.root(), inotify.clone()));
        let shared = Arc::new(Shared { nodes, table, inotify: inotify.clone(), kernel: OnceLock::new() });

        let mut config = fuser::Config::default();
        config.mount_options = vec![
            MountOption::FSName(point::SOURCE.into()),
            MountOption::RO,
            MountOption::NoAtime,
            MountOption::DefaultPermissions,
        ];
        config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some(THREADS);
        let server = serve::Server::new(shared.clone()).map_err(failed)?;
        let session = Session::new(server, &dir, &config).map_err(failed)?;

        let device = point::device_of(&dir).map_err(failed)?;
        let guard = Guard::start(device).inspect_err(|error| {
            tracing::warn!(%error, "the mount has no guard: if this process is killed in a commit, readers can hang");
        });
        let guard = guard.ok();
        let abort = guard.as_ref().map(Guard::abort_file);
        let kernel = Kernel::new(session.as_fd(), session.notifier(), abort).map_err(failed)?;
        shared.kernel.get_or_init(|| kernel);
        shared.nodes.observe(Arc::downgrade(&shared) as _);

        let mut mount = Mount {
            dir: dir.clone(),
            device,
            inotify,
            shared: Some(shared.clone()),
            guard,
            session: None,
            watcher: None,
        };
        // The closure takes `shared` before anything can fail, since dropping `mount` waits for the other references to
        // go.
        let watch = move || watch::run(&shared);
        let serve = move || session.run().unwrap_or_else(|error| tracing::error!(%error, "the mount has failed"));
        mount.session = Some(thread::Builder::new().name("undo-mount".into()).spawn(serve).map_err(failed)?);
        mount.watcher = Some(thread::Builder::new().name("undo-watch".into()).spawn(watch).map_err(failed)?);
        Ok(mount)
    }

    /// Where it is mounted: an absolute path, with no symlink in it.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// False once somebody else has unmounted it, and the last file there is closed.
    pub fn is_serving(&self) -> bool {
        self.session.as_ref().is_some_and(|session| !session.is_finished())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.inotify.stop();
        let _has_logged = self.watcher.take().map(JoinHandle::join);
        if let Err(error) = point::unmount(&self.dir, self.device) {
            tracing::warn!(%error, dir = ?self.dir, "cannot unmount");
        }
        // Without a guard to end the connection, the session lasts until the last file is closed.
        if self.guard.take().is_some() {
            let _has_logged = self.session.take().map(JoinHandle::join);
            // One of the store's own threads may be passing on a notice, and must not be the one to close the store.
            while let Some(Err(shared)) = self.shared.take().map(Arc::try_unwrap) {
                self.shared = Some(shared);
                thread::sleep(std::time::Duration::from_millis(1));
            }
        }
    }
}
