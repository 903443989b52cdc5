use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::{self, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use undo_fs::external::CommandLock;

use crate::serve::Server;
use crate::supervise::{Policy, supervise};
use crate::write_behind::WriteBehind;
use crate::{Error, Transaction, filter, sys};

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

    /// Whether to kill the processes that a successful command leaves running. The default is to wait for them.
    pub fn kill_leftovers(mut self, kills: bool) -> Command {
        self.policy.kills_leftovers = kills;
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
    pub fn status(self, txn: &mut dyn Transaction) -> Result<ExitStatus, Error> {
        txn.heartbeat().map_err(Error::Transaction)?;
        // The keeper holds it too. It is dropped last, when no process is left and before the caller can roll back.
        let lock = CommandLock::hold(txn.root(), txn.xid()).map_err(Error::Supervisor)?;
        let connection = txn.connection().map(|fd| fd.as_raw_fd());
        let write_behind = WriteBehind::new(txn.root()).map_err(Error::Supervisor)?;
        let server = Server::new(txn).map_err(Error::Supervisor)?;
        let mut held = server.root().locks().map_err(Error::Supervisor)?;
        held.extend(connection.into_iter().chain([lock.as_fd().as_raw_fd()]));
        let (keeper, listener) = sys::spawn(self.inner, filter::program(), held)?;
        supervise(server, write_behind, &keeper, &listener, &self.policy)
    }
}
