//! A stopped call's arguments, copied from its thread and put in one form for each family.

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::fs::{Mode, OFlags, ResolveFlags, Timespec};
use rustix::io::{Errno, Result};
use undo_disk::RenameFlag;

use crate::access::Access;
use crate::bpf::CHANGING_FLAGS;
use crate::caller::Caller;
use crate::ioctls;
use crate::table::Syscall;

const XATTR_NAME_SIZE: usize = 256;
const XATTR_SIZE_MAX: u64 = 65536;
const PAGE: u64 = 4096;
/// `LANDLOCK_RULE_PATH_BENEATH`.
const RULE_FOR_PATHS: u32 = 1;
/// All the flags of `open`, up to `O_TMPFILE`, and all of `openat2`'s, up to `RESOLVE_CACHED`.
const KNOWN_FLAGS: u64 = 0o3777_7703;
const KNOWN_RESTRICTIONS: u64 = 0x3f;

/// A path, and the descriptor that it is relative to.
#[derive(Debug, PartialEq)]
pub struct At {
    pub dir: i32,
    pub path: Vec<u8>,
}

/// An object that exists.
#[derive(Debug, PartialEq)]
pub enum Subject {
    /// The descriptor of a call such as `fchmod`, which refuses one opened with `O_PATH`.
    File(i32),
    Descriptor(i32),
    Path {
        at: At,
        follows: bool,
    },
}

#[derive(Debug, PartialEq)]
pub struct Open {
    pub at: At,
    pub flags: OFlags,
    pub mode: u32,
    pub resolve: ResolveFlags,
}

#[derive(Debug, PartialEq)]
pub enum New {
    Dir { mode: u32 },
    Node { mode: u32, device: u32 },
    Symlink { target: Vec<u8> },
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Length(i64),
    Mode(u32),
    /// The new user and group. `u32::MAX` leaves that id unchanged.
    Owner(u32, u32),
    Times {
        access: Timespec,
        modification: Timespec,
    },
    SetXattr {
        name: Vec<u8>,
        value: Vec<u8>,
        flags: u32,
    },
    RemoveXattr {
        name: Vec<u8>,
    },
    /// Inode flags and the like, which undo does not restore.
    Irreversible,
}

/// A call that bears on Landlock rules.
#[derive(Debug, PartialEq)]
pub enum Confine {
    /// Makes a ruleset with these attributes.
    Create(Vec<u8>),
    Allow {
        ruleset: i32,
        beneath: i32,
        rights: u64,
    },
    Restrict {
        ruleset: i32,
        flags: u32,
    },
    /// Sets `RLIMIT_LOCKS`, the limit that marks a process's domain.
    LimitLocks,
}

#[derive(Debug, PartialEq)]
pub enum Call {
    Open(Open),
    /// An `openat2` with flags or fields that are newer than this code. An older kernel gives this error for them.
    UnknownOpen(Open, Errno),
    Make(At, New),
    Bind(i32, At),
    Link(Subject, At),
    /// The flag is `None` for a rename that leaves a whiteout.
    Rename(At, At, Option<RenameFlag>),
    Unlink(At),
    Rmdir(At),
    RemoveSubvolume(At),
    /// A change to an object named by a handle or a number, which does not say where the object is.
    ByHandle,
    Alter(Subject, Change),
    /// A call that may reach the bytes of a watched file.
    Access(Access),
    Confine(Confine),
    /// A call that succeeds and does nothing at all.
    Idle,
    /// A call that changes nothing that undo must restore.
    Harmless,
}

