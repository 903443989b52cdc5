//! Changes outside the root: which are refused, and which the user is told of.
//!
//! The kernel makes most such calls, so the supervisor never learns whether they worked. It notes how a path looks
//! before its first change, and looks again at the end. That also leaves out files that were only opened for writing,
//! and those that came and went.

mod exits;
mod made;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};
use undo_trap::stamp::Stamp;
use undo_trap::zones::{Zone, Zones};

use crate::Outside;
use crate::caller::Caller;
use crate::mounts::{self, leads_to};
use crate::policy::Policy;
use crate::resolve::Entry;
use crate::stat::{Object, Stat};
use exits::Exits;
use made::Made;
pub(crate) use undo_trap::zones::Surroundings;

/// What a command has done outside the root, leaving out devices, caches and temporary files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutsideChanges {
    /// What was made, altered or removed. Those that a user could take for part of the root come first: the ones that
    /// were reached through a symlink beneath it, and the ones in the git work tree around it.
    pub changed: Vec<OutsideChange>,
    /// Where a change has failed with `EROFS`.
    pub refused: Vec<OutsideChange>,
}

/// One path in [`OutsideChanges`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutsideChange {
    /// Absolute, and free of symlinks. One that is too long for the kernel to tell starts with `…`.
    pub path: PathBuf,
    /// The symlink that led there, from the root, if one beneath the root did.
    pub through: Option<PathBuf>,
}

#[derive(Debug)]
struct Watched {
    before: Stamp,
    through: Option<PathBuf>,
    is_in_work_tree: bool,
}

/// An older file that the command has moved into the root.
#[derive(Debug)]
struct MovedIn {
    from: PathBuf,
    file: Stat,
}

/// What a run has done at the root's edge.
#[derive(Debug, Default)]
pub(crate) struct Crossings {
    watched: BTreeMap<PathBuf, Watched>,
    refused: BTreeMap<PathBuf, Option<PathBuf>>,
    /// The older files that the command has moved into the root, by their present paths.
    moved_in: BTreeMap<PathBuf, MovedIn>,
}

impl Crossings {
    pub(crate) fn changes(&self) -> OutsideChanges {
        let mut changed: Vec<_> = self.watched.iter().filter(|(path, it)| it.before.is_outdated(path)).collect();
        changed.sort_by_key(|(_, it)| (it.through.is_none(), !it.is_in_work_tree));
        let change =
            |path: &PathBuf, through: &Option<PathBuf>| OutsideChange { path: path.clone(), through: through.clone() };
        OutsideChanges {
            changed: changed.into_iter().map(|(path, it)| change(path, &it.through)).collect(),
            refused: self.refused.iter().map(|(path, through)| change(path, through)).collect(),
        }
    }

    /// Whether a change that the user would be told of has been let through. It may have failed, or left no trace.
    pub(crate) fn may_have_changes(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Whether [`Crossings::changes`] would name a changed path once the moved files are returned.
    pub(crate) fn has_lasting_changes(&self) -> bool {
        let returned: BTreeSet<&PathBuf> = self.moved_in.values().map(|moved| &moved.from).collect();
        self.changes().changed.iter().any(|change| !returned.contains(&change.path))
    }

    pub(crate) fn return_moved_files(&mut self) {
        for (to, MovedIn { from, file }) in std::mem::take(&mut self.moved_in) {
            let is_there = Stat::at(rustix::fs::CWD, &to).is_ok_and(|it| it.is_some_and(|it| it.is(&file)));
            // The link at the old path must be durable before the rollback removes the name in the root. A file that
            // gets no such link is rescued.
            let link = || std::fs::hard_link(&to, &from).map(|()| from.parent().unwrap_or(&from));
            match is_there.then(|| link().and_then(std::fs::File::open)?.sync_all()) {
                Some(Ok(())) => _ = self.watched.remove(&from),
                Some(Err(error)) => {
                    tracing::warn!(%error, ?from, "cannot put back a file that was moved into the root")
                }
                None => {}
            }
        }
    }
}

pub(crate) struct Edge {
    policy: Outside,
    protects_temporary_files: bool,
    zones: Zones,
    exits: Exits,
    pub(crate) made: Made,
    pub(crate) crossings: Crossings,
}

fn path_of(caller: &Caller, object: &Object) -> Result<Option<PathBuf>> {
    mounts::path_of(caller.proc, caller.thread, object)
}

impl Edge {
    pub(crate) fn new(root: &Path, policy: &Policy, surroundings: Surroundings) -> Edge {
        Edge {
            policy: policy.outside,
            protects_temporary_files: policy.protects_temporary_files,
            zones: Zones::new(root, surroundings),
            exits: Exits::default(),
            made: Made::default(),
            crossings: Crossings::default(),
        }
    }

