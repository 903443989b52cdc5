//! The last passes over what a transaction has changed, before it is decided.

use undo_disk::{Id, Obj};
use undo_format::attributes::Attributes;
use undo_format::image::{CLOCK_LAG, Finding, Image, MAX_HASHED, ObjectImage, Seal, State};
use undo_format::key::{Key, Role, decode_key};
use undo_state::{FileType, Timestamp, Xattrs};
use undo_txn::{ChangeCursor, Transaction};

use crate::Result;
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::files::Files;
use undo_tree::namespace::tree::Tree;
use undo_tree::write::planner::Planner;

/// The object of a record, if the transaction has changed more of it than its names.
enum Changed {
    Nothing,
    /// Another program has moved the object to where the store cannot find it.
    Lost(Id),
    Found {
        obj: Obj,
        is_written: bool,
    },
}

fn changed_object(tree: &Tree, key: &[u8], image: &[u8]) -> Result<Changed> {
    let Key::Object(id) = decode_key(key)? else { return Ok(Changed::Nothing) };
    let ObjectImage { place, state } = Image::decode(image)?;
    if state == (State::Made { is_dir: true }) {
        return Ok(Changed::Nothing);
    }
    let Some(obj) = tree.locate_along(id, &[place])? else { return Ok(Changed::Lost(id)) };
    let is_file = obj.stat.kind == FileType::File;
    Ok(match state {
        State::Made { .. } if !is_file => Changed::Nothing,
        State::Made { .. } => Changed::Found { obj, is_written: true },
        _ => Changed::Found { obj, is_written: is_file && tree.log.has_role(id, tree.view.xid(), Role::Written)? },
    })
}

/// Records the state that the transaction leaves each object in. A later difference is then known to be another
/// program's, whenever it comes.
pub(super) fn seal(txn: &mut Transaction<Files>) -> Result<()> {
    let (mut records, mut newest_unhashed) = (ChangeCursor::default(), Timestamp::default());
    while !records.is_finished() {
        txn.plan(|plan| {
            let planner = Planner::new(plan);
            let tree = &planner.tree;
            plan.next_changes(&mut records, |key, image| {
                let (obj, is_written) = match changed_object(tree, key, &image)? {
                    Changed::Nothing => return Ok(()),
                    Changed::Lost(id) => {
                        return plan.annotate(&Key::Seal(id, plan.xid()).encode(), unmatched().encode());
                    }
                    Changed::Found { obj, is_written } => (obj, is_written),
                };
                // An earlier transaction's undo must not change the file after it is sealed.
                planner.access_contents(&obj, 0..u64::MAX)?;
                let hash = (is_written && obj.stat.size <= MAX_HASHED).then(|| tree.hash(&obj)).transpose()?;
                // Reading may have lifted the mode, which moves the ctime.
                let (attributes, ctime) = (tree.attributes(&obj)?, obj.node.stat()?.ctime);
                if is_written && hash.is_none() {
                    newest_unhashed = newest_unhashed.max(ctime);
                }
                let finding = if is_written { tree.note_sealed(&obj) } else { Finding::Unknown };
                let seal = Seal { attributes, ctime, hash, finding };
                plan.annotate(&Key::Seal(obj.id(), plan.xid()).encode(), seal.encode())
            })
        })?;
    }
    // Until the clock has ticked, an edit to an unhashed file could leave the sealed times unchanged and go unseen.
    let disk = &txn.resource().disk;
    if newest_unhashed > (disk.now() - CLOCK_LAG).into() {
        disk.pause(CLOCK_LAG);
    }
    Ok(())
}

/// A seal that nothing matches, for a lost object that undo may yet meet.
fn unmatched() -> Seal {
    let never = Timestamp::default();
    let attributes = Attributes { mode: 0, uid: 0, gid: 0, size: u64::MAX, mtime: never, xattrs: Xattrs::new() };
    Seal { attributes, ctime: never, hash: None, finding: Finding::Unknown }
}

/// Syncs each file that the transaction has made or written. It is for files that a command has written, where a sync
/// of the whole filesystem does not report their errors.
pub(super) fn sync_each_file(txn: &mut Transaction<Files>) -> Result<()> {
    let mut records = ChangeCursor::default();
    while !records.is_finished() {
        let mut dirty = Dirty::default();
        let walked = txn.read(|view| {
            let tree = Tree::new(view);
            let walked = view.next_changes(&mut records, |key, image| {
                if dirty.is_crowded(&*tree.files.disk) {
                    return Err(undo_txn::Error::Again.into());
                } else if let Changed::Found { obj, is_written: true } = changed_object(&tree, key, &image)? {
                    let node = tree.with_permissions_lifted(&[&obj], || Ok(obj.node.open(false)?))?;
                    tree.files.touch_written(&mut dirty, &Obj { node, ..obj });
                }
                Ok(())
            });
            if dirty.is_crowded(&*tree.files.disk) { Ok(()) } else { walked }
        });
        walked.and_then(|()| txn.resource().sync(dirty)).inspect_err(|error| txn.fail(error))?;
    }
    Ok(())
}
