//! A sorted map: rows in memory, over runs on the disk.

use std::collections::{BTreeMap, VecDeque};
use std::io::Result;
use std::marker::PhantomData;
use std::ops::{Bound, ControlFlow};

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use undo_disk::Handle;

use crate::run::{Position, Root, Run, Writer};
use crate::{Key, Scratch, damaged};

/// About what a row costs in memory, besides its bytes.
const ROW_OVERHEAD: usize = 80;
/// This many runs of like size are merged into one.
const FAN_IN: usize = 4;
/// A cursor reads this many rows ahead at first, and twice as many each time, up to the second number.
const READ_AHEAD: [usize; 2] = [8, 512];

/// Which value a key has once it has been inserted twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Winner {
    First,
    Last,
}

/// A map that is sorted by its keys, and spills to its [`Scratch`]. On a full disk it stays in memory instead.
#[derive(Debug)]
pub struct Table<K, V> {
    scratch: Scratch,
    winner: Winner,
    memory: BTreeMap<Box<[u8]>, Box<[u8]>>,
    /// Where a row is encoded, so that it is allocated once and at its size.
    buffer: Vec<u8>,
    memory_bytes: usize,
    spill_at: usize,
    /// Oldest first.
    runs: Vec<Run>,
    /// Whether the table's one run lies in a file of its own, and not in the scratch file.
    is_stored: bool,
    types: PhantomData<fn() -> (K, V)>,
}

fn decode<V: DeserializeOwned>(bytes: &[u8]) -> Result<V> {
    postcard::from_bytes(bytes).map_err(|_| damaged())
}

impl<K: Key, V: Serialize + DeserializeOwned> Table<K, V> {
    /// An empty table, in which an insert replaces the key's value.
    pub fn new(scratch: &Scratch) -> Self {
        Table {
            scratch: scratch.clone(),
            winner: Winner::Last,
            memory: BTreeMap::new(),
            buffer: Vec::new(),
            memory_bytes: 0,
            spill_at: scratch.budget(),
            runs: Vec::new(),
            is_stored: false,
            types: PhantomData,
        }
    }

    /// An empty table, in which a key keeps its first value.
    pub fn keeping_first(scratch: &Scratch) -> Self {
        let mut table = Table::new(scratch);
        table.winner = Winner::First;
        table
    }

    /// A table that [`Table::store`] has written, for reading.
    pub fn stored(scratch: &Scratch, run: Option<Run>) -> Self {
        let mut table = Table::new(scratch);
        (table.runs, table.is_stored) = (run.into_iter().collect(), true);
        table
    }

    /// Writes all rows to `file` as one run, from `offset` on. `None` if there are none.
    pub fn store(&self, file: &Handle, offset: u64) -> Result<Option<Root>> {
        let mut writer = Writer::new(file, offset);
        self.copy(0, &mut writer).and_then(|()| writer.finish())
    }

    /// Adds a row. If spilling to the disk then fails, the row is in the table all the same.
    pub fn insert(&mut self, key: &K, value: &V) -> Result<()> {
        assert!(!self.is_stored, "a stored table is only read");
        let mut row = std::mem::take(&mut self.buffer);
        row.clear();
        key.put(&mut row);
        let key_len = row.len();
        self.buffer = postcard::to_extend(value, row).map_err(std::io::Error::other)?;
        let (key, value) = self.buffer.split_at(key_len);
        let (key, value, size) = (Box::from(key), Box::<[u8]>::from(value), self.buffer.len() + ROW_OVERHEAD);
        match self.memory.entry(key) {
            std::collections::btree_map::Entry::Vacant(free) => {
                (_, self.memory_bytes) = (free.insert(value), self.memory_bytes + size)
            }
            std::collections::btree_map::Entry::Occupied(mut taken) if self.winner == Winner::Last => {
                self.memory_bytes = self.memory_bytes + value.len() - taken.get().len();
                taken.insert(value);
            }
            _ => {}
        }
        if self.memory_bytes < self.spill_at {
            return Ok(());
        }
        // The rows in memory are merged with the newest runs, if enough of those are of about one size.
        let (mut first, mut size) = (self.runs.len(), self.memory_bytes as u64);
        while let Some(start) = first.checked_sub(FAN_IN - 1)
            && self.runs[start].size() <= 2 * size
        {
            (first, size) = (start, size + self.runs[start..first].iter().map(Run::size).sum::<u64>());
        }
        self.merge_from(first)
    }

    /// Makes a table that is complete quick to look up in, and frees its memory unless that is little.
    pub fn settle(&mut self) -> Result<()> {
        let is_small = self.runs.is_empty() && self.memory_bytes < self.scratch.budget() / 4;
        if is_small || self.runs.len() == 1 && self.memory.is_empty() { Ok(()) } else { self.merge_from(0) }
    }

