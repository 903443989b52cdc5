//! Setting a recording up.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use undo_journal::Spool;
use undo_trap::exclusions::Exclusions;
use undo_trap::sys::channel;

use crate::{front, recorder, sys};

/// The environment variable in which a recorded command finds its root.
pub const VARIABLE: &str = "UNDO_RECORDING";

/// Why a command was not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program could not be started.
    #[error("cannot run {program:?}: {cause}")]
    #[allow(missing_docs, reason = "the variant explains them")]
    Exec { program: OsString, cause: io::Error },
    /// Linux allows a process only one seccomp listener.
    #[error(
        "the command was not run, since its system calls are intercepted already, as under `undo-bin run` or in some containers"
    )]
    OtherListener,
    /// Nothing could be recorded.
    #[error("the command was not run, since it cannot be recorded: {0}")]
    Unrecordable(#[from] io::Error),
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Error {
        Error::Unrecordable(errno.into())
    }
}

/// A recording that has yet to begin.
pub struct Recording {
    pub(crate) root: PathBuf,
    pub(crate) label: String,
    pub(crate) excluded: Vec<String>,
    pub(crate) upkeep: Box<dyn Fn() + Send + Sync>,
    is_first: bool,
}

impl Recording {
    /// A recording of `root`, which must have a store. Its entries have `label` until the first mark.
    pub fn new(root: impl AsRef<Path>, label: &str) -> Result<Recording, Error> {
        let spool = Spool::make(root.as_ref())?;
        let (root, is_first) = (spool.root().into(), spool.is_new());
        Ok(Recording { root, label: label.into(), excluded: Vec::new(), upkeep: Box::new(|| {}), is_first })
    }

    /// Whether nothing has been recorded on this root before.
    pub fn is_first(&self) -> bool {
        self.is_first
    }

    /// Adds a line, in the syntax of `.gitignore`, to those of the root's `.undoignore`. What they match is not recorded.
    pub fn exclude(mut self, pattern: impl Into<String>) -> Recording {
        self.excluded.push(pattern.into());
        self
    }

    /// Has the recorder call `upkeep` now and then, on a thread of its own, while many or old stretches wait to become
    /// entries. It should open the store if that is free, and call [`undo_history::History::expire`].
    pub fn with_upkeep(self, upkeep: impl Fn() + Send + Sync + 'static) -> Recording {
        Recording { upkeep: Box::new(upkeep), ..self }
    }

    /// Runs `command`, and returns when it has ended and its last entry is durable. Processes that it leaves go on,
    /// unrecorded.
    ///
    /// This process stands in for the command: it passes signals on, stops when the command does, and gives it all
    /// descriptors that a program inherits, but for standard error. It forks, so call it before starting any thread.
    pub fn run(self, mut command: Command) -> Result<ExitStatus, Error> {
        let exclusions = Exclusions::load(&self.root, &self.excluded)?;
        command.env(VARIABLE, &self.root);
        let ((socket, theirs), last_call) = (channel::pair()?, sys::shared_number()?);
        // If the recorder is killed, the command becomes a child of this process.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let inherited = sys::block_signals()?;
        let Some(recorder) = sys::fork()? else {
            drop(socket);
            recorder::main(
                self,
                exclusions,
                command,
                recorder::Heritage { front: theirs.as_fd(), inherited, last_call },
            );
        };
        drop(theirs);
        let status = front::stand_in(&socket, recorder, command.get_program(), last_call);
        inherited.restore()?;
        status
    }
}
