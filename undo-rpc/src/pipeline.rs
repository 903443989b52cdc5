//! A connection that goes on reading while its answers are not being read.
//!
//! A client may write a whole pipeline before it reads the first answer. Once the socket is full of answers, a server
//! that waited to write would stop reading, and both would wait for ever. So answers that do not fit are queued, and are
//! sent whenever the server waits for input. Only a full queue makes it wait to write.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

/// The most bytes of answers that are queued: about a million answers to changes.
const MAX_QUEUED: usize = 64 << 20;
/// With the queue full and this much unread input, a client that takes nothing for so long is waiting to write.
const STALLED: (u64, Timespec) = (32 << 10, Timespec { tv_sec: 10, tv_nsec: 0 });
/// The queue keeps a buffer of this size while it is empty.
const KEPT_BUFFER: usize = 64 << 10;

/// Read and write through `&Pipeline`, as through `&UnixStream`. Flush it at the end.
#[derive(Debug)]
pub(crate) struct Pipeline<'a> {
    stream: &'a UnixStream,
    queue: RefCell<VecDeque<u8>>,
    limits: (usize, Timespec),
    is_stalled: std::cell::Cell<bool>,
}

impl<'a> Pipeline<'a> {
    pub(crate) fn new(stream: &'a UnixStream) -> Self {
        Pipeline { stream, queue: RefCell::default(), limits: (MAX_QUEUED, STALLED.1), is_stalled: false.into() }
    }

    /// Sends what the socket takes at once of `bytes`.
    fn offer(&self, bytes: &[u8]) -> io::Result<usize> {
        match rustix::io::retry_on_intr(|| send(self.stream, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)) {
            Err(Errno::AGAIN) => Ok(0),
            sent => Ok(sent?),
        }
    }

    /// Waits until some of the queue can be sent, and sends that, or until `also` holds. Returns what was ready.
    fn send_some(&self, also: PollFlags, timeout: Option<&Timespec>) -> io::Result<PollFlags> {
        let (mut fds, mut queue) = ([PollFd::new(self.stream, PollFlags::OUT | also)], self.queue.borrow_mut());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout))?;
        let sent = self.offer(queue.as_slices().0)?;
        queue.drain(..sent);
        if queue.is_empty() {
            queue.shrink_to(KEPT_BUFFER);
        }
        Ok(fds[0].revents())
    }

    fn queued(&self) -> usize {
        self.queue.borrow().len()
    }
}

/// Fails with `QuotaExceeded` if the client was cut off for not reading.
impl Read for &Pipeline<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_stalled.get() {
            let reason = format!("{} MiB of answers are unread; read them while you write", self.limits.0 >> 20);
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, reason));
        }
        while self.queued() > 0 && !self.send_some(PollFlags::IN, None)?.contains(PollFlags::IN) {}
        { self.stream }.read(buffer)
    }
}

impl Write for &Pipeline<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        while self.queued() > self.limits.0 {
            let is_idle = self.send_some(PollFlags::empty(), Some(&self.limits.1))?.is_empty();
            if is_idle && !self.is_stalled.get() && rustix::io::ioctl_fionread(self.stream)? >= STALLED.0 {
                // Draining the input unblocks the client's write, which then fails, so the client can read the reason.
                self.stream.shutdown(Shutdown::Read)?;
                io::copy(&mut { self.stream }, &mut io::sink())?;
                self.is_stalled.set(true);
            }
        }
        if self.queued() > 0 {
            self.send_some(PollFlags::empty(), Some(&Timespec::default()))?;
        }
        let sent = if self.queued() == 0 { self.offer(bytes)? } else { 0 };
        self.queue.borrow_mut().extend(&bytes[sent..]);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.queued() > 0 {
            self.send_some(PollFlags::empty(), None)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_never_reads_is_cut_off_and_loses_no_answer() {
        let (server, mut client) = UnixStream::pair().unwrap();
        let echo = std::thread::spawn(move || {
            let limits = (1 << 20, Timespec { tv_sec: 0, tv_nsec: 10_000_000 });
            let (pipeline, mut buffer, mut echoed) = (Pipeline { limits, ..Pipeline::new(&server) }, [0; 4096], 0);
            loop {
                match (&pipeline).read(&mut buffer) {
                    Ok(len) => echoed += (&pipeline).write(&buffer[..len]).unwrap(),
                    Err(error) => return (&pipeline).flush().map(|()| (error.kind(), echoed)).unwrap(),
                }
            }
        });
        assert_eq!(client.write_all(&vec![7; 16 << 20]).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        let received = io::copy(&mut client, &mut io::sink()).unwrap() as usize;
        assert!(received > 1 << 20);
        assert_eq!(echo.join().unwrap(), (io::ErrorKind::QuotaExceeded, received));
    }
}
