//! Turning an ended transaction's shelf into an entry. It is part of the purge, and can be repeated at any point.
//!
//! 1. The manifest is made from the observations, and synced.
//! 2. Whatever else is on the shelf is purged as usual, and the observations are deleted.
//! 3. One rename moves the shelf into the archive.

use foldhash::{HashMap, HashSet};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use undo_txn::{Phase, ResourceManager};

use super::assemble::{Assembled, assemble};
use super::framing::{Reader, Writer, encode};
use super::gather::Gathered;
use super::observe::PAPERS;
use super::{Object, Outcome, Summary, changes, tag};
use crate::error::unless;
use crate::files::Files;
use crate::format::key::{BLOCK, Id};
use crate::namespace::object::Obj;
use crate::namespace::tree::Tree;
use crate::undo::{self, MAX_HASHED};
use crate::write::dirty::Dirty;
use crate::{FileType, RenameFlag, Result, Timestamp};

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
    let needed = match read_back(files, &papers, &mut written)? {
        Some(made_earlier) => made_earlier,
        None => {
            let Some((manifest, needed)) = make_manifest(tree, [&shelf, &papers], time, outcome, tag)? else {
                return Ok(Filed::Nothing);
            };
            manifest.write(files, &papers, MANIFEST, &mut written).map(|()| needed)?
        }
    };
    files.touch(&mut written, [&shelf, &papers]);
    files.sync(written)?;

    if !undo::purge_around(tree, &shelf, &needed.kept.into_iter().collect(), dirty, go_on)? {
        return Ok(Filed::Partly);
    }
    files.sync_rescued(xid)?;
    let needed: HashSet<&[u8]> = needed.copies.iter().map(String::as_bytes).chain([MANIFEST]).collect();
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

/// What an entry needs of its shelf. The order and types of these fields are part of the format.
#[derive(Serialize, Deserialize)]
struct Needed {
    /// See [`KeptPaths`].
    kept: Vec<(Vec<u8>, bool)>,
    /// The files among its papers that hold old bytes.
    copies: Vec<String>,
}

/// Reads the manifest that an earlier try has left. The file may be unsynced, so it is added to `dirty`.
fn read_back(files: &Files, papers: &Obj, dirty: &mut Dirty) -> Result<Option<Needed>> {
    let Some(mut reader) = Reader::open(papers, MANIFEST)? else { return Ok(None) };
    let is_whole = reader.encoded()?.is_some() && reader.encoded()?.is_some();
    let needed = if is_whole { reader.value()? } else { None };
    Ok(needed.inspect(|_| files.touch_written(dirty, &reader.file)))
}

/// The manifest's file. `None` if the transaction changed nothing in the end.
fn make_manifest(
    tree: &Tree,
    [shelf, papers]: [&Obj; 2],
    time: Timestamp,
    outcome: Outcome,
    tag: &[u8],
) -> Result<Option<(Writer, Needed)>> {
    let (stashed, mut gathered) = (stashed(tree, shelf, outcome)?, Gathered::read(papers, outcome)?);
    let links_of = |id: Id| {
        let rest = &stashed[stashed.partition_point(|link| link.id < id)..];
        &rest[..rest.partition_point(|link| link.id == id)]
    };
    let Some(Assembled { items, objects, kept }) =
        assemble(&mut gathered, outcome, |id| links_of(id).iter().map(|link| &link.path[..]))
    else {
        return Ok(None);
    };
    let (mut bytes, mut needed) = (3 * BLOCK + 200 * items.len() as u64, Needed { kept, copies: Vec::new() });
    // A `Manifest` is put together one object at a time, since they would take far more memory all decoded.
    let (mut encoded, mut is_altered) = (encode(&objects.len())?, Vec::new());
    for (own_items, (id, brief)) in items.chunk_by(|a, b| a.object == b.object).zip(objects) {
        let mut object = gathered.objects.decode(brief)?;
        // What rolled-back work wrote to a file and then removed is not worth keeping, unless the file has another name.
        let was_there = own_items.iter().any(|item| item.before.is_some());
        if outcome == Outcome::RolledBack && !was_there && object.after.nlink < 2 {
            (object.before, object.old_bytes) = (None, None);
        }
        if own_items.iter().any(|item| item.kept.is_some()) {
            bytes += take_stock(&mut object, links_of(id).first());
        }
        if let Some(old) = &object.old_bytes {
            bytes += old.data.iter().map(|range| (range.end - range.start).next_multiple_of(BLOCK)).sum::<u64>();
            needed.copies.extend(old.path.rsplit('/').next().map(String::from));
        }
        is_altered.push(object.before.is_some());
        encoded.extend(encode(&object)?);
    }
    drop((gathered, stashed));
    let counts = changes::counts(&items, |object| is_altered[object as usize], outcome);
    let summary = Summary { time, outcome, tag: tag.into(), counts, items: items.len() as u32, bytes };
    let (mut file, encoded_items) = (Writer::new().value(&summary)?, encode(&items)?);
    drop(items);
    file.push_encoded(&[&encoded_items, &encoded]);
    Ok(Some((file.value(&needed)?, needed)))
}

/// One name on a shelf.
struct Stashed {
    id: Id,
    path: Box<[u8]>,
    size: u64,
    mtime: Timestamp,
    /// The space that a large file takes, which can be far less than its size.
    allocated: Option<u64>,
}

/// What an entry can keep of a shelf, in the order of the identities.
fn stashed(tree: &Tree, shelf: &Obj, outcome: Outcome) -> Result<Vec<Stashed>> {
    let (mut all, mut bins) = (Vec::new(), vec![None]);
    while let Some(bin) = bins.pop() {
        let bin: Option<Vec<u8>> = bin;
        let Some(dir) = bin.as_ref().map_or(Ok(Some(shelf.clone())), |name| shelf.lookup(name))? else { continue };
        for name in dir.names()? {
            let Some(obj) = unless(Errno::XDEV, dir.lookup(&name))?.flatten() else { continue };
            if bin.is_none() && obj.is_dir() && tree.files.stash.is_bin(&obj) {
                bins.push(Some(name));
                continue;
            }
            // Another program's directory must not expire with the entry. It is left out, so the purge rescues it.
            if outcome == Outcome::RolledBack && obj.is_dir() && !tree.log.has_made(obj.id())? {
                continue;
            }
            let allocated = (obj.stat.size > MAX_HASHED).then(|| obj.node.allocated()).transpose()?;
            let path = bin.as_ref().map_or_else(|| name.clone(), |bin| [bin, &b"/"[..], &name].concat()).into();
            all.push(Stashed { id: obj.id(), path, size: obj.stat.size, mtime: obj.stat.mtime, allocated });
        }
    }
    all.sort_by_key(|link| link.id);
    Ok(all)
}

/// Returns the space that a kept object takes. A file that was written to on the shelf, through a descriptor that was
/// still open, is kept as it is now.
fn take_stock(object: &mut Object, link: Option<&Stashed>) -> u64 {
    let facts = &mut object.after;
    if let Some(link) = link.filter(|_| facts.kind == FileType::File)
        && (link.size, link.mtime) != (facts.size, facts.mtime)
    {
        (facts.size, facts.mtime, facts.digest) = (link.size, link.mtime, None);
    }
    link.and_then(|link| link.allocated).unwrap_or(facts.size.next_multiple_of(BLOCK))
}
