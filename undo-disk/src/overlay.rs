//! Giving an object on overlayfs an identity that lasts, or refusing to change it.
//!
//! An overlay copies an object from its lower layer to the upper one at its first change, and the copy has a new
//! birth time. So the store has it copied up before it logs the identity. That identity then lasts, unless the
//! inode number does not: see "Inode properties" in the kernel's `Documentation/filesystems/overlayfs.rst`.

use std::io;
use std::sync::OnceLock;

use rustix::fs;
use rustix::io::Errno;
use undo_state::{FileType, Timestamp};

use crate::node::{Object, UNCHANGED, convert, place, statx};
use crate::{Node, Stat, mounts};

const LAYERS_APART: &str = "this overlayfs has layers on different filesystems, so its inode numbers repeat and do not \
    last, and undo could not tell its files apart; mount it with xino=on, or work in a volume";
const SUBVOLUMES_APART: &str = "it lies in a layer of an overlayfs that is on another btrfs subvolume, so its inode \
    number repeats, and undo could not tell it from another file; work in a volume, or in a copy made with `cp -a`";
const SPLITS_LINKS: &str = "it is a hard link in a lower layer of an overlayfs, which would split it from its other \
    names for good; mount the overlay with index=on, or replace the file with a copy first";
const RENUMBERS: &str = "it comes from a lower layer of a rootless overlayfs, which changes its inode number at a \
    remount, so undo could lose track of it; work in a volume, or in a copy made with `cp -a`";
const PRIVILEGED: &str = "it is another user's setuid, setgid or capability-bearing file, which may lie in a lower \
    layer of an overlayfs and cannot be copied up unchanged";

/// What an overlay's options mean for identities.
#[derive(Debug)]
pub(super) struct Overlay {
    /// With `index=on`, the names of a lower file stay one file when it is copied up.
    keeps_links: bool,
    origins: Origins,
    /// The btrfs subvolume of the upper layer, once the root is copied up.
    subvolume: OnceLock<u64>,
}

/// Whether a copied-up file keeps the inode number of its original once the kernel has dropped it from its cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origins {
    Kept,
    /// Without root the kernel cannot look the original up. It still marks a regular file as a copy.
    Marked,
    /// The kernel neither looks the original up nor marks the copy.
    Unmarked,
}

/// The directory in which an object was found.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parent {
    born: Timestamp,
    is_merged: bool,
}

impl Parent {
    pub(super) fn new(stat: &Stat) -> Parent {
        // An overlay gives one link to a directory that has entries from several layers.
        Parent { born: stat.born, is_merged: stat.nlink == 1 }
    }
}

fn refuse<T>(reason: &'static str) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, reason))
}

impl Overlay {
    pub(super) fn of_mount(id: u64) -> io::Result<Overlay> {
        let options = mounts::options(id)?;
        let has = |wanted: &str| options.iter().any(|option| option == wanted);
        // The table shows only the options that differ from the module's defaults.
        let indexes_by_default = || std::fs::read("/sys/module/overlay/parameters/index").is_ok_and(|on| on == b"Y\n");
        let is_in_user_namespace = || {
            std::fs::read_to_string("/proc/self/uid_map")
                .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
        };
        let origins = match () {
            () if has("userxattr") => Origins::Marked,
            // The kernel falls back to this when it cannot set its own xattrs.
            () if has("uuid=null") && is_in_user_namespace() => Origins::Unmarked,
            () => Origins::Kept,
        };
        Ok(Overlay {
            keeps_links: has("index=on") || !has("index=off") && indexes_by_default(),
            origins,
            subvolume: OnceLock::new(),
        })
    }

    /// Copies `object` up, unless its identity or its links would not survive that. Its directory must be copied up
    /// already.
    pub(super) fn pin_identity(&self, object: &Object) -> io::Result<()> {
        let raw = statx(&object.file)?;
        let stat = convert(&raw);
        if place(&raw) != object.mount.place {
            return refuse(LAYERS_APART);
        }
        match self.subvolume.get() {
            // With `xino`, a layer on another filesystem has numbers of its own, in the high bits.
            Some(&upper) if ![0, upper].contains(&raw.stx_subvol) && upper != 0 && stat.ino >> 56 == 0 => {
                return refuse(SUBVOLUMES_APART);
            }
            Some(_) => {}
            // The first object is the root. It is known by its place, so its inode number need not last, and its copy
            // shows the upper layer's subvolume.
            None => {
                copy_up(object, &raw, false)?;
                let upper = statx(&object.file)?.stx_subvol;
                self.subvolume.get_or_init(|| upper);
            }
        }
        let Some(parent) = object.parent else { return copy_up(object, &raw, false) };
        // Whatever puts a file into a copied-up directory moves its ctime, and nothing moves a lower file's.
        let is_lower = parent.is_merged && stat.ctime < parent.born;
        let splits = stat.nlink > 1 && !self.keeps_links;
        match self.origins {
            Origins::Marked if is_lower => return refuse(RENUMBERS),
            Origins::Unmarked if parent.is_merged => return refuse(RENUMBERS),
            _ if splits && is_lower => return refuse(SPLITS_LINKS),
            _ => copy_up(object, &raw, parent.is_merged)?,
        }
        if self.origins == Origins::Marked && is_a_copy(object, parent)? { refuse(RENUMBERS) } else { Ok(()) }
    }
}

/// Has the overlay copy `object` up, by a change that changes nothing.
fn copy_up(object: &Object, raw: &fs::Statx, may_be_lower: bool) -> io::Result<()> {
    let atime = fs::Timespec { tv_sec: raw.stx_atime.tv_sec, tv_nsec: raw.stx_atime.tv_nsec.into() };
    match object.set_times(atime, UNCHANGED) {
        Err(Errno::PERM) => {}
        copied => return Ok(copied?),
    }
    // The object is another user's, so its times cannot be set. Anyone may make a `chown` that keeps the owner, but
    // that clears a file's setuid and setgid bits and its capabilities.
    let stat = convert(raw);
    let has_capabilities =
        || Ok::<_, io::Error>(object.xattr_names()?.iter().any(|name| name == b"security.capability"));
    if stat.kind != FileType::Dir && (stat.mode & 0o6000 != 0 || has_capabilities()?) {
        return if may_be_lower { refuse(PRIVILEGED) } else { Ok(()) };
    }
    object.chown(None, None)
}

/// Whether an object of a rootless overlay's upper layer was copied up, as against made there.
fn is_a_copy(object: &Object, parent: Parent) -> io::Result<bool> {
    let stat = object.stat()?;
    if stat.kind != FileType::File {
        // Only a regular file bears the overlay's mark. Any other copy keeps its original's mtime, which is older than
        // its birth.
        return Ok(parent.is_merged && stat.mtime < stat.born);
    }
    // The overlay hides its mark from a list of xattrs, but counts it when asked for the size of that list.
    let listed: usize = object.xattr_names()?.iter().map(|name| name.len() + 1).sum();
    Ok(fs::listxattr_query(object.path())? > listed)
}
