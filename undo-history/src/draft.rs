//! A draft of the tree: the disk, with changes laid over it.
//!
//! A *node* is one name, and an *object* is what one or more nodes name. Nodes are loaded from the disk only when they
//! are asked for, so a draft costs what it touches. Each node remembers where it came from, and the difference
//! between that and where it is now is what must be applied. All of it lies in sorted tables, which spill to the disk.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use undo_entry::Facts;
use undo_fs::archive::{Hashing, Inspector};
use undo_fs::external::Identity;
use undo_fs::{FileType, Timestamp};
use undo_table::{Cursor, Scratch, Table};

use crate::Result;
use crate::content::{Content, Patch};

/// A node is always loaded after the directory that it is in on the disk, so it has a higher number.
pub(crate) type NodeId = u32;
pub(crate) type ObjectId = u32;
pub(crate) type Name = Vec<u8>;
pub(crate) type Place = (NodeId, Name);

pub(crate) const ROOT: NodeId = 0;

/// Where a node is on the disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Origin {
    Root,
    /// At this path in the archive.
    Kept(Vec<u8>),
    /// Under this name in another node's directory.
    Child(Place),
    /// Nowhere. It is to be made.
    New,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) object: ObjectId,
    pub(crate) kind: FileType,
    pub(crate) origin: Origin,
    /// Whether the node's origin lies in the tree, and not in the archive.
    pub(crate) is_live: bool,
    /// Whether an earlier node has the same origin. This one then comes into the tree as a new hard link.
    pub(crate) shares_origin: bool,
    /// Once the node is taken from an entry, that entry's time. Anything younger within it is another program's.
    pub(crate) kept_since: Option<Timestamp>,
    /// Where it is in the draft.
    pub(crate) place: Option<Place>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Object {
    /// The node that it was first found under, and how it is on the disk. A new one has neither.
    pub(crate) on_disk: Option<(NodeId, Facts)>,
    /// How it is in the draft.
    pub(crate) facts: Facts,
    /// Whether it has any [`Draft::patches`].
    pub(crate) is_patched: bool,
}

#[derive(Debug)]
pub(crate) struct Draft {
    pub(crate) scratch: Scratch,
    nodes: Table<NodeId, Node>,
    objects: Table<ObjectId, Object>,
    patches: Table<ObjectId, Vec<Patch>>,
    /// What the draft has under each name that has been asked for. A name with no row is as on the disk if its
    /// directory is live, and free otherwise.
    children: Table<Place, Option<NodeId>>,
    by_identity: Table<Identity, ObjectId>,
    pub(crate) node_count: NodeId,
    pub(crate) object_count: ObjectId,
    /// The directory whose path was last worked out, on the disk and in the draft.
    last_dirs: [RefCell<Option<(NodeId, PathBuf)>>; 2],
}

pub(crate) fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn lost<T>(row: Option<T>) -> Result<T> {
    Ok(row.ok_or_else(|| std::io::Error::other("a row is missing from the draft of the tree"))?)
}

impl Node {
    pub(crate) fn is_dir(&self) -> bool {
        self.kind == FileType::Dir
    }

    /// Its directory on the disk, and its name there.
    pub(crate) fn disk_place(&self) -> Option<&Place> {
        if let Origin::Child(place) = &self.origin { Some(place) } else { None }
    }

    /// Whether it has the name that it has on the disk. Its directory may have moved.
    pub(crate) fn is_in_place(&self) -> bool {
        self.origin == Origin::Root || self.place.is_some() && self.place.as_ref() == self.disk_place()
    }
}

impl Object {
    /// Whether the draft differs from the disk in its bytes or attributes.
    pub(crate) fn is_altered(&self) -> bool {
        let is_same = |(_, was): &(_, Facts)| was.has_attributes_of(&self.facts) && was.mtime == self.facts.mtime;
        self.is_patched || !self.on_disk.as_ref().is_some_and(is_same)
    }
}

impl Draft {
    pub(crate) fn new(scratch: &Scratch, disk: &mut Inspector) -> Result<Draft> {
        let mut draft = Draft {
            scratch: scratch.clone(),
            nodes: Table::new(scratch),
            objects: Table::new(scratch),
            patches: Table::new(scratch),
            children: Table::new(scratch),
            by_identity: Table::new(scratch),
            node_count: 0,
            object_count: 0,
            last_dirs: Default::default(),
        };
        draft.load(disk, Origin::Root, Hashing::Skip)?.ok_or(std::io::Error::from(std::io::ErrorKind::NotFound))?;
        Ok(draft)
    }

