//! Turning an ended transaction's shelf into an entry. It is part of the purge, and can be repeated at any point.
//!
//! 1. The manifest is made from the observations, and synced.
//! 2. Whatever else is on the shelf is purged as usual, and the observations are deleted.
//! 3. One rename moves the shelf into the archive.

use foldhash::{HashMap, HashSet};
use rustix::io::Errno;
use undo_txn::{Phase, ResourceManager};

use super::assemble::{Assembled, assemble};
use super::framing::{self, Reader, Writer};
use super::observe::{Observation, PAPERS, SEALED};
use super::{Manifest, Outcome, Summary, tag};
use crate::disk::Stat;
use crate::error::unless;
use crate::files::Files;
use crate::format::key::{BLOCK, Id};
use crate::namespace::object::Obj;
use crate::namespace::tree::Tree;
use crate::undo::{self, MAX_HASHED};
use crate::write::dirty::Dirty;
use crate::{FileType, RenameFlag, Result};

pub(super) const MANIFEST: &[u8] = b"manifest";

/// Each path on a shelf that stays, and whether all beneath it stays too.
pub(crate) type KeptPaths = HashMap<Vec<u8>, bool>;

/// Purges the view's transaction, and leaves an entry if it is kept. Returns whether it finished.
pub(crate) fn purge(tree: &Tree, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<bool> {
    let (files, xid) = (tree.files, tree.view.xid());
    files.captures.forget(xid);
    let is_committed = tree.view.transaction(xid).is_some_and(|txn| txn.phase == Phase::Committed);
    let outcome = if is_committed { Outcome::Committed } else { Outcome::RolledBack };
    let Some(tag) = tag::read(tree.view, outcome)? else { return undo::purge(tree, dirty, go_on) };
    loop {
        match file_away(tree, &tag, outcome, dirty, go_on) {
            Err(error) if files.is_out_of_space(&error) && files.archive.give_way(files) => continue,
            Err(error) if files.is_out_of_space(&error) && tag::may_give_up(tree.view, &error)? => {
                tag::give_up(tree.view, &error)?
            }
            Ok(Filed::Nothing) => {}
            filed => return filed.map(|filed| filed == Filed::Wholly),
        }
        return undo::purge(tree, dirty, go_on);
    }
}

#[derive(PartialEq, Eq)]
enum Filed {
    /// The transaction changed nothing in the end.
    Nothing,
    Partly,
    Wholly,
}

fn file_away(tree: &Tree, tag: &[u8], outcome: Outcome, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<Filed> {
    let (files, xid) = (tree.files, tree.view.xid());
    files.shelve_single(xid, dirty)?;
    let Some(shelf) = files.stash.shelf(xid)?.map(|shelf| shelf.0) else {
        // A killed process may have left the rename to be synced.
        files.archive.existing().inspect(|archive| files.touch(dirty, [archive]));
        return Ok(Filed::Nothing);
    };
    let Some(papers) = shelf.lookup(PAPERS.as_bytes())? else { return Ok(Filed::Nothing) };
    let ((mut number, time), mut written) = (tag::number(tree.view)?, Dirty::default());
    let archive = files.archive.made(files, &mut written)?;
    let (manifest, kept) = match read_back(files, &papers, &mut written)? {
        Some(made_earlier) => made_earlier,
        None => {
            let mut stashed = stashed(files, &shelf)?;
            if outcome == Outcome::RolledBack {
                // An entry expires. A directory cannot be linked, so one that is not the transaction's is rescued instead.
                let dirs = stashed.iter().filter(|(_, links)| links[0].stat.kind == FileType::Dir);
                for id in dirs.map(|(&id, _)| id).collect::<Vec<_>>() {
                    if !tree.log.has_made(id)? {
                        stashed.remove(&id);
                    }
                }
            }
            let paths =
                stashed.iter().map(|(&id, links)| (id, links.iter().map(|link| link.path.clone()).collect())).collect();
            let Some(Assembled { mut manifest, kept }) = assemble(observations(&papers, outcome)?, outcome, paths)
            else {
                return Ok(Filed::Nothing);
            };
            let bytes = take_stock(&mut manifest, &stashed);
            let (counts, items) = (manifest.counts(outcome), manifest.items.len() as u32);
            let summary = Summary { time, outcome, tag: tag.into(), counts, items, bytes };
            let mut kept: Vec<_> = kept.into_iter().collect();
            kept.sort_unstable();
            Writer::new().value(&summary)?.value(&manifest)?.value(&kept)?.write(
                files,
                &papers,
                MANIFEST,
                &mut written,
            )?;
            (manifest, kept)
        }
    };
    files.touch(&mut written, [&shelf, &papers]);
    files.sync(written)?;

    if !undo::purge_around(tree, &shelf, &kept.into_iter().collect(), dirty, go_on)? {
        return Ok(Filed::Partly);
    }
    files.sync_rescued(xid)?;
    let copies = manifest.objects.iter().filter_map(|object| object.old_bytes.as_ref()?.path.rsplit('/').next());
    let needed: HashSet<&[u8]> = copies.map(str::as_bytes).chain([MANIFEST]).collect();
    for name in papers.names()?.into_iter().filter(|name| !needed.contains(&name[..])) {
        unless(Errno::NOENT, papers.node.unlink(&name))?;
    }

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
        number = files.archive.next_number(tree.view)?;
    }
    files.stash.take_shelf(xid)?;
    files.stash.forget_shelves();
    Ok(Filed::Wholly)
}

type Written = (Manifest, Vec<(Vec<u8>, bool)>);

/// The manifest of an earlier try. That may not have synced it, so it is added to `dirty`.
fn read_back(files: &Files, papers: &Obj, dirty: &mut Dirty) -> Result<Option<Written>> {
    let Some(mut reader) = Reader::open(papers, MANIFEST)? else { return Ok(None) };
    let (Some(Summary { .. }), Some(manifest), Some(kept)) = (reader.value()?, reader.value()?, reader.value()?) else {
        return Ok(None);
    };
    files.touch_written(dirty, &reader.file);
    Ok(Some((manifest, kept)))
}

fn observations(papers: &Obj, outcome: Outcome) -> Result<Vec<Observation>> {
    if outcome == Outcome::Committed {
        let sealed = framing::read(papers, SEALED)?;
        if sealed.is_none() && papers.lookup(SEALED)?.is_some() {
            tracing::warn!("these changes cannot be kept in history, since what was noted of them is damaged");
        }
        return Ok(sealed.unwrap_or_default());
    }
    // A batch that is missing or torn was never synced, so no restore has relied on it.
    let mut batches: Vec<usize> =
        papers.names()?.iter().filter_map(|name| super::capture::batch_number(name)).collect();
    batches.sort_unstable();
    let mut all = Vec::new();
    for batch in batches {
        all.extend(
            framing::read::<Vec<Observation>>(papers, &super::capture::batch_name(batch))?.into_iter().flatten(),
        );
    }
    Ok(all)
}

/// One name on a shelf.
struct Link {
    path: Vec<u8>,
    stat: Stat,
    /// The space that a large file takes, which can be far less than its size.
    allocated: Option<u64>,
}

fn stashed(files: &Files, shelf: &Obj) -> Result<HashMap<Id, Vec<Link>>> {
    let (mut all, mut bins) = (HashMap::<Id, Vec<Link>>::default(), vec![None]);
    while let Some(bin) = bins.pop() {
        let bin: Option<Vec<u8>> = bin;
        let Some(dir) = bin.as_ref().map_or(Ok(Some(shelf.clone())), |name| shelf.lookup(name))? else { continue };
        for name in dir.names()? {
            let Some(obj) = unless(Errno::XDEV, dir.lookup(&name))?.flatten() else { continue };
            if bin.is_none() && obj.is_dir() && files.stash.is_bin(&obj) {
                bins.push(Some(name));
                continue;
            }
            let allocated = (obj.stat.size > MAX_HASHED).then(|| obj.node.allocated()).transpose()?;
            let path = bin.as_ref().map_or_else(|| name.clone(), |bin| [bin, &b"/"[..], &name].concat());
            all.entry(obj.id()).or_default().push(Link { path, stat: obj.stat, allocated });
        }
    }
    Ok(all)
}

/// Returns the space that the entry takes. A file that was written to on the shelf, through a descriptor that was
/// still open, is kept as it is now.
fn take_stock(manifest: &mut Manifest, stashed: &HashMap<Id, Vec<Link>>) -> u64 {
    let (mut bytes, mut counted) = (3 * BLOCK + 200 * manifest.items.len() as u64, HashSet::default());
    for item in manifest.items.iter().filter(|item| item.kept.is_some() && counted.insert(item.object)) {
        let facts = &mut manifest.objects[item.object as usize].after;
        let link = stashed.get(&Id::new(facts.identity.ino, facts.identity.born)).and_then(|links| links.first());
        if let Some(Link { stat, .. }) = link.filter(|_| facts.kind == FileType::File)
            && (stat.size, stat.mtime) != (facts.size, facts.mtime)
        {
            (facts.size, facts.mtime, facts.digest) = (stat.size, stat.mtime, None);
        }
        bytes += link.and_then(|link| link.allocated).unwrap_or(facts.size.next_multiple_of(BLOCK));
    }
    let copied = manifest.objects.iter().flat_map(|object| &object.old_bytes).flat_map(|old| &old.data);
    bytes + copied.map(|range| (range.end - range.start).next_multiple_of(BLOCK)).sum::<u64>()
}
