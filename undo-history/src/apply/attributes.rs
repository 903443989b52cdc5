//! Setting owners, xattrs, mtimes and modes, last of all.
//!
//! The order matters. A write or a new owner clears setuid bits and capabilities, an ACL rewrites the mode, and a
//! directory's old mode may close the way to what it holds.

use undo_fs::archive::{Facts, Hashing};
use undo_fs::{FileType, Op};

use super::{Applier, Locate};
use crate::Result;
use crate::draft::NodeId;

struct Job<'a> {
    node: NodeId,
    found: Facts,
    wanted: &'a Facts,
    /// Whether the mode may have changed since `found`.
    is_mode_unsure: bool,
}

impl Applier<'_, '_> {
    pub(super) fn attributes(&mut self, nodes: &[NodeId], locate: Locate) -> Result<()> {
        let (draft, user, mut jobs) = (self.draft, self.user, Vec::new());
        let mut nodes = nodes.to_vec();
        nodes.retain(|&node| self.is_touched[draft.nodes[node].object]);
        for node in nodes.into_iter().rev() {
            // A new object may have inherited an ACL, so what it has is looked up.
            let found = self.disk.facts(&locate(draft, node), Hashing::Skip)?;
            jobs.extend(found.map(|found| Job { node, found, wanted: draft.facts(node), is_mode_unsure: false }));
        }
        for job in jobs.iter_mut().filter(|job| (job.found.uid, job.found.gid) != (job.wanted.uid, job.wanted.gid)) {
            // Without root, what is made anew stays the user's.
            if user == 0 || job.found.uid == job.wanted.uid {
                self.op(Op::Chown {
                    path: locate(draft, job.node),
                    uid: Some(job.wanted.uid),
                    gid: Some(job.wanted.gid),
                })?;
                job.found.xattrs.retain(|name, _| job.found.kind == FileType::Dir || name != b"security.capability");
                job.is_mode_unsure = true;
            }
        }
        for job in jobs.iter_mut().filter(|job| job.found.xattrs != job.wanted.xattrs) {
            let (path, found, wanted) = (|| locate(draft, job.node), &job.found, job.wanted);
            if user != 0 && found.uid == user && found.mode & 0o600 != 0o600 && found.kind != FileType::Symlink {
                self.op(Op::Chmod { path: path(), mode: found.mode | 0o600 })?;
            }
            for name in found.xattrs.keys().filter(|name| !wanted.xattrs.contains_key(*name)) {
                self.op(Op::RemoveXattr { path: path(), name: name.clone() })?;
            }
            // The user's own come first, since an ACL can take away the permission to set them.
            for (name, value) in
                wanted.xattrs.iter().rev().filter(|(name, value)| found.xattrs.get(*name) != Some(value))
            {
                self.op(Op::SetXattr { path: path(), name: name.clone(), data: value.clone() })?;
            }
            job.is_mode_unsure = true;
        }
        for Job { node, found, wanted, .. } in &jobs {
            let on_disk = draft.objects[draft.nodes[*node].object].on_disk.as_ref();
            let is_due = found.kind != FileType::Dir || on_disk.is_some_and(|(_, was)| was.mtime != wanted.mtime);
            // Only its owner may set an mtime, though others may write to the file.
            if is_due && found.mtime != wanted.mtime && [0, found.uid].contains(&user) {
                self.op(Op::SetMtime { path: locate(draft, *node), mtime: wanted.mtime })?;
            }
        }
        for Job { node, found, wanted, is_mode_unsure } in &jobs {
            if found.kind != FileType::Symlink && (*is_mode_unsure || found.mode != wanted.mode) {
                self.op(Op::Chmod { path: locate(draft, *node), mode: wanted.mode })?;
            }
        }
        self.send()
    }
}