impl Call {
    /// The last component of each of its paths.
    pub fn last_names(&self) -> Vec<&[u8]> {
        let paths = match self {
            Call::Open(Open { at, .. }) | Call::UnknownOpen(Open { at, .. }, _) => vec![at],
            Call::Make(at, _) | Call::Bind(_, at) | Call::Unlink(at) | Call::Rmdir(at) => vec![at],
            Call::RemoveSubvolume(at) => vec![at],
            Call::Link(Subject::Path { at: from, .. }, to) | Call::Rename(from, to, _) => vec![from, to],
            Call::Link(_, at) | Call::Alter(Subject::Path { at, .. }, _) => vec![at],
            Call::Alter(..) | Call::Access(_) | Call::ByHandle | Call::Confine(_) | Call::Idle | Call::Harmless => {
                vec![]
            }
        };
        paths.into_iter().filter_map(|at| at.path.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty())).collect()
    }

    /// The descriptor whose object's metadata a call changes, where that shows without reading the caller's memory.
    pub fn altered_descriptor(syscall: Syscall, [fd, path, ..]: [u64; 6]) -> Option<i32> {
        use Syscall::*;
        let is_by_descriptor = match syscall {
            Fchmod | Fchown | Fsetxattr | Fremovexattr => true,
            Utimensat | Futimesat => path == 0,
            _ => false,
        };
        Some(fd as i32).filter(|&fd| is_by_descriptor && fd >= 0)
    }

    pub fn decode(caller: &Caller, syscall: Syscall, [a, b, c, d, e, f]: [u64; 6]) -> Result<Call> {
        use Syscall::*;
        const CWD: u64 = AT_FDCWD as u64;
        const NOFOLLOW: u64 = AT_SYMLINK_NOFOLLOW as u64;
        let at = |dir, path| at(caller, dir, path);
        let alter = |dir, path, flags, change| Ok(Call::Alter(subject(caller, dir, path, flags)?, change));
        let alter_open = |fd: u64, change| match fd as i32 {
            ..0 => Err(Errno::BADF),
            fd => Ok(Call::Alter(Subject::File(fd), change)),
        };
        // These calls take a null path for the descriptor itself.
        let alter_either = |dir, path, flags, change| match path {
            0 if dir as i32 != AT_FDCWD => alter_open(dir, change),
            _ => alter(dir, path, flags, change),
        };
        let owner = |uid, gid| Change::Owner(uid as u32, gid as u32);
        let remove_xattr = |name| xattr_name(caller, name).map(|name| Change::RemoveXattr { name });
        match syscall {
            Open => open(caller, CWD, a, b, c, 0),
            Creat => open(caller, CWD, a, (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, b, 0),
            Openat => open(caller, a, b, c, d, 0),
            Openat2 => open_how(caller, a, b, c, d),
            OpenByHandleAt | FanotifyInit => Ok(Call::ByHandle),
            Mkdir => Ok(Call::Make(at(CWD, a)?, New::Dir { mode: b as u32 })),
            Mkdirat => Ok(Call::Make(at(a, b)?, New::Dir { mode: c as u32 })),
            Mknod => Ok(Call::Make(at(CWD, a)?, New::Node { mode: b as u32, device: c as u32 })),
            Mknodat => Ok(Call::Make(at(a, b)?, New::Node { mode: c as u32, device: d as u32 })),
            Symlink => Ok(Call::Make(at(CWD, b)?, New::Symlink { target: caller.path(a)? })),
            Symlinkat => Ok(Call::Make(at(b, c)?, New::Symlink { target: caller.path(a)? })),
            Bind => bind(caller, a as i32, b, c as i32),
            Link => Ok(Call::Link(subject(caller, CWD, a, NOFOLLOW)?, at(CWD, b)?)),
            Linkat if e as i32 & !(libc::AT_SYMLINK_FOLLOW | AT_EMPTY_PATH) != 0 => Err(Errno::INVAL),
            Linkat => {
                let stays = if e as i32 & libc::AT_SYMLINK_FOLLOW == 0 { NOFOLLOW } else { 0 };
                Ok(Call::Link(subject(caller, a, b, stays | e & AT_EMPTY_PATH as u64)?, at(c, d)?))
            }
            Rename => Ok(Call::Rename(at(CWD, a)?, at(CWD, b)?, Some(RenameFlag::Replace))),
            Renameat => Ok(Call::Rename(at(a, b)?, at(c, d)?, Some(RenameFlag::Replace))),
            Renameat2 => rename_flag(e as u32).and_then(|flag| Ok(Call::Rename(at(a, b)?, at(c, d)?, flag))),
            Unlink => at(CWD, a).map(Call::Unlink),
            Rmdir => at(CWD, a).map(Call::Rmdir),
            Unlinkat => match c as i32 {
                0 => at(a, b).map(Call::Unlink),
                libc::AT_REMOVEDIR => at(a, b).map(Call::Rmdir),
                _ => Err(Errno::INVAL),
            },
            Truncate if (b as i64) < 0 => Err(Errno::INVAL),
            Truncate => alter(CWD, a, 0, Change::Length(b as i64)),
            Chmod => alter(CWD, a, 0, Change::Mode(b as u32)),
            Fchmod => alter_open(a, Change::Mode(b as u32)),
            Fchmodat => alter(a, b, 0, Change::Mode(c as u32)),
            Fchmodat2 => alter(a, b, d, Change::Mode(c as u32)),
            Chown => alter(CWD, a, 0, owner(b, c)),
            Lchown => alter(CWD, a, NOFOLLOW, owner(b, c)),
            Fchown => alter_open(a, owner(b, c)),
            Fchownat => alter(a, b, e, owner(c, d)),
            Utime => alter(CWD, a, 0, times(caller, b, None)?),
            Utimes => alter(CWD, a, 0, times(caller, b, Some(1000))?),
            Futimesat => alter_either(a, b, 0, times(caller, c, Some(1000))?),
            Utimensat => match times(caller, c, Some(1))? {
                Change::Times { access, modification }
                    if [access.tv_nsec, modification.tv_nsec] == [libc::UTIME_OMIT; 2] =>
                {
                    Ok(Call::Idle)
                }
                change => alter_either(a, b, d, change),
            },
            Setxattr => alter(CWD, a, 0, set_xattr(caller, b, c, d, e)?),
            Lsetxattr => alter(CWD, a, NOFOLLOW, set_xattr(caller, b, c, d, e)?),
            Fsetxattr => alter_open(a, set_xattr(caller, b, c, d, e)?),
            Setxattrat => {
                let [value, size_and_flags] = extensible(caller, e, f)?;
                alter_either(a, b, c, set_xattr(caller, d, value, size_and_flags & 0xffff_ffff, size_and_flags >> 32)?)
            }
            Removexattr => alter(CWD, a, 0, remove_xattr(b)?),
            Lremovexattr => alter(CWD, a, NOFOLLOW, remove_xattr(b)?),
            Fremovexattr => alter_open(a, remove_xattr(b)?),
            Removexattrat => alter_either(a, b, c, remove_xattr(d)?),
            Ioctl if let Some(access) = Access::decode(syscall, [a, b, c, d, e, f]) => Ok(Call::Access(access)),
            Ioctl => ioctls::decode(caller, a as i32, b as u32, c),
            FileSetattr => alter_either(a, b, e, Change::Irreversible),
            // A ruleset or a rule that cannot be read is left to the kernel, and then allows nothing here.
            LandlockCreateRuleset
                if c as u32 == 0
                    && b <= PAGE
                    && let Ok(attributes) = caller.bytes(a, b as usize) =>
            {
                Ok(Call::Confine(Confine::Create(attributes)))
            }
            LandlockAddRule
                if [b as u32, d as u32] == [RULE_FOR_PATHS, 0]
                    && let Ok(rule) = path_rule(caller, a, c) =>
            {
                Ok(Call::Confine(rule))
            }
            LandlockCreateRuleset | LandlockAddRule => Ok(Call::Harmless),
            LandlockRestrictSelf => Ok(Call::Confine(Confine::Restrict { ruleset: a as i32, flags: b as u32 })),
            Prlimit64 if c == 0 => Ok(Call::Harmless),
            Setrlimit | Prlimit64 => Ok(Call::Confine(Confine::LimitLocks)),
            Write | Pwrite64 | Writev | Pwritev | Pwritev2 | Sendfile | Splice | CopyFileRange | Ftruncate
            | Fallocate | Mmap | Fcntl | Dup | Dup2 | Dup3 | Sendmsg | Sendmmsg | IoSubmit | PidfdGetfd => {
                Ok(Access::decode(syscall, [a, b, c, d, e, f]).map_or(Call::Harmless, Call::Access))
            }
        }
    }
}

