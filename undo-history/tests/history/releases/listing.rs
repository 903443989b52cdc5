//! A tree as text, with a line for each path, as `tests/fixtures/record.py` writes it.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use undo_fs::{FileType, State, Xattrs};

struct Object {
    mode: u32,
    ino: u64,
    /// In nanoseconds.
    mtime: i64,
    xattrs: Xattrs,
    content: Content,
}

enum Content {
    Bytes(Vec<u8>),
    Target(PathBuf),
    Names(Vec<String>),
}

fn nanoseconds(sec: i64, nsec: impl Into<i64>) -> i64 {
    sec * 1_000_000_000 + nsec.into()
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap()
}

fn list(mut read: impl FnMut(&Path) -> Object) -> String {
    let (mut listing, mut pending, mut first_names) = (String::new(), vec![PathBuf::from(".")], HashMap::new());
    while let Some(path) = pending.pop() {
        let (object, name) = (read(&path), path.strip_prefix(".").unwrap().display().to_string());
        let mut line = format!("{name} {:o}", object.mode & 0o7777);
        match object.content {
            Content::Target(target) => line += &format!(" -> {}", target.display()),
            Content::Bytes(bytes) => {
                let first_name = first_names.entry(object.ino).or_insert(name.clone());
                line += &format!(" size={} crc={:08x} file={first_name}", bytes.len(), crc32fast::hash(&bytes));
                // Only large files, and those whose bytes never change, are sure to get their old mtimes back.
                if name.starts_with("large-") || name.starts_with("removed-") {
                    line += &format!(" mtime={}", object.mtime);
                }
            }
            Content::Names(mut names) => {
                names.sort();
                pending.extend(names.iter().rev().filter(|name| *name != ".undo").map(|name| path.join(name)));
            }
        }
        for (key, value) in object.xattrs.into_iter().filter(|(key, _)| key.starts_with(b"user.")) {
            line += &format!(" {}={}", text(key), text(value));
        }
        if !name.is_empty() {
            listing += &(line + "\n");
        }
    }
    listing
}

/// The tree as the kernel shows it.
pub(super) fn of_disk(root: &Path) -> String {
    list(|path| {
        let path = root.join(path);
        let meta = path.symlink_metadata().unwrap();
        let content = if meta.is_dir() {
            Content::Names(path.read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect())
        } else if meta.is_symlink() {
            Content::Target(path.read_link().unwrap())
        } else {
            Content::Bytes(fs::read(&path).unwrap())
        };
        let mtime = nanoseconds(meta.mtime(), meta.mtime_nsec());
        Object { mode: meta.mode(), ino: meta.ino(), mtime, xattrs: xattrs(&path), content }
    })
}

fn xattrs(path: &Path) -> Xattrs {
    let (mut names, mut value) = ([0; 256], [0; 256]);
    let len = rustix::fs::llistxattr(path, &mut names).unwrap();
    let with_value = |name: &[u8]| {
        let len = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        (name.to_vec(), value[..len].to_vec())
    };
    names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(with_value).collect()
}

/// The tree in one state of the store.
pub(super) fn of_state(state: impl State) -> String {
    list(|path| {
        let meta = state.metadata(path).unwrap();
        let content = match meta.kind {
            FileType::Dir => {
                let names = state.all_names(path).unwrap();
                Content::Names(names.into_iter().map(|name| name.into_string().unwrap()).collect())
            }
            FileType::Symlink => Content::Target(meta.target.unwrap()),
            _ => Content::Bytes(state.part(path, 0, meta.size as usize, None).unwrap().data),
        };
        let mtime = nanoseconds(meta.mtime.sec, meta.mtime.nsec);
        Object { mode: meta.mode, ino: meta.ino, mtime, xattrs: meta.xattrs, content }
    })
}
