//! The keys that files give the engine. None holds a path, so moving a directory changes none beneath it.

use std::fmt;

use undo_txn::Xid;

use crate::Timestamp;
use crate::disk::Stat;

/// Contents are logged in blocks of this size.
pub(crate) const BLOCK: u64 = 4096;

/// An object's identity: its inode number, which is soon reused, and its birth time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Id(pub(crate) [u8; 16]);

impl Id {
    pub(crate) const ROOT: Id = Id([0; 16]);

    pub(crate) fn of(stat: &Stat) -> Id {
        Id::new(stat.ino, stat.born)
    }

    pub(crate) fn new(ino: u64, born: Timestamp) -> Id {
        let born = (born.sec as u64).wrapping_mul(1_000_000_000).wrapping_add(born.nsec.into());
        Id((u128::from(ino) << 64 | u128::from(born)).to_be_bytes())
    }

    pub(crate) fn inode(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// Stands for an object that is not yet made: a symlink to `target`, or something empty.
    pub(crate) fn intended(target: Option<&[u8]>) -> Id {
        let digest = target.map_or(0, |target| (target.len() as u64) << 32 | u64::from(crc32fast::hash(target)));
        Id((u128::from(u64::MAX) << 64 | u128::from(digest)).to_be_bytes())
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.inode(), u128::from_be_bytes(self.0) as u64)
    }
}

/// A name in a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place<'a> {
    pub(crate) dir: Id,
    pub(crate) name: &'a [u8],
}

/// Why a transaction notes an object's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Role {
    /// A path that it uses goes through the object.
    Pinned = b'p',
    /// It moves the object from here, or to here.
    Moved = b'm',
    /// It changes the contents, and so the size and mtime.
    Written = b'w',
    /// It sets the mtime.
    Dated = b'd',
    /// It has logged every block.
    Exposed = b'e',
    /// It is about to make something here, whose identity it cannot know yet.
    Intended = b'i',
}

const ROLES: [Role; 6] = [Role::Pinned, Role::Moved, Role::Written, Role::Dated, Role::Exposed, Role::Intended];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key<'a> {
    /// What a name holds.
    Slot(Place<'a>),
    /// An object's metadata.
    Object(Id),
    /// The block at an offset.
    Block(Id, u64),
    /// A key with no image, which only its transaction takes. An object's notes are both the places to look for it
    /// and the shared locks on it.
    Note { id: Id, xid: Xid, role: Role, place: Place<'a> },
}

impl<'a> Key<'a> {
    pub(crate) fn encode(self) -> Vec<u8> {
        match self {
            Key::Slot(place) => [b"S", &place.dir.0[..], place.name].concat(),
            Key::Object(id) => [b"O", &id.0[..]].concat(),
            Key::Block(id, offset) => [b"B", &id.0[..], &offset.to_be_bytes()].concat(),
            Key::Note { id, xid, role, place } => {
                [b"N", &id.0[..], &xid.get().to_be_bytes(), &[role as u8], &place.dir.0, place.name].concat()
            }
        }
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Option<Key<'a>> {
        let (tag, rest) = bytes.split_first()?;
        let (&id, rest) = rest.split_first_chunk()?;
        let id = Id(id);
        match tag {
            b'S' => Some(Key::Slot(Place { dir: id, name: rest })),
            b'O' if rest.is_empty() => Some(Key::Object(id)),
            b'B' => Some(Key::Block(id, u64::from_be_bytes(rest.try_into().ok()?))),
            b'N' => {
                let (&xid, rest) = rest.split_first_chunk()?;
                let (&role, rest) = rest.split_first()?;
                let (&dir, name) = rest.split_first_chunk()?;
                let role = ROLES.into_iter().find(|&known| known as u8 == role)?;
                Some(Key::Note {
                    id,
                    xid: Xid::new(u64::from_be_bytes(xid)),
                    role,
                    place: Place { dir: Id(dir), name },
                })
            }
            _ => None,
        }
    }
}

/// What the keys of a directory's slots start with.
pub(crate) fn slots_of(dir: Id) -> Vec<u8> {
    [b"S", &dir.0[..]].concat()
}

pub(crate) fn blocks_of(id: Id) -> Vec<u8> {
    [b"B", &id.0[..]].concat()
}

pub(crate) fn notes_of(id: Id) -> Vec<u8> {
    [b"N", &id.0[..]].concat()
}

pub(crate) fn notes_by(id: Id, xid: Xid, role: Role) -> Vec<u8> {
    [b"N", &id.0[..], &xid.get().to_be_bytes(), &[role as u8]].concat()
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {}", crate::object::path_of(self.name), self.dir)
    }
}
