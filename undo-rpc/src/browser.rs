//! What the methods of history do for one connection.

use serde_json::{Value, json};
use undo_history::{Diff, History, PastState};

use crate::diff::Query;
use crate::history::to_paths;
use crate::reply::{Entries, Forgotten, Retention};
use crate::{Bytes, Error, ErrorKind, Limits, Result, Side};

/// The value that served the last read of an entry, kept for the next, with its key and history's generation then.
#[derive(Debug)]
struct Last<K, V>(Option<((K, u64), V)>);

impl<K: PartialEq, V> Last<K, V> {
    fn get(
        &mut self,
        history: &History,
        key: K,
        make: impl FnOnce() -> undo_history::Result<V>,
        catch_up: fn(&mut V) -> undo_history::Result<()>,
    ) -> Result<&mut V> {
        let generation = history.generation();
        let value = match self.0.take().filter(|((known, _), _)| *known == key) {
            Some(((_, then), value)) if then == generation => value,
            // The old value catches up, since a new one would have to find its place again for each page of a busy
            // store.
            Some((_, mut value)) => catch_up(&mut value).map(|()| value)?,
            None => make()?,
        };
        Ok(&mut self.0.insert(((key, generation), value)).1)
    }
}

/// One connection's view of history.
#[derive(Debug)]
pub(crate) struct Browser {
    pub(crate) history: History,
    state: Last<(u64, Side), PastState>,
    diff: Last<(Option<u64>, u64), Diff>,
}

impl Browser {
    pub(crate) fn new(store: &undo_fs::Store) -> Browser {
        Browser { history: History::new(store), state: Last(None), diff: Last(None) }
    }

    pub(crate) fn entries(&self, paths: Vec<Bytes>, limit: Option<usize>) -> Result<Entries> {
        let entries = self.history.entries(&to_paths(paths))?.into_iter().take(limit.unwrap_or(usize::MAX));
        Ok(Entries { entries: entries.map(Into::into).collect() })
    }

    pub(crate) fn forget(&self, ids: Vec<u64>, all: bool) -> Result<Value> {
        let forgotten = match (ids.is_empty(), all) {
            (true, true) => self.history.forget_all()?,
            (false, false) => self.history.forget(&ids).map(|()| ids)?,
            _ => return Err(Error::new(ErrorKind::Invalid, "expected either `ids` or `\"all\": true`")),
        };
        Ok(json!(Forgotten { forgotten }))
    }

    pub(crate) fn retention(&self, limits: Limits) -> Result<Value> {
        let mut set = match self.history.retention() {
            // Setting a limit replaces a file that is damaged.
            Err(undo_history::Error::Store(error)) if error.is_damage() && limits != Limits::default() => {
                Default::default()
            }
            set => set?,
        };
        if limits != Limits::default() {
            set.days = limits.days.unwrap_or(set.days);
            set.entries = limits.entries.unwrap_or(set.entries);
            set.bytes = limits.bytes.unwrap_or(set.bytes);
            self.history.set_retention(set)?;
        }
        let used = self.history.usage()?;
        Ok(json!(Retention {
            days: set.days,
            entries: set.entries,
            bytes: set.bytes,
            used_entries: used.entries,
            used_bytes: used.bytes
        }))
    }

    pub(crate) fn diff(&mut self, since: Option<u64>, id: u64, query: &Query) -> Result<Value> {
        let make = || since.map_or_else(|| self.history.diff(id), |first| self.history.diff_between(first, id));
        let diff = self.diff.get(&self.history, (since, id), make, Diff::catch_up)?;
        query.answer(|scope, after, limit| diff.page(scope, after, limit))
    }

    pub(crate) fn state(&mut self, id: u64, side: Side) -> Result<&PastState> {
        let which = if side == Side::Before { undo_history::Side::Before } else { undo_history::Side::After };
        Ok(self.state.get(&self.history, (id, side), || self.history.state(id, which), PastState::catch_up)?)
    }
}
