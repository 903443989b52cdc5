//! What an entry says besides its changes: its label, and what the recording could not record.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use undo_history::Epilogue;
use undo_trap::stamp::Stamp;

/// More paths than an entry lists, since some turn out to be unchanged.
const MAX_WATCHED: usize = 4000;

/// The paths whose changes go unrecorded.
type Watched = BTreeMap<PathBuf, Watch>;

pub(crate) struct Watch {
    /// How the path looked before.
    stamp: Stamp,
    /// The inode number of an open file, if only the changes to that one go unrecorded.
    only: Option<u64>,
}

impl Watch {
    fn shows_change(&self, path: &Path) -> bool {
        self.stamp.is_outdated(path) && self.only.is_none_or(|file| Stamp::of(path).inode_of_file() == Some(file))
    }
}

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
    watched: Watched,
    /// The paths of files that are known to have changed unrecorded.
    changed: BTreeSet<PathBuf>,
    processes: BTreeSet<String>,
    /// Whether there is anything that [`Captions::news`] has not given.
    has_news: bool,
}

impl Captions {
    pub(crate) fn new(root: &Path, label: &str) -> Captions {
        let (watched, changed, processes, is_marked, has_news) = Default::default();
        let (root, cwd) = (root.into(), std::env::current_dir().ok());
        Captions {
            root,
            own_label: label.into(),
            label: label.into(),
            cwd,
            work: SystemTime::now(),
            is_marked,
            watched,
            changed,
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
        if let Some(watch) = self.watched.get_mut(&path) {
            watch.only = None;
        } else if self.watched.len() < MAX_WATCHED {
            let stamp = Stamp::of(&path);
            self.watched.insert(path, Watch { stamp, only: None });
            self.has_news = true;
        }
    }

    /// `path` is from the root.
    pub(crate) fn name_file(&mut self, path: &Path) {
        self.has_news |= self.changed.insert(self.root.join(path));
    }

    pub(crate) fn name_process(&mut self, name: String) {
        self.has_news |= self.processes.len() < MAX_WATCHED && self.processes.insert(name);
    }

    /// `status` is the command's, once it has ended.
    pub(crate) fn epilogue(&self, status: Option<i32>) -> Epilogue {
        let mut epilogue = Epilogue::default();
        epilogue.status = status.filter(|_| !self.is_marked);
        let changed = self.watched.iter().filter(|(path, watch)| watch.shows_change(path));
        epilogue.outside =
            BTreeSet::from_iter(changed.map(|(path, _)| path).chain(&self.changed)).into_iter().cloned().collect();
        // The paths beneath the root come first, since a user expects those to be taken back.
        epilogue.outside.sort_by_key(|path| !path.starts_with(&self.root));
        epilogue.unrecorded = self.processes.iter().cloned().collect();
        epilogue
    }

    /// The epilogue so far, if it may have grown since the last call.
    pub(crate) fn news(&mut self) -> io::Result<Option<Vec<u8>>> {
        std::mem::take(&mut self.has_news).then(|| Ok(self.epilogue(None).encode()?)).transpose()
    }

    /// The watched files that the command has open, as they look now. No call will announce further writes to them. One
    /// that has left its name counts too, since an undo may put it back.
    pub(crate) fn still_open(&self, is_open: &dyn Fn(u64) -> bool) -> Watched {
        let renew = |(path, old): (&PathBuf, &Watch)| {
            let stamp = Stamp::of(path);
            let files = match old.only {
                None => [stamp.inode_of_file(), old.stamp.inode_of_file()],
                only => [only, None],
            };
            let file = files.into_iter().flatten().find(|&inode| is_open(inode))?;
            Some((path.clone(), Watch { stamp, only: Some(file) }))
        };
        self.watched.iter().filter_map(renew).collect()
    }

    /// The next entry watches the files that are `still_open`. If the last stretch has left no entry, the next also names
    /// what that could not record beneath the root.
    pub(crate) fn begin_entry(&mut self, work: SystemTime, has_left_entry: bool, still_open: Watched) {
        let mut unnamed = std::mem::replace(&mut self.watched, still_open);
        unnamed.retain(|path, watch| !has_left_entry && path.starts_with(&self.root) && watch.shows_change(path));
        self.watched.append(&mut unnamed);
        self.changed.retain(|_| !has_left_entry);
        self.processes.retain(|_| !has_left_entry);
        (self.work, self.has_news) =
            (work, !self.watched.is_empty() || !self.changed.is_empty() || !self.processes.is_empty());
    }
}
