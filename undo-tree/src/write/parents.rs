//! What planning has learnt of the directories that it works in.
//!
//! The transaction has an intention lock on every directory on the way to each, so no other transaction can move
//! them, and a path need not be resolved twice.

use foldhash::HashMap;
use undo_disk::{Id, Obj, components};

use crate::Result;

/// A path that shares fewer components than this with the last one is resolved from the root, where another program's
/// moves show.
pub(super) const WORTH_SHARING: usize = 8;

#[derive(Debug, Default)]
pub struct Parents {
    by_path: HashMap<Vec<u8>, Obj>,
    /// The last directory whose path has no symlink in it. A command goes through a deep tree a level at a time, so the
    /// next directory is likely to be near.
    last: Option<(Vec<u8>, Obj)>,
    /// The last directory that was found to be made since the last savepoint. Keeping it saves a read of the log.
    pub fresh: Option<Id>,
}

impl Parents {
    pub fn clear(&mut self) {
        *self = Parents::default();
    }

    /// Forgets what a change to `obj` can make untrue.
    pub fn forget(&mut self, obj: &Obj) {
        self.by_path.clear();
        self.last.take_if(|(_, last)| last.trail.lies_in(&obj.trail));
        self.fresh = None;
    }

    /// Closes all but a few handles.
    pub fn shrink(&mut self) {
        if self.by_path.len() > 4 {
            self.by_path.clear();
        }
    }

    pub fn get(&self, path: &[u8]) -> Option<&Obj> {
        self.by_path.get(path)
    }

    pub fn insert(&mut self, path: &[u8], dir: &Obj) {
        self.by_path.insert(path.into(), dir.clone());
        let names = dir.trail.ancestry().take(dir.trail.depth).map(|step| &*step.name);
        if !path.starts_with(b"/") && names.eq(components(path).rev()) {
            self.last = Some((path.into(), dir.clone()));
        }
    }

    /// A directory that the first components of `path` name, if one is nearer than the root.
    pub fn nearest(&self, path: &[u8]) -> Result<Option<Obj>> {
        self.nearest_from(WORTH_SHARING, path)
    }

    /// [`Parents::nearest`], among the directories that are at `least` so deep.
    pub(super) fn nearest_from(&self, least: usize, path: &[u8]) -> Result<Option<Obj>> {
        let Some((known, last)) = &self.last else { return Ok(None) };
        let shared = components(path).zip(components(known)).take_while(|(a, b)| a == b).count();
        let climbs = last.trail.depth - shared;
        let start = (shared >= least.max(climbs)).then(|| last.clone());
        Ok((0..climbs).try_fold(start, |dir, _| dir.map_or(Ok(None), |dir| dir.climb()))?)
    }
}
