//! What a cover holds, and what it says of a name. docs/format.md gives its bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use undo_disk::{Id, Place, path_of};
use undo_format::attributes::Attributes;
use undo_format::image::{CLOCK_LAG, WELL_PAST};
use undo_ignore::Patterns;
use undo_state::{Timestamp, Xattrs};

/// No change begins under a cover that is older than this.
pub const LIFE: Duration = Duration::from_secs(2);
/// Taking a database's journal away would corrupt the database, so no cover accounts for a name with such an ending.
const JOURNALS: [&[u8]; 5] = [b"-journal", b"-wal", b"-shm", b".journal", b".wal"];

/// What some directories held at one moment.
#[derive(Debug)]
pub struct Cover {
    pub(crate) taken_at: SystemTime,
    /// The [boot](undo_disk::Disk::boot) that it was taken in.
    pub boot: Option<u128>,
    pub(crate) excluded: Patterns,
    /// The directories.
    pub dirs: BTreeMap<Id, Dir>,
}

/// A directory that a cover has listed whole.
#[derive(Debug, Serialize, Deserialize)]
pub struct Dir {
    /// Where it was.
    pub place: undo_disk::PlaceBuf,
    /// How many ancestors it had.
    pub depth: usize,
    /// Its path from the root, if the cover has patterns to match.
    pub(crate) path: Vec<u8>,
    /// The names whose changes the cover accounts for.
    pub entries: BTreeMap<Vec<u8>, Entry>,
    /// The hashes of its other names.
    pub(crate) others: BTreeSet<u64>,
}

/// What a name held.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the rest are those of `stat`")]
pub struct Entry {
    pub id: Id,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub mtime: Timestamp,
    /// All of a small file that has no holes.
    pub bytes: Option<Vec<u8>>,
}

impl Entry {
    /// The attributes. A cover has no xattrs.
    pub fn attributes(&self) -> Attributes {
        let &Entry { mode, uid, gid, size, mtime, .. } = self;
        Attributes { mode, uid, gid, size, mtime, xattrs: Xattrs::new() }
    }
}

pub(crate) fn hash(name: &[u8]) -> u64 {
    twox_hash::XxHash3_128::oneshot(name) as u64
}

type Stored = (SystemTime, Option<u128>, Vec<Vec<u8>>, BTreeMap<Id, Dir>);

impl Cover {
    /// A cover of nothing, which will leave out the `excluded` paths.
    pub fn new(now: SystemTime, boot: Option<u128>, excluded: Patterns) -> Cover {
        Cover { taken_at: now, boot, excluded, dirs: BTreeMap::new() }
    }

    /// The cover as bytes. `None` if the clock was before 1970 when it was taken.
    pub fn encode(&self) -> Option<Vec<u8>> {
        postcard::to_stdvec(&(self.taken_at, self.boot, self.excluded.lines(), &self.dirs)).ok()
    }

    /// The inverse of [`Cover::encode`].
    pub fn decode(bytes: &[u8]) -> Option<Cover> {
        let (taken_at, boot, lines, dirs): Stored = postcard::from_bytes(bytes).ok()?;
        taken_at.checked_add(LIFE + WELL_PAST)?;
        Some(Cover { taken_at, boot, excluded: Patterns::from_lines(&lines).ok()?, dirs })
    }

    /// Whether a change may begin under the cover at `now`.
    pub fn stands_at(&self, now: SystemTime) -> bool {
        (self.taken_at..self.taken_at + LIFE).contains(&now)
    }

    /// Whether a file's `time` is too late for a change that began under the cover.
    pub fn is_late(&self, time: Timestamp) -> bool {
        time > (self.taken_at + LIFE + WELL_PAST).into()
    }

    /// Whether an object with this birth time may have been made under the cover.
    pub fn may_have_borne(&self, born: Timestamp) -> bool {
        born >= (self.taken_at - CLOCK_LAG).into() && !self.is_late(born)
    }

    /// What `place` held, if the cover accounts for that.
    pub fn entry(&self, place: Place) -> Option<&Entry> {
        self.dirs.get(&place.dir)?.entries.get(place.name)
    }

    /// Whether `place` was free, and the cover accounts for a new object there.
    pub fn takes_for_new(&self, place: Place) -> bool {
        self.dirs.get(&place.dir).is_some_and(|dir| {
            let was_free = !dir.entries.contains_key(place.name) && !dir.others.contains(&hash(place.name));
            was_free && !self.leaves_out(&dir.path, place.name)
        })
    }

    /// Whether the cover holds bytes of any file.
    pub fn has_bytes(&self) -> bool {
        self.dirs.values().flat_map(|dir| dir.entries.values()).any(|entry| entry.bytes.is_some())
    }

    /// The directories, and the objects whose changes the cover accounts for.
    pub fn objects(&self) -> impl Iterator<Item = Id> {
        self.dirs.iter().flat_map(|(&id, dir)| dir.entries.values().map(|entry| entry.id).chain([id]))
    }

    /// Whether `name`, in the directory at `path`, is to be left alone whatever it holds.
    pub(crate) fn leaves_out(&self, path: &[u8], name: &[u8]) -> bool {
        let is_excluded = || self.excludes(&path_of(path).join(path_of(name)));
        JOURNALS.iter().any(|ending| name.ends_with(ending)) || !self.excluded.is_empty() && is_excluded()
    }

    pub(crate) fn excludes(&self, path: &Path) -> bool {
        [false, true].into_iter().any(|is_dir| self.excluded.exclude(path, is_dir))
    }
}
