//! Starting the command under its filter, as the child of a keeper.
//!
//! ```text
//! supervisor ── fork ──▶ keeper ── fork, filter, exec ──▶ command
//! ```

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use libc::sock_filter;
use parking_lot::Mutex;
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::process::Signal;

use super::channel::{self, Message};
use super::{Listener, check, install, keeper};
use crate::Error;
use crate::processes::has_ancestor_named;
use crate::stat::Stat;

/// The supervisor's handle on the keeper. Dropping it kills all descendants, and waits until they are gone.
#[derive(Debug)]
pub(crate) struct Keeper {
    /// The keeper's process, until it has been waited for.
    process: Mutex<Option<Child>>,
    pub(crate) pid: u32,
    socket: OwnedFd,
}

/// A command that has been started.
pub(crate) struct Spawned {
    pub(crate) keeper: Keeper,
    pub(crate) listener: Listener,
    pub(crate) pid: u32,
    /// The regular files that its standard output and error go to.
    pub(crate) outputs: Vec<Stat>,
}

impl Keeper {
    /// Sends `message`. A keeper that has ended is no error here, since [`Keeper::receive`] reports that.
    pub(crate) fn send(&self, message: Message) -> io::Result<()> {
        match channel::send(self.socket.as_fd(), message, None) {
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            sent => Ok(sent?),
        }
    }

    /// `None` once the keeper has ended.
    pub(crate) fn receive(&self) -> io::Result<Option<Message>> {
        Ok(channel::receive(self.socket.as_fd(), RecvFlags::empty())?.map(|received| received.0))
    }

    /// Hands the descendants and their `listener` to the keeper, and returns once that holds nothing of the store.
    pub(crate) fn release(self, listener: &Listener) -> io::Result<()> {
        match channel::send(self.socket.as_fd(), Message::Release, Some(listener.as_fd())) {
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(errno) => return Err(errno.into()),
        }
        while self.receive()?.is_some() {}
        if let Some(mut process) = self.process.lock().take() {
            // Without this thread, the keeper is a zombie from its end to that of this process.
            let _reaper = std::thread::Builder::new().name("undo-reaper".into()).spawn(move || process.wait());
        }
        Ok(())
    }

    /// Does what dropping the keeper does, when the result is dropped.
    pub(crate) fn dismiss_on_drop(&self) -> impl Drop {
        Dismissal(self)
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        drop(Dismissal(self));
    }
}

struct Dismissal<'a>(&'a Keeper);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        // The lock is held to the end, so that a second dismissal waits too.
        let mut slot = self.0.process.lock();
        let Some(mut process) = slot.take() else { return };
        let told = rustix::net::shutdown(&self.0.socket, rustix::net::Shutdown::Write).map_err(io::Error::from);
        match told.and_then(|()| process.wait()) {
            // Where SIGCHLD is ignored, a wait ends with `ECHILD`, which is no failure.
            Err(error) if error.raw_os_error() != Some(libc::ECHILD) => {
                tracing::warn!(%error, "cannot wait for the command's processes");
            }
            _ => {}
        }
    }
}

/// This process's descriptors, with their flags. It leaves out those opened with `O_PATH`,
/// which are most of a store's, and can neither write nor bear a lock.
pub(crate) fn open_files() -> io::Result<Vec<(RawFd, libc::c_int)>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let Some(fd) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        // SAFETY: it only reads flags, and fails if another thread has closed the descriptor.
        let flags = check(unsafe { libc::fcntl(fd, libc::F_GETFL) }).ok().map(|flags| flags as libc::c_int);
        files.extend(flags.filter(|flags| flags & libc::O_PATH == 0).map(|flags| (fd, flags)));
    }
    Ok(files)
}

