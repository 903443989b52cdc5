//! What the transaction of an entry did, by path.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use undo_entry::{Changes, Difference, Facts, Names, Scope, States, When};
use undo_fs::{Change, Page};

use crate::loaded::{Library, Loaded};
use crate::state::State;
use crate::{Error, History, Result};

/// The changes of one entry, also if it was rolled back.
///
/// Once [`History::generation`] has changed, call [`Diff::catch_up`] before the next page.
#[derive(Debug)]
pub struct Diff {
    history: History,
    entry: Arc<Loaded>,
    changes: Changes,
    states: Both,
}

/// The states before and after, and why one of them could not be read.
#[derive(Debug)]
struct Both([State; 2], Option<Error>);

impl Both {
    fn read<T>(&mut self, when: When, read: impl FnOnce(&mut State) -> Result<T>) -> io::Result<T> {
        read(&mut self.0[when as usize]).map_err(|error| io::Error::other(self.1.insert(error).to_string()))
    }
}

impl States for Both {
    fn facts(&mut self, when: When, path: &Path) -> io::Result<Option<Facts>> {
        self.read(when, |state| state.facts(path))
    }

    fn names(&mut self, when: When, dir: &Path) -> io::Result<Names> {
        self.read(when, |state| state.names(dir))
    }
}

impl Diff {
    /// Takes in the entries that have come or gone since it was made. The next page still costs only what it holds.
    pub fn catch_up(&mut self) -> Result<()> {
        let ledger = self.history.ledger()?;
        self.states.0.iter_mut().try_for_each(|state| state.follow(&ledger))
    }

    /// The differences at the paths that sort after `after`: see [`Changes::page`].
    pub fn page(&mut self, scope: &Scope, after: Option<&Path>, limit: usize) -> Result<Page<Difference>> {
        self.states.0.iter_mut().for_each(State::look_afresh);
        let page = self.changes.page(&mut self.states, scope, after, limit);
        self.states.1.take().map_or_else(|| self.entry.blame(page), Err)
    }
}

impl History {
    /// The changes of entry `id`, to be read a page at a time.
    pub fn diff(&self, id: u64) -> Result<Diff> {
        self.try_to_catch_up_with_recordings();
        let (ledger, library) = (self.ledger()?, Library::new(&self.store));
        let entry = ledger.row(id).and_then(|_| library.entry(id))?;
        let states = Both([When::Before, When::After].map(|when| State::new(&library, &ledger, id, when)), None);
        Ok(Diff { history: self.clone(), changes: Changes::new(entry.manifest.clone()), entry, states })
    }

    /// What differs between the state that entry `first` found and the one that entry `last` made, as one diff. It is
    /// refused if an entry between them has been forgotten.
    pub fn diff_between(&self, first: u64, last: u64) -> Result<Diff> {
        self.try_to_catch_up_with_recordings();
        let (ledger, library) = (self.ledger()?, Library::new(&self.store));
        if last < first {
            return Err(undo_fs::Error::Invalid("a diff cannot end before it begins").into());
        }
        let state = |id: u64, side: usize| {
            ledger.row(id).map(|row| State::new(&library, &ledger, id, row.summary.outcome.found_and_made()[side]))
        };
        let mut states = [state(first, 0)?, state(last, 1)?];
        if let Some((&gap, _)) = ledger.forgotten.range(first..last).next() {
            return Err(Error::GapInDiff(gap));
        }
        // A rollback leaves the tree as it found it, so its changes count only if they are the last state.
        let mut entries: BTreeSet<u64> = ledger.later(first).into_iter().filter(|&id| id < last).collect();
        entries.extend([first, last]);
        let manifest = Arc::new(crate::span::manifest(&library, entries, &mut states)?);
        Ok(Diff {
            history: self.clone(),
            changes: Changes::new(manifest),
            entry: library.entry(last)?,
            states: Both(states, None),
        })
    }

    /// All the changes of entry `id` at once.
    pub fn changes(&self, id: u64) -> Result<Vec<Change>> {
        let all = self.diff(id)?.page(&Scope::default(), None, usize::MAX)?.items;
        Ok(all.into_iter().map(|difference| difference.change).collect())
    }
}
