//! Ways to make one 4 KiB block durable, with no log around them. They bound what a back end can gain.

use std::cell::RefCell;
use std::fs::{File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, ensure};
use io_uring::squeue::{Entry, Flags};
use io_uring::types::{Fd, Fixed, FsyncFlags};
use io_uring::{IoUring, opcode};

use crate::harness::{Harness, row, seconds};

const BLOCK: u32 = 4096;
const COUNT: u64 = 2000;
const DIRECT: i32 = libc::O_DIRECT | libc::O_DSYNC;

#[repr(align(4096))]
struct Aligned([u8; BLOCK as usize]);

/// Writable, since registering a buffer pins it for writing.
fn block() -> &'static [u8] {
    &Box::leak(Box::new(Aligned([7; BLOCK as usize]))).0
}

/// A file whose blocks have all been written once, as the log's have.
fn file(dir: &Path, flags: i32) -> Result<File> {
    let file = File::create(dir.join("file"))?;
    (0..COUNT).try_for_each(|number| file.write_all_at(&[0; BLOCK as usize], number * u64::from(BLOCK)))?;
    file.sync_all()?;
    Ok(OpenOptions::new().write(true).custom_flags(flags).open(dir.join("file"))?)
}

fn blocks_a_second(write: impl Fn(u64) -> Result<()>) -> Result<f64> {
    Ok(COUNT as f64 / seconds(|| (0..COUNT).try_for_each(|number| write(number * u64::from(BLOCK))))?)
}

fn plain(dir: &Path, flags: i32) -> Result<f64> {
    let (file, block) = (file(dir, flags)?, block());
    blocks_a_second(|offset| {
        file.write_all_at(block, offset)?;
        Ok(if flags == DIRECT { Ok(()) } else { file.sync_data() }?)
    })
}

/// `requests` gets the descriptor, the block and an offset. The first `ahead` blocks are not waited for at once.
fn ring(dir: &Path, flags: i32, ahead: u64, requests: fn(Fd, *const u8, u64) -> Vec<Entry>) -> Result<f64> {
    let (file, block, ring) = (file(dir, flags)?, block(), IoUring::new(8)?);
    ring.submitter().register_files(&[file.as_raw_fd()])?;
    let buffer = libc::iovec { iov_base: block.as_ptr().cast_mut().cast(), iov_len: block.len() };
    // SAFETY: the block is never freed.
    unsafe { ring.submitter().register_buffers(&[buffer]) }?;
    let ring = RefCell::new(ring);
    blocks_a_second(|offset| {
        let (mut ring, requests) = (ring.borrow_mut(), requests(Fd(file.as_raw_fd()), block.as_ptr(), offset));
        // SAFETY: the block is never freed, and the last call waits for every request.
        unsafe { ring.submission().push_multiple(&requests) }?;
        let blocks_due = match offset / u64::from(BLOCK) {
            number if number < ahead => 0,
            number if number == COUNT - 1 => 1 + ahead as usize,
            _ => 1,
        };
        let due = blocks_due * requests.len();
        ring.submit_and_wait(due)?;
        ensure!(ring.completion().take(due).filter(|done| done.result() >= 0).count() == due, "a request failed");
        Ok(())
    })
}

fn write(fd: Fd, block: *const u8, offset: u64) -> Vec<Entry> {
    vec![opcode::Write::new(fd, block, BLOCK).offset(offset).build()]
}

fn linked(fd: Fd, block: *const u8, offset: u64) -> Vec<Entry> {
    let write = opcode::Write::new(fd, block, BLOCK).offset(offset).build();
    vec![write.flags(Flags::IO_LINK), opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build()]
}

fn registered(_: Fd, block: *const u8, offset: u64) -> Vec<Entry> {
    let write = opcode::WriteFixed::new(Fixed(0), block, BLOCK, 0).offset(offset).build();
    vec![write.flags(Flags::IO_LINK), opcode::Fsync::new(Fixed(0)).flags(FsyncFlags::DATASYNC).build()]
}

pub fn measure(harness: &Harness) -> Result<()> {
    let [base, others @ ..] = harness.race([
        ("pwrite, fdatasync", &|dir| plain(dir, 0)),
        ("O_DIRECT and O_DSYNC", &|dir| plain(dir, DIRECT)),
        ("io_uring, linked", &|dir| ring(dir, 0, 0, linked)),
        ("io_uring, linked, registered file and buffer", &|dir| ring(dir, 0, 0, registered)),
        ("io_uring, O_DIRECT and O_DSYNC", &|dir| ring(dir, DIRECT, 0, write)),
        ("io_uring, O_DIRECT and O_DSYNC, 2 in flight", &|dir| ring(dir, DIRECT, 1, write)),
    ])?;
    others.iter().for_each(|way| row(&format!("a durable block: {}", way.0), "/s", way, &base, "-"));
    Ok(())
}