    pub(crate) fn node(&self, id: NodeId) -> Result<Node> {
        lost(self.nodes.get(&id)?)
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = Result<(NodeId, Node)>> {
        self.nodes.scan(&()).map(|row| Ok(row?))
    }

    pub(crate) fn object(&self, id: ObjectId) -> Result<Object> {
        lost(self.objects.get(&id)?)
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = Result<(ObjectId, Object)>> {
        self.objects.scan(&()).map(|row| Ok(row?))
    }

    /// How the object of a node is in the draft.
    pub(crate) fn facts(&self, node: NodeId) -> Result<Facts> {
        Ok(self.object(self.node(node)?.object)?.facts)
    }

    pub(crate) fn change_node(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) -> Result<()> {
        let mut node = self.node(id)?;
        change(&mut node);
        Ok(self.nodes.insert(&id, &node)?)
    }

    pub(crate) fn change_facts(&mut self, id: ObjectId, change: impl FnOnce(&mut Facts)) -> Result<()> {
        let mut object = self.object(id)?;
        change(&mut object.facts);
        Ok(self.objects.insert(&id, &object)?)
    }

    /// An object's patches, in the order in which they are laid on.
    pub(crate) fn patches(&self, id: ObjectId) -> Result<Vec<Patch>> {
        Ok(self.patches.get(&id)?.unwrap_or_default())
    }

    /// Lays old bytes over an object.
    pub(crate) fn patch(&mut self, id: ObjectId, patch: Patch) -> Result<()> {
        let mut object = self.object(id)?;
        let mut patches = if object.is_patched && !patch.bytes.is_whole { self.patches(id)? } else { Vec::new() };
        patches.push(patch);
        object.is_patched = true;
        self.patches.insert(&id, &patches)?;
        Ok(self.objects.insert(&id, &object)?)
    }

    /// The bytes of an object as they are in the draft.
    pub(crate) fn content(&self, id: ObjectId) -> Result<Content> {
        let Object { on_disk, facts, is_patched } = self.object(id)?;
        let base = on_disk.map(|(node, _)| self.disk_path(node)).transpose()?;
        Ok(Content { base, patches: if is_patched { self.patches(id)? } else { Vec::new() }, size: facts.size })
    }

    /// The path of `place` on the disk, or else in the draft.
    fn path_at(&self, (dir, name): &Place, is_on_disk: bool) -> Result<PathBuf> {
        let mut last = self.last_dirs[usize::from(is_on_disk)].borrow_mut();
        let (mut names, mut above) = (Vec::new(), *dir);
        let mut path = loop {
            if let Some((_, path)) = last.take_if(|(known, _)| *known == above) {
                break path;
            }
            match self.node(above)? {
                Node { origin: Origin::Kept(top), .. } if is_on_disk => break path_of(&top).into(),
                Node { origin: Origin::Child(place), .. } if is_on_disk => (above, _) = (place.0, names.push(place.1)),
                Node { place: Some(place), .. } if !is_on_disk => (above, _) = (place.0, names.push(place.1)),
                _ => break PathBuf::new(),
            }
        };
        path.extend(names.iter().rev().map(|name| path_of(name)));
        Ok(last.insert((*dir, path)).1.join(path_of(name)))
    }

    fn path_to(&self, origin: &Origin) -> Result<PathBuf> {
        match origin {
            Origin::Child(place) => self.path_at(place, true),
            Origin::Kept(path) => Ok(path_of(path).into()),
            Origin::Root | Origin::New => Ok(".".into()),
        }
    }

    /// Where the node is on the disk.
    pub(crate) fn disk_path(&self, node: NodeId) -> Result<PathBuf> {
        self.path_to(&self.node(node)?.origin)
    }

    /// Where the node is in the draft.
    pub(crate) fn path(&self, node: NodeId) -> Result<PathBuf> {
        self.node(node)?.place.map_or(Ok(".".into()), |place| self.path_of_place(&place))
    }

    pub(crate) fn path_of_place(&self, place: &Place) -> Result<PathBuf> {
        self.path_at(place, false)
    }

    /// Whether `node` is `dir`, or lies beneath it in the draft.
    pub(crate) fn lies_in(&self, mut node: NodeId, dir: NodeId) -> Result<bool> {
        while node != dir {
            let Some((above, _)) = self.node(node)?.place else { return Ok(false) };
            node = above;
        }
        Ok(true)
    }

    fn add_node(&mut self, node: &Node) -> Result<NodeId> {
        self.nodes.insert(&self.node_count, node)?;
        self.node_count += 1;
        Ok(self.node_count - 1)
    }

    fn add_object(&mut self, on_disk: Option<(NodeId, Facts)>, facts: Facts) -> Result<ObjectId> {
        self.objects.insert(&self.object_count, &Object { on_disk, facts, is_patched: false })?;
        self.object_count += 1;
        Ok(self.object_count - 1)
    }

    /// Makes a node of what the disk has at `origin`. A node in the tree starts in that place, and one in the archive
    /// starts with none.
    pub(crate) fn load(&mut self, disk: &mut Inspector, origin: Origin, hashing: Hashing) -> Result<Option<NodeId>> {
        let path = self.path_to(&origin)?;
        let Some(facts) = disk.facts(&path, hashing)? else { return Ok(None) };
        let (kind, is_live) = (facts.kind, path.is_relative());
        // Only a file with several links can have been loaded already, under another name.
        let has_links = facts.nlink > 1 && kind != FileType::Dir;
        let object = match has_links.then(|| self.by_identity.get(&facts.identity)).transpose()?.flatten() {
            Some(known) if self.object(known)?.is_patched => known,
            Some(known) => self.change_facts(known, |it| it.digest = it.digest.or(facts.digest)).map(|()| known)?,
            None => {
                if has_links {
                    self.by_identity.insert(&facts.identity, &self.object_count)?;
                }
                self.add_object(Some((self.node_count, facts.clone())), facts)?
            }
        };
        let mut node = Node { object, kind, origin, is_live, shares_origin: false, kept_since: None, place: None };
        node.place = node.disk_place().filter(|_| is_live).cloned();
        self.add_node(&node).map(Some)
    }

    /// Makes a node, with no place, for a new object.
    pub(crate) fn make(&mut self, facts: Facts) -> Result<NodeId> {
        let (kind, object) = (facts.kind, self.add_object(None, facts)?);
        let origin = Origin::New;
        self.add_node(&Node {
            object,
            kind,
            origin,
            is_live: false,
            shares_origin: false,
            kept_since: None,
            place: None,
        })
    }

    /// Makes a node, with no place, for a further name of the kept file that `first` was loaded from.
    pub(crate) fn share(&mut self, first: NodeId) -> Result<NodeId> {
        self.add_node(&Node { shares_origin: true, kept_since: None, place: None, ..self.node(first)? })
    }

    /// What the draft has at `place`, if that has been asked for.
    pub(crate) fn known_child(&self, place: &Place) -> Result<Option<Option<NodeId>>> {
        Ok(self.children.get(place)?)
    }

    fn mirrors_the_disk(&self, dir: NodeId) -> Result<bool> {
        self.node(dir).map(|dir| dir.is_live && dir.is_dir())
    }

    /// What the draft has under `name` in `dir`.
    pub(crate) fn child(
        &mut self,
        disk: &mut Inspector,
        dir: NodeId,
        name: &[u8],
        hashing: Hashing,
    ) -> Result<Option<NodeId>> {
        let place = (dir, name.to_vec());
        if let Some(known) = self.known_child(&place)? {
            return Ok(known);
        } else if !self.mirrors_the_disk(dir)? {
            return Ok(None);
        }
        let child = self.load(disk, Origin::Child(place.clone()), hashing)?;
        self.children.insert(&place, &child)?;
        Ok(child)
    }

    /// Like [`Draft::child`], for a name that is likely to be free. It takes no lock, and remembers nothing.
    pub(crate) fn peek(&self, disk: &Inspector, dir: NodeId, name: &[u8]) -> Result<Option<Facts>> {
        let place = (dir, name.to_vec());
        match self.known_child(&place)? {
            Some(known) => known.map(|node| self.facts(node)).transpose(),
            None if self.mirrors_the_disk(dir)? => {
                Ok(if_reachable(disk.glance(&self.path_at(&place, true)?, Hashing::Skip))?)
            }
            None => Ok(None),
        }
    }

    /// What the draft has at a path that starts at `dir`.
    pub(crate) fn descend(&mut self, disk: &mut Inspector, dir: NodeId, path: &Path) -> Result<Option<NodeId>> {
        path.iter().try_fold(Some(dir), |dir, name| {
            dir.map_or(Ok(None), |dir| self.child(disk, dir, name.as_bytes(), Hashing::Skip))
        })
    }

    /// Loads all that a directory holds. [`Draft::next_child`] then gives it, in byte order.
    pub(crate) fn list(&mut self, disk: &mut Inspector, dir: NodeId) -> Result<Children> {
        if self.mirrors_the_disk(dir)? {
            for row in disk.names(&self.scratch, &self.disk_path(dir)?)?.scan(&()) {
                self.child(disk, dir, &row?.0, Hashing::Skip)?;
            }
        }
        Ok(Children::of(dir))
    }

    pub(crate) fn next_child(&self, children: &mut Children) -> Result<Option<(Name, NodeId)>> {
        while let Some(((_, name), child)) = children.0.next(&self.children)? {
            if let Some(child) = child {
                return Ok(Some((name, child)));
            }
        }
        Ok(None)
    }

    fn set_place(&mut self, id: NodeId, place: Option<Place>) -> Result<()> {
        let mut node = self.node(id)?;
        if node.is_dir() {
            self.last_dirs[0].take();
        }
        if let Some(old) = &node.place {
            self.children.insert(old, &None)?;
        }
        if let Some(new) = &place {
            self.children.insert(new, &Some(id))?;
        }
        node.place = place;
        Ok(self.nodes.insert(&id, &node)?)
    }

    pub(crate) fn detach(&mut self, node: NodeId) -> Result<()> {
        self.set_place(node, None)
    }

    /// Puts `node` at `place`, which must be free.
    pub(crate) fn attach(&mut self, node: NodeId, place: Place) -> Result<()> {
        self.set_place(node, Some(place))
    }

    /// Swaps the places of a file's hard links so that each stays where it is on the disk, if it can. The links are
    /// interchangeable, so this saves renames.
    pub(crate) fn settle_links(&mut self) -> Result<()> {
        if self.object_count == self.node_count {
            return Ok(());
        }
        for id in 0..self.node_count {
            let node = self.node(id)?;
            let Some(origin) = node.disk_place().filter(|_| !node.is_in_place()) else { continue };
            if let Some(other) = self.known_child(origin)?.flatten()
                && self.node(other)?.object == node.object
            {
                self.detach(other)?;
                self.attach(id, origin.clone())?;
                node.place.map_or(Ok(()), |place| self.attach(other, place))?;
            }
        }
        Ok(())
    }

    /// The loaded nodes that the root leads to, level by level.
    pub(crate) fn top_down(&self) -> Result<Vec<NodeId>> {
        let (mut order, mut next) = (vec![ROOT], 0);
        while let Some(&dir) = order.get(next) {
            let mut children = self.node(dir)?.is_dir().then(|| Children::of(dir));
            while let Some((_, child)) = children.as_mut().map_or(Ok(None), |children| self.next_child(children))? {
                order.push(child);
            }
            next += 1;
        }
        Ok(order)
    }
}

/// A place among the loaded nodes of one directory.
#[derive(Debug)]
pub(crate) struct Children(Cursor<Place, Option<NodeId>>);

impl Children {
    pub(crate) fn of(dir: NodeId) -> Children {
        Children(Cursor::new(&dir))
    }
}

/// Turns a look at an unreachable path into the default value. Such a path is another user's, on another filesystem,
/// too long, or just removed by another program.
pub(crate) fn if_reachable<T: Default>(look: undo_fs::Result<T>) -> undo_fs::Result<T> {
    use std::io::ErrorKind::{CrossesDevices, InvalidFilename, NotADirectory, NotFound, PermissionDenied};
    look.or_else(|error| match error.raw_os_error().map(|errno| std::io::Error::from_raw_os_error(errno).kind()) {
        Some(CrossesDevices | InvalidFilename | NotADirectory | NotFound | PermissionDenied) => Ok(T::default()),
        _ => Err(error),
    })
}