fn at(caller: &Caller, dir: u64, path: u64) -> Result<At> {
    Ok(At { dir: dir as i32, path: caller.path(path)? })
}

fn subject(caller: &Caller, dir: u64, path: u64, flags: u64) -> Result<Subject> {
    let flags = flags as i32;
    if flags & !(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    Ok(match at(caller, dir, path)? {
        at if at.path.is_empty() && flags & AT_EMPTY_PATH != 0 => Subject::Descriptor(at.dir),
        at => Subject::Path { at, follows: flags & AT_SYMLINK_NOFOLLOW == 0 },
    })
}

fn open(caller: &Caller, dir: u64, path: u64, flags: u64, mode: u64, resolve: u64) -> Result<Call> {
    let (flags, resolve) = (OFlags::from_bits_retain(flags as u32), ResolveFlags::from_bits_retain(resolve));
    if flags.bits() & CHANGING_FLAGS == 0 || flags.contains(OFlags::PATH) {
        Ok(Call::Harmless)
    } else if flags.contains(OFlags::CREATE | OFlags::DIRECTORY) {
        Err(Errno::INVAL)
    } else {
        Ok(Call::Open(Open { at: at(caller, dir, path)?, flags, mode: mode as u32 & 0o7777, resolve }))
    }
}

fn open_how(caller: &Caller, dir: u64, path: u64, how: u64, size: u64) -> Result<Call> {
    let (known, has_more) = match extensible(caller, how, size) {
        Err(Errno::TOOBIG) if size <= PAGE => (caller.words(how)?, true),
        known => (known?, false),
    };
    let [flags, mode, resolve] = known;
    if has_more || flags & !KNOWN_FLAGS != 0 || resolve & !KNOWN_RESTRICTIONS != 0 {
        return Ok(match open(caller, dir, path, flags & KNOWN_FLAGS, mode, resolve & KNOWN_RESTRICTIONS)? {
            Call::Open(open) => Call::UnknownOpen(open, if has_more { Errno::TOOBIG } else { Errno::INVAL }),
            harmless => harmless,
        });
    }
    let (Ok(short_flags), Ok(short_mode)) = (flags.try_into(), mode.try_into()) else { return Err(Errno::INVAL) };
    let (oflags, restrictions) = (OFlags::from_bits_retain(short_flags), ResolveFlags::from_bits_retain(resolve));
    // The kernel validates the flags and the mode before the path, so an empty path tests them and opens nothing.
    match rustix::fs::openat2(rustix::fs::CWD, c"", oflags, Mode::from_bits_retain(short_mode), restrictions) {
        Ok(_) | Err(Errno::NOENT) => open(caller, dir, path, flags, mode, resolve),
        Err(errno) => Err(errno),
    }
}

/// A structure that newer programs may pass with more fields, as long as those are zero.
fn extensible<const N: usize>(caller: &Caller, address: u64, size: u64) -> Result<[u64; N]> {
    if size < 8 * N as u64 {
        Err(Errno::INVAL)
    } else if size > PAGE || caller.bytes(address, size as usize)?[8 * N..].iter().any(|&byte| byte != 0) {
        Err(Errno::TOOBIG)
    } else {
        caller.words(address)
    }
}

fn bind(caller: &Caller, socket: i32, address: u64, len: i32) -> Result<Call> {
    let len = usize::try_from(len).ok().filter(|&len| len <= size_of::<libc::sockaddr_un>());
    let address = len.map_or(Ok(Vec::new()), |len| caller.bytes(address, len))?;
    let path = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes());
    // An abstract name starts with a NUL.
    Ok(match path.and_then(|path| path.split(|&byte| byte == 0).next()) {
        None | Some([]) => Call::Harmless,
        Some(path) => Call::Bind(socket, At { dir: AT_FDCWD, path: path.into() }),
    })
}

