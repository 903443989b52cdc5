//! The socket between a supervisor and the command's parent: its keeper, or its recorder. Nothing here allocates, so a forked child may use it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// From the command, before `exec`: its standard output or error is the regular file that comes with this.
    Output,
    /// From the command, before `exec`: on this kernel, a signal can take back a call that has been received.
    Interruptible,
    /// From the command, before `exec`: it has this pid, the filter is installed, and its listener comes with this.
    Protected(i32),
    /// From the command, in place of `exec`: the filter was refused with this `errno`.
    Unprotected(i32),
    /// From a recorder: the command has this pid, and its pidfd and then its listener come with two of these.
    Started(i32),
    /// From a recorder: the command is making a process group of its own.
    Regrouped,
    /// From a recorded command, in place of `exec`: that has failed with this `errno`.
    NotRun(i32),
    /// From the keeper: the command has ended with this wait status.
    Ended(i32),
    /// From the keeper: this signal has stopped the command.
    Stopped(i32),
    /// From the keeper: no descendant is left.
    AllGone,
    /// To the keeper: keep the descriptor that comes with this.
    Hold,
    /// To the command, before `exec`: go on.
    Go,
    /// To the keeper: send the command this signal.
    Signal(i32),
    /// To the keeper: the supervisor is about to stop itself. Continue it whenever the command is not stopped.
    Suspending,
    /// To the keeper: the supervisor runs again.
    Resumed,
    /// To the keeper: the transaction is over. Let every call continue, on the listener that comes with this.
    Release,
    /// To the keeper: kill every descendant. The socket's closing says the same.
    KillAll,
}

pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    net::socketpair(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None)
}

/// The filter lets a `sendmsg` with just these flags pass, since nobody can answer the one that hands the listener
/// over. The last two flags mean nothing to a local socket.
pub const HANDOVER: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::CONFIRM).union(SendFlags::DONTROUTE);

pub fn send(socket: BorrowedFd, message: Message, fd: Option<BorrowedFd>) -> Result<()> {
    let (tag, value) = match message {
        Message::Protected(pid) => (0, pid),
        Message::Unprotected(errno) => (1, errno),
        Message::Ended(status) => (2, status),
        Message::AllGone => (3, 0),
        Message::Signal(signal) => (4, signal),
        Message::Output => (5, 0),
        Message::Stopped(signal) => (6, signal),
        Message::Suspending => (7, 0),
        Message::Resumed => (8, 0),
        Message::Release => (9, 0),
        Message::Interruptible => (10, 0),
        Message::KillAll => (11, 0),
        Message::Started(pid) => (12, pid),
        Message::NotRun(errno) => (13, errno),
        Message::Regrouped => (14, 0),
        Message::Hold => (15, 0),
        Message::Go => (16, 0),
    };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() && !control.push(SendAncillaryMessage::ScmRights(fd.as_slice())) {
        return Err(Errno::NOBUFS);
    }
    let (tag, value) = ([tag], value.to_ne_bytes());
    let parts = [IoSlice::new(&tag), IoSlice::new(&value)];
    retry_on_intr(|| net::sendmsg(socket, &parts, &mut control, HANDOVER)).map(drop)
}

/// As [`send`], to a process that may have gone, which is no error.
pub fn tell(socket: impl std::os::fd::AsFd, message: Message, fd: Option<BorrowedFd>) -> Result<()> {
    match send(socket.as_fd(), message, fd) {
        Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
        sent => sent,
    }
}

/// `None` once the other end is closed.
pub fn receive(socket: BorrowedFd, flags: RecvFlags) -> Result<Option<(Message, Option<OwnedFd>)>> {
    let (mut bytes, mut space) = ([0; 5], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let len = loop {
        match net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags | RecvFlags::CMSG_CLOEXEC) {
            // A reset says, once, that the other end left a message unread. Its own messages follow.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            received => break received?.bytes,
        }
    };
    let [tag, value @ ..] = bytes;
    let value = i32::from_ne_bytes(value);
    let message = match tag {
        _ if len == 0 => return Ok(None),
        0 => Message::Protected(value),
        1 => Message::Unprotected(value),
        2 => Message::Ended(value),
        3 => Message::AllGone,
        4 => Message::Signal(value),
        5 => Message::Output,
        6 => Message::Stopped(value),
        7 => Message::Suspending,
        8 => Message::Resumed,
        9 => Message::Release,
        10 => Message::Interruptible,
        12 => Message::Started(value),
        13 => Message::NotRun(value),
        14 => Message::Regrouped,
        15 => Message::Hold,
        16 => Message::Go,
        _ => Message::KillAll,
    };
    let fd = control.drain().find_map(|part| match part {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok(Some((message, fd)))
}
