//! Finding out the [`Facts`] of an object.

use std::io;

use rustix::io::Errno;
use undo_disk::{Disk, Identity, Obj};
use undo_entry::Facts;
use undo_format::attributes::Attributes;
use undo_format::image::{CLOCK_LAG, MAX_HASHED};
use undo_tree::error::unless;
use undo_tree::namespace::tree::Tree;
use undo_tree::read::committed::Committed;

use crate::{FileType, Result};

/// Whether to work out [`Facts::digest`].
#[derive(Clone, Copy, Debug)]
pub enum Hashing<'a> {
    /// Leave it out.
    Skip,
    /// Read the file.
    Read,
    /// Read the file, unless its identity and times show it to be as it was when these facts were taken.
    UnlessLike(&'a Facts),
}

pub(super) fn attributes(facts: &Facts) -> Attributes {
    let Facts { mode, uid, gid, size, mtime, .. } = *facts;
    Attributes { mode, uid, gid, size, mtime, xattrs: facts.xattrs.clone() }
}

/// `facts` with its attributes replaced, and with no ctime.
pub(super) fn with_attributes(facts: &Facts, Attributes { mode, uid, gid, size, mtime, xattrs }: Attributes) -> Facts {
    Facts { mode, uid, gid, size, mtime, xattrs, ctime: None, target: facts.target.clone(), ..*facts }
}

/// All the facts but the digest.
fn undigested(disk: &dyn Disk, obj: &Obj, attributes: Attributes, is_as_on_disk: bool) -> io::Result<Facts> {
    let (stat, Attributes { mode, uid, gid, size, mtime, xattrs }) = (&obj.stat, attributes);
    // Until the clock has ticked, an edit could leave the same ctime, so a recent ctime proves nothing.
    let is_settled = is_as_on_disk && stat.ctime < (disk.now() - CLOCK_LAG).into();
    Ok(Facts {
        kind: stat.kind,
        identity: Identity::of(stat),
        nlink: stat.nlink,
        ctime: (is_settled || size > MAX_HASHED && stat.kind == FileType::File).then_some(stat.ctime),
        target: if stat.kind == FileType::Symlink { obj.node.target()? } else { Vec::new() },
        digest: None,
        mode,
        uid,
        gid,
        size,
        mtime,
        xattrs,
    })
}

/// A small file as the disk has it. This needs no view, and fails if the file's mode forbids reading.
pub(super) fn facts_on_disk(disk: &dyn Disk, file: &Obj) -> io::Result<Facts> {
    let open = Obj { node: file.node.open(false)?, ..file.clone() };
    let facts = undigested(disk, file, Attributes::new(&file.stat, open.node.xattrs()?), true)?;
    Ok(Facts { digest: Some(open.hash()?), ..facts })
}

/// The object as a reader of `tree` sees it, whatever its mode.
pub(super) fn facts_of(tree: &Tree, obj: &Obj, hashing: Hashing) -> Result<Facts> {
    let (reader, stat) = (Committed { tree }, &obj.stat);
    // A file that is going to be read is opened first, since its xattrs are then quicker to list.
    let is_read =
        matches!(hashing, Hashing::Read) && stat.kind == FileType::File && (1..=MAX_HASHED).contains(&stat.size);
    let open = is_read.then(|| unless(Errno::ACCESS, obj.node.open(false))).transpose()?.flatten();
    let open = open.map(|node| Obj { node, ..obj.clone() });
    let live_xattrs = || {
        unless(Errno::ACCESS, tree.attributes(open.as_ref().unwrap_or(obj))).map(|live| live.map(|live| live.xattrs))
    };
    let logged = reader.committed_with(obj, live_xattrs)?;
    let is_as_on_disk = logged.is_none() && !tree.view.has_aborted();
    let attributes = match logged {
        Some(logged) => logged,
        None => Attributes::new(stat, live_xattrs()?.unwrap_or_default()),
    };
    let (size, mut facts) = (attributes.size, undigested(&*tree.files.disk, obj, attributes, is_as_on_disk)?);
    let key = |facts: &Facts| (facts.identity, facts.ctime, facts.size, facts.mtime);
    facts.digest = match hashing {
        _ if stat.kind != FileType::File || size > MAX_HASHED => None,
        Hashing::Skip => None,
        Hashing::UnlessLike(known) if facts.ctime.is_some() && key(known) == key(&facts) => known.digest,
        _ if size == 0 => Some(twox_hash::XxHash3_128::oneshot(&[])),
        _ if is_as_on_disk => unless(Errno::ACCESS, open.as_ref().map_or_else(|| Ok(tree.hash(obj)?), Obj::hash))?,
        _ => {
            let read = tree.with_permissions_lifted(&[obj], || reader.read_file(obj, 0, size as usize));
            unless(Errno::ACCESS, read)?.map(|(bytes, _)| twox_hash::XxHash3_128::oneshot(&bytes))
        }
    };
    Ok(facts)
}
