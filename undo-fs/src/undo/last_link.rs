//! Whether a purge may delete a link to a file that its transaction did not make.
//!
//! Undo stashes each link that the transaction made, and the file then lives on under its own name. But another program
//! may have moved the file to a name that undo emptied, and the link in the stash is then the one that matters. A link
//! count above one does not rule that out: a link in history expires, and one that another transaction has made can be
//! taken back or purged. If no other link lasts, the file is rescued.

use foldhash::HashMap;
use undo_txn::{Phase, Xid};

use crate::external::passing_name;
use crate::format::key::{self, Id, Key, Place, Role};
use crate::namespace::object::Obj;
use crate::namespace::tree::Tree;
use crate::{Error, Result};

/// Other transactions go on during a purge, so a count of their links is repeated if the file's has changed meanwhile.
const MAX_COUNTS: usize = 4;

/// Judges the links in the stash of one transaction, which is undone.
#[derive(Default)]
pub(super) struct LastLinks {
    /// For each file with further links to come: its link count by then, and how many of its links do not last. While
    /// that count holds, the file need not be looked into again.
    known: HashMap<Id, (u64, u64)>,
}

impl LastLinks {
    /// Whether `file` has another link that lasts. If so, the caller may delete this one.
    pub(super) fn has_lasting_link(&mut self, tree: &Tree, file: &Obj) -> Result<bool> {
        let (id, mut links) = (file.id(), file.node.stat()?.nlink);
        let mut fleeting = self.known.remove(&id).filter(|&(expected, _)| expected == links).map(|known| known.1);
        for _ in 0..MAX_COUNTS {
            if links < 2 || fleeting.is_some() {
                break;
            } else if is_in_place(tree, id)? {
                fleeting = Some(0);
            } else {
                let counted = count_fleeting(tree, id)?.unwrap_or(links);
                let is_steady = std::mem::replace(&mut links, file.node.stat()?.nlink) == links;
                fleeting = is_steady.then_some(counted);
            }
        }
        let Some(fleeting) = fleeting.filter(|fleeting| links > 1 + fleeting) else { return Ok(false) };
        if links > 2 {
            self.known.insert(id, (links - 1, fleeting));
        }
        Ok(true)
    }
}

/// A purge cannot lift the mode of a directory, so it cannot see a place that such a mode hides.
fn is_hidden(error: &Error) -> bool {
    matches!(error, Error::Engine(undo_txn::Error::Again))
}

/// The other transactions that have to do with a file.
fn others(tree: &Tree, id: Id) -> Result<Vec<(Xid, Phase)>> {
    let lockers = tree.log.lockers(id)?.into_iter().map(|locker| locker.xid).filter(|&xid| xid != tree.view.xid());
    Ok(lockers.filter_map(|xid| Some((xid, tree.view.transaction(xid)?.phase))).collect())
}

/// Whether the file has a name outside the store, other than a link that an active transaction has made.
fn is_in_place(tree: &Tree, id: Id) -> Result<bool> {
    // A command has brought it in from outside the root, where its other name is out of sight.
    let xid = tree.view.xid();
    let (moves, passing) = (key::intentions_by(id, xid, Role::Moved), passing_name(xid));
    let has_come_in =
        || tree.log.find_location(&moves, |place, _| Ok((place.name == passing.as_bytes()).then_some(())));
    if tree.log.has_command()? && has_come_in()?.is_some() {
        return Ok(true);
    }
    let others = others(tree, id)?;
    let holds_it = |place: Place| {
        for &(xid, _) in others.iter().filter(|(_, phase)| *phase == Phase::Active) {
            if tree.view.owner(&Key::Intention { id, xid, role: Role::Linked, place }.encode())?.is_some() {
                return Ok(None);
            }
        }
        tree.held_at(id, place)
    };
    // Undo has nearly always put it back where the transaction took it from.
    for prefix in [moves, key::intentions_of(id)] {
        match tree.log.find_location(&prefix, |place, _| holds_it(place)) {
            Ok(None) => {}
            Err(error) if is_hidden(&error) => return Ok(true),
            found => return found.map(|_| true),
        }
    }
    Ok(false)
}

/// For a file that is not in place: how many of its links other transactions have made, and may delete with no thought
/// for the file. `None` if all the rest may be in history.
fn count_fleeting(tree: &Tree, id: Id) -> Result<Option<u64>> {
    let (mut fleeting, mut is_accounted_for) = (0, tree.files.archive.existing().is_none());
    for (xid, phase) in others(tree, id)? {
        let (mut in_its_hands, mut made) = (tree.files.stash.count(xid, id)?, 0);
        // The purge of a transaction that is undone makes this check itself.
        if !matches!(phase, Phase::Aborted | Phase::Reverted) {
            tree.log.find_location(&key::intentions_by(id, xid, Role::Linked), |place, _| {
                made += 1;
                match (phase == Phase::Active).then(|| tree.held_at(id, place)).transpose() {
                    Err(error) if is_hidden(&error) => {}
                    held => in_its_hands += u64::from(held?.flatten().is_some()),
                }
                Ok(None::<()>)
            })?;
        }
        fleeting += made.min(in_its_hands);
        // With more than it has made, the transaction means to remove the file, or will look after it.
        is_accounted_for |= in_its_hands > made;
    }
    Ok(is_accounted_for.then_some(fleeting))
}
