//! What the transaction of an entry did, by path.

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
        let (ledger, library) = (self.ledger()?, Library::new(&self.store));
        let entry = ledger.row(id).and_then(|_| library.entry(id))?;
        let states = Both([When::Before, When::After].map(|when| State::new(&library, &ledger, id, when)), None);
        Ok(Diff { history: self.clone(), changes: Changes::new(entry.manifest.clone()), entry, states })
    }

    /// All the changes of entry `id` at once.
    pub fn changes(&self, id: u64) -> Result<Vec<Change>> {
        let all = self.diff(id)?.page(&Scope::default(), None, usize::MAX)?.items;
        Ok(all.into_iter().map(|difference| difference.change).collect())
    }
}
