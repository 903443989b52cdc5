//! The messages that make the kernel drop what it has cached.
//!
//! They are written here, because `fuser` hides whether the kernel had the name or the inode, and the callers need that.
//! The layouts are those of `<linux/fuse.h>`.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rustix::io::Errno;

use crate::table::Number;

const NOTIFY_INVAL_INODE: i32 = 2;
const NOTIFY_INVAL_ENTRY: i32 = 3;
const HEADER_LEN: usize = 16;

/// How much of an inode to drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Extent {
    /// Its attributes and ACLs. This waits for nothing.
    Attributes,
    /// Its pages too. This waits for the reads that are under way.
    Contents,
}

#[derive(Debug)]
pub(crate) struct Kernel {
    device: OwnedFd,
    notifier: fuser::Notifier,
    abort: Option<Arc<File>>,
}

impl Kernel {
    pub(crate) fn new(device: BorrowedFd, notifier: fuser::Notifier, abort: Option<Arc<File>>) -> io::Result<Kernel> {
        Ok(Kernel { device: device.try_clone_to_owned()?, notifier, abort })
    }

    /// Returns whether the kernel has the inode.
    pub(crate) fn drop_inode(&self, number: Number, extent: Extent) -> bool {
        let offset: i64 = if extent == Extent::Contents { 0 } else { -1 };
        self.send(NOTIFY_INVAL_INODE, &[&number.to_ne_bytes(), &offset.to_ne_bytes(), &0i64.to_ne_bytes()])
    }

    /// Drops a name and all that is cached beneath it, but for what is in use. Returns whether the kernel had the name.
    pub(crate) fn drop_name(&self, dir: Number, name: &OsStr) -> bool {
        let (len, flags) = ((name.len() as u32).to_ne_bytes(), 0u32.to_ne_bytes());
        self.send(NOTIFY_INVAL_ENTRY, &[&dir.to_ne_bytes(), &len, &flags, name.as_bytes(), &[0]])
    }

    /// Drops every name, also those whose lookups are under way. It does nothing before Linux 6.16.
    pub(crate) fn drop_all_names(&self) {
        match self.notifier.inc_epoch() {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::NOTSUP) => self.fail(&error),
            _ => {}
        }
    }

    fn send(&self, code: i32, parts: &[&[u8]]) -> bool {
        let body = parts.concat();
        let len = (HEADER_LEN + body.len()) as u32;
        let message = [&len.to_ne_bytes()[..], &code.to_ne_bytes(), &0u64.to_ne_bytes(), &body].concat();
        match rustix::io::retry_on_intr(|| rustix::io::write(&self.device, &message)) {
            Ok(_) => return true,
            Err(Errno::NOENT) => {}
            Err(error) => self.fail(&error.into()),
        }
        false
    }

    /// A mount that cannot be kept right must not go on answering.
    fn fail(&self, error: &io::Error) {
        let mut device = [rustix::event::PollFd::new(&self.device, rustix::event::PollFlags::empty())];
        let has_ended = rustix::event::poll(&mut device, Some(&Default::default())).is_ok_and(|ready| ready > 0);
        if !has_ended {
            tracing::error!(%error, "the kernel's cache cannot be brought up to date, so the mount is stopped");
            self.abort.as_deref().inspect(|file| crate::guard::abort(file));
        }
    }
}
