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
use rustix::fs::{FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::process::Signal;

use super::channel::{self, Message};
use super::{Keeper, Listener, check, install, keeper};
use crate::Error;
use crate::processes::has_ancestor_named;
use crate::stat::Stat;

/// A command that has been started.
pub(crate) struct Spawned {
    pub(crate) keeper: Keeper,
    pub(crate) listener: Listener,
    pub(crate) pid: u32,
    /// The regular files that its standard output and error go to.
    pub(crate) outputs: Vec<Stat>,
}

/// What this process has open, beyond its standard streams.
#[derive(Default)]
struct OpenFiles {
    /// The regular files that a command inherits for writing only, as after `3> trace`.
    outputs: Vec<Stat>,
    /// The inode numbers of the sockets and pipes that it does not inherit.
    channels: Vec<u64>,
}

impl OpenFiles {
    fn but_for(own: [RawFd; 2]) -> io::Result<OpenFiles> {
        let mut all = OpenFiles::default();
        for entry in std::fs::read_dir("/proc/self/fd")? {
            let entry = entry?;
            let number = entry.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok());
            let Some(fd) = number.filter(|fd| *fd > 2 && !own.contains(fd)) else { continue };
            // Another thread may have closed the descriptor.
            let Ok(file) = Stat::following(rustix::fs::CWD, entry.path()) else { continue };
            // SAFETY: it only reads flags.
            let flags = |kind| unsafe { libc::fcntl(fd, kind) };
            match (file.kind, flags(libc::F_GETFD) == 0) {
                (FileType::RegularFile, true) if flags(libc::F_GETFL) & libc::O_ACCMODE == libc::O_WRONLY => {
                    all.outputs.push(file);
                }
                (FileType::Socket | FileType::Fifo, false) => all.channels.push(file.ino),
                _ => {}
            }
        }
        Ok(all)
    }
}

/// The keeper, and the [outputs](OpenFiles::outputs) that the command has inherited.
type Spawning = io::Result<(Child, Vec<Stat>)>;

/// A keeper, and its child, which waits under the filter for leave to become the command. Dropping it ends both.
#[derive(Debug)]
pub(crate) struct Forked {
    program: OsString,
    /// The socket to the keeper's child.
    gate: OwnedFd,
    /// The socket to the keeper, and the thread that forks. That ends once the child has called `exec` or has failed, and
    /// the keeper has closed what it has inherited.
    under_way: Option<(OwnedFd, JoinHandle<Spawning>)>,
}

impl Forked {
    /// Forks on another thread, and returns at once.
    pub(crate) fn new(mut command: Command, filter: fn() -> Vec<sock_filter>) -> io::Result<Forked> {
        let ((socket, keepers), (gate, childs)) = (channel::pair()?, channel::pair()?);
        let program = command.get_program().to_owned();
        let spawn = move || {
            let OpenFiles { outputs, channels } = OpenFiles::but_for([keepers.as_raw_fd(), childs.as_raw_fd()])?;
            let filter = filter();
            // SAFETY: `split` runs in the child of a process with threads, so it and all that it calls only make system
            // calls: they neither allocate nor lock.
            unsafe { command.pre_exec(move || Ok(split(keepers.as_fd(), childs.as_fd(), &channels, &filter)?)) };
            Ok((command.spawn()?, outputs))
        };
        let spawning = std::thread::Builder::new().name("undo-spawn".into()).spawn(spawn)?;
        Ok(Forked { program, gate, under_way: Some((socket, spawning)) })
    }

    fn join(&mut self) -> Option<(Spawning, OwnedFd)> {
        let (socket, spawning) = self.under_way.take()?;
        Some((spawning.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), socket))
    }

    /// Starts the command. The keeper keeps a copy of each of `held` for as long as it lives.
    pub(crate) fn start<'a>(mut self, held: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<Spawned, Error> {
        // A descriptor stays open while it is in the socket, so the keeper need not have taken these yet.
        let hold =
            |fd| self.under_way.iter().try_for_each(|(socket, _)| channel::tell(socket, Message::Hold, Some(fd)));
        held.into_iter()
            .try_for_each(hold)
            .and_then(|()| channel::tell(&self.gate, Message::Go, None))
            .map_err(Error::supervisor)?;
        let (spawned, socket) = self.join().expect("only this and the drop join the thread");
        judge(std::mem::take(&mut self.program), spawned, socket)
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        // Without a shutdown the child would wait for as long as any process has a copy of the gate.
        if self.under_way.is_some()
            && rustix::net::shutdown(&self.gate, rustix::net::Shutdown::Write).is_ok()
            && let Some((Ok((process, _)), socket)) = self.join()
        {
            drop(Keeper::new(process, socket));
        }
    }
}

/// Reads what the child has said before its `exec`, or in place of it.
fn judge(program: OsString, spawned: Spawning, socket: OwnedFd) -> Result<Spawned, Error> {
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
fn split(socket: BorrowedFd, gate: BorrowedFd, channels: &[u64], filter: &[sock_filter]) -> rustix::io::Result<()> {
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
    close_early(channels)?;
    for output in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
        if rustix::fs::fstat(output).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file()) {
            channel::send(socket, Message::Output, Some(output))?;
        }
    }
    install(socket, filter)?;
    match channel::receive(gate, RecvFlags::empty()) {
        Ok(Some((Message::Go, _))) => inherited.restore(),
        // SAFETY: it runs none of the supervisor's exit handlers. An error would go to a supervisor that may be dead.
        _ => unsafe { libc::_exit(1) },
    }
}

/// Closes the files, the directories and those of `channels` that `exec` would. For as long as the child waits, they would
/// keep a lock taken, or hide the supervisor's death from it.
fn close_early(channels: &[u64]) -> rustix::io::Result<()> {
    let listing = rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(&listing, &mut buffer);
    while let Some(entry) = entries.next() {
        let number = entry?.file_name().to_str().ok().and_then(|name| name.parse().ok());
        let Some(fd) = number.filter(|&fd| fd != listing.as_raw_fd()) else { continue };
        // SAFETY: this process has one thread, and never returns to the code that owns the descriptor.
        unsafe {
            let is_due = |file: Stat| {
                matches!(file.kind, FileType::RegularFile | FileType::Directory) || channels.contains(&file.ino)
            };
            if libc::fcntl(fd, libc::F_GETFD) > 0 && Stat::of(BorrowedFd::borrow_raw(fd)).is_ok_and(is_due) {
                libc::close(fd);
            }
        }
    }
    Ok(())
}
