//! Telling where an object lies: beneath the root, in the store's own directory, or outside.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, Result};
use undo_home::STORE_DIR;

use crate::ancestry::{Ancestry, Climbed};
use crate::credentials::{Proc, link_to};
use crate::mounts::{self, Mounts};
use crate::stat::{Object, Stat};
use crate::sys;

/// Up to this depth, each ending of a path in another mount is tried beneath the root.
const MAX_ENDINGS: usize = 32;

/// Whether this process runs under a command whose transaction is on `root`.
///
/// Such a process must not wait for that store, since the transaction is waiting for the process.
pub fn is_supervised(root: &Path) -> bool {
    // Without a supervisor this `rmdir` gives `ENOENT`. A supervisor refuses every change in the store with `EPERM`.
    undo_home::store_dir(root).is_ok_and(|store| rustix::fs::rmdir(store.join("is-supervised")) == Err(Errno::PERM))
}

#[derive(Debug, PartialEq, Eq)]
pub enum Place {
    /// Outside the root, and so not covered. That includes `.undo`, where it only holds links to a store elsewhere.
    Outside,
    /// Relative to the root, which is itself `.`.
    Inside(PathBuf),
    /// In the stash: to the command, it has been removed.
    Removed,
    /// The rest of the store's own directory.
    Home,
}

impl Place {
    /// The place of `path`, which is relative to the store's directory.
    fn in_store(path: &[u8]) -> Place {
        let mut names = path.split(|&byte| byte == b'/');
        if names.next() == Some(b"stash") && names.count() >= 2 { Place::Removed } else { Place::Home }
    }

    /// The place of `path`, which is relative to the root.
    fn beneath(path: &[u8], has_store_in_tree: bool) -> Place {
        match strip(path, STORE_DIR.as_bytes()) {
            None => Place::Inside(OsStr::from_bytes(if path.is_empty() { b"." } else { path }).into()),
            Some(rest) if has_store_in_tree => Place::in_store(rest),
            Some(_) => Place::Outside,
        }
    }
}

/// The rest of `path`, if it is `dir` or lies beneath it.
fn strip<'a>(path: &'a [u8], dir: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(dir.strip_suffix(b"/").unwrap_or(dir))?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
}

/// What follows each slash of `path`, and then `.`.
fn endings(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    (0..path.len()).filter(|&index| path[index] == b'/').map(|index| &path[index + 1..]).chain([&b"."[..]])
}

fn with_line_feeds(mut escaped: &[u8]) -> Vec<u8> {
    let mut path = Vec::new();
    while let Some((&first, rest)) = escaped.split_first() {
        let (byte, rest) = escaped.strip_prefix(br"\012").map_or((first, rest), |rest| (b'\n', rest));
        path.push(byte);
        escaped = rest;
    }
    path
}

/// The store's directory, where it lies outside the root.
struct OutsideStore {
    dir: Object,
    path: Vec<u8>,
}

impl OutsideStore {
    /// The way from the store to `object`, if it lies in there. `path` is what the kernel calls it.
    fn path_to<'a>(&self, object: &Stat, path: &'a [u8]) -> Option<&'a [u8]> {
        let own = &self.dir.stat;
        let leads_there = |rest: &&[u8]| {
            Stat::at_any_depth(self.dir.fd.as_fd(), rest).is_ok_and(|found| found.is_some_and(|found| found.is(object)))
        };
        match object.mount != own.mount && object.device == own.device {
            true => endings(path).find(leads_there),
            false => strip(path, &self.path),
        }
    }
}

pub struct Root {
    pub dir: Object,
    pub ancestry: RefCell<Ancestry>,
    mounts: RefCell<Mounts>,
    path: Vec<u8>,
    store: Option<OutsideStore>,
    /// The directory of the store's log.
    log: Option<Stat>,
}

