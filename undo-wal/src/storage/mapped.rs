//! A sealed file, read through a memory map.
#![allow(unsafe_code)]

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use memmap2::{Advice, Mmap};

use super::File;

const WINDOW: usize = 256 << 10;

#[derive(Debug)]
pub(super) struct Mapped {
    file: fs::File,
    map: Mmap,
    /// The window that was read in last.
    resident: AtomicUsize,
    /// The window that was asked for last.
    asked: AtomicUsize,
}

impl Mapped {
    pub(super) fn new(file: fs::File) -> io::Result<Mapped> {
        // SAFETY: the file is sealed: the log never truncates it, and removing it leaves the map valid. The directory
        // is locked against other openers. An erasure overwrites only entries that nobody reads, and bytes leave the map
        // only as copies, which a checksum then vouches for.
        let map = unsafe { Mmap::map(&file)? };
        Ok(Mapped { file, map, resident: AtomicUsize::new(usize::MAX), asked: AtomicUsize::new(usize::MAX) })
    }

    /// A first read in a window goes to the file, so that a lone lookup does not fetch its neighbours.
    fn is_busy(&self, window: usize) -> bool {
        self.asked.swap(window, Ordering::Relaxed) == window
    }

    /// Reads `window` in with `madvise`, which returns an error for an unreadable page where touching it raises SIGBUS.
    fn read_in(&self, window: usize) -> bool {
        if self.resident.load(Ordering::Relaxed) == window {
            return true;
        }
        let len = WINDOW.min(self.map.len() - window * WINDOW);
        let is_in = self.map.advise_range(Advice::PopulateRead, window * WINDOW, len).is_ok();
        self.resident.store(if is_in { window } else { usize::MAX }, Ordering::Relaxed);
        is_in
    }
}

impl File for Mapped {
    fn size(&self) -> io::Result<u64> {
        Ok(self.map.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (start, end) = (offset as usize, offset as usize + buffer.len());
        let window = start / WINDOW;
        match self.map.get(start..end) {
            Some(bytes)
                if end < (window + 1) * WINDOW && start < end && self.is_busy(window) && self.read_in(window) =>
            {
                buffer.copy_from_slice(bytes);
                Ok(())
            }
            _ => self.file.read_exact_at(buffer, offset),
        }
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn write_and_sync(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_at(bytes, offset)
    }
}
