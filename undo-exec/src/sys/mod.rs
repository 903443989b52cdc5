//! All of the crate's `unsafe`.
#![allow(unsafe_code)]

mod channel;
mod keeper;
mod listener;
mod raw;
mod spawn;

pub(crate) use channel::{HANDOVER, Message};
pub(crate) use listener::{Listener, Notification, Reply};
pub(crate) use raw::{
    create_ruleset, limit_of, read_memory, set_fs_ids, share_lock_at, stop_self, while_mapped, with_own_directory,
};
pub(crate) use spawn::{Keeper, Spawned, further_outputs, open_files, spawn};

/// The result of a C call that returns -1 and sets `errno`.
fn check(result: impl Into<i64>) -> rustix::io::Result<i64> {
    match result.into() {
        -1 => Err(rustix::io::Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(rustix::io::Errno::IO)),
        value => Ok(value),
    }
}
