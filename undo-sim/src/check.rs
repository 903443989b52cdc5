//! Comparing a tree with what it should hold. Each check returns the first difference.

use std::fmt::Debug;
use std::path::Path;

use rustix::io::Errno;
use undo_disk::Disk;
use undo_fs::{FileType, Reader};
use undo_home::STORE_DIR;

use crate::Machine;
use crate::object::{ANY_INO, Object, Snapshot};

fn same<T: PartialEq + Debug>(path: &str, found: T, wanted: T) -> Result<(), String> {
    if found == wanted { Ok(()) } else { Err(format!("{path:?} has {found:?}, and should have {wanted:?}")) }
}

/// Checks that reads through the store give `wanted`.
pub fn check_reads(reader: Reader, wanted: &Snapshot) -> Result<(), String> {
    check_reads_as(0, reader, wanted)
}

/// Leaves out what the modes in `wanted` hide from `uid`.
pub(crate) fn check_reads_as(uid: u32, reader: Reader, wanted: &Snapshot) -> Result<(), String> {
    let may = |object: &Object, access: u32| uid == 0 || object.mode & access != 0;
    let failed = |error: undo_fs::Error| format!("a read failed: {error}");
    for (path, object) in &wanted.0 {
        if !path.match_indices('/').all(|(end, _)| may(&wanted.0[&path[..end]], 0o100)) {
            continue;
        }
        let stat = reader.stat(path).map_err(failed)?;
        let found = (stat.kind, if object.ino == ANY_INO { ANY_INO } else { stat.ino }, stat.mode, stat.uid, stat.gid);
        same(path, found, (object.kind, object.ino, object.mode, object.uid, object.gid))?;
        if !object.is_dir() {
            same(path, (stat.mtime, stat.size), (object.mtime, object.content.size + object.target.len() as u64))?;
        }
        if !may(object, 0o400) {
            continue;
        }
        same(path, &stat.xattrs, &object.xattrs)?;
        match object.kind {
            FileType::Dir => {
                let prefix = if path == "." { String::new() } else { format!("{path}/") };
                let below = wanted.0.range(prefix.clone()..).map_while(|(path, _)| path.strip_prefix(&prefix));
                let names = below.filter(|name| *name != "." && !name.contains('/')).map(Into::into).collect();
                same(path, reader.list(path).map_err(failed)?, names)?;
            }
            FileType::File => {
                let (found, bytes) = (reader.read(path).map_err(failed)?, object.content.bytes());
                if found != bytes {
                    let at = found.iter().zip(&bytes).take_while(|(found, wanted)| found == wanted).count();
                    same(path, (at, found.get(at)), (at, bytes.get(at)))?;
                }
            }
            _ => same(path, stat.target.unwrap_or_default().as_os_str().as_encoded_bytes(), &object.target)?,
        }
    }
    Ok(())
}

/// Checks that the disk itself holds `wanted`, holes and all.
pub(crate) fn check_tree(machine: &Machine, wanted: &Snapshot) -> Result<(), String> {
    check_same(&machine.snapshot(), wanted)
}

pub(crate) fn check_same(found: &Snapshot, wanted: &Snapshot) -> Result<(), String> {
    same("the disk", found.0.keys().collect::<Vec<_>>(), wanted.0.keys().collect())?;
    for ((path, found), wanted) in found.0.iter().zip(wanted.0.values()).filter(|((_, found), wanted)| found != wanted)
    {
        let mtime = if found.is_dir() { wanted.mtime } else { found.mtime };
        let ino = if wanted.ino == ANY_INO { ANY_INO } else { found.ino };
        same(path, &Object { mtime, ino, ..(**found).clone() }, wanted)
            .map_err(|cause| format!("on the disk, {cause}"))?;
    }
    Ok(())
}

/// Checks that the disk itself holds `wanted`, that the stash is empty, and that nothing was rescued.
pub fn check_disk(machine: &Machine, wanted: &Snapshot) -> Result<(), String> {
    check_drained(machine, wanted, Excused::Nothing)
}

/// What may be among the rescued files although no other program has been at work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Excused {
    Nothing,
    /// After a crash, undo names a file whose mtime is well past its transaction's last record, and an undo that was cut
    /// short can leave such an mtime. So copies may be rescued. So may a new file that undo was emptying on a full disk,
    /// and one whose mode was lifted when the crash came.
    Copies,
    /// A power cut may have lost the records of changes under a cover. All that those made or wrote may be rescued, but
    /// no image may be left unrestored.
    Suspects,
}

impl Excused {
    pub(crate) fn copies_if(is_late: bool) -> Excused {
        if is_late { Excused::Copies } else { Excused::Nothing }
    }
}

pub(crate) fn check_drained(machine: &Machine, wanted: &Snapshot, excused: Excused) -> Result<(), String> {
    check_tree(machine, wanted)?;
    let within = |dir: String| machine.list(&dir).into_iter().map(move |name| format!("{dir}/{name}"));
    let rescued = within(format!("{STORE_DIR}/rescued")).flat_map(within);
    let is_image = |path: &str| {
        [".unrestored", ".old-blocks", ".old-metadata", ".old-content", ".new-content"]
            .iter()
            .any(|end| path.ends_with(end))
    };
    let is_copy = |path: &str| {
        let stat = machine.node(path).and_then(|node| node.stat());
        !is_image(path)
            && stat.is_ok_and(|stat| {
                stat.kind == FileType::File
                    && (stat.mode == 0o600
                        || machine.has_emptied(stat.born)
                        || machine.uid() != 0 && stat.mode & 0o400 == 0)
            })
    };
    let rescued = rescued.filter(|path| match excused {
        Excused::Nothing => true,
        Excused::Copies => !is_copy(path),
        Excused::Suspects => is_image(path),
    });
    match within(format!("{STORE_DIR}/stash")).chain(rescued).next() {
        Some(path) => Err(format!("{path} is left: {}", machine.outline(&path))),
        None => Ok(()),
    }
}

/// Whether `error` is a denial that some mode in `tree` accounts for, on the way to the paths that it names.
pub(crate) fn is_due_denial(error: &undo_fs::Error, tree: &Snapshot) -> bool {
    let undo_fs::Error::At { path, to, .. } = error else { return false };
    let on_the_way = [path].into_iter().chain(to).flat_map(|path| path.ancestors()).chain([Path::new(".")]);
    let is_restricted = |object: &Object| !object.mode & if object.is_dir() { 0o700 } else { 0o600 } != 0;
    error.raw_os_error() == Some(Errno::ACCESS.raw_os_error())
        && on_the_way.filter_map(|path| tree.0.get(path.to_str()?)).any(|object| is_restricted(object))
}
