//! A filesystem's system calls as traits, with handles that follow their objects through any rename.
//!
//! [`Linux`] is the real disk, and a test can put a simulated one in its place. Each method of [`Node`] fails as the
//! call that it is named after does. [`Syncer`] makes many changes durable with few flushes.
//!
//! ```
//! use std::sync::Arc;
//!
//! use undo_disk::{Backend, Disk, Id, Linux, Obj, RenameFlag, Syncer, Unsynced};
//!
//! # let dir = tempfile::tempdir()?;
//! let disk = Arc::new(Linux::open(dir.path(), Backend::Auto)?);
//! let root = Obj::top(disk.root(), disk.root().stat()?, Id::ROOT, b"");
//! let (syncer, mut unsynced) = (Syncer::new(disk), Unsynced::default());
//!
//! syncer.touch(&mut unsynced, &root);
//! let drafts = root.own_dir(b"drafts")?;
//! root.node.rename(b"drafts", &*root.node, b"done", RenameFlag::NoReplace)?;
//! syncer.sync(unsynced)?;
//! assert_eq!(root.lookup(b"done")?.map(|done| done.id()), Some(drafts.id()));
//! # Ok::<(), std::io::Error>(())
//! ```

mod byte_lock;
mod errno;
mod identity;
mod inode;
mod linux;
mod mounts;
mod node;
mod object;
mod overlay;
mod raw;
mod reserve;
mod sync;

use std::any::Any;
use std::fmt::Debug;
use std::io;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

pub use byte_lock::lock_byte;
pub use errno::{errno, unless};
pub use identity::{Id, Identity, Place, PlaceBuf};
pub use inode::{Flags, Project, Realm};
pub use linux::Linux;
pub use node::{MountId, stat_path};
pub use object::{Obj, Trail, bytes_of, components, components_path, into_path, path_of};
pub use raw::has_writer;
pub use sync::{Syncer, Unsynced, batch_size, is_worth_a_syncfs};
use undo_state::{FileType, Timestamp, Xattrs};
pub use undo_wal::storage::Backend;

/// The usual [`Disk::several`].
const SEVERAL: usize = 8;

/// Contents are saved, compared and punched in blocks of this size.
pub const BLOCK: u64 = 4096;
/// The extended attribute in which a root names its store, if that lies outside it. No transaction sees or changes it.
pub const STORE_XATTR: &str = "user.undo.store";

/// What a rename does when its destination exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RenameFlag {
    /// Replace it, as rename(2) does.
    #[default]
    Replace,
    /// Fail with `EEXIST`.
    NoReplace,
    /// Swap the two.
    Exchange,
}

/// Refers to one object wherever it moves, so no path is ever resolved twice.
pub type Handle = Arc<dyn Node>;

/// What `statx` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of `statx`")]
pub struct Stat {
    pub kind: FileType,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub ino: u64,
    pub nlink: u64,
    pub born: Timestamp,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
}

/// How full a filesystem is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// The bytes that an ordinary user can still fill.
    pub free: u64,
    /// Its size in bytes.
    pub total: u64,
}

/// The filesystem under a root, and the process that uses it.
#[allow(missing_docs, reason = "the rest are named after their system calls")]
pub trait Disk: Debug + Send + Sync {
    fn root(&self) -> Handle;

    /// The root's absolute path, with no symlink in it.
    fn path(&self) -> &Path;

    fn uid(&self) -> u32;

    /// Whether the process may give a file of its own to this group.
    fn may_use_group(&self, gid: u32) -> bool;

    fn now(&self) -> SystemTime;
    /// A number that stays the same only while the machine stays up and the filesystem stays mounted, so that nothing
    /// unsynced can have been lost. `None` if the kernel gives no such proof.
    fn boot(&self) -> Option<u128> {
        None
    }

    fn space(&self) -> io::Result<Option<Space>> {
        Ok(None)
    }

    /// Lets time pass, where file times come from a clock that lags.
    fn pause(&self, _: std::time::Duration) {}

    /// Whether [`Disk::side_by_side`] is worth calling.
    fn has_second_core(&self) -> bool {
        true
    }

    /// Runs both jobs to their end, `other` on another thread if it can, and else second. So `other` may wait for `own`.
    fn side_by_side(&self, own: &mut dyn FnMut(), other: &mut (dyn FnMut() + Send)) {
        own();
        other();
    }

    /// Whether so many handles are open that work should go in smaller steps.
    fn is_short_of_handles(&self) -> bool;

    /// How many handles the store may keep open between calls.
    fn handle_budget(&self) -> usize {
        usize::MAX
    }

    /// Sets some descriptors aside for undo, if they are not already.
    fn hold_descriptors(&self) {}

    /// Closes the descriptors that are set aside for undo. Returns whether there were any.
    fn release_descriptors(&self) -> bool {
        false
    }

    /// Syncs each of `nodes`. False if one cannot be opened for that.
    fn sync(&self, nodes: &[Handle]) -> io::Result<bool>;

    fn sync_everything(&self) -> io::Result<()>;

    /// From this many objects, in all the syncs under way, [`Disk::sync_everything`] is cheaper if it has little else to
    /// write.
    fn several(&self) -> usize {
        SEVERAL
    }

    /// About how many bytes [`Disk::sync_everything`] would have to write, whoever wrote them.
    fn unsynced_bytes(&self) -> Option<u64> {
        None
    }

    /// Whether [`Disk::sync_everything`] fails when a write was lost. If not, only a sync of the file itself does.
    fn syncfs_reports_errors(&self) -> bool {
        true
    }
}

