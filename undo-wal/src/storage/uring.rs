//! A write and a sync, linked in one io_uring submission.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::{fmt, fs, io};

use io_uring::{IoUring, Probe, opcode, squeue, types};
use parking_lot::Mutex;

pub(super) struct Ring(Mutex<Option<IoUring>>);

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Ring")
    }
}

impl Ring {
    pub(super) fn new() -> io::Result<Ring> {
        let (ring, mut probe) = (IoUring::new(2)?, Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Write::CODE) || !probe.is_supported(opcode::Fsync::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Ring(Mutex::new(Some(ring))))
    }

    /// `None` if it is all done. Else the number of bytes written: the caller writes the rest, and syncs.
    pub(super) fn write_and_sync(&self, file: &fs::File, bytes: &[u8], offset: u64) -> io::Result<Option<usize>> {
        // One file's slow sync must not hold up another's.
        let Some(mut slot) = self.0.try_lock() else { return Ok(Some(0)) };
        let (Some(ring), Ok(len)) = (slot.as_mut(), u32::try_from(bytes.len())) else { return Ok(Some(0)) };
        let fd = types::Fd(file.as_raw_fd());
        let entries = [
            opcode::Write::new(fd, bytes.as_ptr(), len).offset(offset).build().flags(squeue::Flags::IO_LINK),
            opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build().user_data(1),
        ];
        // SAFETY: `bytes` and `file` outlive the requests: this function returns only when each request that the
        // kernel took has completed, and it drops the ring with any that the kernel did not take.
        unsafe { ring.submission().push_multiple(&entries) }.map_err(io::Error::other)?;
        let mut results = [None; 2];
        while results.contains(&None) {
            let entered = ring.submit_and_wait(results.iter().filter(|result| result.is_none()).count());
            ring.completion().for_each(|done| results[done.user_data() as usize] = Some(done.result()));
            let in_flight = results.iter().filter(|result| result.is_none()).count() - ring.submission().len();
            if let Err(cause) = entered
                && cause.kind() != io::ErrorKind::Interrupted
                && in_flight == 0
                && results.contains(&None)
            {
                tracing::warn!(%cause, "io_uring takes no more requests; using pwrite and fdatasync");
                *slot = None;
                return Ok(Some(0));
            }
        }
        let [written, synced] = results.map(Option::unwrap_or_default);
        let cancelled = -rustix::io::Errno::CANCELED.raw_os_error();
        match (written, synced) {
            // A short write breaks the link, and so does a kernel that cannot start a worker thread.
            _ if written == cancelled || written >= 0 && synced == cancelled => Ok(Some(written.max(0) as usize)),
            (..0, _) => Err(io::Error::from_raw_os_error(-written)),
            (_, ..0) => Err(io::Error::from_raw_os_error(-synced)),
            _ => Ok((written as usize != bytes.len()).then_some(written as usize)),
        }
    }
}
