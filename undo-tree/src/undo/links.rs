//! Whether the purge of a rollback may delete a further link to an older file.
//!
//! A link count above one is not enough: the other link may be in history, or in another transaction's stash.

use undo_disk::{Id, Place};
use undo_format::image::{Image, SlotImage};
use undo_format::key::{self, Key, Role, passing_name};

use crate::namespace::locations::Handles;
use crate::namespace::stash::Bin;
use crate::namespace::tree::Tree;
use crate::{Error, Result};

/// Whether the file is where the view's transaction found it, or in the tree at a name that another has logged.
pub(super) fn is_at_a_logged_name(tree: &Tree, id: Id) -> Result<bool> {
    // A cached handle's trail may be out of date, so directories are opened afresh.
    let (handles, xid) = (Handles::new(0), tree.view.xid());
    let tree = &Tree::with_handles(tree.view, &handles);
    let any = |prefix: Vec<u8>, test: &dyn Fn(Place) -> Result<bool>| {
        tree.log.find_location(&prefix, |place, _| Ok(test(place)?.then_some(()))).map(|found| found.is_some())
    };
    let is_where_it_was = |place: Place| {
        // A command has brought the file in from outside the root, where its other name is out of sight.
        let is_from_outside = place.name == passing_name(xid).as_bytes();
        Ok(is_from_outside || tree.held_at(id, place)?.is_some())
    };
    let is_in_tree = |place: Place| {
        let is_there_now = tree.held_at(id, place)?.is_some_and(|(dir, _)| dir.trail.is_in_tree());
        Ok(is_there_now || is_due_back(tree, id, place)?)
    };
    let has_an_old_name = || any(key::intentions_by(id, xid, Role::Moved), &is_where_it_was);
    let has_a_name_in_tree = || any(key::intentions_of(id), &is_in_tree);
    let look = || Ok(has_an_old_name()? || has_a_name_in_tree()?);
    match look() {
        // A purge cannot lift a directory's mode. It trusts that the file is in the place which such a mode hides.
        Err(Error::Engine(undo_txn::Error::Again)) => Ok(true),
        found => found,
    }
}

/// Whether an unfinished transaction has stashed the file from `place`. Its rollback puts the file back, and its commit
/// removes the file on purpose.
fn is_due_back(tree: &Tree, id: Id, place: Place) -> Result<bool> {
    let Some(owner) = tree.view.owner(&Key::Slot(place).encode())?.filter(|owner| owner.has_changed_it()) else {
        return Ok(false);
    };
    let was_the_occupant = SlotImage::decode(&tree.view.image(&owner)?)?.occupant == Some(id);
    // If the owner has given the file another name, the link in its stash may be one of its own making.
    let has_another_name = || tree.log.first_location(&key::arrivals_by(id, owner.xid)).map(|place| place.is_some());
    let is_stashed = || tree.files.stash.fetch(owner.xid, id, Bin::find).map(|link| link.is_some());
    Ok(was_the_occupant && !has_another_name()? && is_stashed()?)
}