    /// Replaces the rows in memory, and the runs from the `first` on, with one run.
    fn merge_from(&mut self, first: usize) -> Result<()> {
        let merged = match self.scratch.write_run(|writer| self.copy(first, writer)) {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOSPC | Errno::DQUOT)) => {
                self.spill_at = 2 * self.memory_bytes;
                return Ok(());
            }
            merged => merged?,
        };
        self.runs.drain(first..).for_each(|run| self.scratch.free(run));
        self.runs.extend(merged);
        (self.memory, self.memory_bytes, self.spill_at) = (BTreeMap::new(), 0, self.scratch.budget());
        Ok(())
    }

    fn copy(&self, first: usize, writer: &mut Writer) -> Result<()> {
        self.merge(&self.runs[first..], &[], &[], |key, value| writer.push(key, value).map(ControlFlow::Continue))
    }

    /// Shows `visit` the rows of `runs` and of memory, from the key `from` on, for as long as they start with `prefix`.
    fn merge(
        &self,
        runs: &[Run],
        prefix: &[u8],
        from: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let runs = runs.iter().filter(|run| run.overlaps(prefix, from));
        let mut positions = runs.map(|run| run.seek(&self.scratch, from)).collect::<Result<Vec<_>>>()?;
        let mut memory = self.memory.range::<[u8], _>((Bound::Included(from), Bound::Unbounded)).peekable();
        let mut key = Vec::new();
        loop {
            let in_memory = memory.peek().map(|(key, value)| (&key[..], &value[..]));
            let oldest_first = positions.iter().filter_map(Position::row).chain(in_memory);
            // Of several rows with the least key, `min_by_key` gives the one that it meets first.
            let next = match self.winner {
                Winner::First => oldest_first.min_by_key(|row| row.0),
                Winner::Last => oldest_first.rev().min_by_key(|row| row.0),
            };
            // Some processors are slow to compare an empty slice, whose pointer leads to no page.
            let Some((next, value)) = next.filter(|(key, _)| prefix.is_empty() || key.starts_with(prefix)) else {
                return Ok(());
            };
            if visit(next, value)?.is_break() {
                return Ok(());
            }
            next.clone_into(&mut key);
            memory.next_if(|(other, _)| other[..] == key[..]);
            for position in positions.iter_mut().filter(|it| it.row().is_some_and(|(other, _)| other == key)) {
                position.advance()?;
            }
        }
    }

    /// The value of `key`.
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let key = key.encode();
        let in_memory = || self.memory.get(&key[..]).map(|value| decode(value));
        let in_run = |run: &Run| match run.overlaps(&key, &key).then(|| run.seek(&self.scratch, &key))? {
            Ok(position) => position.row().filter(|(found, _)| *found == key).map(|(_, value)| decode(value)),
            Err(error) => Some(Err(error)),
        };
        match self.winner {
            Winner::First => self.runs.iter().find_map(in_run).or_else(in_memory),
            Winner::Last => in_memory().or_else(|| self.runs.iter().rev().find_map(in_run)),
        }
        .transpose()
    }

    /// The rows whose keys start with `prefix`, in order. `()` gives all.
    pub fn scan(&self, prefix: &impl Key) -> impl Iterator<Item = Result<(K, V)>> {
        let mut cursor = Cursor::new(prefix);
        std::iter::from_fn(move || cursor.next(self).transpose())
    }

    /// Reads every block, and fails if one is damaged.
    pub fn verify(&self) -> Result<()> {
        self.merge(&self.runs, &[], &[], |_, _| Ok(ControlFlow::Continue(())))
    }
}

impl<K, V> Drop for Table<K, V> {
    fn drop(&mut self) {
        if !self.is_stored {
            self.runs.drain(..).for_each(|run| self.scratch.free(run));
        }
    }
}

/// A scan that does not borrow its table. It reads ahead, so it may miss what is inserted just after its place.
#[derive(Debug)]
pub struct Cursor<K, V> {
    prefix: Vec<u8>,
    /// Where to read on, unless the end has been read.
    from: Option<Vec<u8>>,
    rows: VecDeque<(K, V)>,
    read_ahead: usize,
}

impl<K: Key, V: Serialize + DeserializeOwned> Cursor<K, V> {
    /// A cursor over the rows whose keys start with `prefix`.
    pub fn new(prefix: &impl Key) -> Self {
        let prefix = prefix.encode();
        Cursor { from: Some(prefix.clone()), prefix, rows: VecDeque::new(), read_ahead: READ_AHEAD[0] }
    }

    /// Starts a new cursor at `key`, which must have its prefix.
    pub fn starting_at(self, key: &K) -> Self {
        Cursor { from: Some(key.encode()), ..self }
    }

    /// The row that [`Cursor::next`] will give.
    pub fn peek(&mut self, table: &Table<K, V>) -> Result<Option<&(K, V)>> {
        if let Some(from) = self.from.as_ref().filter(|_| self.rows.is_empty()) {
            let (mut rows, mut bytes, mut rest) = (VecDeque::new(), 0, None);
            table.merge(&table.runs, &self.prefix, from, |key, value| {
                if rows.len() == self.read_ahead || bytes > table.scratch.budget() {
                    rest = Some(key.into());
                    return Ok(ControlFlow::Break(()));
                }
                bytes += key.len() + value.len();
                rows.push_back((K::take(&mut { key }).ok_or_else(damaged)?, decode(value)?));
                Ok(ControlFlow::Continue(()))
            })?;
            (self.rows, self.from, self.read_ahead) = (rows, rest, (2 * self.read_ahead).min(READ_AHEAD[1]));
        }
        Ok(self.rows.front())
    }

    /// The next row. Give the same table each time. After an error it can be called again.
    pub fn next(&mut self, table: &Table<K, V>) -> Result<Option<(K, V)>> {
        self.peek(table)?;
        Ok(self.rows.pop_front())
    }
}
