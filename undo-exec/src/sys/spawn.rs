//! Starting the command under its filter, as the child of a keeper.
//!
//! ```text
//! supervisor ── fork ──▶ keeper ── fork, filter, wait, exec ──▶ command
//! ```

use std::ffi::OsString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread::JoinHandle;

use libc::sock_filter;
use parking_lot::Mutex;
use rustix::fs::{FileType, Mode, OFlags, RawDir};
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
    fn new(process: Child, socket: OwnedFd) -> Keeper {
        Keeper { pid: process.id(), process: Some(process).into(), socket }
    }

    /// Sends `message`. A keeper that has ended is no error here, since [`Keeper::receive`] reports that.
    pub(crate) fn send(&self, message: Message) -> io::Result<()> {
        tell(&self.socket, message, None)
    }

    /// `None` once the keeper has ended.
    pub(crate) fn receive(&self) -> io::Result<Option<Message>> {
        Ok(channel::receive(self.socket.as_fd(), RecvFlags::empty())?.map(|received| received.0))
    }

    /// Hands the descendants and their `listener` to the keeper, and returns once that holds nothing of the store.
    pub(crate) fn release(self, listener: &Listener) -> io::Result<()> {
        tell(&self.socket, Message::Release, Some(listener.as_fd()))?;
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

/// The regular files that a command inherits for writing only, beyond its standard streams, as after `3> trace`.
fn further_outputs() -> io::Result<Vec<Stat>> {
    let mut outputs = Vec::new();
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let entry = entry?;
        let Some(fd) = entry.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()) else { continue };
        // SAFETY: it only reads flags, and fails if another thread has closed the descriptor.
        let flags = |kind| unsafe { libc::fcntl(fd, kind) };
        if fd > 2 && flags(libc::F_GETFD) == 0 && flags(libc::F_GETFL) & libc::O_ACCMODE == libc::O_WRONLY {
            let file = Stat::following(rustix::fs::CWD, entry.path()).ok();
            outputs.extend(file.filter(|file| file.kind == FileType::RegularFile));
        }
    }
    Ok(outputs)
}

/// A keeper, and its child, which waits under the filter for leave to become the command. Dropping it ends both.
#[derive(Debug)]
pub(crate) struct Forked {
    program: OsString,
    /// The sockets to the keeper, and to its child.
    socket: Option<OwnedFd>,
    gate: OwnedFd,
    /// It ends once the child has called `exec` or has failed, and the keeper has closed what it has inherited.
    spawning: Option<JoinHandle<io::Result<(Child, Vec<Stat>)>>>,
}

impl Forked {
    /// Forks on another thread, and returns at once.
    pub(crate) fn new(mut command: Command, filter: fn() -> Vec<sock_filter>) -> io::Result<Forked> {
        let ((socket, keepers), (gate, childs)) = (channel::pair()?, channel::pair()?);
        let (program, own_gate) = (command.get_program().to_owned(), gate.as_raw_fd());
        let spawn = move || {
            let (outputs, filter) = (further_outputs()?, filter());
            // SAFETY: `split` runs in the child of a process with threads, so it and all that it calls only make system
            // calls: they neither allocate nor lock.
            unsafe { command.pre_exec(move || Ok(split(keepers.as_fd(), (childs.as_fd(), own_gate), &filter)?)) };
            Ok((command.spawn()?, outputs))
        };
        let spawning = std::thread::Builder::new().name("undo-spawn".into()).spawn(spawn)?;
        Ok(Forked { program, socket: Some(socket), gate, spawning: Some(spawning) })
    }

    fn join(&mut self) -> Option<(io::Result<(Child, Vec<Stat>)>, OwnedFd)> {
        let spawned = self.spawning.take()?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Some((spawned, self.socket.take()?))
    }

