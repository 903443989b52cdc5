//! Answering the kernel's requests. The kernel checks permissions itself, and refuses every change.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig, LockOwner,
    OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs,
    ReplyXattr, Request,
};
use parking_lot::Mutex;
use undo_fs::nodes::Node;
use undo_fs::{State, Timestamp};

use crate::Shared;
use crate::listings::Listing;
use crate::table::Number;

/// A directory that takes more bytes is listed on a thread of its own. It would keep lookups waiting, and a commit can
/// wait for a lookup.
const LARGE_DIRECTORY: u64 = 128 << 10;
const SEEK_DATA: i32 = 3;
const SEEK_HOLE: i32 = 4;
/// What the answer for a missing name carries, and what other answers start from.
const NOTHING: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: SystemTime::UNIX_EPOCH,
    mtime: SystemTime::UNIX_EPOCH,
    ctime: SystemTime::UNIX_EPOCH,
    crtime: SystemTime::UNIX_EPOCH,
    kind: FileType::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    blksize: 4096,
    flags: 0,
};

pub(crate) fn errno(error: undo_fs::Error) -> Errno {
    let errno = error.raw_os_error().map_or(Errno::EIO, Errno::from_i32);
    if ![Errno::EACCES, Errno::ENOENT, Errno::ENAMETOOLONG].contains(&errno) {
        tracing::warn!(%error, "a read through the mount failed");
    }
    errno
}

/// The type of `node`, and its device number if it is a device.
pub(crate) fn file_type(node: &Node) -> Result<(FileType, u32), Errno> {
    let special = match node.kind() {
        undo_fs::FileType::File => return Ok((FileType::RegularFile, 0)),
        undo_fs::FileType::Dir => return Ok((FileType::Directory, 0)),
        undo_fs::FileType::Symlink => return Ok((FileType::Symlink, 0)),
        undo_fs::FileType::Other => rustix::fs::fstat(node.descriptor().ok_or(Errno::EIO)?).map_err(io::Error::from)?,
    };
    let kind = match rustix::fs::FileType::from_raw_mode(special.st_mode) {
        rustix::fs::FileType::Fifo => FileType::NamedPipe,
        rustix::fs::FileType::CharacterDevice => FileType::CharDevice,
        rustix::fs::FileType::BlockDevice => FileType::BlockDevice,
        _ => FileType::Socket,
    };
    Ok((kind, special.st_rdev as u32))
}

fn system_time(Timestamp { sec, nsec }: Timestamp) -> SystemTime {
    let (epoch, whole) = (SystemTime::UNIX_EPOCH, Duration::from_secs(sec.unsigned_abs()));
    let time = if sec < 0 { epoch.checked_sub(whole) } else { epoch.checked_add(whole) };
    time.and_then(|time| time.checked_add(Duration::from_nanos(nsec.into()))).unwrap_or(epoch)
}

impl Shared {
    /// The disk's atime and ctime move with uncommitted work, so the mtime stands for all three.
    fn attributes(&self, number: Number, node: &Node) -> Result<FileAttr, Errno> {
        let (stat, (kind, rdev)) = (self.nodes.stat(node).map_err(errno)?, file_type(node)?);
        let mtime = system_time(stat.mtime);
        Ok(FileAttr {
            ino: INodeNo(number),
            size: stat.size,
            blocks: stat.allocated.div_ceil(512),
            atime: mtime,
            mtime,
            ctime: mtime,
            kind,
            perm: stat.mode as u16,
            nlink: stat.nlink.try_into().unwrap_or(u32::MAX),
            uid: stat.uid,
            gid: stat.gid,
            rdev,
            ..NOTHING
        })
    }

    /// A path can be halfway through a directory when a commit replaces that, and its entries are deleted. `ESTALE` makes
    /// the kernel follow the path again, so the reader never misses a file that both states have.
    pub(crate) fn must_be_in_tree(&self, number: Number, dir: &Node) -> Result<(), Errno> {
        let is_adrift = self.table.lock().known.get(&number).is_some_and(|known| known.is_adrift);
        if is_adrift && self.nodes.is_removed(dir).map_err(errno)? { Err(Errno::ESTALE) } else { Ok(()) }
    }

