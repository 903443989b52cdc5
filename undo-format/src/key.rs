//! The keys that files give the engine.
//!
//! A key names what is locked and restored: a name in a directory (a *slot*), an object's attributes, or a block of a
//! file. None holds a path, so moving a directory changes no key beneath it.
//!
//! A transaction also takes an *intention lock* on each object that it passes through or moves. Any number of
//! transactions can hold one; whoever wants to move the object waits for them all. Its key includes the object's
//! *location* at that time, which is how undo later finds the object: see `undo_tree::namespace`.

use undo_disk::{Id, Identity, Place};
use undo_state::Timestamp;
use undo_txn::Xid;

use crate::attributes::Touched;

/// Why a transaction takes an intention lock on an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Role {
    /// A path that the transaction uses goes through the object.
    Traversed = b'p',
    /// The transaction moves or links the object from here. In format 1, also to here.
    Moved = b'm',
    /// The transaction changes the contents, and so the size and mtime.
    Written = b'w',
    /// The transaction sets the mtime. Only format 1 has this role.
    Dated = b'd',
    /// The transaction has an image of every byte.
    Exposed = b'e',
    /// The transaction has saved some or all of the contents for another process to write.
    Watched = b'c',
    /// The transaction has let another process write while some bytes had no image.
    Partial = b'x',
    /// Another program may have written too, so the images do not make up any one version of the file.
    Shared = b'o',
    /// The transaction has a copy of old bytes in its stash.
    Copied = b'k',
    /// The transaction is about to make an object here, whose identity it cannot know yet.
    Announced = b'i',
    /// The transaction removes the directory, which is empty.
    Emptied = b'r',
    /// The transaction removes the directory with all that it holds.
    Whole = b't',
    /// A cover has shown a change to the object of which a power cut left no record. It may be another program's.
    Suspect = b'u',
}

const ROLES: [Role; 13] = [
    Role::Traversed,
    Role::Moved,
    Role::Written,
    Role::Dated,
    Role::Exposed,
    Role::Watched,
    Role::Partial,
    Role::Shared,
    Role::Copied,
    Role::Announced,
    Role::Emptied,
    Role::Whole,
    Role::Suspect,
];
/// The role byte of an arrival. It sorts just before [`Role::Moved`], so that one scan finds all of an object's moves.
const ARRIVAL: u8 = b'l';
/// The role byte under which format 2 counts a file's links. Such keys decode as obsolete.
const LINK: u8 = b'n';
const SOUGHT: u8 = b's';

/// What undo does with a file that a command has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Verdict {
    Restore = b'r',
    /// There is no telling whether the file is in use.
    Unsure = b'c',
    /// The file is in use.
    Leave = b'l',
}

const VERDICTS: [Verdict; 3] = [Verdict::Restore, Verdict::Unsure, Verdict::Leave];

/// Which mtime a rollback gives a small file whose bytes it changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Mtimes {
    Old = b'o',
    Present = b'p',
}

impl Mtimes {
    pub const ALL: [Mtimes; 2] = [Mtimes::Old, Mtimes::Present];

    pub fn keeping_old(keeps_old: bool) -> Mtimes {
        if keeps_old { Mtimes::Old } else { Mtimes::Present }
    }
}

