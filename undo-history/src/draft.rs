//! A draft of the tree: the disk, with changes laid over it in memory.
//!
//! A *node* is one name, and an *object* is what one or more nodes name. Nodes are loaded from the disk only when they
//! are asked for, so a draft costs what it touches. Each node remembers where it came from, and the difference
//! between that and where it is now is what must be applied.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use undo_fs::archive::{Facts, Hashing, Inspector, OldBytes};
use undo_fs::external::Identity;
use undo_fs::{FileType, Timestamp};

use crate::Result;

pub(crate) type NodeId = usize;
pub(crate) type Name = Vec<u8>;
pub(crate) type Place = (NodeId, Name);

pub(crate) const ROOT: NodeId = 0;

/// Where a node is on the disk.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Root,
    /// At this path in the archive.
    Kept(PathBuf),
    /// Under this name in another node's directory.
    Child(Place),
    /// Nowhere. It is to be made.
    New,
}

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) object: usize,
    pub(crate) origin: Origin,
    /// Whether its origin lies in the tree, as against the archive.
    pub(crate) is_live: bool,
    /// The time of the entry that it is taken from. What it holds that is younger is another program's.
    pub(crate) kept_since: Option<Timestamp>,
    /// Where it is in the draft.
    pub(crate) place: Option<Place>,
    /// What the draft has under each name that has been asked for. In a live directory, any other name is as on the
    /// disk. In any other it is free.
    pub(crate) children: BTreeMap<Name, Option<NodeId>>,
}

/// Old bytes that are laid over a file.
#[derive(Clone, Debug)]
pub(crate) struct Patch {
    pub(crate) entry: u64,
    pub(crate) bytes: OldBytes,
    /// The file's length afterwards.
    pub(crate) size: u64,
}

#[derive(Debug)]
pub(crate) struct Object {
    /// The node that it was first found under, and how it is on the disk. A new one has neither.
    pub(crate) on_disk: Option<(NodeId, Facts)>,
    /// How it is in the draft.
    pub(crate) facts: Facts,
    /// Oldest first.
    pub(crate) patches: Vec<Patch>,
    /// Its bytes are not those that `facts` describe, which were not kept.
    pub(crate) is_lost: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Draft {
    pub(crate) nodes: Vec<Node>,
    pub(crate) objects: Vec<Object>,
    by_identity: HashMap<Identity, usize>,
}

pub(crate) fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The archive's path for something within entry `id`.
pub(crate) fn in_entry(id: u64, path: &[u8]) -> PathBuf {
    Path::new("/").join(id.to_string()).join(path_of(path))
}

fn join<'a>(top: &Path, names: impl DoubleEndedIterator<Item = &'a Name>) -> PathBuf {
    let path = names.rev().fold(top.to_path_buf(), |mut path, name| {
        path.push(path_of(name));
        path
    });
    if path.as_os_str().is_empty() { ".".into() } else { path }
}

impl Draft {
    pub(crate) fn new(disk: &mut Inspector) -> Result<Draft> {
        let mut draft = Draft::default();
        draft.load(disk, Origin::Root, Hashing::Skip)?.ok_or(std::io::Error::from(std::io::ErrorKind::NotFound))?;
        Ok(draft)
    }

    pub(crate) fn facts(&self, node: NodeId) -> &Facts {
        &self.objects[self.nodes[node].object].facts
    }

    pub(crate) fn object_mut(&mut self, node: NodeId) -> &mut Object {
        &mut self.objects[self.nodes[node].object]
    }

    pub(crate) fn is_dir(&self, node: NodeId) -> bool {
        self.facts(node).kind == FileType::Dir
    }

