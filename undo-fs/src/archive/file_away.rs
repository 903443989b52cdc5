//! Turning an ended transaction's shelf into an entry. It is part of the purge, and can be repeated at any point.
//!
//! 1. The manifest is made from the observations, and synced. A small commit has done that along with its changes.
//! 2. Whatever else is on the shelf is purged as usual, and the observations are deleted.
//! 3. One rename moves the shelf into the archive.

use std::io;
use std::sync::Arc;

use foldhash::HashSet;
use rustix::io::Errno;
use undo_disk::{BLOCK, Obj};
use undo_entry::assemble::assemble;
use undo_entry::gather::Gathered;
use undo_entry::manifest_file::{self, MANIFEST, Opened};
use undo_entry::observation::PAPERS;
use undo_entry::{Manifest, Outcome, Summary, changes};
use undo_format::key::Key;
use undo_table::Scratch;
use undo_tree::error::unless;
use undo_tree::namespace::built;
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::history::Need;
use undo_tree::namespace::tree::Tree;
use undo_tree::undo;
use undo_txn::Phase;

use super::stock::Stock;
use super::tag;
use crate::archive::hook::HasArchive;
use crate::{Error, RenameFlag, Result, Timestamp};

// A shelf becomes an entry by a rename, so both must use one name for their papers.
const _: () = assert!(PAPERS.eq_ignore_ascii_case(undo_tree::namespace::stash::PAPERS));