impl Root {
    pub fn open(proc: &Proc, path: &Path) -> io::Result<Root> {
        let open = |path: &Path| {
            let dir = rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            Ok::<_, io::Error>((proc.path_of(&dir)?, Object::new(dir)?))
        };
        let store = undo_home::store_dir(path)?;
        let log = Stat::at(rustix::fs::CWD, store.join("log"))?;
        let store = Some(store).filter(|store| *store != path.join(STORE_DIR));
        let store = store.as_deref().map(open).transpose()?.map(|(path, dir)| OutsideStore { dir, path });
        let ((path, dir), ancestry) = (open(path)?, Ancestry::new(store.as_ref().map(|store| store.dir.stat)));
        Ok(Root { path, dir, ancestry: RefCell::new(ancestry), mounts: RefCell::new(Mounts::new()), store, log })
    }

    /// Where the root was when the run began.
    pub fn path(&self) -> &Path {
        OsStr::from_bytes(&self.path).as_ref()
    }

    pub fn is_log(&self, dir: &Stat) -> bool {
        self.log.is_some_and(|log| log.is(dir))
    }

    fn beneath(&self, path: &[u8]) -> Place {
        Place::beneath(path, self.store.is_none())
    }

    /// The place of the entry `name` of `dir`.
    fn place_in(&self, proc: &Proc, dir: &Object, name: &[u8]) -> Result<Place> {
        Ok(self.entry_of(self.place_of(proc, dir)?, name))
    }

    /// The place of the entry `name` of a directory that lies at `dir`.
    pub fn entry_of(&self, dir: Place, name: &[u8]) -> Place {
        match dir {
            Place::Inside(dir) if dir.as_os_str() == "." => self.beneath(name),
            Place::Inside(dir) => Place::Inside(dir.join(OsStr::from_bytes(name))),
            place => place,
        }
    }

    /// The place of an object that `thread` has reached. Its sandbox may show a part of the root under any path.
    pub fn place_for(&self, proc: &Proc, thread: u32, object: &Object) -> Result<Place> {
        let (place, own) = (self.place_of(proc, object)?, &self.dir.stat);
        let is_in_another_mount = object.stat.device == own.device && object.stat.mount != own.mount;
        if place != Place::Outside || !is_in_another_mount {
            return Ok(place);
        }
        let path = mounts::path_of(proc, thread, object)?;
        Ok(path.and_then(|path| Some(self.beneath(strip(path.as_os_str().as_bytes(), &self.path)?))).unwrap_or(place))
    }

    /// Whether `object` ends with a nested sandbox. Its path may be that of something real, also beneath the root.
    pub fn is_private(&self, proc: &Proc, object: &Object) -> Result<bool> {
        Ok(object.stat.device != self.dir.stat.device && self.mounts.borrow_mut().is_private(proc, object)?)
    }

    fn place_of(&self, proc: &Proc, object: &Object) -> Result<Place> {
        if self.is_private(proc, object)? {
            return Ok(Place::Outside);
        }
        let (own, stat) = (&self.dir.stat, &object.stat);
        let has_many_endings = |path: &[u8]| {
            stat.mount != own.mount
                && stat.device == own.device
                && path.split(|&byte| byte == b'/').count() > MAX_ENDINGS
        };
        let path = match proc.path_of(&object.fd) {
            Ok(path) if !has_many_endings(&path) => return self.place_by_path(proc, object, &path),
            Ok(path) => Some(path),
            Err(Errno::NAMETOOLONG) => None,
            Err(errno) => return Err(errno),
        };
        match (&object.found_at, path) {
            _ if stat.is(own) => Ok(self.beneath(b"")),
            _ if self.store.as_ref().is_some_and(|store| stat.is(&store.dir.stat)) => Ok(Place::Home),
            // `entry.dir` has no `found_at` of its own, so the recursion is one level deep.
            (Some(entry), _) if !entry.is_dots() => self.place_in(proc, &entry.dir, &entry.name),
            _ if stat.is_dir() => Ok(match self.ancestry.borrow_mut().path_of(&self.dir, object)? {
                Climbed::Beneath(path) => self.beneath(&path),
                Climbed::InStore => Place::Home,
                Climbed::Outside => Place::Outside,
            }),
            (_, Some(path)) => self.place_by_path(proc, object, &path),
            (_, None) => self.place_by_mapping(proc, object),
        }
    }

