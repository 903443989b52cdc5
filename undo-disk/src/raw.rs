//! The system calls that neither `rustix` nor `nix` has. It is all of the crate's `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::libc::{self, c_int};
use rustix::ioctl::{Opcode, opcode};

/// The same on every architecture that Rust supports Linux on, and missing from `libc` for most.
const F_SETSIG: c_int = 10;
const FS_IOC_FIEMAP: u32 = 0xc020_660b;

fn fcntl(file: BorrowedFd, command: c_int, argument: c_int) -> Result<(), Errno> {
    // SAFETY: the descriptor is open, and the commands used here take a plain number.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }).map(drop)
}

/// Whether any process can write to `file`, which must be open only for reading. `None` if the kernel does not say: the
/// file is another user's, or leases are switched off.
///
/// The kernel grants a read lease only on a file that no descriptor and no shared mapping can write. The lease is given
/// back at once. A program that opens the file in that moment waits for it, and the kernel signals this process.
pub fn has_writer(file: BorrowedFd) -> io::Result<Option<bool>> {
    // A broken lease sends SIGIO by default, which would end the process. SIGURG is ignored unless a program handles
    // it.
    fcntl(file, F_SETSIG, libc::SIGURG)?;
    match fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => Ok(fcntl(file, libc::F_SETLEASE, libc::F_UNLCK).map(|()| Some(false))?),
        Err(Errno::EAGAIN) => Ok(Some(true)),
        Err(Errno::EACCES | Errno::EPERM | Errno::EINVAL) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Whether the filesystem has or has promised space for any of `range`. True if it does not say.
pub(super) fn has_extents(file: BorrowedFd, range: Range<u64>) -> io::Result<bool> {
    /// `struct fiemap`.
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        start: u64,
        length: u64,
        flags: u32,
        found: u32,
        room: u32,
        reserved: u32,
    }
    let mut query = Query { start: range.start, length: range.end - range.start, ..Query::default() };
    // SAFETY: given no room for extents, the kernel only counts them, and writes within `query`.
    match Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as _, &raw mut query) }) {
        Ok(_) => Ok(query.found > 0),
        Err(Errno::EOPNOTSUPP | Errno::ENOTTY) => Ok(true),
        Err(errno) => Err(errno.into()),
    }
}

/// `FICLONERANGE`, at the same offset in both files. False if the filesystem, or these files, cannot share `range`.
pub(super) fn reflink(from: BorrowedFd, to: BorrowedFd, range: Range<u64>) -> io::Result<bool> {
    let request = libc::file_clone_range {
        src_fd: from.as_raw_fd().into(),
        src_offset: range.start,
        src_length: range.end - range.start,
        dest_offset: range.start,
    };
    // SAFETY: both descriptors are open, and the kernel only reads `request`.
    match Errno::result(unsafe { libc::ioctl(to.as_raw_fd(), libc::FICLONERANGE, &raw const request) }) {
        Ok(_) => Ok(true),
        Err(Errno::EOPNOTSUPP | Errno::ENOTTY | Errno::EINVAL | Errno::EXDEV) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// `fchmodat2` on the descriptor itself, which may be `O_PATH`. Linux has it from 6.6.
pub(super) fn chmod(file: BorrowedFd, mode: u32) -> Result<(), Errno> {
    /// The same on every architecture but MIPS and Alpha, where it is no call at all.
    const FCHMODAT2: libc::c_long = 452;
    // SAFETY: the descriptor is open, and the path is a C string that the kernel only reads.
    let result = unsafe { libc::syscall(FCHMODAT2, file.as_raw_fd(), c"".as_ptr(), mode, libc::AT_EMPTY_PATH) };
    Errno::result(result).map(drop)
}

/// `fsx_xflags` and `fsx_projid` of `FS_IOC_FSGETXATTR`. `None` if the filesystem has no such attributes.
pub(super) fn xflags_and_project(file: BorrowedFd) -> io::Result<Option<(u32, u32)>> {
    /// `struct fsxattr`: the flags, two fields on extents, the project, and three more words.
    type Attributes = [u32; 7];
    const FS_IOC_FSGETXATTR: Opcode = opcode::read::<Attributes>(b'X', 31);
    let mut attributes = Attributes::default();
    // SAFETY: the descriptor is open, and the kernel writes within `attributes`, whose size is part of the request.
    match Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FSGETXATTR as _, &raw mut attributes) }) {
        Ok(_) => Ok(Some((attributes[0], attributes[3]))),
        Err(Errno::EOPNOTSUPP | Errno::ENOTTY | Errno::EINVAL | Errno::ENOSYS) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// The fscrypt policy of an encrypted file, as bytes to compare. It is empty if the filesystem does not tell it.
pub(super) fn encryption_policy(file: BorrowedFd) -> io::Result<Vec<u8>> {
    /// `struct fscrypt_get_policy_ex_arg`, with room for a later version's policy.
    #[repr(C)]
    struct Query {
        size: u64,
        policy: [u8; 128],
    }
    const FS_IOC_GET_ENCRYPTION_POLICY_EX: Opcode = opcode::read_write::<[u8; 9]>(b'f', 22);
    let mut query = Query { size: 128, policy: [0; 128] };
    // SAFETY: the descriptor is open, and the kernel writes at most `query.size` bytes of policy after that field.
    match Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_GET_ENCRYPTION_POLICY_EX as _, &raw mut query) })
    {
        Ok(_) => Ok(query.policy.into_iter().take(query.size as usize).collect()),
        Err(Errno::EOPNOTSUPP | Errno::ENOTTY) => Ok(Vec::new()),
        Err(errno) => Err(errno.into()),
    }
}

/// Whether the btrfs transaction that made `object` is on the disk. False if the kernel does not say.
///
/// An inode's generation is that transaction's number. Of all transactions only the newest two can be uncommitted: one
/// that runs, and one that is being written.
pub(super) fn is_committed_on_btrfs(object: BorrowedFd) -> io::Result<bool> {
    /// `struct btrfs_ioctl_fs_info_args`, in words.
    type Info = [u64; 128];
    const BTRFS_IOC_FS_INFO: Opcode = opcode::read::<Info>(0x94, 31);
    const FLAGS: usize = 6;
    const GENERATION: usize = 7;
    const WANTS_GENERATION: u64 = 1 << 1;

    let (mut info, mut made): (Info, libc::c_long) = ([0; _], 0);
    info[FLAGS] = WANTS_GENERATION;
    // SAFETY: the descriptor is open, and the kernel writes within `info` and `made`.
    let asked = unsafe {
        Errno::result(libc::ioctl(object.as_raw_fd(), BTRFS_IOC_FS_INFO as _, &raw mut info))
            .and_then(|_| Errno::result(libc::ioctl(object.as_raw_fd(), libc::FS_IOC_GETVERSION, &raw mut made)))
    };
    match asked {
        // Before Linux 5.9 the newest generation stays zero.
        Ok(_) => Ok(u32::try_from(info[GENERATION]).is_ok_and(|newest| newest.saturating_sub(made as u32) >= 2)),
        Err(Errno::EOPNOTSUPP | Errno::ENOTTY) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}
