//! Reading by identity, with notice of commits: what a filesystem server or another cache needs of the store.
//!
//! A [`Node`] is an open reference to one file, directory or symlink. It stays that object wherever the object moves,
//! and after it is removed. [`Nodes`] reads the committed state of nodes, through the same code as a
//! [`Reader`]. Neither an open transaction nor its rollback changes that state, so whatever is read may be kept until
//! an [`Observer`] is told otherwise. Changes that other programs make to the directory directly give no notice.
//!
//! ```
//! use undo_fs::State;
//!
//! # let root = tempfile::tempdir()?;
//! # std::fs::write(root.path().join("motd"), "old")?;
//! let store = undo_fs::Store::open(&root)?;
//! let nodes = store.nodes();
//! let file = nodes.lookup(&nodes.root(), "motd".as_ref())?.expect("it exists");
//!
//! let mut txn = store.begin();
//! txn.put("motd", "new")?;
//! txn.commit()?;
//! assert_eq!(nodes.part(&file, 0, 100, None)?.data, b"old"); // The name has gone to another file.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod links;
pub(crate) mod notice;

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use undo_disk::{Id, Identity, Obj, Trail};
use undo_format::attributes::Attributes;
use undo_format::key::Role;
use undo_state::{Metadata, Page, Part, State};
use undo_tree::error::{errno, unless};
use undo_tree::namespace::walk;
use undo_tree::read::committed::{Committed, MAY_READ};
use undo_tree::read::observers::Observers;
use undo_txn::Xid;

use crate::{Error, ErrorKind, FileType, Reader, Result, Store, Timestamp, Xattrs};
pub use undo_tree::read::observers::{Notice, Observer};

/// An open reference to an object. It and its clones hold one file descriptor.
#[derive(Clone, Debug)]
pub struct Node(Obj);

impl Node {
    /// The object's inode number and birth time.
    pub fn identity(&self) -> Identity {
        Identity::of(&self.0.stat)
    }

    /// Its kind.
    pub fn kind(&self) -> FileType {
        self.0.stat.kind
    }

    /// Whether it had several hard links on the disk when it was found.
    pub fn is_shared(&self) -> bool {
        !self.0.is_dir() && self.0.stat.nlink > 1
    }

    /// Its descriptor, to watch it or to ask what no transaction changes. What is read through it may be uncommitted.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.node.descriptor()
    }

    /// The object as it is on the disk now. On an overlay, its first change gives it a new identity.
    fn refreshed(&self) -> Result<Obj> {
        let (Obj { node, trail, .. }, stat) = (&self.0, self.0.node.stat()?);
        let is_same = trail.id == Id::ROOT || trail.id == Id::of(&stat);
        let trail = if is_same { trail.clone() } else { Trail::of_place(Id::of(&stat), trail.place()) };
        Ok(Obj { node: node.clone(), stat, trail })
    }
}

/// What [`Nodes::stat`] says of an object. Unlike [`Metadata`], it has the committed link count, and no xattrs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stat {
    /// Its permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its length in bytes.
    pub size: u64,
    /// The bytes that it takes on the disk. While a transaction has changed it, that is given as its length.
    pub allocated: u64,
    /// Its hard links, without those that unfinished transactions have made and with those that they have removed.
    /// A directory always has 1.
    pub nlink: u64,
    /// When its contents last changed. That of a directory also moves with uncommitted changes to its entries.
    pub mtime: Timestamp,
}

/// Reads objects by identity. It comes from [`Store::nodes`] or [`Store::prepared_nodes`], and keeps the store open.
///
/// Each call sees one committed state, and waits for no transaction.
#[derive(Debug)]
pub struct Nodes {
    store: Store,
    /// The prepared transaction whose changes it shows.
    prepared: Option<(String, Xid)>,
    link_counts: links::Counts,
}

impl Nodes {
    pub(crate) fn new(store: Store, prepared: Option<(String, Xid)>) -> Nodes {
        Nodes { store, prepared, link_counts: links::Counts::default() }
    }

    /// The store that it reads.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Tells `observer` of each change to what this reads, until the observer is dropped.
    pub fn observe(&self, observer: Weak<dyn Observer>) {
        self.store
            .reader()
            .files()
            .part::<Arc<Observers>>()
            .add(observer, self.prepared.as_ref().map(|(gid, _)| Arc::from(&**gid)));
    }

    fn with_reader<T>(&self, read: impl Fn(Reader) -> Result<T>) -> Result<T> {
        if let Some((gid, xid)) = &self.prepared {
            let reader = self.store.prepared_reader(gid);
            // A later transaction may have been prepared under the same gid.
            let is_ours = reader.look(|tree| Ok(tree.view.xid() == *xid));
            match is_ours.and_then(|is_ours| is_ours.then(|| read(reader)).transpose()) {
                Ok(Some(value)) => return Ok(value),
                Err(error) if error.kind() != ErrorKind::UnknownGid => return Err(error),
                _ => {}
            }
        }
        read(self.store.reader())
    }

    fn look_at<T>(&self, node: &Node, read: impl Fn(Committed, &Obj) -> Result<T>) -> Result<T> {
        self.with_reader(|reader| reader.look(|tree| read(Committed { tree }, &node.refreshed()?)))
    }

    /// The root directory.
    pub fn root(&self) -> Node {
        Node(self.store.reader().files().home.root.clone())
    }

