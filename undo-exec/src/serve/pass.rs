//! Passing on a call that changes nothing beneath the root, so that no race can make it.
//!
//! The kernel makes such a call best, under the caller's own rules. But it looks up the path and the descriptors again,
//! and two things can change what it finds:
//!
//! - Any process can change a name on the way. [`crate::in_flight`] holds that back.
//! - Another thread of the caller's process can change its working directory or its descriptors, and the filter does
//!   not see that. So for such a caller the supervisor makes the call itself, on the objects that it has checked.

use rustix::fs;

use super::{Request, Served, Stop};
use crate::in_flight::{Flight, Names};
use crate::stat::Object;
use crate::sys::Reply;

/// The filesystems on which it matters who makes a call. A FUSE server may itself be waiting for the supervisor.
const PERSONAL: [fs::FsWord; 5] = [
    libc::PROC_SUPER_MAGIC as _,
    libc::SYSFS_MAGIC as _,
    libc::CGROUP_SUPER_MAGIC as _,
    libc::CGROUP2_SUPER_MAGIC as _,
    libc::FUSE_SUPER_MAGIC as _,
];

fn hashed(names: &[&[u8]]) -> Names {
    let mut hashed = Names::default();
    hashed.add(names.iter().copied());
    hashed
}

impl Request<'_> {
    /// Has a call on `object`, or in it, made by the kernel or by `make`. It gives the names in `changes` another
    /// meaning; a name that only comes to hold a new file or directory leads nowhere new.
    pub(super) fn pass(
        &mut self,
        object: &Object,
        changes: &[&[u8]],
        make: impl FnOnce(&mut Self) -> Served,
    ) -> Served {
        if self.caller.is_steady() || !self.can_stand_in(object)? {
            return self.let_continue(changes);
        }
        self.before_changing(changes)?;
        self.listener.confirm(self.notification)?;
        make(self)
    }

    /// Whether the call would have the same effect if the supervisor made it.
    pub(super) fn can_stand_in(&self, object: &Object) -> Served<bool> {
        let is_on_roots_device = object.stat.device == self.root.dir.stat.device;
        Ok(!self.scope.landlock.is_in_use()
            && self.caller.proc.shares_user_namespace(self.caller.thread)
            && (is_on_roots_device || !PERSONAL.contains(&fs::fstatfs(&object.fd)?.f_type)))
    }

    pub(super) fn let_continue(&mut self, changes: &[&[u8]]) -> Served {
        self.before_changing(changes)?;
        let flight = Flight { call: *self.notification, uses: self.caller.names.take(), changes: hashed(changes) };
        self.in_flight.add(self.caller.proc, flight);
        Ok(Reply::Continue)
    }

    /// Waits until these names can be given another meaning.
    pub(super) fn before_changing(&mut self, names: &[&[u8]]) -> Served<()> {
        let is_outdated = self.in_flight.await_conflicts(&self.watch, &self.caller.names.borrow(), &hashed(names))?;
        if is_outdated { Err(Stop::Again) } else { Ok(()) }
    }
}