/// Transactions compete for the first four kinds. Each of the others belongs to the transaction that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key<'a> {
    /// What a name holds.
    Slot(Place<'a>),
    /// An object's metadata.
    Object(Id),
    /// The block at an offset.
    Block(Id, u64),
    /// The run of blocks that ends at an offset. It was a hole, or has been copied to the stash.
    Span(Id, u64),
    /// An intention lock on the object, with a place to look for it.
    Intention { id: Id, xid: Xid, role: Role, place: Place<'a> },
    /// An intention lock that says that the object is moved or linked to here. A transaction's latest sorts first.
    Arrival { id: Id, xid: Xid, sequence: u64, place: Place<'a> },
    /// An intention lock that says that the directory has come to hold something which the undo of transaction `by` may look for.
    Sought { id: Id, xid: Xid, by: Xid },
    /// The old values of attributes that the object's first image does not stand for.
    Attributes { id: Id, xid: Xid, touched: Touched<'a> },
    /// A lock that says that the transaction has an `Attributes` key for some object. Most have none, and skip that
    /// lookup.
    HasAttributes(Xid),
    /// Which process began a prepared transaction.
    Origin(Xid),
    /// The state that a prepared transaction left the object in.
    Seal(Id, Xid),
    /// A lock that says that another process has made or written something in the transaction.
    Command(Xid),
    /// The name of a file that another process writes in the transaction. The image is its identity.
    WatchedName(Xid, Place<'a>),
    /// A mark: what undo does with a file that another process has written.
    Verdict(Id, Xid, Verdict),
    /// A lock or a mark: which mtimes the transaction's rollback gives. The latest counts, and with none they are the old.
    Mtimes(Xid, Mtimes),
    /// A mark: undo has given files this mtime.
    Stamp(Xid, Timestamp),
    /// A lock that says that the file is the output of a build.
    Built(Xid, Identity),
    /// The transaction is to leave an entry in the archive. The image says when, and has its tag.
    Tag(Xid),
    /// The image is the epilogue of the transaction's entry.
    Epilogue(Xid),
    /// A mark: the number and the time of the transaction's entry.
    Numbered { xid: Xid, number: u64, time: Timestamp },
    /// A lock or a mark: none of the transaction's own work is to be kept, in an entry or among the discards.
    Unkept(Xid),
    /// A mark: the transaction has changed nothing in the end, and so leaves no entry.
    Unchanged(Xid),
    /// What the transaction has logged ahead, and whether that holds bytes of files.
    Cover(Xid, bool),
    /// How to [redo](crate::redo) the changes of a transaction that commits with one flush.
    Redo(Xid),
    /// A mark: such a transaction has made its changes, though they may not be durable.
    Applied(Xid),
    /// A lock that says that the transaction has a [`Role::Suspect`] for some object.
    HasSuspects(Xid),
    /// A lock or a mark of format 1 or 2 that means nothing now, with its bytes.
    Obsolete(Xid, &'a [u8]),
}

impl<'a> Key<'a> {
    pub fn encode(self) -> Vec<u8> {
        let own = |tag, id: Id, xid: Xid, rest: &[&[u8]]| {
            let mut key = Vec::with_capacity(64);
            key.push(tag);
            key.extend(id.0);
            key.extend(xid.get().to_be_bytes());
            rest.iter().for_each(|part| key.extend_from_slice(part));
            key
        };
        match self {
            Key::Slot(place) => [b"S", &place.dir.0[..], place.name].concat(),
            Key::Object(id) => [b"O", &id.0[..]].concat(),
            Key::Block(id, offset) => [b"B", &id.0[..], &offset.to_be_bytes()].concat(),
            Key::Span(id, end) => [b"H", &id.0[..], &end.to_be_bytes()].concat(),
            Key::Intention { id, xid, role, place } => own(b'N', id, xid, &[&[role as u8], &place.dir.0, place.name]),
            Key::Arrival { id, xid, sequence, place } => {
                own(b'N', id, xid, &[&[ARRIVAL], &(!sequence).to_be_bytes(), &place.dir.0, place.name])
            }
            Key::Sought { id, xid, by } => own(b'N', id, xid, &[&[SOUGHT], &by.get().to_be_bytes()]),
            Key::Attributes { id, xid, touched } => own(b'A', id, xid, &[&[touched.bits], touched.xattr]),
            Key::HasAttributes(xid) => own(b'L', Id::ROOT, xid, &[]),
            Key::Origin(xid) => own(b'P', Id::ROOT, xid, &[]),
            Key::Seal(id, xid) => own(b'Z', id, xid, &[]),
            Key::Command(xid) => own(b'M', Id::ROOT, xid, &[]),
            Key::WatchedName(xid, place) => own(b'W', place.dir, xid, &[place.name]),
            Key::Verdict(id, xid, verdict) => own(b'V', id, xid, &[&[verdict as u8]]),
            Key::Mtimes(xid, mtimes) => own(b'D', Id::ROOT, xid, &[&[mtimes as u8]]),
            Key::Stamp(xid, time) => own(b'F', Id::ROOT, xid, &[&time.sec.to_be_bytes(), &time.nsec.to_be_bytes()]),
            Key::Built(xid, Identity { ino, born }) => {
                own(b'G', Id::ROOT, xid, &[&ino.to_be_bytes(), &born.sec.to_be_bytes(), &born.nsec.to_be_bytes()])
            }
            Key::Tag(xid) => own(b'T', Id::ROOT, xid, &[]),
            Key::Epilogue(xid) => own(b'Q', Id::ROOT, xid, &[]),
            Key::Numbered { xid, number, time } => {
                own(b'E', Id::ROOT, xid, &[&number.to_be_bytes(), &time.sec.to_be_bytes(), &time.nsec.to_be_bytes()])
            }
            Key::Unkept(xid) => own(b'U', Id::ROOT, xid, &[]),
            Key::Unchanged(xid) => own(b'Y', Id::ROOT, xid, &[]),
            Key::Cover(xid, has_bytes) => own(COVERS[0], Id::ROOT, xid, &[&[has_bytes.into()]]),
            Key::Redo(xid) => own(b'J', Id::ROOT, xid, &[]),
            Key::Applied(xid) => own(b'K', Id::ROOT, xid, &[]),
            Key::HasSuspects(xid) => own(b'X', Id::ROOT, xid, &[]),
            Key::Obsolete(_, bytes) => bytes.into(),
        }
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Key<'a>> {
        let number =
            |bytes: &'a [u8]| bytes.split_first_chunk().map(|(&number, rest)| (u64::from_be_bytes(number), rest));
        let last_number = |bytes| number(bytes).filter(|(_, rest)| rest.is_empty()).map(|(number, _)| number);
        let place = |bytes: &'a [u8]| bytes.split_first_chunk().map(|(&dir, name)| Place { dir: Id(dir), name });
        let time = |bytes| {
            let (sec, nsec) = number(bytes)?;
            Some(Timestamp { sec: sec as i64, nsec: u32::from_be_bytes(nsec.try_into().ok()?) })
        };
        let (&tag, rest) = bytes.split_first()?;
        let Place { dir: id, name: rest } = place(rest)?;
        match tag {
            b'S' => return Some(Key::Slot(Place { dir: id, name: rest })),
            b'O' => return rest.is_empty().then_some(Key::Object(id)),
            b'B' => return last_number(rest).map(|offset| Key::Block(id, offset)),
            b'H' => return last_number(rest).map(|end| Key::Span(id, end)),
            _ => {}
        }
        let (xid, rest) = number(rest).map(|(xid, rest)| (Xid::new(xid), rest))?;
        Some(match (tag, rest) {
            (b'N', [ARRIVAL, rest @ ..]) => {
                let (sequence, rest) = number(rest)?;
                Key::Arrival { id, xid, sequence: !sequence, place: place(rest)? }
            }
            (b'N', [LINK, ..]) | (b'C', _) => Key::Obsolete(xid, bytes),
            (b'N', [SOUGHT, rest @ ..]) => Key::Sought { id, xid, by: Xid::new(last_number(rest)?) },
            (b'N', [role, rest @ ..]) => Key::Intention {
                id,
                xid,
                role: ROLES.into_iter().find(|&known| known as u8 == *role)?,
                place: place(rest)?,
            },
            (b'A', [bits, xattr @ ..]) => Key::Attributes { id, xid, touched: Touched { bits: *bits, xattr } },
            (b'L', []) => Key::HasAttributes(xid),
            (b'P', []) if id == Id::ROOT => Key::Origin(xid),
            (b'Z', []) => Key::Seal(id, xid),
            (b'M', []) => Key::Command(xid),
            (b'W', name) => Key::WatchedName(xid, Place { dir: id, name }),
            (b'V', [verdict]) => Key::Verdict(id, xid, VERDICTS.into_iter().find(|&known| known as u8 == *verdict)?),
            (b'D', [mtimes]) => Key::Mtimes(xid, Mtimes::ALL.into_iter().find(|&known| known as u8 == *mtimes)?),
            (b'F', _) => Key::Stamp(xid, time(rest)?),
            (b'G', _) => {
                number(rest).and_then(|(ino, rest)| Some(Key::Built(xid, Identity { ino, born: time(rest)? })))?
            }
            (b'T', []) => Key::Tag(xid),
            (b'Q', []) => Key::Epilogue(xid),
            (b'E', _) => {
                number(rest).and_then(|(number, rest)| Some(Key::Numbered { xid, number, time: time(rest)? }))?
            }
            (b'U', []) => Key::Unkept(xid),
            (b'Y', []) => Key::Unchanged(xid),
            (b'R', [has_bytes @ (0 | 1)]) => Key::Cover(xid, *has_bytes == 1),
            (b'J', []) => Key::Redo(xid),
            (b'K', []) => Key::Applied(xid),
            (b'X', []) => Key::HasSuspects(xid),
            _ => return None,
        })
    }

    /// The place that an intention lock gives for its object.
    pub fn location(self) -> Option<Place<'a>> {
        match self {
            Key::Intention { place, .. } | Key::Arrival { place, .. } => Some(place),
            _ => None,
        }
    }
}

/// [`Key::decode`], for a key that comes from the log.
pub fn decode_key(key: &[u8]) -> crate::Result<Key<'_>> {
    Key::decode(key).ok_or_else(|| undo_txn::Error::Damaged("a key".into()))
}

/// What the keys of a directory's slots start with.
pub fn slots_of(dir: Id) -> Vec<u8> {
    [b"S", &dir.0[..]].concat()
}

pub fn blocks_of(id: Id) -> Vec<u8> {
    [b"B", &id.0[..]].concat()
}

pub fn spans_of(id: Id) -> Vec<u8> {
    [b"H", &id.0[..]].concat()
}

pub fn intentions_of(id: Id) -> Vec<u8> {
    [b"N", &id.0[..]].concat()
}

/// What the keys of one transaction's intention locks on an object start with.
pub fn intentions_from(id: Id, xid: Xid) -> Vec<u8> {
    [b"N", &id.0[..], &xid.get().to_be_bytes()].concat()
}

pub fn intentions_by(id: Id, xid: Xid, role: Role) -> Vec<u8> {
    [intentions_from(id, xid), vec![role as u8]].concat()
}

pub fn arrivals_by(id: Id, xid: Xid) -> Vec<u8> {
    [intentions_from(id, xid), vec![ARRIVAL]].concat()
}

pub fn seekers_by(id: Id, xid: Xid) -> Vec<u8> {
    [intentions_from(id, xid), vec![SOUGHT]].concat()
}

pub fn attributes_by(id: Id, xid: Xid) -> Vec<u8> {
    [b"A", &id.0[..], &xid.get().to_be_bytes()].concat()
}

pub fn verdicts_by(id: Id, xid: Xid) -> Vec<u8> {
    [b"V", &id.0[..], &xid.get().to_be_bytes()].concat()
}

pub fn built_by(xid: Xid) -> Vec<u8> {
    [b"G", &Id::ROOT.0[..], &xid.get().to_be_bytes()].concat()
}

/// What the keys of all covers start with.
pub const COVERS: &[u8] = b"R";

/// What the keys of all [`Key::Numbered`] marks start with.
pub const ALL_NUMBERS: &[u8] = b"E";

pub fn numbers_of(xid: Xid) -> Vec<u8> {
    [ALL_NUMBERS, &Id::ROOT.0, &xid.get().to_be_bytes()].concat()
}

/// The smallest key that sorts after `key`.
pub fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// The lock that announces every free name in the directories that transaction `xid` has made.
pub fn blanket_announcement(xid: Xid) -> Vec<u8> {
    let place = Place { dir: Id::ROOT, name: b"" };
    Key::Intention { id: Id::announced(None), xid, role: Role::Announced, place }.encode()
}

/// The name under which a supervisor brings an object into the root, before it has that renamed. Whatever undo finds
/// there is taken out.
pub fn passing_name(xid: Xid) -> String {
    format!(".undo-arriving-{xid}")
}
