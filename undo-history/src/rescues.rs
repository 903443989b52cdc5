//! What an undo keeps for good before it changes anything.

use std::path::{Path, PathBuf};

use undo_fs::FileType;
use undo_fs::archive::Inspector;
use undo_table::{Scratch, Table};

use crate::Result;
use crate::content::{Content, Patch, parts};
use crate::draft::{Children, Draft, NodeId, Origin, path_of};

/// The name that an object is rescued under, and why.
type Note = (Vec<u8>, String);
/// The fields of a [`Content`].
type Version = (Option<Vec<u8>>, Vec<Patch>, u64);

pub(crate) struct Rescues {
    /// The objects that are kept as the disk has them, by their paths there.
    linked: Table<Vec<u8>, Note>,
    /// The files that only the draft has.
    copied: Table<u64, (Version, Note)>,
    copies: u64,
}

fn bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_encoded_bytes()
}

impl Rescues {
    pub(crate) fn new(scratch: &Scratch) -> Rescues {
        Rescues { linked: Table::new(scratch), copied: Table::new(scratch), copies: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.copies == 0 && self.linked.scan(&()).next().is_none()
    }

    /// Adds what the disk has at `path`.
    pub(crate) fn add_path(&mut self, path: PathBuf, as_path: PathBuf, why: &str) -> Result<()> {
        Ok(self.linked.insert(&bytes(path), &(bytes(as_path), why.into()))?)
    }

    /// Adds `top` and all beneath it, as the draft has them. Later entries may have changed or removed any of that.
    pub(crate) fn add_node(&mut self, draft: &Draft, top: NodeId, as_path: PathBuf, why: &str) -> Result<()> {
        let mut due = vec![(top, as_path, false)];
        while let Some((id, as_path, is_linked_with_its_dir)) = due.pop() {
            let node = draft.node(id)?;
            let is_on_disk = node.origin != Origin::New;
            let mut children = Children::of(id);
            while let Some((name, child)) = draft.next_child(&mut children)? {
                let is_linked = is_on_disk && draft.node(child)?.is_in_place();
                due.push((child, as_path.join(path_of(&name)), is_linked));
            }
            if node.kind == FileType::File && draft.object(node.object)?.is_patched {
                let Content { base, patches, size } = draft.content(node.object)?;
                self.copied.insert(&self.copies, &((base.map(bytes), patches, size), (bytes(as_path), why.into())))?;
                self.copies += 1;
            } else if is_on_disk && !is_linked_with_its_dir {
                self.add_path(draft.disk_path(id)?, as_path, why)?;
            }
        }
        Ok(())
    }

    /// Rescues it all, durably.
    pub(crate) fn carry_out(&self, disk: &Inspector) -> Result<()> {
        for row in self.linked.scan(&()) {
            let (path, (as_path, why)) = row?;
            disk.rescue(path_of(&path), path_of(&as_path), &why)?;
        }
        for row in self.copied.scan(&()) {
            let (_, ((base, patches, size), (as_path, why))) = row?;
            let (content, as_path) =
                (Content { base: base.map(|it| path_of(&it).into()), patches, size }, path_of(&as_path));
            content.verify(disk, || Ok(Path::to_owned(as_path)))?;
            let all = 0..size;
            let parts = parts(std::slice::from_ref(&all));
            disk.rescue_bytes(
                parts.map(|it| content.read(disk, it.start, (it.end - it.start) as usize)),
                as_path,
                &why,
            )?;
        }
        Ok(())
    }
}
