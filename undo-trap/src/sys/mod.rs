//! All of the crate's `unsafe`.
#![allow(unsafe_code)]

pub mod channel;
mod install;
mod listener;
mod raw;

pub use channel::{HANDOVER, Message};
pub use install::install;
pub use listener::{Listener, Notification, Reply};
pub use raw::{
    close_all_but, create_ruleset, limit_of, read_memory, set_fs_ids, share_lock_at, stop_self, while_mapped,
    with_own_directory,
};

/// The result of a C call that returns -1 and sets `errno`.
pub fn check(result: impl Into<i64>) -> rustix::io::Result<i64> {
    match result.into() {
        -1 => Err(rustix::io::Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(rustix::io::Errno::IO)),
        value => Ok(value),
    }
}
