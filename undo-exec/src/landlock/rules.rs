//! What a set of Landlock rules allows: see landlock(7). These are decisions, with no I/O.

use std::sync::Arc;

use foldhash::HashMap;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::stat::Stat;

/// A set of `LANDLOCK_ACCESS_FS_*` bits.
pub(crate) type Rights = u64;

pub(crate) const WRITE_FILE: Rights = 1 << 1;
pub(crate) const READ_FILE: Rights = 1 << 2;
const REFER: Rights = 1 << 13;
pub(crate) const TRUNCATE: Rights = 1 << 14;
/// From `READ_DIR` to `REFER`: those that apply only to directories.
const OF_DIRECTORIES: Rights = 0x3ff8;

pub(crate) fn to_remove(is_dir: bool) -> Rights {
    if is_dir { 1 << 4 } else { 1 << 5 }
}

pub(crate) fn to_make(kind: FileType) -> Rights {
    1 << match kind {
        FileType::CharacterDevice => 6,
        FileType::Directory => 7,
        FileType::RegularFile | FileType::Unknown => 8,
        FileType::Socket => 9,
        FileType::Fifo => 10,
        FileType::BlockDevice => 11,
        FileType::Symlink => 12,
    }
}

#[derive(Clone, Debug)]
pub(super) struct Ruleset {
    /// The rights that the ruleset denies unless a rule grants them.
    handled: Rights,
    /// By device and inode number. The kernel holds on to these inodes, so no number is reused.
    rules: HashMap<((u32, u32), u64), Rights>,
}

impl Ruleset {
    pub(super) fn new(handled: Rights) -> Ruleset {
        Ruleset { handled, rules: HashMap::default() }
    }

    /// Adds a rule, unless it is one that the kernel refuses.
    pub(super) fn add(&mut self, object: &Stat, rights: Rights) {
        if rights & !self.handled == 0 && (object.is_dir() || rights & OF_DIRECTORIES == 0) {
            *self.rules.entry((object.device, object.ino)).or_default() |= rights;
        }
    }

    pub(super) fn governs_files(&self) -> bool {
        self.handled != 0
    }

    /// The rights that the ruleset allows at an object. `lineage` has the object and the directories above it.
    fn grants(&self, lineage: &[Stat]) -> Rights {
        let rules = lineage.iter().filter_map(|object| self.rules.get(&(object.device, object.ino)));
        rules.fold(!(self.handled | REFER), |all, rights| all | rights)
    }
}

/// One end of a rename or a link.
pub(crate) struct End {
    /// Its directory, and those above.
    pub(crate) lineage: Vec<Stat>,
    pub(crate) needs: Rights,
    /// What goes from here to the other end.
    pub(crate) leaving: Option<Stat>,
}

/// The rulesets that a thread has taken on. Each of them must allow a call.
#[derive(Clone, Debug, Default)]
pub(crate) struct Domain(Vec<Arc<Ruleset>>);

impl Domain {
    pub(super) fn with(&self, ruleset: &Arc<Ruleset>) -> Domain {
        Domain(self.0.iter().chain([ruleset]).cloned().collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn allows(&self, lineage: &[Stat], needs: Rights) -> bool {
        self.0.iter().all(|ruleset| needs & !ruleset.grants(lineage) == 0)
    }

    /// `EXDEV` says that a copy may work, as between two filesystems.
    pub(crate) fn judge_move(&self, from: &End, to: &End) -> Result<()> {
        let place = |end: &End| end.lineage.first().map(|dir| (dir.device, dir.ino));
        let may_leave = |here: &End, there: &End| {
            self.allows(&here.lineage, REFER) && here.leaving.is_none_or(|object| !self.would_gain(object, here, there))
        };
        if !self.allows(&from.lineage, from.needs) || !self.allows(&to.lineage, to.needs) {
            Err(Errno::ACCESS)
        } else if place(from) == place(to) || may_leave(from, to) && may_leave(to, from) {
            Ok(())
        } else {
            Err(Errno::XDEV)
        }
    }

    /// Whether some ruleset would allow more for `object` after its move.
    fn would_gain(&self, object: Stat, from: &End, to: &End) -> bool {
        let relevant = if object.is_dir() { Rights::MAX } else { !OF_DIRECTORIES };
        self.0.iter().any(|ruleset| {
            let has = ruleset.grants(&[object]) | ruleset.grants(&from.lineage);
            ruleset.grants(&to.lineage) & !has & relevant != 0
        })
    }
}
