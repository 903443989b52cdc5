//! Where a directory lies when the kernel will not say, because its path is longer than `PATH_MAX`.
//!
//! The answer comes from climbing by `..`, and each step is remembered. So a command that works its way down a tree
//! costs one step for each directory, and not the whole depth for each call.
//!
//! The supervisor reports the command's own moves and removals as it makes them. Another program's are noticed when a
//! path is checked against the tree, which happens at its first use after [`Ancestry::doubt`].

use std::os::fd::{AsFd, OwnedFd};

use foldhash::HashMap;
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};
use undo_state::Timestamp;

use crate::resolve::HANDLE;
use crate::stat::{Object, Stat};

/// A directory as one mount shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    mount: u64,
    device: (u32, u32),
    ino: u64,
    born: (i64, u32),
}

impl Key {
    fn of(&Stat { mount, device, ino, born: Timestamp { sec, nsec }, .. }: &Stat) -> Key {
        Key { mount, device, ino, born: (sec, nsec) }
    }
}

#[derive(Debug)]
enum Known {
    Root,
    InStore,
    Outside,
    Entry { parent: Key, name: Vec<u8>, checked_in: u64 },
}

/// Where a directory lies.
#[derive(Debug, PartialEq, Eq)]
pub enum Climbed {
    /// At this path from the root.
    Beneath(Vec<u8>),
    /// In a store that is outside the root.
    InStore,
    Outside,
}

#[derive(Debug, Default)]
pub struct Ancestry {
    /// The store's directory, if it is outside the root.
    store: Option<Stat>,
    dirs: HashMap<Key, Known>,
    /// How often [`Ancestry::doubt`] has been called.
    round: u64,
    /// The steps by `..` so far.
    #[cfg(test)]
    steps: usize,
}

impl Ancestry {
    pub(crate) fn new(store: Option<Stat>) -> Ancestry {
        Ancestry { store, ..Ancestry::default() }
    }

    /// Where `dir` lies.
    pub fn path_of(&mut self, root: &Object, dir: &Object) -> Result<Climbed> {
        for _ in 0..2 {
            match self.climb(root, dir).and_then(|()| self.recall(root, &dir.stat)) {
                Err(Errno::STALE) => self.dirs.clear(),
                path => return path,
            }
        }
        Err(Errno::STALE)
    }

    /// Marks the remembered paths for checking, since another program may have moved directories.
    pub fn doubt(&mut self) {
        self.round += 1;
        self.dirs.retain(|_, known| !matches!(known, Known::Outside | Known::InStore));
    }

    /// The command has made `object` under `name` in `parent`, or moved it there.
    pub fn arrived(&mut self, parent: &Stat, name: &[u8], object: &Stat) {
        let parent = Key::of(parent);
        if object.is_dir() && matches!(self.dirs.get(&parent), Some(Known::Root | Known::Entry { .. })) {
            self.dirs.insert(Key::of(object), Known::Entry { parent, name: name.into(), checked_in: self.round });
        } else {
            self.removed(object);
        }
    }

    /// The command is removing `object`, so its inode number may pass to another.
    pub fn removed(&mut self, object: &Stat) {
        self.dirs.remove(&Key::of(object));
    }

    /// Learns the way from `dir` up to a directory that is known.
    fn climb(&mut self, root: &Object, dir: &Object) -> Result<()> {
        // Names take a listing of each parent, so a first pass finds out whether they are needed.
        let (mut unknown, mut above) = (Vec::new(), None::<Object>);
        let is_outside = loop {
            let here = above.as_ref().unwrap_or(dir);
            let key = Key::of(&here.stat);
            if here.stat.is(&root.stat) {
                self.dirs.insert(key, Known::Root);
            } else if self.store.is_some_and(|store| here.stat.is(&store)) {
                self.dirs.insert(key, Known::InStore);
            }
            match self.dirs.get(&key) {
                Some(Known::InStore) => {
                    self.dirs.extend(unknown.into_iter().map(|key| (key, Known::InStore)));
                    return Ok(());
                }
                Some(known) => break matches!(known, Known::Outside),
                // The top of the tree is its own parent.
                None if unknown.last() == Some(&key) => break true,
                None => unknown.push(key),
            }
            above = Some(self.parent_of(here)?);
        };
        if is_outside {
            self.dirs.extend(unknown.into_iter().map(|key| (key, Known::Outside)));
            return Ok(());
        }
        above = None;
        for _ in unknown {
            let parent = self.parent_of(above.as_ref().unwrap_or(dir))?;
            self.list(&parent)?;
            above = Some(parent);
        }
        Ok(())
    }

