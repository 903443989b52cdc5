//! Whether a purge may delete a link to a file that its transaction did not make.
//!
//! Undo stashes each link that the transaction made, and the file then lives on under its own name. But another program
//! may have moved the file to a name that undo emptied, and the link in the stash is then the one that matters. A link
//! count above one does not rule that out: a link in history expires, and one that another transaction has made can be
//! taken back or purged. If no other link lasts, the file is rescued.

use undo_txn::Phase;

use crate::external::passing_name;
use crate::format::key::{self, Id, PlaceBuf, Role};
use crate::namespace::object::Obj;
use crate::namespace::tree::Tree;
use crate::{Error, Result};

/// Other transactions go on during a purge, so a count of their links is repeated if the file's has changed meanwhile.
const MAX_COUNTS: usize = 4;

/// The links of a file in other transactions' hands.
#[derive(Default)]
struct OthersLinks {
    /// Those that a transaction has made itself, and may delete with no thought for the file.
    spare: u64,
    /// Where an open transaction has spare links in the tree.
    spare_places: Vec<PlaceBuf>,
    /// Whether a stash has one that is not spare. Its transaction means to remove the file, or will look after it.
    is_stashed: bool,
}

/// Whether a file in the stash of the view's transaction, which is undone, has another link that lasts.
pub(super) fn has_lasting_link(tree: &Tree, file: &Obj) -> Result<bool> {
    let mut links = file.node.stat()?.nlink;
    for _ in 0..MAX_COUNTS {
        if links < 2 {
            break;
        }
        let others = others_links(tree, file.id())?;
        if std::mem::replace(&mut links, file.node.stat()?.nlink) == links {
            let has_no_history = tree.files.archive.existing().is_none();
            return Ok(links > 1 + others.spare
                && (has_no_history || others.is_stashed || is_in_place(tree, file.id(), &others.spare_places)?));
        }
    }
    Ok(false)
}

/// A purge cannot lift the mode of a directory, so it cannot see a place that such a mode hides.
fn is_hidden(error: &Error) -> bool {
    matches!(error, Error::Engine(undo_txn::Error::Again))
}

fn others_links(tree: &Tree, id: Id) -> Result<OthersLinks> {
    let mut links = OthersLinks::default();
    for xid in tree.log.lockers(id)?.into_iter().map(|locker| locker.xid).filter(|&xid| xid != tree.view.xid()) {
        let (stashed, mut made) = (tree.files.stash.count(xid, id)?, 0);
        let (phase, earlier) = (tree.view.transaction(xid).map(|txn| txn.phase), links.spare_places.len());
        // The purge of a transaction that is undone makes this check itself.
        if !matches!(phase, Some(Phase::Aborted | Phase::Reverted)) {
            tree.log.find_location(&key::intentions_by(id, xid, Role::Linked), |place, _| {
                made += 1;
                match (phase == Some(Phase::Active)).then(|| tree.held_at(id, place)).transpose() {
                    Err(error) if is_hidden(&error) => {}
                    held => links.spare_places.extend(held?.flatten().map(|_| place.into())),
                }
                Ok(None::<()>)
            })?;
        }
        links.spare += made.min(stashed + (links.spare_places.len() - earlier) as u64);
        links.is_stashed |= stashed > made;
    }
    Ok(links)
}

/// Whether the file has a name outside the store, other than those in `spare`.
fn is_in_place(tree: &Tree, id: Id, spare: &[PlaceBuf]) -> Result<bool> {
    // A command has brought it in from outside the root, where its other name is out of sight.
    let xid = tree.view.xid();
    let (moves, passing) = (key::intentions_by(id, xid, Role::Moved), passing_name(xid));
    let has_come_in =
        || tree.log.find_location(&moves, |place, _| Ok((place.name == passing.as_bytes()).then_some(())));
    if tree.log.has_command()? && has_come_in()?.is_some() {
        return Ok(true);
    }
    // Undo has nearly always put it back where the transaction took it from.
    for prefix in [moves, key::intentions_of(id)] {
        let found = tree.log.find_location(&prefix, |place, _| {
            if spare.iter().any(|spare| spare.as_place() == place) { Ok(None) } else { tree.held_at(id, place) }
        });
        match found {
            Ok(None) => {}
            Err(error) if is_hidden(&error) => return Ok(true),
            found => return found.map(|_| true),
        }
    }
    Ok(false)
}
