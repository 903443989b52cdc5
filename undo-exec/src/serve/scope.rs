//! Whether a change is the transaction's business.
//!
//! Three kinds are not: those outside the root, those at excluded paths, and those to the files that the command's
//! output is redirected to. They pass through, unless the [`Edge`] refuses one of the first kind.

use std::path::PathBuf;

use foldhash::HashSet;
use rustix::io::Errno;
use undo_fs::external::Identity;

use super::mtimes::Mtimes;
use super::{Request, Served};
use crate::builds::Builds;
use crate::disposal::Disposal;
use crate::edge::Edge;
use crate::exclusions::Exclusions;
use crate::landlock::Landlock;
use crate::resolve::Entry;
use crate::root::Place;
use crate::stat::{Object, Stat};

pub(super) struct Scope {
    pub(super) exclusions: Exclusions,
    pub(super) outputs: Vec<Stat>,
    /// The new directory, and its path, in which the last announcement stands for further names.
    pub(super) announced: Option<(Identity, PathBuf)>,
    pub(super) refills: super::refills::Refills,
    pub(super) edge: Edge,
    pub(super) mtimes: Mtimes,
    pub(super) builds: Builds,
    /// The files that [`crate::Notice::TooLarge`] has named.
    pub(super) too_large: HashSet<Identity>,
    pub(super) landlock: Landlock,
    /// The files that have been opened for a caller whose Landlock rules forbid truncating them.
    pub(super) untruncatable: HashSet<Identity>,
    pub(super) disposal: Disposal,
}

/// Where a name lies. The paths are from the root.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Site {
    Covered(PathBuf),
    Excluded(PathBuf),
    Outside,
}

impl Request<'_> {
    pub(super) fn place_of(&self, object: &Object) -> Served<Place> {
        Ok(self.root.place_for(self.caller.proc, self.caller.thread, object)?)
    }

    /// The place of an object that is about to be changed, with [`Place::Outside`] for all that passes through.
    pub(super) fn place_to_change(&mut self, object: &Object) -> Served<Place> {
        if self.scope.outputs.iter().any(|output| output.is(&object.stat) && output.born == object.stat.born) {
            return Ok(Place::Outside);
        }
        let has_lost_a_link = self.scope.disposal.has_lost_a_link(&object.stat);
        match self.place_of(object)? {
            Place::Outside => self.admit_outside(object, None)?,
            // The kernel still gives the path of a deleted link, which says nothing of where the file is.
            Place::Inside(path) if has_lost_a_link && !self.root.holds(&path, &object.stat) => {
                return Ok(Place::Removed);
            }
            Place::Inside(path) if self.scope.exclusions.cover(&path, object.stat.is_dir()) => {
                self.before_excluded_change()?
            }
            place => return Ok(place),
        }
        Ok(Place::Outside)
    }

    /// Where `entry` lies. `is_dir` says whether the name holds a directory, or is about to.
    pub(super) fn site_of(&mut self, entry: &Entry, is_dir: bool) -> Served<Site> {
        // A rollback removes a new directory, so no path in one is excluded.
        let is_in_new_dir = self.saved(&entry.dir.stat).is_made;
        match self.root.entry_of(self.place_of(&entry.dir)?, &entry.name) {
            Place::Outside => Ok(Site::Outside),
            Place::Inside(_) if entry.dir.stat.links == 0 => Err(Errno::NOENT.into()),
            Place::Inside(path) if !is_in_new_dir && self.scope.exclusions.cover(&path, is_dir) => {
                Ok(Site::Excluded(path))
            }
            Place::Inside(path) => Ok(Site::Covered(path)),
            Place::Removed => Err(Errno::NOENT.into()),
            Place::Home => Err(Errno::PERM.into()),
        }
    }

    /// Refuses or notes a change to `object`, which lies outside the root, or to its entry `name`.
    fn admit_outside(&mut self, object: &Object, name: Option<&[u8]>) -> Served<()> {
        if self.root.is_private(self.caller.proc, object)? {
            return Ok(());
        }
        self.scope.edge.admit(self.caller, object, name)?;
        self.before_outside_change()
    }

    /// Refuses or notes a change of `entry`, which now holds `occupant`, if its `site` is not covered.
    pub(super) fn leave_root(&mut self, entry: &Entry, site: &Site, occupant: Option<&Stat>) -> Served<()> {
        match site {
            Site::Covered(_) => {}
            Site::Excluded(_) => self.before_excluded_change()?,
            Site::Outside => {
                self.admit_outside(&entry.dir, Some(&entry.name))?;
                self.scope.edge.made.settle(entry, occupant);
            }
        }
        Ok(())
    }

    /// The path in the root of a free name that is about to hold something new, or `None` if that passes through.
    pub(super) fn path_to_fill(&mut self, entry: &Entry, is_dir: bool) -> Served<Option<PathBuf>> {
        match self.site_of(entry, is_dir)? {
            Site::Covered(path) => Ok(Some(path)),
            Site::Excluded(_) => self.before_excluded_change().map(|()| None),
            Site::Outside => {
                self.admit_outside(&entry.dir, Some(&entry.name))?;
                self.scope.edge.made.expect(entry);
                Ok(None)
            }
        }
    }
}
