//! Requests that are submitted to io_uring together, and awaited together.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fmt, fs, io};

use io_uring::{IoUring, Probe, opcode, squeue, types};
use parking_lot::Mutex;

const DEPTH: u32 = 32;

/// An io_uring for syncing files side by side. Each call returns only when its requests have completed.
///
/// One thread uses it at a time. Another that finds it in use makes plain system calls, with the same result.
pub struct Ring(Mutex<Option<IoUring>>);

/// What a request returned. `None` if it was not run, and is left to a plain system call.
type Outcome = Option<io::Result<usize>>;

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Ring")
    }
}

impl Ring {
    /// Fails where io_uring is refused.
    pub fn new() -> io::Result<Ring> {
        let (ring, mut probe) = (IoUring::new(DEPTH)?, Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Write::CODE) || !probe.is_supported(opcode::Fsync::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Ring(Mutex::new(Some(ring))))
    }

    /// Syncs the files side by side, so that the disk can serve several with one flush of its cache.
    pub fn sync_all(&self, files: &[BorrowedFd]) -> io::Result<()> {
        for files in files.chunks(DEPTH as usize) {
            let requests = files.iter().map(|file| opcode::Fsync::new(types::Fd(file.as_raw_fd())).build());
            // SAFETY: the requests refer only to `files`, which outlive the call.
            let outcomes = unsafe { self.run(requests.collect()) };
            for (file, outcome) in files.iter().zip(outcomes) {
                outcome.map_or_else(|| Ok(rustix::fs::fsync(file)?), |synced| synced.map(drop))?;
            }
        }
        Ok(())
    }

    /// Returns `None` if `bytes` are written and synced. Else the number written: the caller writes the rest, and
    /// syncs.
    pub(super) fn write_and_sync(&self, file: &fs::File, bytes: &[u8], offset: u64) -> io::Result<Option<usize>> {
        let Ok(len) = u32::try_from(bytes.len()) else { return Ok(Some(0)) };
        let fd = types::Fd(file.as_raw_fd());
        let requests = vec![
            opcode::Write::new(fd, bytes.as_ptr(), len).offset(offset).build().flags(squeue::Flags::IO_LINK),
            opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        ];
        // SAFETY: the requests refer only to `bytes` and `file`, which outlive the call.
        let mut outcomes = unsafe { self.run(requests) }.into_iter();
        let (written, synced) = (outcomes.next().flatten().transpose()?, outcomes.next().flatten().transpose()?);
        let is_done = written == Some(bytes.len()) && synced.is_some();
        Ok((!is_done).then_some(written.unwrap_or(0)))
    }

    /// Returns only when each request that the kernel took has completed. It drops the ring with any that it did not.
    ///
    /// # Safety
    ///
    /// All that the requests refer to must be valid until it returns.
    unsafe fn run(&self, mut requests: Vec<squeue::Entry>) -> Vec<Outcome> {
        let mut outcomes: Vec<Outcome> = requests.iter().map(|_| None).collect();
        // A busy ring is not waited for, since one file's slow sync must not hold up another's.
        let Some(mut slot) = self.0.try_lock() else { return outcomes };
        let Some(ring) = slot.as_mut() else { return outcomes };
        requests.iter_mut().zip(0..).for_each(|(request, number)| request.set_user_data(number));
        // SAFETY: the caller vouches for the requests, and none outlives this call.
        let mut left = unsafe { ring.submission().push_multiple(&requests) }.map_or(0, |()| requests.len());
        let mut was_split = false;
        while left > 0 {
            let entered = ring.submit_and_wait(left);
            was_split |= (1..requests.len()).contains(&ring.submission().len());
            for done in ring.completion() {
                outcomes[done.user_data() as usize] = outcome(done.result());
                left -= 1;
            }
            if let Err(cause) = entered
                && cause.kind() != io::ErrorKind::Interrupted
                && left > 0
                && left == ring.submission().len()
            {
                tracing::warn!(%cause, "io_uring takes no more requests; using plain system calls");
                *slot = None;
                break;
            }
        }
        // A kernel that is short of memory takes only some requests. Links then order nothing, so only the errors
        // count.
        outcomes.into_iter().map(|outcome| outcome.filter(|result| !was_split || result.is_err())).collect()
    }
}

fn outcome(result: i32) -> Outcome {
    match result {
        0.. => Some(Ok(result as usize)),
        // A short write breaks a link, and a kernel that cannot start a worker thread cancels its request.
        _ if -result == rustix::io::Errno::CANCELED.raw_os_error() => None,
        _ => Some(Err(io::Error::from_raw_os_error(-result))),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn one_failed_sync_fails_them_all() {
        let Ok(ring) = Ring::new() else { return undo_testing::skip("io_uring is refused") };
        let (file, (pipe, _writer)) = (tempfile::tempfile().unwrap(), io::pipe().unwrap());
        let mut files = vec![file.as_fd(); DEPTH as usize + 3];
        ring.sync_all(&files).unwrap();
        files.insert(DEPTH as usize + 1, pipe.as_fd());
        assert_eq!(ring.sync_all(&files).unwrap_err().kind(), io::ErrorKind::InvalidInput);
        let _busy = ring.0.lock();
        assert_eq!(ring.sync_all(&files).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    }
}
