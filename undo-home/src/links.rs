//! What a tree holds of a store outside it: the root's xattr, and `.undo/` as a folder of symlinks.
//!
//! The links are for people and scripts, and no undo relies on them. Any program may change or delete
//! them, and they are put back.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use undo_disk::{Id, Obj, bytes_of};

use crate::error::unless;
use crate::pointer::Pointer;
use crate::site::open_dir;
use crate::{DAEMONS, Error, GITIGNORE, IGNORE_ALL, LOG, MARKER, RESCUED, Result, STASH, STORE_DIR};

/// The names that always have a link. The daemon's files have one only while they exist, since many tools stumble on a
/// dead link.
const ALWAYS: [&str; 4] = [MARKER, LOG, STASH, RESCUED];
/// A link that exists while the tree has changes that are not committed, so that a copy made then can be recognised.
const UNFINISHED: &str = "unfinished";
/// Where the store keeps what another program has put in the place of a link.
const DISPLACED: &str = "displaced";
const FOLDER_MODE: u32 = 0o755;

/// A store that lies outside its tree.
#[derive(Debug)]
pub struct Outside {
    /// What the root's xattr should say.
    pointer: Pointer,
    root: File,
    store: File,
    mending: Mutex<()>,
}

impl Outside {
    /// For the store in `path`, which is open as `dir`. Refuses one that does not say that it is this root's.
    pub(super) fn open(root_path: &Path, root: &Obj, path: PathBuf, dir: &Obj) -> Result<Outside> {
        let (store, identity) = (open_dir(&path)?, Id::of(&root.stat).to_string());
        let is_own = fs::fstat(&store).map_err(io::Error::from)?.st_ino == dir.stat.ino
            && Pointer::in_store(&store)?.is_some_and(|tree| tree.identity == identity);
        if !is_own {
            return Err(Error::Missing(path.display().to_string()));
        }
        Ok(Outside {
            pointer: Pointer { identity, path },
            root: open_dir(root_path)?,
            store,
            mending: Mutex::default(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.pointer.path
    }

    /// Records where the root is now, so that its store does not pass for an orphan. The log must be locked.
    pub(super) fn note_root(&self, path: &Path) -> io::Result<()> {
        let tree = Pointer { identity: self.pointer.identity.clone(), path: path.into() };
        if Pointer::in_store(&self.store)?.as_ref() == Some(&tree) { Ok(()) } else { tree.write_in_store(&self.store) }
    }

    /// Puts back the xattr and the links. The store works without them, so a failure is only logged.
    ///
    /// While the root `is_recorded`, a folder that is gone stays gone unless it is needed. The recorded command has removed
    /// it, and may bring it back itself, as `git stash pop` does after `git stash --all`.
    pub fn mend(&self, has_unfinished_work: bool, is_recorded: impl FnOnce() -> bool) {
        let _alone = self.mending.lock();
        let pointed = self.pointer.set_on_root(&self.root).map_err(Error::from);
        if pointed.is_ok() && !has_unfinished_work && self.can_do_without_folder() && is_recorded() {
            return;
        }
        for mended in [pointed, self.mend_folder(has_unfinished_work)] {
            match mended {
                // The user may close the root to changes on purpose, so that is not worth a warning.
                Err(error) if error.is(Errno::ACCESS) => tracing::debug!(%error, "the root is closed to changes"),
                Err(error) => tracing::warn!(%error, "{STORE_DIR} or the root's xattr cannot be put back"),
                Ok(()) => {}
            }
        }
    }

    /// Whether the folder is gone, and would lead to no daemon and no rescued file.
    fn can_do_without_folder(&self) -> bool {
        let is_missing = |dir, name| fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).err() == Some(Errno::NOENT);
        is_missing(&self.root, STORE_DIR)
            && DAEMONS.iter().all(|name| is_missing(&self.store, name))
            && self.path().join(RESCUED).read_dir().is_ok_and(|mut names| names.next().is_none())
    }

    fn mend_folder(&self, has_unfinished_work: bool) -> Result<()> {
        let folder = self.open_folder()?;
        // The `.gitignore` comes first, so that git never lists a link.
        self.mend_gitignore(&folder)?;
        for name in ALWAYS {
            self.mend_link(&folder, name, Some(name))?;
        }
        for name in DAEMONS {
            let exists = unless(Errno::NOENT, system(fs::statat(&self.store, name, AtFlags::SYMLINK_NOFOLLOW)))?;
            self.mend_link(&folder, name, exists.map(|_| name))?;
        }
        self.mend_link(&folder, UNFINISHED, has_unfinished_work.then_some(LOG))
    }

    fn open_folder(&self) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = || fs::openat(&self.root, STORE_DIR, flags, Mode::empty());
        let folder = match open() {
            Err(errno @ (Errno::NOENT | Errno::NOTDIR)) => {
                (errno == Errno::NOTDIR).then(|| self.displace(&self.root, STORE_DIR)).transpose()?;
                unless(Errno::EXIST, system(fs::mkdirat(&self.root, STORE_DIR, Mode::from_raw_mode(FOLDER_MODE))))?;
                system(open())?
            }
            folder => system(folder)?,
        };
        if system(fs::fstat(&folder))?.st_mode & 0o777 != FOLDER_MODE {
            let by_descriptor = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&folder));
            system(fs::chmod(by_descriptor, Mode::from_raw_mode(FOLDER_MODE)))?;
        }
        Ok(folder)
    }

    fn mend_gitignore(&self, folder: &OwnedFd) -> Result<()> {
        let open = |flags| {
            let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            system(fs::openat(folder, GITIGNORE, flags, Mode::from_raw_mode(0o644))).map(File::from)
        };
        let mut text = [0; 8];
        match open(OFlags::RDONLY).and_then(|mut file| file.read(&mut text)) {
            Ok(len) if text[..len] == *IGNORE_ALL.as_bytes() => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            // A crash or a full disk can leave the store's own `.gitignore` empty, so an empty one is not worth
            // keeping.
            Ok(0) => system(fs::unlinkat(folder, GITIGNORE, AtFlags::empty()))?,
            _ => self.displace(folder, GITIGNORE)?,
        }
        Ok(open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?.write_all(IGNORE_ALL.as_bytes())?)
    }

    /// Makes `name` a link to the store's entry `target`, or nothing.
    fn mend_link(&self, folder: &OwnedFd, name: &str, target: Option<&str>) -> Result<()> {
        let target = target.map(|target| self.path().join(target));
        match fs::readlinkat(folder, name, Vec::new()) {
            Ok(found) if Some(found.as_bytes()) == target.as_deref().map(bytes_of) => return Ok(()),
            Ok(_) => system(fs::unlinkat(folder, name, AtFlags::empty()))?,
            Err(Errno::NOENT) => {}
            Err(Errno::INVAL) => self.displace(folder, name)?,
            Err(errno) => return Err(Error::Io(errno.into())),
        }
        Ok(system(target.map_or(Ok(()), |target| fs::symlinkat(target, folder, name)))?)
    }

    /// Moves what another program has put at `name` into the store, where nothing deletes it.
    fn displace(&self, dir: impl AsFd, name: &str) -> Result<()> {
        let found = system(fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW))?;
        if FileType::from_raw_mode(found.st_mode) == FileType::Symlink {
            return Ok(system(fs::unlinkat(&dir, name, AtFlags::empty()))?);
        }
        unless(Errno::EXIST, system(fs::mkdirat(&self.store, DISPLACED, Mode::RWXU)))?;
        let kept = format!("{DISPLACED}/{name}.~{}", found.st_ino);
        system(fs::renameat_with(&dir, name, &self.store, &kept, RenameFlags::NOREPLACE))?;
        tracing::warn!(kept_as = ?self.path().join(kept), "something was in the way of the links in {STORE_DIR}");
        Ok(())
    }
}

fn system<T>(result: rustix::io::Result<T>) -> io::Result<T> {
    Ok(result?)
}

/// Whether the links in `root` say that it has unfinished work.
pub(super) fn say_unfinished(root: &Path) -> bool {
    root.join(STORE_DIR).join(UNFINISHED).is_symlink()
}

/// Removes the links from `folder`, and its `.gitignore`. Anything else stays.
pub(super) fn remove(folder: &Path) -> Result<()> {
    let names = ALWAYS.iter().chain(&DAEMONS).chain([&UNFINISHED]);
    for path in names.map(|name| folder.join(name)).filter(|path| path.is_symlink()) {
        unless(Errno::NOENT, std::fs::remove_file(path))?;
    }
    unless(Errno::NOENT, std::fs::remove_file(folder.join(GITIGNORE))).map(drop)
}
