//! Decoding the requests of [`table::IOCTLS`]. Most change the object of their descriptor, and some name another.

use rustix::io::{Errno, Result};

use crate::bpf::CHANGING_FLAGS;
use crate::call::{At, Call, Change, Subject};
use crate::caller::Caller;
use crate::table;

/// `ATTR_OP_GET`, in a `struct xfs_attr_multiop`, which has this size.
const GET_XATTR: u32 = 1;
const XATTR_OP_SIZE: u64 = 32;
/// More operations than XFS takes at once, whatever the size of a page.
const MAX_XATTR_OPS: u32 = 1 << 16;
/// `BTRFS_SUBVOL_SPEC_BY_ID`.
const SUBVOLUME_BY_NUMBER: u64 = 1 << 4;

pub(crate) fn decode(caller: &Caller, fd: i32, request: u32, argument: u64) -> Result<Call> {
    let subvolume_named_at =
        |offset| Ok(Call::RemoveSubvolume(At { dir: fd, path: caller.path(argument.wrapping_add(offset))? }));
    match request {
        _ if fd < 0 => Err(Errno::BADF),
        table::XFS_IOC_OPEN_BY_HANDLE => {
            let [_fd, _path, flags] = caller.words(argument)?;
            Ok(if flags as u32 & CHANGING_FLAGS == 0 { Call::Harmless } else { Call::ByHandle })
        }
        table::XFS_IOC_ATTRMULTI_BY_HANDLE => {
            let [.., count, operations] = caller.words::<9>(argument)?;
            if count as u32 > MAX_XATTR_OPS {
                return Err(Errno::TOOBIG);
            }
            for index in 0..u64::from(count as u32) {
                let [operation] = caller.words(operations.wrapping_add(index * XATTR_OP_SIZE))?;
                if operation as u32 != GET_XATTR {
                    return Ok(Call::ByHandle);
                }
            }
            Ok(Call::Harmless)
        }
        table::BTRFS_IOC_SNAP_DESTROY => subvolume_named_at(8),
        table::BTRFS_IOC_SNAP_DESTROY_V2 => {
            let [_fd, _transaction, flags] = caller.words(argument)?;
            if flags & SUBVOLUME_BY_NUMBER == 0 { subvolume_named_at(56) } else { Ok(Call::ByHandle) }
        }
        _ => Ok(Call::Alter(Subject::File(fd), Change::Irreversible)),
    }
}
