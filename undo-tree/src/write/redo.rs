//! Committing a small batch with one flush: logging how to redo it, and keeping its changes until they are forced.

use parking_lot::Mutex;
use undo_disk::{BLOCK, Id, Obj, Stat, Unsynced};
use undo_format::image::Image;
use undo_format::key::Key;
use undo_format::redo::{NameChange, Redo};
use undo_txn::Transaction;

use super::step::{NewFile, Step};
use crate::Result;
use crate::namespace::files::Files;
use crate::namespace::tree::Tree;
use crate::op::Op;

const MAX_CHANGES: usize = 32;
/// Beyond this, writing the bytes twice costs more than the two flushes that it saves.
const MAX_BYTES: usize = 256 << 10;

/// The changes of the promised commits, which are not yet synced.
#[derive(Debug, Default)]
pub struct Promised(pub Mutex<Unsynced>);

/// Whether a batch of `ops` is of the kind and the size that can commit with one flush.
pub fn may_be_promised(ops: &[Op]) -> bool {
    let size = |op: &Op| match op {
        Op::Put { data, .. } | Op::Create { data, .. } => Some(data.len()),
        Op::Unlink { .. } => Some(0),
        _ => None,
    };
    ops.len() <= MAX_CHANGES && ops.iter().map(size).sum::<Option<usize>>().is_some_and(|bytes| bytes <= MAX_BYTES)
}

/// A step's directory, its object, what it displaces, and the bytes of the file that it puts there.
type Parts<'s> = (&'s Obj, &'s Obj, Option<Stat>, Option<&'s [u8]>);

/// `None` if `step` cannot be redone.
fn parts<'s>(step: &'s Step) -> Option<Parts<'s>> {
    match step {
        Step::Place(NewFile { dir, file, data, replaced, .. }) => Some((dir, file, *replaced, Some(data))),
        Step::Remove { dir, obj } if !obj.is_dir() => Some((dir, obj, Some(obj.stat), None)),
        _ => None,
    }
}

/// Promises `steps`, whose new files are filled, if they are all that the transaction does and can be redone. Returns
/// whether it has.
pub(super) fn promise(txn: &mut Transaction<Files>, steps: &[(usize, Step)]) -> Result<bool> {
    let disk = txn.resource().disk.clone();
    let Some(parts) = steps.iter().map(|(_, step)| parts(step)).collect::<Option<Vec<_>>>() else { return Ok(false) };
    let bytes: usize = parts.iter().filter_map(|(.., data)| data.map(<[u8]>::len)).sum();
    // Recovery could not finish a change that the kernel refuses, so none may be in doubt.
    let is_own = |stat: &Stat| [0, stat.uid].contains(&disk.uid());
    let is_sure = |dir: &Obj| is_own(&dir.stat) && (disk.uid() == 0 || dir.stat.mode & 0o300 == 0o300);
    let are_all_sure = parts.iter().all(|(dir, _, old, _)| is_sure(dir) && old.iter().all(is_own));
    // A later transaction could change a displaced object through another name, and redo would take that for an edit.
    let is_linked = |(_, _, old, _): &Parts| old.is_some_and(|old| old.nlink > 1);
    let can_be_redone = are_all_sure && !parts.iter().any(is_linked) && disk.syncfs_reports_errors();
    if parts.len() > MAX_CHANGES || bytes > MAX_BYTES || !can_be_redone {
        return Ok(false);
    }
    let size = txn.plan(|plan| {
        let (tree, mut changes) = (Tree::new(plan), Vec::new());
        for &(_, obj, old, data) in &parts {
            let staged = |data| {
                Ok::<_, crate::Error>((
                    obj.id(),
                    tree.attributes(&Obj { stat: obj.node.stat()?, ..obj.clone() })?,
                    data,
                ))
            };
            let old = old.map(|old| (Id::of(&old), old.size, old.mtime));
            changes.push(NameChange { place: obj.trail.place(), old, new: data.map(staged).transpose()? });
        }
        // Redo must read a new file without lifting its mode. After a second crash, that ctime would pass for an edit.
        if disk.uid() != 0 && changes.iter().flat_map(|change| &change.new).any(|(_, new, _)| new.mode & 0o400 == 0) {
            return Ok(None);
        }
        let image = Redo { time: disk.now().into(), boot: plan.config().boot, changes }.encode();
        // Large xattrs can take it past the limit.
        let size = Some(image.len()).filter(|&size| size <= 2 * MAX_BYTES);
        size.map_or(Ok(()), |_| plan.log_ahead(&Key::Redo(plan.xid()).encode(), image)).map(|()| size)
    })?;
    size.map_or(Ok(false), |size| txn.promise((size as u64).max(parts.len() as u64 * BLOCK)).map(|()| true))
}
