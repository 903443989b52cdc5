//! The state of one object, in enough detail to tell later whether it has changed.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::unless;
use crate::external::Identity;
use crate::format::attributes::Attributes;
use crate::namespace::object::Obj;
use crate::namespace::tree::Tree;
use crate::read::committed::Committed;
use crate::undo::{CLOCK_LAG, MAX_HASHED};
use crate::{FileType, Result, Timestamp, Xattrs};

/// The state of an object. The order and types of its fields are part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the rest are those of Metadata")]
pub struct Facts {
    pub kind: FileType,
    pub identity: Identity,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub nlink: u64,
    pub mtime: Timestamp,
    /// Its ctime, if any later change is sure to leave another. A file too large for a digest has it all the same.
    pub ctime: Option<Timestamp>,
    pub xattrs: Xattrs,
    /// Where it points, if it is a symlink.
    pub target: Vec<u8>,
    /// The XXH3-128 of a file's bytes, if there are at most 4 MiB and they could be read.
    pub digest: Option<u128>,
}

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

impl Facts {
    /// Whether the mode, the owner and the xattrs are the same.
    pub fn has_attributes_of(&self, other: &Facts) -> bool {
        (self.mode, self.uid, self.gid, &self.xattrs) == (other.mode, other.uid, other.gid, &other.xattrs)
    }

    pub(super) fn attributes(&self) -> Attributes {
        let Facts { mode, uid, gid, size, mtime, .. } = *self;
        Attributes { mode, uid, gid, size, mtime, xattrs: self.xattrs.clone() }
    }

    /// The same contents, with other attributes.
    pub(super) fn with(&self, Attributes { mode, uid, gid, size, mtime, xattrs }: Attributes) -> Facts {
        Facts { mode, uid, gid, size, mtime, xattrs, ctime: None, target: self.target.clone(), ..*self }
    }

    /// The object as a reader of `tree` sees it, whatever its mode.
    pub(super) fn of(tree: &Tree, obj: &Obj, hashing: Hashing) -> Result<Facts> {
        let (reader, stat) = (Committed { tree }, &obj.stat);
        // A file that is going to be read is opened first, since its xattrs are then quicker to list.
        let is_read =
            matches!(hashing, Hashing::Read) && stat.kind == FileType::File && (1..=MAX_HASHED).contains(&stat.size);
        let open = is_read.then(|| unless(Errno::ACCESS, obj.node.open(false))).transpose()?.flatten();
        let open = open.map(|node| Obj { node, ..obj.clone() });
        let live_xattrs = || {
            unless(Errno::ACCESS, tree.attributes(open.as_ref().unwrap_or(obj)))
                .map(|live| live.map(|live| live.xattrs))
        };
        let logged = reader.committed_with(obj, live_xattrs)?;
        let is_as_on_disk = logged.is_none() && !tree.view.has_aborted();
        let Attributes { mode, uid, gid, size, mtime, xattrs } = match logged {
            Some(logged) => logged,
            None => Attributes::new(stat, live_xattrs()?.unwrap_or_default()),
        };
        // Until the clock has ticked, an edit could leave the very same time.
        let is_settled = is_as_on_disk && stat.ctime < (tree.files.disk.now() - CLOCK_LAG).into();
        let mut facts = Facts {
            kind: stat.kind,
            identity: Identity { ino: stat.ino, born: stat.born },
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
        };
        let key = |facts: &Facts| (facts.identity, facts.ctime, facts.size, facts.mtime);
        facts.digest = match hashing {
            _ if stat.kind != FileType::File || size > MAX_HASHED => None,
            Hashing::Skip => None,
            Hashing::UnlessLike(known) if facts.ctime.is_some() && key(known) == key(&facts) => known.digest,
            _ if size == 0 => Some(twox_hash::XxHash3_128::oneshot(&[])),
            _ if is_as_on_disk => unless(Errno::ACCESS, open.as_ref().map_or_else(|| tree.hash(obj), Obj::hash))?,
            _ => {
                let read = tree.with_permissions_lifted(&[obj], || reader.read_file(obj, 0, size as usize));
                unless(Errno::ACCESS, read)?.map(|(bytes, _)| twox_hash::XxHash3_128::oneshot(&bytes))
            }
        };
        Ok(facts)
    }
}

impl From<Facts> for crate::Metadata {
    fn from(Facts { kind, identity, mode, uid, gid, size, nlink, mtime, xattrs, target, .. }: Facts) -> Self {
        let target = (kind == FileType::Symlink).then(|| crate::namespace::object::into_path(target));
        crate::Metadata { kind, mode, uid, gid, size, ino: identity.ino, nlink, mtime, target, xattrs }
    }
}
