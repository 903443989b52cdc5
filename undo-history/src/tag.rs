//! What this crate keeps with each entry. The order and types of these fields are part of the format.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use undo_fs::{Store, Timestamp, Transaction};

use crate::Result;
use crate::draft::path_of;

/// An epilogue lists no more paths than this, and no more bytes of them.
const MAX_LISTED: usize = 1000;
const MAX_LISTED_BYTES: usize = 64 << 10;

/// Some of an entry's items, by their numbers in its manifest.
pub(crate) type Items = RangeSet<u32>;

/// What is known when the transaction begins.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tag {
    pub(crate) role: Role,
    pub(crate) label: String,
    pub(crate) effects: Vec<Effect>,
    /// Whether the undo or redo was forced past a conflict, so that its entry may hold the only copy of someone's work.
    pub(crate) was_forced: bool,
    /// Encoded after the other fields. An entry of format 2 has none.
    #[serde(skip)]
    pub(crate) origin: Origin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    #[default]
    Work,
    Undo,
    /// A redo that has put a commit back in effect.
    Redo,
    /// A redo that has brought back what no commit stands for: a rollback's work, or a part of an undo. A later undo
    /// takes back this entry itself.
    RedoAsWork,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Effect {
    pub(crate) entry: u64,
    pub(crate) items: Items,
    /// True if the items were taken back, and false if they were brought back.
    pub(crate) is_undone: bool,
}

/// When and where the transaction began.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) began: Option<Timestamp>,
    /// The working directory. One beneath the root is relative to it, so that it stays true when the root is moved.
    cwd: Option<Vec<u8>>,
    is_recorded: bool,
}

pub(crate) fn encode(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    Ok(postcard::to_stdvec(value).map_err(std::io::Error::other)?)
}

/// The tag of a recording's entry, whose work `began` then in `cwd`. Entries that share that time are one piece of work,
/// and are undone together.
#[doc(hidden)]
pub fn recorded_tag(root: &Path, label: &str, cwd: Option<&Path>, began: Timestamp) -> Result<Vec<u8>> {
    Tag::of_work(label, Origin { is_recorded: true, ..Origin::at(began, root, cwd) }).encode()
}

impl Tag {
    pub(crate) fn of_work(label: &str, origin: Origin) -> Tag {
        Tag { label: label[..label.floor_char_boundary(crate::MAX_LABEL)].into(), origin, ..Tag::default() }
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        encode(&(self, &self.origin))
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Tag> {
        match postcard::take_from_bytes(bytes).ok()? {
            (tag, []) => Some(tag),
            (tag, rest) => Some(Tag { origin: postcard::from_bytes(rest).ok()?, ..tag }),
        }
    }
}

impl Origin {
    pub(crate) fn now(store: &Store, cwd: Option<&Path>) -> Origin {
        Origin::at(store.archive().now().into(), store.root(), cwd)
    }

    fn at(began: Timestamp, root: &Path, cwd: Option<&Path>) -> Origin {
        Origin {
            began: Some(began),
            is_recorded: false,
            cwd: cwd.map(|cwd| cwd.strip_prefix(root).unwrap_or(cwd).as_os_str().as_bytes().into()),
        }
    }

    /// Whether both are parts of one piece of recorded work.
    pub(crate) fn is_same_work(&self, other: &Origin) -> bool {
        self.is_recorded && other.is_recorded && self.began == other.began
    }

    /// The working directory, as an absolute path.
    pub(crate) fn cwd(&self, root: &Path) -> Option<PathBuf> {
        self.cwd.as_ref().map(|cwd| root.join(path_of(cwd)).components().collect())
    }
}

/// What is known of a labelled transaction only at its end. Start from [`Epilogue::default`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Epilogue {
    /// The exit status of its command.
    pub status: Option<i32>,
    /// What its command changed outside the root, which no undo takes back. The first 1,000 are kept.
    pub outside: Vec<PathBuf>,
    /// The names of the processes whose changes could not be recorded. The first 1,000 are kept.
    pub unrecorded: Vec<String>,
}

type StoredEpilogue = (Option<i32>, Vec<Vec<u8>>, Vec<Vec<u8>>);

fn bounded<'a>(texts: impl Iterator<Item = &'a [u8]>) -> Vec<Vec<u8>> {
    let mut room = Some(MAX_LISTED_BYTES);
    let fits = |text: &&[u8]| {
        room = room.and_then(|room| room.checked_sub(text.len()));
        room.is_some()
    };
    texts.take(MAX_LISTED).take_while(fits).map(Vec::from).collect()
}

impl Epilogue {
    /// Has the entry of `txn` keep this epilogue. Call it after the last change, and before the commit, prepare or
    /// rollback.
    pub fn attach(&self, txn: &mut Transaction) -> Result<()> {
        Ok(txn.set_epilogue(&self.encode()?)?)
    }

    /// The epilogue as an entry keeps it.
    #[doc(hidden)]
    pub fn encode(&self) -> Result<Vec<u8>> {
        let outside = bounded(self.outside.iter().map(|path| path.as_os_str().as_bytes()));
        let stored: StoredEpilogue = (self.status, outside, bounded(self.unrecorded.iter().map(String::as_bytes)));
        encode(&stored)
    }

    /// Decodes an entry's epilogue. An entry that has none gives the default.
    pub(crate) fn decode(bytes: &[u8]) -> Epilogue {
        let (status, outside, unrecorded): StoredEpilogue = postcard::from_bytes(bytes).unwrap_or_default();
        Epilogue {
            status,
            outside: outside.iter().map(|path| path_of(path).into()).collect(),
            unrecorded: unrecorded.iter().map(|name| String::from_utf8_lossy(name).into()).collect(),
        }
    }
}