    /// Starts the command. The keeper keeps a copy of each of `held` for as long as it lives.
    pub(crate) fn start<'a>(mut self, held: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<Spawned, Error> {
        // A descriptor stays open while it is in the socket, so the keeper need not have taken these yet.
        let hold = |fd| self.socket.iter().try_for_each(|socket| tell(socket, Message::Hold, Some(fd)));
        held.into_iter()
            .try_for_each(hold)
            .and_then(|()| tell(&self.gate, Message::Go, None))
            .map_err(Error::Supervisor)?;
        let (spawned, socket) = self.join().expect("only this and the drop join the thread");
        judge(std::mem::take(&mut self.program), spawned, socket)
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        // Without a shutdown the child would wait for as long as any process has a copy of the gate.
        if self.spawning.is_some()
            && rustix::net::shutdown(&self.gate, rustix::net::Shutdown::Write).is_ok()
            && let Some((Ok((process, _)), socket)) = self.join()
        {
            drop(Keeper::new(process, socket));
        }
    }
}

/// Sends a message to a process that may have gone.
fn tell(socket: &OwnedFd, message: Message, fd: Option<BorrowedFd>) -> io::Result<()> {
    match channel::send(socket.as_fd(), message, fd) {
        Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
        sent => Ok(sent?),
    }
}

/// Reads what the child has said before its `exec`, or in place of it.
fn judge(program: OsString, spawned: io::Result<(Child, Vec<Stat>)>, socket: OwnedFd) -> Result<Spawned, Error> {
    let (mut outputs, mut is_interruptible) = (Vec::new(), false);
    let verdict = loop {
        match channel::receive(socket.as_fd(), RecvFlags::DONTWAIT) {
            Ok(Some((Message::Output, Some(file)))) => outputs.push(Stat::of(file)),
            Ok(Some((Message::Interruptible, _))) => is_interruptible = true,
            verdict => break verdict,
        }
    };
    match (spawned.map(|(process, further)| (Keeper::new(process, socket), further)), verdict) {
        (Ok((keeper, further)), Ok(Some((Message::Protected(pid), Some(fd))))) => Ok(Spawned {
            keeper,
            listener: Listener::new(fd, is_interruptible).map_err(Error::supervisor)?,
            pid: pid as u32,
            outputs: outputs
                .into_iter()
                .chain(further.into_iter().map(Ok))
                .collect::<Result<_, _>>()
                .map_err(Error::supervisor)?,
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

/// Forks. The parent becomes the keeper, and never returns; the child returns under the filter, once it may go on.
///
/// `gates` are the child's end of the gate, and the supervisor's.
fn split(socket: BorrowedFd, gates: (BorrowedFd, RawFd), filter: &[sock_filter]) -> rustix::io::Result<()> {
    // SAFETY: this process never returns to the code that owns the descriptor. With it closed, the supervisor's death
    // ends the wait below.
    unsafe { libc::close(gates.1) };
    let keeper = rustix::process::getpid();
    rustix::process::set_child_subreaper(Some(keeper))?;
    let (signals, inherited) = keeper::take_signals()?;
    // SAFETY: this process has one thread, and both sides go on as carefully as after the first fork.
    let command = check(unsafe { libc::fork() })?;
    if command != 0 {
        keeper::keep(command as i32, socket, signals);
    }
    // The command dies with the keeper, in case the keeper is itself killed.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() != Some(keeper) {
        return Err(Errno::SRCH);
    }
    close_own_files()?;
    for output in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
        if rustix::fs::fstat(output).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file()) {
            channel::send(socket, Message::Output, Some(output))?;
        }
    }
    install(socket, filter)?;
    match channel::receive(gates.0, RecvFlags::empty())? {
        Some((Message::Go, _)) => inherited.restore(),
        _ => Err(Errno::CANCELED),
    }
}

/// Closes the files and directories that `exec` would. One may bear a lock that the supervisor had at the fork, which
/// would stay taken for as long as the child waits.
fn close_own_files() -> rustix::io::Result<()> {
    let listing = rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(&listing, &mut buffer);
    while let Some(entry) = entries.next() {
        let number = entry?.file_name().to_str().ok().and_then(|name| name.parse().ok());
        let Some(fd) = number.filter(|&fd| fd != listing.as_raw_fd()) else { continue };
        // SAFETY: this process has one thread, and never returns to the code that owns the descriptor.
        unsafe {
            let kind = || rustix::fs::fstat(BorrowedFd::borrow_raw(fd)).map(|it| FileType::from_raw_mode(it.st_mode));
            if libc::fcntl(fd, libc::F_GETFD) > 0 && kind().is_ok_and(|kind| kind.is_file() || kind.is_dir()) {
                libc::close(fd);
            }
        }
    }
    Ok(())
}
