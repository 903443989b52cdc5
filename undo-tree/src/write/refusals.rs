//! Refusing a change that undo could not take back, before its image is logged.
//!
//! What the kernel would refuse too fails with the kernel's `EPERM`. An image of it must not be logged, since restoring
//! that would fail in the same way. What the kernel would allow fails with the reason.

use std::io;

use rustix::io::Errno;
use undo_disk::{Flags, Obj, Place};
use undo_format::attributes::Extent;
use undo_home::must_not_be_anothers;

use super::planner::Planner;
use crate::Result;
use crate::error::errno;
use crate::namespace::walk::Guide;

fn is_protected(flags: Flags) -> bool {
    flags.is_append_only || flags.is_immutable
}

fn append_only(what: &str) -> Result<()> {
    let reason = format!("{what} is append-only, so a change could not be undone; exclude it, or run `chattr -a`");
    Err(io::Error::new(io::ErrorKind::Unsupported, reason).into())
}

impl Planner<'_> {
    /// Refuses an object that belongs to another root, or whose past the store cannot keep. Call it for each directory
    /// or symlink that a path goes through, and for an object that is changed in place.
    pub(super) fn must_be_in_reach(&self, obj: &Obj) -> Result<()> {
        must_not_be_anothers(self.files().disk.path(), obj)?;
        Ok(self.files().home.reach.must_cover(obj)?)
    }

    /// Refuses a change to `extents` of `obj` if the object is immutable, append-only or out of reach.
    pub(super) fn must_be_alterable(&self, obj: &Obj, extents: &[Extent]) -> Result<()> {
        // An append-only object can still grow, and be given the present time.
        let kernel_may_allow = matches!(extents, [Extent::Content | Extent::Time]);
        match obj.node.flags()? {
            flags if !is_protected(flags) => self.must_be_in_reach(obj),
            flags if flags.is_immutable || !kernel_may_allow => errno(Errno::PERM),
            _ => append_only("it"),
        }
    }

    /// Remembers the flags of a directory that a path has led to, for [`Planner::must_be_refillable`].
    pub(super) fn note_flags(&self, dir: &Obj) -> Result<()> {
        let flags = dir.node.flags()?;
        if is_protected(flags) {
            self.protected_dirs.borrow_mut().insert(dir.id(), flags);
        }
        Ok(())
    }

    /// Refuses a change to what `place` holds if undo could not take it back. `occupant` leaves the place, for the
    /// stash unless it `moves`. `receives` is an existing object that enters the place.
    pub(super) fn must_be_refillable(
        &self,
        place: Place,
        occupant: Option<&Obj>,
        moves: bool,
        receives: Option<&Obj>,
    ) -> Result<()> {
        for obj in occupant.into_iter().chain(receives) {
            if is_protected(obj.node.flags()?) {
                return errno(Errno::PERM);
            }
            self.files().home.reach.must_take(obj)?;
        }
        // A root that is only moved keeps its store, and all that lies beneath it.
        if let Some(removed) = occupant.filter(|_| !moves) {
            must_not_be_anothers(self.files().disk.path(), removed)?;
        }
        match self.protected_dirs.borrow().get(&place.dir) {
            None => Ok(()),
            Some(flags) if flags.is_immutable || occupant.is_some() => errno(Errno::PERM),
            Some(_) => append_only("its directory"),
        }
    }
}
