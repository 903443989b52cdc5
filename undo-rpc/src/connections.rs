//! The server's open connections: how many there may be, and which have been closed by their clients.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::cancel::Cancel;

const MAX_CONNECTIONS: u64 = 4096;
/// The lowest limit on connections: as many as one `undo-bin run` opens.
const MIN_CONNECTIONS: u64 = 4;
/// Besides a quarter of all descriptors, so many stay free for the store and the rest of the process.
const RESERVED: u64 = 48;
/// The descriptors allowed for a connection: its socket, its upload, and what its open transaction holds.
const DESCRIPTORS_PER_CONNECTION: u64 = 8;
/// How often a wait looks at whether its own client is still there.
const POLL: Duration = Duration::from_millis(50);

/// How many connections a process with so many `descriptors` can serve, and still have those that undo needs.
pub(crate) fn limit(descriptors: u64) -> usize {
    let spare = (descriptors - descriptors / 4).saturating_sub(RESERVED);
    (spare / DESCRIPTORS_PER_CONNECTION).clamp(MIN_CONNECTIONS, MAX_CONNECTIONS) as usize
}

#[derive(Debug, Default)]
pub(crate) struct Connections {
    /// A connection stays here until its session has ended, and so until its transaction has.
    pub(crate) open: Mutex<HashMap<u64, Arc<UnixStream>>>,
    pub(crate) closed: Condvar,
    /// How to cancel a call in the last transaction that each connection has begun.
    pub(crate) cancels: Mutex<HashMap<u64, Cancel>>,
}

/// Whether the client has closed its end. A half-close does not count.
pub(crate) fn has_hung_up(stream: &UnixStream) -> io::Result<bool> {
    let mut fds = [PollFd::new(stream, PollFlags::empty())];
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))?;
    Ok(fds[0].revents().contains(PollFlags::HUP))
}

impl Connections {
    /// Waits for the sessions whose clients have hung up by now, or until the client of `own` has too.
    pub(crate) fn await_departed(&self, own: &UnixStream) -> io::Result<()> {
        let (mut open, mut departed) = (self.open.lock(), Vec::new());
        for (&number, stream) in open.iter() {
            departed.extend(has_hung_up(stream)?.then_some(number));
        }
        while departed.iter().any(|number| open.contains_key(number)) && !has_hung_up(own)? {
            self.closed.wait_for(&mut open, POLL);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_limit_follows_the_descriptors() {
        assert_eq!([0, 64, 256, 1024, 524_288, u64::MAX].map(super::limit), [4, 4, 18, 90, 4096, 4096]);
    }
}