    /// What `name` holds in `dir`. The store's own directory, and another filesystem's mount point, count as nothing.
    pub fn lookup(&self, dir: &Node, name: &OsStr) -> Result<Option<Node>> {
        let name = name.as_bytes();
        if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
            return Err(Error::Invalid("expected one name in a directory"));
        }
        self.look_at(dir, |tree, dir| match unless(Errno::XDEV, walk::child(&tree, dir, name)) {
            Err(Error::OutsideRoot(_)) => Ok(None),
            found => Ok(found?.flatten().map(Node)),
        })
    }

    /// Finds an object that a transaction has moved or removed. That works until the observers have been told of its
    /// commit, so an observer can get hold of what it still needs.
    pub fn find(&self, identity: Identity) -> Result<Option<Node>> {
        self.store.reader().look(|tree| Ok(tree.locate(Id::new(identity.ino, identity.born))?.map(Node)))
    }

    /// Whether a directory is no longer in the tree, so that its entries may be in the course of being deleted.
    pub fn is_removed(&self, dir: &Node) -> Result<bool> {
        self.look_at(dir, |Committed { tree }, dir| {
            let (home, mut node, mut id) = (&tree.files.home, dir.node.clone(), Id::of(&dir.stat));
            if dir.stat.nlink == 0 {
                return Ok(true);
            }
            while id != Id::of(&home.root.stat) {
                // An object that an uncommitted transaction has moved is still in the committed tree, wherever it is on
                // the disk.
                for xid in tree.log.unfinished_lockers(id)? {
                    if tree.log.has_role(id, xid, Role::Moved)? {
                        return Ok(false);
                    }
                }
                match node.lookup(b"..").map_err(Error::from) {
                    Ok((parent, stat)) if ![id, home.dir.id()].contains(&Id::of(&stat)) => {
                        (node, id) = (parent, Id::of(&stat));
                    }
                    Err(error) if error.is(Errno::ACCESS) => return Ok(false),
                    Err(error) if !error.is(Errno::NOENT) && !error.is(Errno::XDEV) => return Err(error),
                    _ => return Ok(true),
                }
            }
            Ok(false)
        })
    }

    /// An object's attributes.
    pub fn stat(&self, node: &Node) -> Result<Stat> {
        self.look_at(node, |tree, obj| {
            let Attributes { mode, uid, gid, size, mtime, .. } =
                tree.committed(obj)?.unwrap_or_else(|| Attributes::new(&obj.stat, Xattrs::new()));
            let allocated = if has_other_contents(tree, obj)? { size } else { obj.node.allocated()? };
            Ok(Stat { mode, uid, gid, size, allocated, nlink: self.link_counts.of(tree.tree, obj)?, mtime })
        })
    }

    /// The first offset from `offset` on that is not in a hole, as `SEEK_DATA` gives it. While a transaction has changed a
    /// file, all of it counts as data.
    pub fn next_data(&self, file: &Node, offset: u64) -> Result<Option<u64>> {
        self.seek(file, offset, |_, open| Ok(open.map_or(Ok(Some(offset)), |open| open.next_data(offset))?))
    }

    /// The first offset from `offset` on that is in a hole or at the end, as `SEEK_HOLE` gives it.
    pub fn next_hole(&self, file: &Node, offset: u64) -> Result<Option<u64>> {
        self.seek(file, offset, |size, open| Ok(Some(open.map_or(Ok(size), |open| open.next_hole(offset))?)))
    }

    /// Gives `seek` the file's size, and the open file if the disk has the committed holes. `None` past the end.
    fn seek(
        &self,
        file: &Node,
        offset: u64,
        seek: impl Fn(u64, Option<undo_disk::Handle>) -> Result<Option<u64>>,
    ) -> Result<Option<u64>> {
        self.look_at(regular(file)?, |tree, obj| match tree.committed(obj)?.map_or(obj.stat.size, |was| was.size) {
            size if offset >= size => Ok(None),
            size if has_other_contents(tree, obj)? => seek(size, None),
            size => seek(size, Some(tree.as_committed(obj, MAY_READ, || Ok(obj.node.open(false)?))?)),
        })
    }
}

/// A node stays the same object, so its parts need no version.
impl State<Node> for Nodes {
    type Error = Error;

    fn metadata(&self, object: &Node) -> Result<Metadata> {
        self.look_at(object, |tree, obj| tree.metadata(obj))
    }

    fn names(&self, dir: &Node, after: Option<&OsStr>, limit: usize) -> Result<Page> {
        let after = after.unwrap_or_default().as_bytes();
        self.with_reader(|reader| crate::listing::list(reader.0, |_| dir.refreshed(), after, limit))
    }

    fn part(&self, file: &Node, offset: u64, len: usize, _: Option<&str>) -> Result<Part> {
        let (data, is_last) = self.look_at(regular(file)?, |tree, obj| tree.read_file(obj, offset, len))?;
        Ok(Part { data, is_last, version: None })
    }
}

fn regular(node: &Node) -> Result<&Node> {
    match node.kind() {
        FileType::File => Ok(node),
        FileType::Dir => errno(Errno::ISDIR),
        _ => errno(Errno::INVAL),
    }
}

/// Whether the disk may have other data or holes in a file than the committed ones.
fn has_other_contents(tree: Committed, obj: &Obj) -> Result<bool> {
    for xid in tree.tree.log.unfinished_lockers(obj.id())? {
        if tree.tree.log.has_role(obj.id(), xid, Role::Written)? {
            return Ok(true);
        }
    }
    Ok(tree.committed(obj)?.is_some_and(|was| was.size != obj.stat.size))
}
