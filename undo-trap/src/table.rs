//! The system calls that change files, by number, for x86-64 and AArch64.

#[cfg(not(all(
    target_os = "linux",
    target_pointer_width = "64",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("undo-trap knows the system calls of Linux on x86-64 and AArch64 only");

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
pub const ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };

/// `file_setattr`, the newest call that has been reviewed. A later one might change files unseen.
pub const NEWEST: u32 = 469;

/// `io_uring_setup`, `io_uring_enter` and `io_uring_register`: a ring's operations pass no filter.
pub const IO_URING: [u32; 3] = [425, 426, 427];

/// The `ioctl` requests that change what undo does not restore, and need no descriptor that is open for writing.
pub const IOCTLS: [u32; 16] = [
    0x4008_6602, // FS_IOC_SETFLAGS
    0x401c_5820, // FS_IOC_FSSETXATTR
    0x4008_7602, // FS_IOC_SETVERSION
    0x4008_6604, // EXT4_IOC_SETVERSION
    0x4080_6685, // FS_IOC_ENABLE_VERITY
    0x800c_6613, // FS_IOC_SET_ENCRYPTION_POLICY
    0x5000_9401, // BTRFS_IOC_SNAP_CREATE
    0x5000_9417, // BTRFS_IOC_SNAP_CREATE_V2
    0x5000_940e, // BTRFS_IOC_SUBVOL_CREATE
    0x5000_9418, // BTRFS_IOC_SUBVOL_CREATE_V2
    0x4008_941a, // BTRFS_IOC_SUBVOL_SETFLAGS
    0xc0c8_9425, // BTRFS_IOC_SET_RECEIVED_SUBVOL
    BTRFS_IOC_SNAP_DESTROY,
    BTRFS_IOC_SNAP_DESTROY_V2,
    XFS_IOC_OPEN_BY_HANDLE,
    XFS_IOC_ATTRMULTI_BY_HANDLE,
];

// These requests change an object other than that of their descriptor.
pub const BTRFS_IOC_SNAP_DESTROY: u32 = 0x5000_940f;
pub const BTRFS_IOC_SNAP_DESTROY_V2: u32 = 0x5000_943f;
pub const XFS_IOC_OPEN_BY_HANDLE: u32 = 0xc038_586b;
pub const XFS_IOC_ATTRMULTI_BY_HANDLE: u32 = 0x4048_587b;

/// The types and numbers of the `ioctl` requests that change a file's bytes even through a descriptor that appends.
pub const PUNCHING_IOCTLS: [u32; 7] = [
    0x580a, // XFS_IOC_ALLOCSP
    0x580b, // XFS_IOC_FREESP
    0x5824, // XFS_IOC_ALLOCSP64
    0x5825, // XFS_IOC_FREESP64
    0x5829, // FS_IOC_UNRESVSP
    0x582b, // FS_IOC_UNRESVSP64
    0x5839, // FS_IOC_ZERO_RANGE
];

/// The types and numbers of the `ioctl` requests that write through a descriptor other than the one they are made on.
pub const INDIRECT_IOCTLS: [u32; 8] = [
    0x4c00, // LOOP_SET_FD
    0x4c06, // LOOP_CHANGE_FD
    0x4c0a, // LOOP_CONFIGURE
    0x586d, // XFS_IOC_SWAPEXT
    0x5881, // XFS_IOC_EXCHANGE_RANGE
    0x5883, // XFS_IOC_COMMIT_RANGE
    0x660f, // EXT4_IOC_MOVE_EXT
    0xf509, // F2FS_IOC_MOVE_RANGE
];

macro_rules! calls {
    ($($name:ident $x86_64:literal $($aarch64:literal)?,)*) => {
        /// A call that the filter may stop.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Syscall { $($name,)* }

        const NUMBERS: &[(Syscall, &[u32])] = &[$((Syscall::$name, &[$x86_64, $($aarch64)?]),)*];
    };
}

// The name, the number on x86-64, and the number on AArch64 if it has the call. The most frequent come first.
calls! {
    Write 1 64,
    Openat 257 56,
    Mmap 9 222,
    Fcntl 72 25,
    Ioctl 16 29,
    Pwrite64 18 68,
    Writev 20 66,
    Pwritev 296 70,
    Pwritev2 328 287,
    Dup 32 23,
    Dup2 33,
    Dup3 292 24,
    Sendfile 40 71,
    Splice 275 76,
    CopyFileRange 326 285,
    Sendmsg 46 211,
    Sendmmsg 307 269,
    Ftruncate 77 46,
    Fallocate 285 47,
    IoSubmit 209 2,
    PidfdGetfd 438 438,
    Open 2,
    Creat 85,
    Openat2 437 437,
    OpenByHandleAt 304 265,
    FanotifyInit 300 262,
    Truncate 76 45,
    Mkdir 83,
    Mkdirat 258 34,
    Mknod 133,
    Mknodat 259 33,
    Symlink 88,
    Symlinkat 266 36,
    Bind 49 200,
    Link 86,
    Linkat 265 37,
    Rename 82,
    Renameat 264 38,
    Renameat2 316 276,
    Unlink 87,
    Unlinkat 263 35,
    Rmdir 84,
    Chmod 90,
    Fchmod 91 52,
    Fchmodat 268 53,
    Fchmodat2 452 452,
    Chown 92,
    Fchown 93 55,
    Lchown 94,
    Fchownat 260 54,
    Utime 132,
    Utimes 235,
    Futimesat 261,
    Utimensat 280 88,
    Setxattr 188 5,
    Lsetxattr 189 6,
    Fsetxattr 190 7,
    Setxattrat 463 463,
    Removexattr 197 14,
    Lremovexattr 198 15,
    Fremovexattr 199 16,
    Removexattrat 466 466,
    FileSetattr 469 469,
    LandlockCreateRuleset 444 444,
    LandlockAddRule 445 445,
    Setrlimit 160 164,
    Prlimit64 302 261,
    LandlockRestrictSelf 446 446,
}

impl Syscall {
    /// This architecture's calls, with their numbers.
    pub fn all() -> impl Iterator<Item = (Syscall, u32)> {
        let column = usize::from(cfg!(target_arch = "aarch64"));
        NUMBERS.iter().filter_map(move |(call, numbers)| Some((*call, *numbers.get(column)?)))
    }

    pub fn from_number(number: u32) -> Option<Syscall> {
        Syscall::all().find(|known| known.1 == number).map(|known| known.0)
    }
}
