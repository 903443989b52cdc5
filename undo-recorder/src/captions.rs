//! What an entry says besides its changes: its label, and what the recording could not record.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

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
    /// When the present work began. It is several entries if the recorder has had to split it.
    pub(crate) work: SystemTime,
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
        Captions {
            root,
            own_label: label.into(),
            label: label.into(),
            cwd,
            work: SystemTime::now(),
            is_marked,
            watched,
            processes,
            has_news,
        }
    }

    pub(crate) fn mark(&mut self, label: Option<String>, cwd: Option<PathBuf>) {
        self.label = label.filter(|label| !label.is_empty()).unwrap_or_else(|| self.own_label.clone());
        (self.cwd, self.is_marked) = (cwd, true);
    }

    /// The tag of an entry of the `work` that began then.
    pub(crate) fn tag(&self, work: SystemTime) -> io::Result<Vec<u8>> {
        Ok(undo_history::recorded_tag(&self.root, &self.label, self.cwd.as_deref(), work.into())?)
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
    pub(crate) fn epilogue(&self, status: Option<i32>) -> Epilogue {
        let mut epilogue = Epilogue::default();
        epilogue.status = status.filter(|_| !self.is_marked);
        let changed = self.watched.iter().filter(|(path, stamp)| stamp.is_outdated(path));
        epilogue.outside = changed.map(|(path, _)| path.clone()).collect();
        // The paths beneath the root come first, since a user expects those to be taken back.
        epilogue.outside.sort_by_key(|path| !path.starts_with(&self.root));
        epilogue.unrecorded = self.processes.iter().cloned().collect();
        epilogue
    }

    /// The epilogue so far, if it may have grown since the last call.
    pub(crate) fn news(&mut self) -> io::Result<Option<Vec<u8>>> {
        std::mem::take(&mut self.has_news).then(|| Ok(self.epilogue(None).encode()?)).transpose()
    }

    /// If the last stretch has left no entry, the next names what that could not record beneath the root.
    pub(crate) fn begin_entry(&mut self, work: SystemTime, has_left_entry: bool) {
        self.watched.retain(|path, stamp| !has_left_entry && path.starts_with(&self.root) && stamp.is_outdated(path));
        self.processes.retain(|_| !has_left_entry);
        (self.work, self.has_news) = (work, !self.watched.is_empty() || !self.processes.is_empty());
    }
}
