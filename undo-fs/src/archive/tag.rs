//! What the log says of a kept transaction: that it is kept, under which number, and whether that was given up.

use bytes::Bytes;
use undo_entry::Outcome;
use undo_format::image::{Image, SlotImage};
use undo_format::key::{self, Key, decode_key};
use undo_tree::namespace::files::Files;
use undo_tree::namespace::tree::Tree;
use undo_txn::{ChangeCursor, Plan, View};

use crate::archive::hook::HasArchive;
use crate::{Error, Result, Timestamp};

/// When a transaction leaves an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Keep {
    /// Only if it commits. If the entry cannot be made the commit fails, unless that is for want of space.
    IfCommitted = 0,
    /// Also if it is rolled back, or caught by a crash. If the entry cannot be made the commit fails, unless the
    /// transaction has removed and overwritten nothing. A rollback then ends without one.
    Always = 1,
    /// Only if it commits. If the entry cannot be made, for any reason, the commit fails.
    Required = 2,
}

pub(crate) fn log(plan: &Plan<Files>, keep: Keep, tag: &[u8]) -> Result<()> {
    plan.needs_clean_up();
    plan.annotate(&Key::Tag(plan.xid()).encode(), [&[keep as u8], tag].concat())
}

/// The tag of the view's transaction, if it is to leave an entry when it ends in this way.
pub(crate) fn read(view: &View<Files>, outcome: Outcome) -> Result<Option<Bytes>> {
    let Some(owner) = view.owner(&Key::Tag(view.xid()).encode())? else { return Ok(None) };
    let image = view.image(&owner)?;
    let is_kept = image.first().is_some_and(|&keep| outcome == Outcome::Committed || keep == Keep::Always as u8)
        && !has_waived_entry(view)?;
    Ok(is_kept.then(|| image.slice(1..)))
}

/// Whether the view's transaction is marked as leaving no entry, whatever its tag says.
pub(super) fn has_waived_entry(view: &View<Files>) -> Result<bool> {
    let has = |key: Key| view.owner(&key.encode()).map(|owner| owner.is_some());
    Ok(has(Key::Unkept(view.xid()))? || has(Key::Unchanged(view.xid()))?)
}

/// Whether the view's transaction may commit without an entry, when making one has failed with `error`.
pub(super) fn may_commit_without(tree: &Tree, error: &Error) -> Result<bool> {
    let view = tree.view;
    let image = view.owner(&Key::Tag(view.xid()).encode())?.map(|owner| view.image(&owner)).transpose()?;
    Ok(match image.and_then(|image| image.first().copied()) {
        Some(keep) if keep == Keep::IfCommitted as u8 => view.resource().is_out_of_space(error),
        Some(keep) if keep == Keep::Always as u8 => !has_displaced(tree)?,
        _ => false,
    })
}

/// Whether the view's transaction has removed, replaced or overwritten anything older than itself.
fn has_displaced(tree: &Tree) -> Result<bool> {
    let (mut records, mut has_displaced) = (ChangeCursor::default(), false);
    while !records.is_finished() && !has_displaced {
        tree.view.next_changes(&mut records, |key, image| {
            has_displaced |= match decode_key(key)? {
                Key::Slot(_) => SlotImage::decode(&image)?.occupant.is_some(),
                Key::Block(id, _) | Key::Span(id, _) => !tree.log.has_made(id)?,
                _ => false,
            };
            Ok(())
        })?;
    }
    Ok(has_displaced)
}

pub(crate) fn log_epilogue(plan: &Plan<Files>, epilogue: &[u8]) -> Result<()> {
    plan.annotate(&Key::Epilogue(plan.xid()).encode(), epilogue.into())
}

pub(super) fn epilogue(view: &View<Files>) -> Result<Vec<u8>> {
    let owner = view.owner(&Key::Epilogue(view.xid()).encode())?;
    Ok(owner.map(|owner| view.image(&owner)).transpose()?.map(Vec::from).unwrap_or_default())
}

/// Lets the view's transaction end without an entry.
pub(crate) fn give_up(view: &View<Files>, cause: &dyn std::fmt::Display) -> Result<()> {
    tracing::warn!(%cause, "these changes cannot be kept in history");
    view.mark(&Key::Unkept(view.xid()).encode())
}

/// Gives the view's transaction the next number. Call it before any later transaction can have its keys, so that the
/// entries of a path are numbered in the order of its changes.
pub(crate) fn assign_number(view: &View<Files>) -> Result<(u64, Timestamp)> {
    let (xid, files) = (view.xid(), view.resource());
    let (number, time) = (files.archive().next_number(view)?, files.disk.now().into());
    files.archive().note_change();
    view.mark(&Key::Numbered { xid, number, time }.encode()).map(|()| (number, time))
}

/// The highest number in the keys that start with `prefix`, and its time.
pub(super) fn highest_number(view: &View<Files>, prefix: &[u8]) -> Result<Option<(u64, Timestamp)>> {
    let mut highest = None;
    for (key, _) in view.scan(prefix, &[], usize::MAX, |_| true)? {
        if let Key::Numbered { number, time, .. } = decode_key(&key)? {
            highest = highest.max(Some((number, time)));
        }
    }
    Ok(highest)
}

/// The number of the view's transaction. It gets one now if it has none, or a crash has lost it.
pub(crate) fn number(view: &View<Files>) -> Result<(u64, Timestamp)> {
    highest_number(view, &key::numbers_of(view.xid()))?.map_or_else(|| assign_number(view), Ok)
}