/// A file, directory, symlink or other object. No method follows a symlink.
#[allow(missing_docs, reason = "the rest are named after their system calls")]
pub trait Node: Any + Debug + Send + Sync {
    fn stat(&self) -> io::Result<Stat>;

    /// The disk space that it takes.
    fn allocated(&self) -> io::Result<u64> {
        Ok(self.stat()?.size)
    }

    /// The inode flags. They may be as of the lookup that found the object.
    fn flags(&self) -> io::Result<Flags> {
        Ok(Flags::default())
    }

    /// The quota project of a regular file or a directory. `None` if the object cannot be opened to ask.
    fn project(&self) -> io::Result<Option<Project>> {
        Ok(None)
    }

    /// Its descriptor, if it is on a real filesystem.
    fn descriptor(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        None
    }

    /// Whether it is open for reading or writing, and not only a reference to the object.
    fn is_open(&self) -> bool {
        false
    }

    /// Looks up `name` in this directory. Fails with `EXDEV` at another mount or subvolume.
    fn lookup(&self, name: &[u8]) -> io::Result<(Handle, Stat)>;

    /// Readies the object for a change. Returns whether that may have changed its identity.
    ///
    /// Fails with `Unsupported`, and the reason, if a change to it could not be undone.
    fn pin_identity(&self) -> io::Result<bool> {
        Ok(false)
    }

    /// Whether any process holds a [lock](lock_byte) on this byte of the directory.
    fn has_byte_lock(&self, _offset: u64) -> io::Result<bool> {
        Ok(false)
    }

    /// Whether something is mounted anywhere beneath this directory.
    fn holds_a_mount(&self) -> io::Result<bool> {
        Ok(false)
    }

    /// Shows `visit` each name in this directory. `visit` may remove the entry that it is shown.
    fn names(&self, visit: &mut dyn FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<()>;

    fn target(&self) -> io::Result<Vec<u8>>;

    fn xattr_names(&self) -> io::Result<Vec<Vec<u8>>>;

    fn xattr(&self, name: &[u8]) -> io::Result<Vec<u8>>;

    /// Sets an extended attribute, or with `None` removes it.
    fn set_xattr(&self, name: &[u8], value: Option<&[u8]>) -> io::Result<()>;

    fn chmod(&self, mode: u32) -> io::Result<()>;

    fn chown(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()>;

    fn set_mtime(&self, mtime: Timestamp) -> io::Result<()>;

    /// An open file with no name, which inherits from this directory.
    fn make_file(&self, mode: u32) -> io::Result<Handle>;

    fn make_dir(&self, name: &[u8], mode: u32) -> io::Result<()>;

    fn make_symlink(&self, name: &[u8], target: &[u8]) -> io::Result<()>;

    fn link(&self, name: &[u8], node: &dyn Node) -> io::Result<()>;

    fn rename(&self, name: &[u8], to: &dyn Node, to_name: &[u8], flag: RenameFlag) -> io::Result<()>;

    fn unlink(&self, name: &[u8]) -> io::Result<()>;

    fn remove_dir(&self, name: &[u8]) -> io::Result<()>;

    /// Opens a regular file for reading, or for writing. The methods below need such a handle.
    fn open(&self, write: bool) -> io::Result<Handle>;

    /// Opens a regular file for reading, unless that would wait for another program's lease.
    fn open_at_once(&self) -> io::Result<Option<Handle>> {
        self.open(false).map(Some)
    }

    /// Opens a regular file for both reading and writing. After `None`, as for want of a permission, use [`Node::open`].
    fn open_for_update(&self) -> io::Result<Option<Handle>> {
        Ok(None)
    }

    /// Reads into `buffer`, and stops short only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Gives `range` the bytes that `from` has there, by a reflink where the filesystem has those. Returns where it has
    /// stopped, which is short only at the end of `from`.
    fn copy_range(&self, from: &dyn Node, range: Range<u64>) -> io::Result<u64> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let len = from.read_at(&mut bytes, range.start)?;
        self.write_at(&bytes[..len], range.start).map(|()| range.start + len as u64)
    }

    /// Has `range` share its blocks with `from`. Returns false, with nothing changed, if the filesystem cannot do that.
    fn reflink(&self, _from: &dyn Node, _range: Range<u64>) -> io::Result<bool> {
        Ok(false)
    }

    /// Makes this directory durable where that must come before something moves or is linked into it; [`Node::rename`]
    /// calls it. On btrfs, a sync of a new file at the old name would otherwise save that name's loss without the
    /// destination, and a power cut would then lose the object.
    fn anchor(&self) -> io::Result<()> {
        Ok(())
    }

    /// Drops the clean pages of the file from the cache, so that a read shows what the disk has of them.
    fn drop_cache(&self) -> io::Result<()> {
        Ok(())
    }
    /// See [`has_writer`].
    fn has_writer(&self) -> io::Result<Option<bool>> {
        Ok(Some(false))
    }

    fn set_len(&self, len: u64) -> io::Result<()>;

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()>;

    /// Whether all of `range`, which reads as zeros, is a hole.
    fn is_hole(&self, range: Range<u64>) -> io::Result<bool> {
        Ok(self.next_data(range.start)?.is_none_or(|data| data >= range.end))
    }

    /// The first offset from `offset` on that is not in a hole.
    fn next_data(&self, offset: u64) -> io::Result<Option<u64>>;

    /// The first offset from `offset` on that is in a hole, or the end of the file.
    fn next_hole(&self, offset: u64) -> io::Result<u64>;
}

impl dyn Node {
    /// Every extended attribute.
    pub fn xattrs(&self) -> io::Result<Xattrs> {
        self.xattr_names()?.into_iter().map(|name| self.xattr(&name).map(|value| (name, value))).collect()
    }
}
