//! What an entry says besides its changes: its label, and what the recording could not record.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use undo_history::Epilogue;
use undo_trap::stamp::Stamp;

/// More paths than an entry lists, since some turn out to be unchanged.
const MAX_WATCHED: usize = 4000;

pub(crate) struct Captions {
    root: PathBuf,
    /// The recording's own label, for a mark that gives none.
    own_label: String,
    label: String,
    cwd: Option<PathBuf>,
    /// Whether there has been a mark. The command's status then belongs to no one entry.
    is_marked: bool,
    /// The paths whose changes go unrecorded, and how each looked before.
    watched: BTreeMap<PathBuf, Stamp>,
    processes: BTreeSet<String>,
    /// Whether there is anything that [`Captions::news`] has not given.
    has_news: bool,
}

impl Captions {
    pub(crate) fn new(root: &Path, label: &str) -> Captions {
        let (watched, processes, is_marked, has_news) = Default::default();
        let (root, cwd) = (root.into(), std::env::current_dir().ok());
        Captions { root, own_label: label.into(), label: label.into(), cwd, is_marked, watched, processes, has_news }
    }

    pub(crate) fn mark(&mut self, label: Option<String>, cwd: Option<PathBuf>) {
        self.label = label.filter(|label| !label.is_empty()).unwrap_or_else(|| self.own_label.clone());
        (self.cwd, self.is_marked) = (cwd, true);
    }

    /// The tag of an entry that begins now.
    pub(crate) fn tag(&self) -> io::Result<Vec<u8>> {
        Ok(undo_history::tag_of_work(&self.root, &self.label, self.cwd.as_deref())?)
    }

    /// Call it before a change to `path`, which is absolute, goes through unrecorded.
    pub(crate) fn watch(&mut self, path: PathBuf) {
        if self.watched.len() < MAX_WATCHED && !self.watched.contains_key(&path) {
            let stamp = Stamp::of(&path);
            self.watched.insert(path, stamp);
            self.has_news = true;
        }
    }

    pub(crate) fn name_process(&mut self, name: String) {
        self.has_news |= self.processes.len() < MAX_WATCHED && self.processes.insert(name);
    }

    /// `status` is the command's, once it has ended.
    pub(crate) fn epilogue(&self, status: Option<i32>) -> io::Result<Vec<u8>> {
        let mut epilogue = Epilogue::default();
        epilogue.status = status.filter(|_| !self.is_marked);
        let changed = self.watched.iter().filter(|(path, stamp)| stamp.is_outdated(path));
        epilogue.outside = changed.map(|(path, _)| path.clone()).collect();
        // The paths beneath the root come first, since a user expects those to be taken back.
        epilogue.outside.sort_by_key(|path| !path.starts_with(&self.root));
        epilogue.unrecorded = self.processes.iter().cloned().collect();
        Ok(epilogue.encode()?)
    }

    /// The epilogue so far, if it may have grown since the last call.
    pub(crate) fn news(&mut self) -> io::Result<Option<Vec<u8>>> {
        std::mem::take(&mut self.has_news).then(|| self.epilogue(None)).transpose()
    }

    pub(crate) fn begin_entry(&mut self) {
        (self.watched, self.processes, self.has_news) = Default::default();
    }
}
