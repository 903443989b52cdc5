//! Putting things on a transaction's shelf.

use undo_disk::{Id, Obj, RenameFlag};
use undo_txn::{Phase, Xid};

use crate::Result;
use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::locations::Location;
use crate::namespace::stash::{Bin, PAPERS};
use crate::namespace::tree::{Permissions, Tree};

impl Tree<'_> {
    /// Moves `obj` from `dir` to the stash.
    pub fn stash(&self, xid: Xid, dir: &Obj, obj: &Obj, permissions: Permissions, dirty: &mut Dirty) -> Result<()> {
        assert!(![Id::ROOT, self.files.home.dir.id()].contains(&obj.id()), "neither the root nor the store is stashed");
        assert!(
            self.view.transaction(xid).is_some_and(|txn| txn.phase != Phase::Committed),
            "a commit closes its shelf"
        );
        self.files.touch_slot(dirty, dir, &obj.trail.name);
        let bin = self.files.bin_for(xid, obj.id(), dirty)?;
        // A directory that changes its parent must be writable, though one that is removed need not be.
        let lifted: Vec<&Obj> = [obj.is_dir().then_some(obj), (permissions == Permissions::Lifted).then_some(dir)]
            .into_iter()
            .flatten()
            .collect();
        let rename = |name: &[u8]| Ok(dir.node.rename(&obj.trail.name, &*bin.0.node, name, RenameFlag::NoReplace)?);
        self.with_permissions_lifted(&lifted, || bin.add(obj.id(), rename).map(drop))?;
        if obj.is_dir() {
            self.files.locations.set(obj, Location::Stashed(xid));
        }
        Ok(())
    }
}

impl Files {
    /// Where transaction `xid` is to stash the object `id`. Notes it as about to change.
    pub fn bin_for(&self, xid: Xid, id: Id, dirty: &mut Dirty) -> Result<Bin> {
        let (shelf, bin) = self.stash.make_bin(xid, id)?;
        self.touch(dirty, [&bin.0, &shelf.0, &self.stash.top]);
        Ok(bin)
    }

    /// Moves the single of transaction `xid`, if it has one, to its shelf.
    pub fn shelve_single(&self, xid: Xid, dirty: &mut Dirty) -> Result<()> {
        let Some(single) = self.stash.single(xid)? else { return Ok(()) };
        let (top, bin) = (&self.stash.top.node, self.bin_for(xid, single.id(), dirty)?);
        let rename = |name: &[u8]| Ok(top.rename(&single.trail.name, &*bin.0.node, name, RenameFlag::NoReplace)?);
        bin.add(single.id(), rename).map(drop)
    }
}

/// The transaction's [`PAPERS`], made if need be.
pub fn papers(files: &Files, xid: Xid, dirty: &mut Dirty) -> Result<Obj> {
    let shelf = files.stash.make_shelf(xid)?.0;
    let papers = shelf.own_dir(PAPERS.as_bytes())?;
    files.touch(dirty, [&files.stash.top, &shelf, &papers]);
    Ok(papers)
}