/// [`History::file_away`](undo_tree::namespace::history::History::file_away).
///
/// On a full disk the entry of a rollback is given up, which frees the transaction's own output. That of a commit may
/// hold the only copy of what was removed, so its purge fails, and is tried again later.
pub(super) fn try_to_keep(tree: &Tree, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<Option<bool>> {
    let (files, xid) = (tree.files, tree.view.xid());
    files.archive().captures.forget(xid);
    let is_committed = tree.view.transaction(xid).is_some_and(|txn| txn.phase == Phase::Committed);
    if !is_committed {
        files.archive().made_early.lock().remove(&xid);
    }
    let gathered = files.archive().gathered.lock().take_if(|(own, _)| *own == xid);
    let mut gathered = gathered.filter(|_| is_committed).map(|(_, all)| all);
    let outcome = if is_committed { Outcome::Committed } else { Outcome::RolledBack };
    // The purge deletes the observations one by one. No entry must be made of those that a crash leaves.
    let without_entry = || tag::has_waived_entry(tree.view)?.then(|| tree.view.flush_log()).transpose().map(|_| None);
    let Some(tag) = tag::read(tree.view, outcome)? else { return without_entry() };
    loop {
        match file_away(tree, (&tag, outcome), gathered.take(), dirty, go_on) {
            Err(error) if !files.is_out_of_space(&error) => return Err(error),
            Err(_) if is_committed && (files.reserve.release() || files.archive().give_way(files, Need::Room)) => {
                continue;
            }
            Err(error) if !is_committed || tag::may_commit_without(tree, &error)? => tag::give_up(tree.view, &error)?,
            Ok(Filed::Nothing) => {}
            filed => return filed.map(|filed| Some(filed == Filed::Wholly)),
        }
        return without_entry();
    }
}

#[derive(PartialEq, Eq)]
enum Filed {
    /// The transaction changed nothing in the end.
    Nothing,
    Partly,
    Wholly,
}

fn file_away(
    tree: &Tree,
    (tag, outcome): (&[u8], Outcome),
    gathered: Option<Gathered>,
    dirty: &mut Dirty,
    go_on: &dyn Fn() -> bool,
) -> Result<Filed> {
    let (files, xid) = (tree.files, tree.view.xid());
    let made_early = files.archive().made_early.lock().remove(&xid);
    files.shelve_single(xid, dirty)?;
    let Some(shelf) = files.stash.shelf(xid)?.map(|shelf| shelf.0) else {
        // The shelf may be in the archive already, renamed by a process that was killed before it synced the rename.
        files.archive().existing().inspect(|archive| files.touch(dirty, [archive]));
        return Ok(Filed::Nothing);
    };
    let Some(papers) = shelf.lookup(PAPERS.as_bytes())? else { return Ok(Filed::Nothing) };
    let ((mut number, time), mut written) = (tag::number(tree.view)?, Dirty::default());
    let (archive, scratch) = (files.archive().made(files, &mut written)?, files.scratch());
    let made_earlier = read_back(&scratch, &papers, outcome)?;
    let keeps_all_bytes = made_early.filter(|_| made_earlier.is_some());
    let manifest = match made_earlier {
        Some((manifest, file)) => {
            files.touch_written(&mut written, &file);
            Some(manifest)
        }
        None => match gathered.map_or_else(|| Gathered::read(&scratch, &papers, outcome), |all| Ok(Some(all)))? {
            Some(all) => make_manifest(tree, &scratch, all, [&shelf, &papers], (time, outcome, tag), &mut written)?,
            None => return rescue(tree, written).map(|()| Filed::Nothing),
        },
    };
    let Some(Manifest { shelf: mut kept, .. }) = manifest else {
        // A commit needs no mark, since its observations are one file.
        (outcome == Outcome::RolledBack).then(|| tree.view.mark(&Key::Unchanged(xid).encode())).transpose()?;
        return Ok(Filed::Nothing);
    };
    files.touch(&mut written, [&shelf, &papers]);
    kept.settle()?;
    match keeps_all_bytes {
        Some(_) => files.touch(dirty, [&files.home.dir]),
        None => files.sync(written)?,
    }

    if !undo::purge_around(tree, &shelf, &kept, dirty, go_on)? {
        return Ok(Filed::Partly);
    }
    files.sync_rescued(xid)?;
    papers.all_names::<Error>(|name| {
        if name != MANIFEST && kept.get(&[PAPERS.as_bytes(), b"/", name].concat())?.is_none() {
            unless(Errno::NOENT, papers.node.unlink(name))?;
        }
        Ok(true)
    })?;

    files.touch(dirty, [&files.stash.top, &archive, &shelf, &papers]);
    let rename = |number: u64| {
        files.stash.top.node.rename(
            &shelf.trail.name,
            &*archive.node,
            number.to_string().as_bytes(),
            RenameFlag::NoReplace,
        )
    };
    while unless(Errno::EXIST, rename(number))?.is_none() {
        number = files.archive().next_number(tree.view)?;
    }
    files.archive().note_change();
    files.stash.take_shelf(xid)?;
    files.stash.forget_shelves();
    if keeps_all_bytes == Some(true) {
        tree.view.spare_images();
    }
    Ok(Filed::Wholly)
}

/// Makes the manifest of a transaction that is about to commit, so that the commit's sync takes it in. No other
/// transaction may be unfinished, since its undo could take something from the shelf.
///
/// `written` is the number of files whose old bytes it has logged, if it has logged no other bytes.
pub(super) fn make_early(tree: &Tree, written: Option<usize>, dirty: &mut Dirty) -> Result<()> {
    let (files, xid, outcome) = (tree.files, tree.view.xid(), Outcome::Committed);
    let (shelf, scratch) = (files.stash.make_shelf(xid)?.0, files.scratch());
    let papers = undo_tree::write::papers(files, xid, dirty)?;
    let (Some(tag), Some(all)) = (tag::read(tree.view, outcome)?, Gathered::read(&scratch, &papers, outcome)?) else {
        return Ok(());
    };
    let time = tag::number(tree.view)?.1;
    if let Some(manifest) = make_manifest(tree, &scratch, all, [&shelf, &papers], (time, outcome, &tag), dirty)? {
        // A file that was given its old bytes again has no item.
        let mut kept = HashSet::default();
        for number in 0..manifest.end {
            let object = manifest.items.get(&number)?.map(|item| item.object);
            kept.extend(object.filter(|it| it.old_bytes.is_some()).map(|it| it.after.identity));
        }
        files.archive().made_early.lock().insert(xid, written == Some(kept.len()));
    }
    Ok(())
}

/// The manifest that was made earlier, with its file, unless it is torn or was made for a commit that has then failed.
fn read_back(scratch: &Scratch, papers: &Obj, outcome: Outcome) -> Result<Option<(Manifest, Obj)>> {
    let Some(opened) = Opened::in_papers(papers)?.filter(|it| it.summary.outcome == outcome) else { return Ok(None) };
    let file = opened.file().clone();
    let Some(manifest) = opened.manifest(scratch, Arc::new(file.node.clone()))? else { return Ok(None) };
    match manifest.verify() {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(None),
        verified => Ok(verified.map(|()| Some((manifest, file)))?),
    }
}

/// A shelf whose observations are damaged may hold the only copy of what the commit removed, so it is not purged.
fn rescue(tree: &Tree, mut dirty: Dirty) -> Result<()> {
    tracing::warn!("these changes cannot be kept in history, since what was noted of them is damaged");
    tree.files.rescue_shelf(tree.view.xid(), &mut dirty)?;
    tree.files.sync(dirty)
}

/// Writes the manifest's file. `None` if the transaction changed nothing in the end.
fn make_manifest(
    tree: &Tree,
    scratch: &Scratch,
    gathered: Gathered,
    [shelf, papers]: [&Obj; 2],
    (time, outcome, tag): (Timestamp, Outcome, &[u8]),
    dirty: &mut Dirty,
) -> Result<Option<Manifest>> {
    let mut stock = Stock::take(scratch, tree, [shelf, papers], outcome)?;
    let Some(mut manifest) = assemble(scratch, gathered, outcome == Outcome::Committed, &mut stock)? else {
        return Ok(None);
    };
    if outcome == Outcome::RolledBack && super::expiry::fills_the_disk(tree.files, stock.bytes)? {
        return undo_tree::error::errno(Errno::NOSPC);
    }
    let (counts, epilogue) = (changes::count(&manifest)?, tag::epilogue(tree.view)?);
    let has_built = note_built(tree, &mut manifest)?;
    let summary = |size: u64| {
        let bytes = stock.bytes + size.next_multiple_of(BLOCK) + 2 * BLOCK;
        Summary {
            time,
            outcome,
            tag: tag.into(),
            epilogue,
            counts,
            items: manifest.end,
            bytes,
            has_built,
            is_incomplete: false,
        }
    };
    manifest_file::write(&tree.files.syncer, papers, &manifest, summary, dirty)?;
    Ok(Some(manifest))
}

/// Copies the log's marks on the outputs of builds to their items. Returns whether any has one.
fn note_built(tree: &Tree, manifest: &mut Manifest) -> Result<bool> {
    let mut has_built = false;
    built::for_each(tree, |file| {
        for number in manifest.links(file).collect::<io::Result<Vec<_>>>()? {
            let mut item = manifest.item(number)?;
            (item.object.is_built, has_built) = (true, true);
            manifest.items.insert(&number, &item)?;
        }
        Ok(())
    })?;
    Ok(has_built)
}
