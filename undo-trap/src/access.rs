//! The calls that can reach a file's bytes through a descriptor, in one form for each way. Decoding reads no memory.

use std::ops::Range;

use crate::table::{self, Syscall};

/// Has a write go to its offset, although its descriptor appends.
pub const RWF_NOAPPEND: u32 = 0x20;
const FS_IOC_FIEMAP: u32 = 0xc020_660b;
const FIGETBSZ: u32 = 2;

/// Where a write takes its bytes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Buffer { address: u64, len: u64 },
    Vector { address: u64, count: u64 },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Access {
    /// A write at `offset`, or at the descriptor's position if there is none.
    Write {
        fd: i32,
        offset: Option<u64>,
        data: Data,
    },
    /// The kernel moves the bytes. `offset_at` is the address of the offset, or 0 for the descriptor's position.
    Transfer {
        fd: i32,
        offset_at: u64,
        len: u64,
    },
    /// A change to the length and to this range, which works also through a descriptor that appends.
    Reshape {
        fd: i32,
        range: Range<u64>,
    },
    /// A call that clears `O_APPEND`.
    StopAppending(i32),
    Duplicate(i32),
    /// A call after which any byte of the file can change unseen, such as `mmap`.
    Unseen(i32),
    /// A call that copies the descriptor that has this number in some process.
    Fetch(i32),
    /// A call that sends messages, which may carry descriptors.
    Send {
        address: u64,
        count: u64,
    },
    /// A call that starts asynchronous operations.
    Submit {
        address: u64,
        count: u64,
    },
    /// A call that may write through any descriptor.
    Unknown,
    /// A call that writes nothing.
    Nothing,
}

impl Access {
    /// `None` for a call of another kind.
    pub fn decode(syscall: Syscall, [a, b, c, d, e, f]: [u64; 6]) -> Option<Access> {
        use Syscall::*;
        let (fd, buffer, vector) =
            (a as i32, Data::Buffer { address: b, len: c }, Data::Vector { address: b, count: c });
        // The kernel refuses an offset or a length that is negative.
        let unless_negative = |number: u64, access| if (number as i64) < 0 { Access::Nothing } else { access };
        let write_at = |data| unless_negative(d, Access::Write { fd, offset: Some(d), data });
        Some(match syscall {
            Write => Access::Write { fd, offset: None, data: buffer },
            Writev => Access::Write { fd, offset: None, data: vector },
            Pwrite64 => write_at(buffer),
            Pwritev2 if f as u32 & RWF_NOAPPEND != 0 || d == u64::MAX && f as u32 != 0 => Access::Unseen(fd),
            Pwritev2 if d == u64::MAX => Access::Write { fd, offset: None, data: vector },
            Pwritev | Pwritev2 => write_at(vector),
            Sendfile => Access::Transfer { fd, offset_at: 0, len: d },
            Splice | CopyFileRange => Access::Transfer { fd: c as i32, offset_at: d, len: e },
            Ftruncate => unless_negative(b, Access::Reshape { fd, range: b..u64::MAX }),
            Fallocate => unless_negative(c | d, fallocate(fd, b as i32, c..c.saturating_add(d))),
            // Even a read-only mapping counts, since `mprotect` can make it writable.
            Mmap if d as i32 & libc::MAP_ANONYMOUS == 0 => Access::Unseen(e as i32),
            Mmap => Access::Nothing,
            Fcntl if b as i32 == libc::F_SETFL => Access::StopAppending(fd),
            Fcntl | Dup | Dup2 | Dup3 => Access::Duplicate(fd),
            PidfdGetfd => Access::Fetch(b as i32),
            Sendmsg => Access::Send { address: b, count: 1 },
            Sendmmsg => Access::Send { address: b, count: (c as u32).into() },
            IoSubmit => unless_negative(b, Access::Submit { address: c, count: b }),
            Ioctl if !table::IOCTLS.contains(&(b as u32)) => ioctl(fd, b as u32),
            _ => return None,
        })
    }
}

fn fallocate(fd: i32, mode: i32, range: Range<u64>) -> Access {
    match mode & !libc::FALLOC_FL_KEEP_SIZE {
        0 | libc::FALLOC_FL_UNSHARE_RANGE => Access::Reshape { fd, range: 0..0 },
        libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => Access::Reshape { fd, range },
        libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE => {
            Access::Reshape { fd, range: range.start..u64::MAX }
        }
        _ => Access::Unseen(fd),
    }
}

/// Classifies an `ioctl`. A request counts as a write unless it is known to write nothing.
fn ioctl(fd: i32, request: u32) -> Access {
    let (only_returns_data, kind) = (request >> 30 == 2, (request >> 8) as u8);
    if table::INDIRECT_IOCTLS.contains(&(request & 0xffff)) {
        Access::Unknown
    } else if only_returns_data || kind == b'T' || [FS_IOC_FIEMAP, FIGETBSZ].contains(&request) {
        Access::Nothing
    } else {
        Access::Unseen(fd)
    }
}