    /// What a name holds, and how long the kernel may keep that.
    fn look_up(&self, dir: Number, name: &OsStr) -> Result<(FileAttr, Duration), Errno> {
        let mut has_tried = false;
        let (mut table, found, attributes, is_in_tree, is_overtaken) = loop {
            let version = self.table.lock().version(dir);
            let dir_node = self.open(dir)?;
            let found = self.nodes.lookup(&dir_node, name).map_err(errno)?;
            let attributes = found.as_ref().map_or(Ok(NOTHING), |node| self.attributes(0, node))?;
            let is_in_tree = self.must_be_in_tree(dir, &dir_node);
            if found.is_none() {
                is_in_tree?;
            }
            // A commit since the read could not have found this answer in the table, so the version is checked again.
            let table = self.table.lock();
            let is_overtaken = table.version(dir) != version;
            if !is_overtaken || std::mem::replace(&mut has_tried, true) {
                break (table, found, attributes, is_in_tree, is_overtaken);
            }
        };
        let number = found.as_ref().map(|node| table.introduce(node));
        let place = (dir, name.into());
        let former = table.answer(&place).and_then(|answer| answer.holds).filter(|&former| Some(former) != number);
        let lifetime = table.record(place, number);
        let displaced = number.zip(found).and_then(|(number, node)| {
            let is_adrift = is_overtaken || is_in_tree.is_err();
            table.known.entry(number).and_modify(|known| known.is_adrift = is_adrift);
            table.watch(number, &node);
            table.handles.put(number, node, is_adrift)
        });
        // A commit that has yet to be announced will find no record of what the name held until now.
        let unopened = former.map(|former| crate::invalidate::set_adrift(&mut table, vec![former]));
        drop((table, displaced));
        unopened.into_iter().for_each(|unopened| self.pin(unopened));
        Ok((
            FileAttr { ino: INodeNo(number.unwrap_or(0)), ..attributes },
            if is_overtaken { Duration::ZERO } else { lifetime },
        ))
    }

    fn xattrs(&self, number: Number) -> Result<undo_fs::Xattrs, Errno> {
        Ok(self.nodes.metadata(&self.open(number)?).map_err(errno)?.xattrs)
    }
}

/// The directories that programs have open, by handle, each with whether it has been read from.
#[derive(Debug, Default)]
struct OpenDirs {
    all: Mutex<HashMap<u64, (Listing, bool)>>,
    last_handle: AtomicU64,
}

impl OpenDirs {
    fn answer(&self, listing: Result<Listing, Errno>, reply: ReplyOpen) {
        match listing {
            Ok(listing) => {
                let handle = self.last_handle.fetch_add(1, Ordering::Relaxed) + 1;
                self.all.lock().insert(handle, (listing, false));
                reply.opened(FileHandle(handle), FopenFlags::empty());
            }
            Err(errno) => reply.error(errno),
        }
    }
}

/// A directory that a program waits to open.
type Opening = (Number, ReplyOpen);

#[derive(Debug)]
pub(crate) struct Server {
    shared: Arc<Shared>,
    open_dirs: Arc<OpenDirs>,
    /// The thread that lists large directories. Its queue has one place for each program that waits.
    lister: Option<(mpsc::Sender<Opening>, JoinHandle<()>)>,
}

impl Server {
    pub(crate) fn new(shared: Arc<Shared>) -> io::Result<Server> {
        let (open_dirs, (requests, requested)) = (Arc::<OpenDirs>::default(), mpsc::channel());
        let (its_shared, its_dirs) = (shared.clone(), open_dirs.clone());
        let list = move || requested.iter().for_each(|(dir, reply)| its_dirs.answer(its_shared.listing(dir), reply));
        let thread = thread::Builder::new().name("undo-list".into()).spawn(list)?;
        Ok(Server { shared, open_dirs, lister: Some((requests, thread)) })
    }
}

/// Waits for the lister's thread, since that holds the store open.
impl Drop for Server {
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.lister.take() {
            drop(requests);
            let _has_reported = thread.join();
        }
    }
}

fn answer_xattr(bytes: Result<Vec<u8>, Errno>, room: u32, reply: ReplyXattr) {
    match bytes {
        Ok(bytes) if room == 0 => reply.size(bytes.len() as u32),
        Ok(bytes) if bytes.len() > room as usize => reply.error(Errno::ERANGE),
        Ok(bytes) => reply.data(&bytes),
        Err(errno) => reply.error(errno),
    }
}

fn answer_data(bytes: Result<Vec<u8>, Errno>, reply: ReplyData) {
    match bytes {
        Ok(bytes) => reply.data(&bytes),
        Err(errno) => reply.error(errno),
    }
}

