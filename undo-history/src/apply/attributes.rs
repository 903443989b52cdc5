//! Setting owners, xattrs, mtimes and modes, last of all.
//!
//! The order matters. A write or a new owner clears setuid bits and capabilities, an ACL rewrites the mode, and a
//! directory's old mode may close the way to what it holds.

use std::path::PathBuf;

use undo_entry::Facts;
use undo_fs::archive::Hashing;
use undo_fs::{FileType, Op};

use super::{Applier, Locate};
use crate::Result;
use crate::draft::NodeId;

/// The most objects that go through the phases together.
const OBJECTS_AT_ONCE: usize = 2048;

struct Job {
    path: PathBuf,
    found: Facts,
    wanted: Facts,
    /// Whether the draft gives the object another mtime than it had on the disk.
    is_redated: bool,
    /// Whether the mode may have changed since `found`.
    is_mode_unsure: bool,
}

impl Applier<'_, '_> {
    /// Gives `nodes` the attributes that they have in the draft. Each directory must come before what it holds.
    pub(super) fn attributes(&mut self, nodes: &[NodeId], locate: Locate) -> Result<()> {
        for nodes in nodes.rchunks(OBJECTS_AT_ONCE) {
            let mut jobs = Vec::new();
            for &node in nodes.iter().rev() {
                let (object, path) = (self.draft.object(self.draft.node(node)?.object)?, locate(self.draft, node)?);
                let is_redated = object.on_disk.is_some_and(|(_, was)| was.mtime != object.facts.mtime);
                // A new object may have inherited an ACL, so its attributes are read from the disk.
                let found = self.disk.facts(&path, Hashing::Skip)?;
                jobs.extend(found.map(|found| Job {
                    path,
                    found,
                    wanted: object.facts,
                    is_redated,
                    is_mode_unsure: false,
                }));
            }
            self.set_attributes(jobs)?;
        }
        Ok(())
    }

    fn set_attributes(&mut self, mut jobs: Vec<Job>) -> Result<()> {
        let user = self.user;
        for job in jobs.iter_mut().filter(|job| (job.found.uid, job.found.gid) != (job.wanted.uid, job.wanted.gid)) {
            // Only root can give an object to another user, so without root a remade object stays the caller's.
            if user == 0 || job.found.uid == job.wanted.uid {
                self.op(Op::Chown { path: job.path.clone(), uid: Some(job.wanted.uid), gid: Some(job.wanted.gid) })?;
                job.found.xattrs.retain(|name, _| job.found.kind == FileType::Dir || name != b"security.capability");
                job.is_mode_unsure = true;
            }
        }
        for job in jobs.iter_mut().filter(|job| job.found.xattrs != job.wanted.xattrs) {
            let (path, found, wanted) = (|| job.path.clone(), &job.found, &job.wanted);
            if user != 0 && found.uid == user && found.mode & 0o600 != 0o600 && found.kind != FileType::Symlink {
                self.op(Op::Chmod { path: path(), mode: found.mode | 0o600 })?;
            }
            for name in found.xattrs.keys().filter(|name| !wanted.xattrs.contains_key(*name)) {
                self.op(Op::RemoveXattr { path: path(), name: name.clone() })?;
            }
            // The reverse order sets `user.*` xattrs before the ACL, which can take away the permission to set them.
            for (name, value) in
                wanted.xattrs.iter().rev().filter(|(name, value)| found.xattrs.get(*name) != Some(value))
            {
                self.op(Op::SetXattr { path: path(), name: name.clone(), data: value.clone() })?;
            }
            job.is_mode_unsure = true;
        }
        for Job { path, found, wanted, is_redated, .. } in &jobs {
            let is_due = found.kind != FileType::Dir || *is_redated;
            // Only root or the file's owner may set an mtime, though others may write to the file.
            if is_due && found.mtime != wanted.mtime && [0, found.uid].contains(&user) {
                self.op(Op::SetMtime { path: path.clone(), mtime: wanted.mtime })?;
            }
        }
        for Job { path, found, wanted, is_mode_unsure, .. } in &jobs {
            if found.kind != FileType::Symlink && (*is_mode_unsure || found.mode != wanted.mode) {
                self.op(Op::Chmod { path: path.clone(), mode: wanted.mode })?;
            }
        }
        self.send()
    }
}