    /// Refuses or notes a change to `object`, which lies outside the root, or to its entry `name`.
    pub(crate) fn admit(&mut self, caller: &Caller, object: &Object, name: Option<&[u8]>) -> Result<()> {
        let own_path = path_of(caller, object)?;
        if own_path.as_ref().is_some_and(|path| path.is_relative()) {
            // A relative path means a pipe, or another object that is in no directory.
            return Ok(());
        }
        let mut path = own_path.clone().unwrap_or_else(|| "…".into());
        path.extend(name.map(OsStr::from_bytes));
        let (zone, mut through) = (self.zones.of(&path), self.zones.first_beneath_root(&caller.symlinks.borrow()));
        if self.refuses(zone, &path, || self.made.is_own_or_free(caller, object, name))? {
            self.crossings.refused.entry(path).or_insert(through);
            return Err(Errno::ROFS);
        }
        let is_quiet = matches!(zone, Zone::Device | Zone::Temporary { is_in_work_tree: false } | Zone::Cache);
        if is_quiet && through.is_none() && caller.has_relative_path.get() {
            through = self.exits.leading_to(self.zones.root(), &path);
        }
        let is_worth_naming = if is_quiet { through.is_some() } else { zone != Zone::StoreLinks };
        if is_worth_naming {
            let leads_there = |path: PathBuf| leads_to(&path, &object.stat);
            let watched = self.crossings.watched.entry(path).or_insert_with_key(|path| Watched {
                before: if zone != Zone::Kernel && own_path.is_some_and(leads_there) {
                    Stamp::of(path)
                } else {
                    Stamp::Unknown
                },
                through: None,
                is_in_work_tree: matches!(zone, Zone::WorkTree | Zone::Repository),
            });
            watched.through = watched.through.take().or(through);
        }
        Ok(())
    }

    /// `is_own` says whether a change at `path` leaves all that is older than the command as it is.
    fn refuses(&self, zone: Zone, path: &Path, is_own: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let allows_caches = self.policy == Outside::AllowCaches;
        Ok(match zone {
            _ if self.policy == Outside::Allow => false,
            Zone::Device | Zone::StoreLinks => false,
            Zone::Temporary { .. } if allows_caches && self.zones.is_cache(path) => false,
            Zone::Temporary { .. } => self.protects_temporary_files && !is_own()?,
            Zone::Cache => !allows_caches,
            Zone::Kernel | Zone::Repository | Zone::WorkTree | Zone::Other => true,
        })
    }

    /// Whether `object` may get a name in the root. The command could then change it through that name.
    pub(crate) fn may_enter(&self, caller: &Caller, object: &Object) -> Result<bool> {
        let is_link_to_store = path_of(caller, object)?.is_some_and(|path| self.zones.of(&path) == Zone::StoreLinks);
        Ok(!is_link_to_store && !self.protects(caller, object)?)
    }

    /// Whether changes to `object`, which lies outside the root, are refused.
    pub(crate) fn protects(&self, caller: &Caller, object: &Object) -> Result<bool> {
        if self.policy == Outside::Allow {
            return Ok(false);
        }
        let Some(path) = path_of(caller, object)? else { return Ok(true) };
        self.refuses(self.zones.of(&path), &path, || self.made.is_own_or_free(caller, object, None))
    }

    /// The command is making a symlink at `path` in the root.
    pub(crate) fn note_symlink(&mut self, path: &Path) {
        self.exits.add(path);
    }

    /// The older `file` has moved from `entry` to the path `to` in the root.
    pub(crate) fn note_moved_in(&mut self, caller: &Caller, entry: &Entry, to: &Path, file: Stat) {
        if let Ok(Some(dir)) = path_of(caller, &entry.dir) {
            let (from, to) = (dir.join(OsStr::from_bytes(&entry.name)), self.zones.root().join(to));
            self.crossings.moved_in.insert(to, MovedIn { from, file });
        }
    }

    /// The transaction has moved an object from each first path in the root to the second.
    pub(crate) fn note_moves(&mut self, moves: &[(&Path, &Path)]) {
        if !self.crossings.moved_in.is_empty() {
            let root = self.zones.root();
            let whole: Vec<_> = moves.iter().map(|(from, to)| (root.join(from), root.join(to))).collect();
            let whole: Vec<_> = whole.iter().map(|(from, to)| (&**from, &**to)).collect();
            crate::moves::follow(&mut self.crossings.moved_in, &whole);
        }
    }
}