    /// Finds the place of a file whose path is too long for `readlink`. A file has no `..` to climb by, but the list of
    /// a process's mappings gives paths of any length.
    fn place_by_mapping(&self, proc: &Proc, file: &Object) -> Result<Place> {
        if file.stat.kind != FileType::RegularFile {
            return Err(Errno::NAMETOOLONG);
        }
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let readable = rustix::fs::open(link_to(&file.fd), flags, Mode::empty())?;
        let (start, maps) =
            sys::while_mapped(&readable, |address| (format!("{address:08x}-"), proc.read("self/maps")))?;
        let maps = maps?;
        let line = maps.split(|&byte| byte == b'\n').find(|line| line.starts_with(start.as_bytes()));
        let path = line.and_then(|line| line.get(line.iter().position(|&byte| byte == b'/')?..));
        let path = path.ok_or(Errno::NAMETOOLONG)?;
        // The list shows both a line feed and a literal `\012` as `\012`, so both readings are tried.
        let unescaped = with_line_feeds(path);
        match self.place_by_path(proc, file, &unescaped)? {
            Place::Inside(inside) if self.holds(&inside, &file.stat) => Ok(Place::Inside(inside)),
            place if unescaped == path => Ok(place),
            _ => self.place_by_path(proc, file, path),
        }
    }

    fn place_by_path(&self, proc: &Proc, object: &Object, path: &[u8]) -> Result<Place> {
        let own = &self.dir.stat;
        if let Some(rest) = self.store.as_ref().and_then(|store| store.path_to(&object.stat, path)) {
            return Ok(Place::in_store(rest));
        }
        if object.stat.mount == own.mount {
            // Another program may have moved the root, so its present path is tried too.
            let rest = strip(path, &self.path);
            let rest = if rest.is_some() { rest } else { strip(path, &proc.path_of(&self.dir.fd)?) };
            return Ok(rest.map_or(Place::Outside, |rest| self.beneath(rest)));
        }
        // A bind mount, or another namespace's, shows the same objects with another start to their paths.
        if object.stat.device == own.device {
            for rest in endings(path) {
                if self.holds(Path::new(OsStr::from_bytes(rest)), &object.stat) {
                    return Ok(self.beneath(rest));
                }
            }
        }
        // An object on a mount beneath the root counts as inside, so that the store refuses to change it.
        Ok(strip(path, &self.path).map_or(Place::Outside, |rest| self.beneath(rest)))
    }

    /// Whether `path`, from the root, is seen to lead to `object`.
    pub fn holds(&self, path: &Path, object: &Stat) -> bool {
        self.find(path, object).is_some()
    }

    /// The present state of `object`, if `path` from the root is seen to lead to it.
    pub fn find(&self, path: &Path, object: &Stat) -> Option<Stat> {
        Stat::at_any_depth(self.dir.fd.as_fd(), path.as_os_str().as_bytes()).ok()?.filter(|found| found.is(object))
    }

    /// Whether `dir` is the root, the store, or a directory above either.
    pub fn lies_in(&self, dir: &Stat) -> bool {
        let is_dir = |path: &Path| matches!(Stat::at(rustix::fs::CWD, path), Ok(Some(found)) if found.is(dir));
        let mut paths = [&self.path].into_iter().chain(self.store.as_ref().map(|store| &store.path));
        dir.is_dir() && paths.any(|path| Path::new(OsStr::from_bytes(path)).ancestors().any(is_dir))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_make_a_prefix() {
        assert_eq!(strip(b"/srv/app/x", b"/srv/app"), Some(&b"x"[..]));
        assert_eq!(strip(b"/srv/app", b"/srv/app"), Some(&b""[..]));
        assert_eq!(strip(b"/srv/apple", b"/srv/app"), None);
        assert_eq!(strip(b"/srv", b"/"), Some(&b"srv"[..]));
    }

    #[test]
    fn the_stores_directory_is_only_the_one_at_the_top() {
        assert_eq!(Place::beneath(b".undo", true), Place::Home);
        assert_eq!(Place::beneath(b".undone", true), Place::Inside(".undone".into()));
        assert_eq!(Place::beneath(b"a/.undo", true), Place::Inside("a/.undo".into()));
        assert_eq!(Place::beneath(b".undo/stash/7", true), Place::Home);
        assert_eq!(Place::beneath(b".undo/stash/7/12", true), Place::Removed);
        assert_eq!(Place::beneath(b".undo/stash", false), Place::Outside);
    }
}
