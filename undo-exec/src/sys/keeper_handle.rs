//! The supervisor's end of the [keeper](super::keeper).

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Child;

use parking_lot::Mutex;
use rustix::net::RecvFlags;

use super::Listener;
use super::channel::{self, Message};

/// The supervisor's handle on the keeper. Dropping it kills all descendants, and waits until they are gone.
#[derive(Debug)]
pub(crate) struct Keeper {
    /// The keeper's process, until it has been waited for.
    process: Mutex<Option<Child>>,
    pub(crate) pid: u32,
    socket: OwnedFd,
}

impl Keeper {
    pub(super) fn new(process: Child, socket: OwnedFd) -> Keeper {
        Keeper { pid: process.id(), process: Some(process).into(), socket }
    }

    /// Sends `message`. A keeper that has ended is no error here, since [`Keeper::receive`] reports that.
    pub(crate) fn send(&self, message: Message) -> io::Result<()> {
        Ok(channel::tell(&self.socket, message, None)?)
    }

    /// `None` once the keeper has ended.
    pub(crate) fn receive(&self) -> io::Result<Option<Message>> {
        Ok(channel::receive(self.socket.as_fd(), RecvFlags::empty())?.map(|received| received.0))
    }

    /// Hands the descendants and their `listener` to the keeper, and returns once that holds nothing of the store.
    pub(crate) fn release(self, listener: &Listener) -> io::Result<()> {
        channel::tell(&self.socket, Message::Release, Some(listener.as_fd()))?;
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
