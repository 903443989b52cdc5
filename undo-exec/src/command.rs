use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{self, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;
use undo_fs::external::{CommandLock, External};

use crate::edge::Surroundings;
use crate::notice::Audience;
use crate::outcome::Paused;
use crate::policy::Policy;
use crate::serve::Server;
use crate::supervise::{End, supervise};
use crate::sys::Forked;
use crate::write_behind::WriteBehind;
use crate::{Error, Leftovers, Notice, Outcome, Outside, filter};

/// A program to run in a transaction. Its settings and their defaults are those of [`std::process::Command`].
#[derive(Debug)]
#[must_use = "it does nothing until `status` is called"]
pub struct Command {
    inner: process::Command,
    policy: Policy,
}

/// For the settings that have no method here. Nobody reads or writes a [`Stdio::piped`]: use [`std::io::pipe`].
impl From<process::Command> for Command {
    fn from(inner: process::Command) -> Command {
        Command { inner, policy: Policy::default() }
    }
}

impl Command {
    /// Runs `program`, which is looked up in `PATH` unless it holds a slash.
    pub fn new(program: impl AsRef<OsStr>) -> Command {
        process::Command::new(program).into()
    }

    /// Adds an argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Command {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        self.inner.args(args);
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Command {
        self.inner.env(name, value);
        self
    }

    /// Sets the working directory. The default is this process's, not the root.
    pub fn current_dir(mut self, dir: impl AsRef<Path>) -> Command {
        self.inner.current_dir(dir);
        self
    }

    /// Sets the standard output. Like every inherited descriptor, it is outside the transaction.
    pub fn stdout(mut self, to: impl Into<Stdio>) -> Command {
        self.inner.stdout(to);
        self
    }

    /// Sets the standard error.
    pub fn stderr(mut self, to: impl Into<Stdio>) -> Command {
        self.inner.stderr(to);
        self
    }

    /// What becomes of the processes that a successful command leaves running. Only [`Command::run`] can release them;
    /// [`Command::status`] kills them instead.
    pub fn leftovers(mut self, leftovers: Leftovers) -> Command {
        self.policy.leftovers = leftovers;
        self
    }

    /// Which changes outside the root to refuse. The default is none.
    pub fn outside(mut self, outside: Outside) -> Command {
        self.policy.outside = outside;
        self
    }

    /// Whether changes in the temporary directory are refused too, except to what the command has made there. It has no
    /// effect with [`Outside::Allow`].
    pub fn protect_temporary_files(mut self, protects: bool) -> Command {
        self.policy.protects_temporary_files = protects;
        self
    }

    /// Adds a line, in the syntax of `.gitignore`, to those of the root's `.undoignore`. Changes to what they match
    /// pass through, and are not undone.
    pub fn exclude(mut self, pattern: impl Into<String>) -> Command {
        self.policy.excluded.push(pattern.into());
        self
    }

    /// Whether a rollback gives all files their old mtimes. By default, if the command also changes excluded paths or
    /// [paths outside the root](Outcome::outside), a file of up to 4 MiB whose bytes the rollback changes gets the
    /// present time. A build whose output stays then notices that its source has changed.
    pub fn keep_mtimes(mut self, keeps: bool) -> Command {
        self.policy.keeps_mtimes = keeps;
        self
    }

    /// Has `hear` called, on any thread, with what a user should know while the command runs. The default is to log it.
    pub fn on_notice(mut self, hear: impl Fn(&Notice) + Send + Sync + 'static) -> Command {
        self.policy.audience = Audience(Some(Arc::new(hear)));
        self
    }

    /// For a process that stands in for the command as a shell's job. Its handlers of SIGINT and SIGQUIT should put the
    /// signal's number in `keyboard`, and not in the flag of [`Command::stop_on`].
    ///
    /// If the command outlives such a signal by three seconds, and has had the terminal in non-canonical mode
    /// meanwhile, the signal was its own business, and `keyboard` is cleared. Otherwise the signal is copied to the
    /// other flag, and stops the run.
    ///
    /// And if the command is suspended while there is a terminal, this process suspends itself too.
    pub fn as_job(mut self, keyboard: Arc<AtomicUsize>) -> Command {
        self.policy.keyboard = Some(keyboard);
        self
    }

    /// Stops the command once `signal` holds a signal's number, as a signal handler or another thread may arrange.
    ///
    /// The command gets that signal, and is killed if it has not ended three seconds later. Its status is then never
    /// success. To end a wait for a lock or the saving of a large file too, give the same flag to
    /// [`undo_fs::Transaction::cancel_when`].
    pub fn stop_on(mut self, signal: Arc<AtomicUsize>) -> Command {
        self.policy.stop = signal;
        self
    }

    /// Runs the command in `txn`, which the caller then commits or rolls back. Drain the store first.
    ///
    /// It returns, with an error too, only when the command and all its descendants are gone. Those that a failed
    /// command leaves are killed. If this process dies they are all killed, and the transaction ends after that.
    ///
    /// A call that waits too long for a lock fails with `EBUSY`. The command goes on, and this returns an error at its end.
    pub fn status(self, txn: &mut dyn External) -> Result<ExitStatus, Error> {
        let outcome = self.run(txn)?;
        let status = outcome.verdict();
        outcome.lock_timeout.map_or(Ok(status), |cause| Err(Error::Transaction(io::Error::other(cause))))
    }

    /// Like [`Command::status`], but tells more, and can leave processes to be released.
    pub fn run(self, txn: &mut dyn External) -> Result<Outcome, Error> {
        self.stand_by()?.run(txn)
    }

    /// Begins to make the command's processes on another thread, so that the caller can open the store meanwhile. The
    /// program is not started yet. Until it is, a process that the caller spawns may have to wait for it.
    #[doc(hidden)]
    pub fn stand_by(self) -> Result<Standby, Error> {
        let (around, policy) = (Surroundings::of(&self.inner), self.policy);
        Ok(Standby { forked: Forked::new(self.inner, filter::program).map_err(Error::Supervisor)?, around, policy })
    }
}

/// A command whose processes are ready. If it is dropped, its program is never started.
#[derive(Debug)]
#[must_use = "it does nothing until `run` is called"]
pub struct Standby {
    forked: Forked,
    around: Surroundings,
    policy: Policy,
}

impl Standby {
    /// See [`Command::run`].
    pub fn run(self, txn: &mut dyn External) -> Result<Outcome, Error> {
        let Standby { forked, around, policy } = self;
        txn.heartbeat().map_err(Error::Transaction)?;
        // The keeper holds this lock too. It is dropped last, when no process is left and before the caller can roll
        // back.
        let lock = CommandLock::hold(txn.root(), txn.xid()).map_err(Error::Supervisor)?;
        let write_behind = WriteBehind::new(txn.root()).map_err(Error::Supervisor)?;
        let mut server = Server::new(txn, &policy, around)?;
        let mut spawned = forked.start(server.connection().into_iter().chain([lock.as_fd()]))?;
        if policy.leftovers == Leftovers::Release {
            spawned.listener.allow_pause().map_err(Error::supervisor)?;
        }
        server.leave_alone(std::mem::take(&mut spawned.outputs));
        policy.audience.tell(Notice::Started);

        let server = Mutex::new(server);
        let End { status, is_paused } = supervise(&server, write_behind, &spawned, &policy)?;
        let mut server = server.into_inner();
        // A stop may have cancelled the transaction, so an error is then ignored: the rollback uses the earlier choice
        // of mtimes.
        server.settle_mtimes().or_else(|error| policy.requested_stop().map(drop).ok_or(error))?;
        let (stopped_by, lock_timeout) = (policy.requested_stop(), server.timeout().get().cloned());
        let paused = Paused { spawned, _lock: lock };
        let paused = (is_paused && stopped_by.is_none() && lock_timeout.is_none()).then_some(paused);
        Ok(Outcome { status, stopped_by, lock_timeout, crossings: server.into_crossings(), paused })
    }
}