/// A `struct landlock_path_beneath_attr` is packed into 12 bytes, so its descriptor is the upper half of the last 8.
fn path_rule(caller: &Caller, ruleset: u64, address: u64) -> Result<Confine> {
    let ([rights], [last]) = (caller.words(address)?, caller.words(address.wrapping_add(4))?);
    Ok(Confine::Allow { ruleset: ruleset as i32, beneath: (last >> 32) as i32, rights })
}

fn rename_flag(flags: u32) -> Result<Option<RenameFlag>> {
    match flags {
        0 => Ok(Some(RenameFlag::Replace)),
        libc::RENAME_NOREPLACE => Ok(Some(RenameFlag::NoReplace)),
        libc::RENAME_EXCHANGE => Ok(Some(RenameFlag::Exchange)),
        _ if flags & !libc::RENAME_NOREPLACE == libc::RENAME_WHITEOUT => Ok(None),
        _ => Err(Errno::INVAL),
    }
}

/// Reads the two times at `address`. Each is in seconds, then a fraction if a `unit` is given, in nanoseconds.
fn times(caller: &Caller, address: u64, unit: Option<i64>) -> Result<Change> {
    let time = |seconds: u64, nanoseconds| Timespec { tv_sec: seconds as i64, tv_nsec: nanoseconds };
    let [access, modification] = match unit {
        _ if address == 0 => [time(0, libc::UTIME_NOW); 2],
        None => caller.words(address)?.map(|seconds| time(seconds, 0)),
        Some(unit) => {
            let [a, a_fraction, m, m_fraction] = caller.words(address)?;
            [(a, a_fraction), (m, m_fraction)].map(|(seconds, part)| time(seconds, (part as i64).saturating_mul(unit)))
        }
    };
    Ok(Change::Times { access, modification })
}

fn xattr_name(caller: &Caller, address: u64) -> Result<Vec<u8>> {
    caller.string(address, XATTR_NAME_SIZE, Errno::RANGE)
}

fn set_xattr(caller: &Caller, name: u64, value: u64, size: u64, flags: u64) -> Result<Change> {
    let name = xattr_name(caller, name)?;
    if size > XATTR_SIZE_MAX {
        return Err(Errno::TOOBIG);
    }
    Ok(Change::SetXattr { name, value: caller.bytes(value, size as usize)?, flags: flags as u32 })
}