impl fuser::Filesystem for Server {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_POSIX_ACL
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_NO_OPEN_SUPPORT;
        config.add_capabilities(wanted).map_err(|lacking| io::Error::other(format!("this kernel lacks {lacking:?}")))
    }

    fn lookup(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.shared.look_up(dir.0, name) {
            // Attributes are cached only from `getattr`. The kernel can invalidate none for an inode that it has yet to make.
            Ok((attributes, lifetime)) => reply.entry_with_ttls(&Duration::ZERO, &lifetime, &attributes, Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn forget(&self, _: &Request, number: INodeNo, lookups: u64) {
        let _closed_without_the_lock = self.shared.table.lock().forget(number.0, lookups);
    }

    fn getattr(&self, _: &Request, INodeNo(number): INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.shared.open(number).and_then(|node| self.shared.attributes(number, &node)) {
            Ok(attributes) => {
                let lifetime = self.shared.table.lock().lifetime(number);
                reply.attr(&lifetime, &attributes);
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn readlink(&self, _: &Request, number: INodeNo, reply: ReplyData) {
        let target_of = |node| self.shared.nodes.metadata(&node).map_err(errno)?.target.ok_or(Errno::EINVAL);
        let target = self.shared.open(number.0).and_then(target_of);
        answer_data(target.map(|target| target.into_os_string().into_encoded_bytes()), reply);
    }

    /// After this answer the kernel opens files by itself, and keeps their pages between openings.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn read(
        &self,
        _: &Request,
        number: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let read =
            |file| self.shared.nodes.part(&file, offset, len as usize, None).map(|part| part.data).map_err(errno);
        answer_data(self.shared.open(number.0).and_then(read), reply);
    }

    fn lseek(&self, _: &Request, number: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let seek = |file| match (u64::try_from(offset), whence) {
            (Ok(offset), SEEK_DATA) => self.shared.nodes.next_data(&file, offset).map_err(errno),
            (Ok(offset), SEEK_HOLE) => self.shared.nodes.next_hole(&file, offset).map_err(errno),
            (Err(_), _) => Ok(None),
            _ => Err(Errno::EINVAL),
        };
        match self.shared.open(number.0).and_then(seek).and_then(|found| found.ok_or(Errno::ENXIO)) {
            Ok(offset) => reply.offset(offset as i64),
            Err(errno) => reply.error(errno),
        }
    }

    fn opendir(&self, _: &Request, INodeNo(dir): INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let size = || self.shared.open(dir).and_then(|node| self.shared.attributes(dir, &node)).map_or(0, |it| it.size);
        match (self.shared.kept_listing(dir), &self.lister) {
            (Some(listing), _) => self.open_dirs.answer(Ok(listing), reply),
            // A reply that is dropped says `EIO`.
            (None, Some((lister, _))) if size() > LARGE_DIRECTORY => drop(lister.send((dir, reply))),
            (None, _) => self.open_dirs.answer(self.shared.listing(dir), reply),
        }
    }

    fn readdir(&self, _: &Request, INodeNo(dir): INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let mut fill = || {
            let (mut listing, was_read) = self.open_dirs.all.lock().get(&handle.0).cloned().ok_or(Errno::EBADF)?;
            if offset == 0 {
                // After `rewinddir` a program sees the directory as it is now.
                listing = if was_read { self.shared.listing(dir)? } else { listing };
                self.open_dirs.all.lock().insert(handle.0, (listing.clone(), true));
            }
            self.shared.fill(dir, &listing, offset, &mut reply)
        };
        match fill() {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        let _freed_without_the_lock = self.open_dirs.all.lock().remove(&handle.0);
        reply.ok();
    }

    fn getxattr(&self, _: &Request, number: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let value = |mut xattrs: undo_fs::Xattrs| xattrs.remove(name.as_bytes()).ok_or(Errno::ENODATA);
        answer_xattr(self.shared.xattrs(number.0).and_then(value), room, reply);
    }

    fn listxattr(&self, request: &Request, number: INodeNo, room: u32, reply: ReplyXattr) {
        let is_shown = |name: &Vec<u8>| request.uid() == Some(0) || !name.starts_with(b"trusted.");
        let names = |all: undo_fs::Xattrs| {
            all.into_keys().filter(is_shown).flat_map(|name| name.into_iter().chain([0])).collect()
        };
        answer_xattr(self.shared.xattrs(number.0).map(names), room, reply);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.shared.nodes.root().descriptor().map(rustix::fs::fstatvfs) {
            Some(Ok(it)) => {
                let (block, longest_name, fragment) = (it.f_bsize as u32, it.f_namemax as u32, it.f_frsize as u32);
                reply.statfs(
                    it.f_blocks,
                    it.f_bfree,
                    it.f_bavail,
                    it.f_files,
                    it.f_ffree,
                    block,
                    longest_name,
                    fragment,
                );
            }
            failed => {
                reply.error(failed.and_then(Result::err).map_or(Errno::EIO, |it| Errno::from_i32(it.raw_os_error())))
            }
        }
    }
}