/// The regular files among [`open_files`] that a command inherits for writing only, beyond its standard streams, as
/// after `3> trace`.
pub(crate) fn further_outputs(files: &[(RawFd, libc::c_int)]) -> Vec<Stat> {
    // SAFETY: it only reads flags, and fails if another thread has closed the descriptor.
    let is_inherited = |fd| fd > 2 && unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0;
    let outputs = files.iter().filter(|&&(fd, flags)| flags & libc::O_ACCMODE == libc::O_WRONLY && is_inherited(fd));
    let outputs = outputs.filter_map(|(fd, _)| Stat::following(rustix::fs::CWD, format!("/proc/self/fd/{fd}")).ok());
    outputs.filter(|file| file.kind == FileType::RegularFile).collect()
}

/// Starts `command` under `filter`. The keeper keeps the descriptors in `held` open for as long as it lives.
pub(crate) fn spawn(mut command: Command, filter: Vec<sock_filter>, mut held: Vec<RawFd>) -> Result<Spawned, Error> {
    let (socket, theirs) = channel::pair().map_err(Error::supervisor)?;
    held.push(theirs.as_raw_fd());
    held.sort_unstable();
    // SAFETY: `split` runs in the child of a process with threads, so it and all that it calls only make system
    // calls: they neither allocate nor lock.
    unsafe { command.pre_exec(move || Ok(split(theirs.as_fd(), &filter, &held)?)) };
    // This returns once the command has called `exec`, and the keeper has closed what it does not hold.
    let spawned = command.spawn();
    let program = command.get_program().to_owned();
    drop(command);
    let (mut outputs, mut is_interruptible) = (Vec::new(), false);
    let verdict = loop {
        match channel::receive(socket.as_fd(), RecvFlags::DONTWAIT) {
            Ok(Some((Message::Output, Some(file)))) => outputs.push(Stat::of(file)),
            Ok(Some((Message::Interruptible, _))) => is_interruptible = true,
            verdict => break verdict,
        }
    };
    match (spawned.map(|process| Keeper { pid: process.id(), process: Some(process).into(), socket }), verdict) {
        (Ok(keeper), Ok(Some((Message::Protected(pid), Some(fd))))) => Ok(Spawned {
            keeper,
            listener: Listener::new(fd, is_interruptible).map_err(Error::supervisor)?,
            pid: pid as u32,
            outputs: outputs.into_iter().collect::<Result<_, _>>().map_err(Error::supervisor)?,
        }),
        (Err(cause), Ok(Some((Message::Protected(_), _)))) => Err(Error::Exec { program, cause }),
        (_, Ok(Some((Message::Unprotected(libc::EBUSY), _)))) => {
            Err(if has_ancestor_named(keeper::NAME) { Error::Nested } else { Error::OtherListener })
        }
        (_, Ok(Some((Message::Unprotected(errno), _)))) => Err(Error::Unprotected(io::Error::from_raw_os_error(errno))),
        (Err(cause), _) => Err(Error::Supervisor(cause)),
        (Ok(_), _) => Err(Error::Unprotected(io::Error::other("the process ended while it installed the filter"))),
    }
}

/// Forks. The parent becomes the keeper, and never returns; the child returns under the filter.
fn split(socket: BorrowedFd, filter: &[sock_filter], held: &[RawFd]) -> rustix::io::Result<()> {
    let keeper = rustix::process::getpid();
    rustix::process::set_child_subreaper(Some(keeper))?;
    let (signals, inherited) = keeper::take_signals()?;
    // SAFETY: this process has one thread, and both sides go on as carefully as after the first fork.
    let command = check(unsafe { libc::fork() })?;
    if command != 0 {
        keeper::keep(command as i32, socket, signals, held);
    }
    // The command dies with the keeper, in case the keeper is itself killed.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() != Some(keeper) {
        return Err(Errno::SRCH);
    }
    for output in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
        if rustix::fs::fstat(output).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file()) {
            channel::send(socket, Message::Output, Some(output))?;
        }
    }
    install(socket, filter)?;
    inherited.restore()
}
