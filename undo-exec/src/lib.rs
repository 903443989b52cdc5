//! Runs an unmodified command inside a transaction, so that all it changes beneath the root is kept or undone as one.
//!
//! ```
//! # let root = tempfile::tempdir()?;
//! let config = root.path().join("app.conf");
//! std::fs::write(&config, "port = 80\n")?;
//!
//! let store = undo_fs::Store::open(&root)?;
//! store.drain()?; // The command reads the directory directly.
//! let mut txn = store.begin();
//! let status = undo_exec::Command::new("sh")
//!     .args(["-c", "sed -i s/80/8080/ app.conf && exit 1"])
//!     .current_dir(&root)
//!     .status(&mut txn)?;
//! if status.success() {
//!     txn.commit()?;
//! } else {
//!     txn.rollback_and_wait()?;
//! }
//! assert_eq!(std::fs::read_to_string(&config)?, "port = 80\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A seccomp filter stops the calls that change files. The calling thread supervises: it has each change logged, and
//! then makes or allows it. Writes are stopped only on the descriptors of older files, until those are saved.
//! That needs Linux 5.10 on x86-64 or AArch64,
//! and no privilege, mount or namespace.
//!
//! It is not a sandbox. Changes outside the root pass through, and are not undone.

mod affinity;
mod answer;
mod command;
mod disposal;
mod edge;
mod ending;
mod error;
mod filter;
mod landlock;
mod notice;
mod outcome;
mod policy;
mod repeats;
mod serve;
mod supervise;
mod sys;
mod terminal;
mod watched;
mod write_behind;

use undo_trap::{
    builds, call, caller, credentials, exclusions, in_flight, mounts, moves, processes, resolve, root, stat, table,
};

pub use command::Command;
#[doc(hidden)]
pub use command::Standby;
pub use edge::{OutsideChange, OutsideChanges};
pub use error::Error;
#[doc(hidden)]
pub use filter::program as filter_program;
pub use notice::Notice;
pub use outcome::Outcome;
pub use policy::{Leftovers, Outside};
pub use processes::{Process, is_stopped};
pub use root::is_supervised;