    fn parent_of(&mut self, dir: &Object) -> Result<Object> {
        #[cfg(test)]
        (self.steps += 1);
        Object::new(fs::openat(&dir.fd, c"..", HANDLE, Mode::empty())?)
    }

    /// Learns the names of all of a directory's subdirectories, so that one listing serves them all.
    fn list(&mut self, parent: &Object) -> Result<()> {
        let listing: OwnedFd = fs::openat(&parent.fd, c".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        for entry in fs::Dir::new(listing)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if matches!(entry.file_type(), FileType::Directory | FileType::Unknown)
                && !matches!(name, b"." | b"..")
                && let Some(child) = Stat::at(&parent.fd, name)?.filter(Stat::is_dir)
            {
                let known = Known::Entry { parent: Key::of(&parent.stat), name: name.into(), checked_in: self.round };
                self.dirs.insert(Key::of(&child), known);
            }
        }
        Ok(())
    }

    /// Fails with `ESTALE` if what is remembered is no longer true.
    fn recall(&mut self, root: &Object, dir: &Stat) -> Result<Climbed> {
        let (mut key, mut names, mut doubted) = (Key::of(dir), Vec::new(), Vec::new());
        loop {
            match self.dirs.get(&key) {
                Some(Known::Root) => break,
                Some(Known::Outside) if names.is_empty() => return Ok(Climbed::Outside),
                Some(Known::InStore) if names.is_empty() => return Ok(Climbed::InStore),
                // Links that were learned at different times can form a ring.
                Some(Known::Entry { parent, name, checked_in }) if names.len() < self.dirs.len() => {
                    doubted.extend((*checked_in != self.round).then_some(key));
                    names.push(&name[..]);
                    key = *parent;
                }
                _ => return Err(Errno::STALE),
            }
        }
        names.reverse();
        let path = names.join(&b'/');
        if !doubted.is_empty() {
            match Stat::at_any_depth(root.fd.as_fd(), &path) {
                Ok(Some(found)) if found.is(dir) => {}
                // The command may shut a directory above the one that it works in.
                Err(Errno::ACCESS) => {}
                Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Err(Errno::STALE),
                Err(errno) => return Err(errno),
            }
        }
        for key in doubted {
            if let Some(Known::Entry { checked_in, .. }) = self.dirs.get_mut(&key) {
                *checked_in = self.round;
            }
        }
        Ok(Climbed::Beneath(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enter(dir: impl AsFd, name: impl rustix::path::Arg) -> Object {
        Object::new(fs::openat(dir, name, HANDLE, Mode::empty()).unwrap()).unwrap()
    }

    #[test]
    fn a_descent_costs_two_steps_a_directory_and_an_outsiders_move_is_noticed() {
        const DEPTH: usize = 300;
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(top.path().join("root").join("d/".repeat(DEPTH))).unwrap();
        let (root, mut ancestry) = (enter(fs::CWD, top.path().join("root")), Ancestry::default());
        let mut dir = enter(&root.fd, ".");
        for depth in 1..=DEPTH {
            dir = enter(&dir.fd, "d");
            ancestry.doubt();
            assert_eq!(ancestry.path_of(&root, &dir), Ok(Climbed::Beneath(vec!["d"; depth].join("/").into())));
        }
        assert_eq!(ancestry.steps, 2 * DEPTH);

        fs::renameat(&root.fd, "d", &root.fd, "moved").unwrap();
        ancestry.doubt();
        assert!(matches!(ancestry.path_of(&root, &dir), Ok(Climbed::Beneath(path)) if path.starts_with(b"moved/d/")));
        fs::renameat(&root.fd, "moved", &root.fd, "../out").unwrap();
        ancestry.doubt();
        assert_eq!(ancestry.path_of(&root, &dir), Ok(Climbed::Outside));
        let store = enter(&root.fd, "../out").stat;
        assert_eq!(Ancestry::new(Some(store)).path_of(&root, &dir), Ok(Climbed::InStore));
    }
}