    fn path_to<'a>(&'a self, mut origin: &'a Origin) -> PathBuf {
        let mut names = Vec::new();
        while let Origin::Child((parent, name)) = origin {
            names.push(name);
            origin = &self.nodes[*parent].origin;
        }
        join(if let Origin::Kept(top) = origin { top } else { Path::new("") }, names.into_iter())
    }

    /// Where the node is on the disk.
    pub(crate) fn disk_path(&self, node: NodeId) -> PathBuf {
        self.path_to(&self.nodes[node].origin)
    }

    /// The files that the draft rewrites or takes from their names, and that another program has open for writing.
    pub(crate) fn files_in_use(&self, disk: &Inspector) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for (index, node) in self.nodes.iter().enumerate().filter(|(_, node)| node.is_live) {
            let object = &self.objects[node.object];
            let is_file = object.on_disk.as_ref().is_some_and(|(_, facts)| facts.kind == FileType::File);
            let is_disturbed = node.place.is_none() || !object.patches.is_empty();
            if is_file && is_disturbed && disk.is_in_use(&self.disk_path(index))? {
                paths.push(self.disk_path(index));
            }
        }
        Ok(paths)
    }

    /// The node, then its directory in the draft, and so on.
    pub(crate) fn ancestry(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(node), |&node| self.nodes[node].place.as_ref().map(|place| place.0))
    }

    /// Where the node is in the draft.
    pub(crate) fn path(&self, node: NodeId) -> PathBuf {
        let names: Vec<&Name> =
            self.ancestry(node).filter_map(|node| Some(&self.nodes[node].place.as_ref()?.1)).collect();
        join(Path::new(""), names.into_iter())
    }

    /// Makes a node, with no place, of what the disk has at `origin`.
    pub(crate) fn load(&mut self, disk: &mut Inspector, origin: Origin, hashing: Hashing) -> Result<Option<NodeId>> {
        let Some(facts) = disk.facts(&self.path_to(&origin), hashing)? else { return Ok(None) };
        let (node, next) = (self.nodes.len(), self.objects.len());
        let object = *self.by_identity.entry(facts.identity).or_insert(next);
        if object == next {
            self.objects.push(Object {
                on_disk: Some((node, facts.clone())),
                facts,
                patches: Vec::new(),
                is_lost: false,
            });
        } else if self.objects[object].patches.is_empty() {
            let known = &mut self.objects[object].facts;
            known.digest = known.digest.or(facts.digest);
        }
        let is_live = match &origin {
            Origin::Child((parent, _)) => self.nodes[*parent].is_live,
            origin => *origin == Origin::Root,
        };
        self.nodes.push(Node { object, origin, is_live, kept_since: None, place: None, children: BTreeMap::new() });
        Ok(Some(node))
    }

    /// Makes a node, with no place, for a new object.
    pub(crate) fn make(&mut self, facts: Facts) -> NodeId {
        self.objects.push(Object { on_disk: None, facts, patches: Vec::new(), is_lost: false });
        let object = self.objects.len() - 1;
        self.nodes.push(Node {
            object,
            origin: Origin::New,
            is_live: false,
            kept_since: None,
            place: None,
            children: BTreeMap::new(),
        });
        self.nodes.len() - 1
    }

    /// What the draft has under `name` in `dir`.
    pub(crate) fn child(
        &mut self,
        disk: &mut Inspector,
        dir: NodeId,
        name: &[u8],
        hashing: Hashing,
    ) -> Result<Option<NodeId>> {
        if let Some(&known) = self.nodes[dir].children.get(name) {
            return Ok(known);
        } else if !self.nodes[dir].is_live || !self.is_dir(dir) {
            return Ok(None);
        }
        let child = self.load(disk, Origin::Child((dir, name.into())), hashing)?;
        child.inspect(|&child| self.nodes[child].place = Some((dir, name.into())));
        self.nodes[dir].children.insert(name.into(), child);
        Ok(child)
    }

    /// Loads all that a directory holds, and returns it in byte order.
    pub(crate) fn children(&mut self, disk: &mut Inspector, dir: NodeId, hashing: Hashing) -> Result<Vec<NodeId>> {
        if self.nodes[dir].is_live && self.is_dir(dir) {
            for name in disk.names(&self.disk_path(dir))? {
                self.child(disk, dir, &name, hashing)?;
            }
        }
        Ok(self.nodes[dir].children.values().flatten().copied().collect())
    }

    pub(crate) fn detach(&mut self, node: NodeId) {
        if let Some((dir, name)) = self.nodes[node].place.take() {
            self.nodes[dir].children.insert(name, None);
        }
    }

    /// The place must be free, and the node detached.
    pub(crate) fn attach(&mut self, node: NodeId, place: Place) {
        self.nodes[place.0].children.insert(place.1.clone(), Some(node));
        self.nodes[node].place = Some(place);
    }

    /// The links of a file are alike, so each that can stays where it is on the disk.
    pub(crate) fn settle_links(&mut self) {
        for node in 0..self.nodes.len() {
            let Origin::Child(origin) = self.nodes[node].origin.clone() else { continue };
            let other = self.nodes[origin.0].children.get(&origin.1).copied().flatten();
            if let Some(other) = other.filter(|&it| it != node && self.nodes[it].object == self.nodes[node].object) {
                let place = self.nodes[node].place.clone();
                self.detach(node);
                self.detach(other);
                self.attach(node, origin);
                place.into_iter().for_each(|place| self.attach(other, place));
            }
        }
    }

    /// Whether the node has the name that it has on the disk. Its directory may have moved.
    pub(crate) fn is_in_place(&self, node: NodeId) -> bool {
        match &self.nodes[node] {
            Node { origin: Origin::Child(origin), place, .. } => place.as_ref() == Some(origin),
            node => node.origin == Origin::Root,
        }
    }

    /// The loaded nodes that the root leads to, level by level.
    pub(crate) fn top_down(&self) -> Vec<NodeId> {
        let (mut order, mut next) = (vec![ROOT], 0);
        while let Some(&dir) = order.get(next) {
            order.extend(self.nodes[dir].children.values().flatten());
            next += 1;
        }
        order
    }
}

/// Whether two objects hold the same: the same bytes, or the same target. Two directories always do.
///
/// A file that has no digest goes by its identity, size and mtime.
pub(crate) fn have_same_content(a: &Facts, b: &Facts) -> bool {
    a.kind == b.kind
        && match (a.kind, a.digest.zip(b.digest)) {
            (FileType::File, Some((a, b))) => a == b,
            (FileType::File, None) => (a.identity, a.size, a.mtime) == (b.identity, b.size, b.mtime),
            _ => a.target == b.target,
        }
}
