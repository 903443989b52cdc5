//! Ctrl-C and its like roll a command's transaction back, instead of leaving it to the next recovery.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

/// A signal that is ignored, as under `nohup`, stays so: the command inherits that, and would not a handler.
pub(crate) fn catch() -> Result<Arc<AtomicUsize>> {
    let status = std::fs::read("/proc/self/status").context("/proc/self/status")?;
    let ignored = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        if ignored.unwrap_or(0) & 1 << (signal - 1) == 0 {
            signal_hook::flag::register_usize(signal, caught.clone(), signal as usize)?;
        }
    }
    Ok(caught)
}

pub(crate) fn check(caught: &AtomicUsize) -> io::Result<()> {
    if caught.load(Ordering::SeqCst) == 0 { Ok(()) } else { Err(io::Error::other("stopped by a signal")) }
}

/// A file whose reads fail once a signal has been caught, also while they wait for a pipe.
pub(crate) struct Interruptible(pub(crate) File, pub(crate) Arc<AtomicUsize>);

impl AsFd for Interruptible {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Read for Interruptible {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let pause = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        loop {
            let ready = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&pause)))?;
            // Looked at after the wait: the signal may have ended the plan's writer too, halfway through.
            check(&self.1)?;
            if ready > 0 {
                return self.0.read(buffer);
            }
        }
    }
}
