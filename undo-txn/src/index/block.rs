//! The checksummed pieces that a run is made of, and the cache of them.
//!
//! A tree block is `key, value` pairs, then the 16-bit offset at which each pair ends, then their count. A value
//! is two 64-bit numbers: an entry in a leaf, a child's extent above.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use undo_record::{Lsn, Xid};

use super::Entry;

pub(super) const SIZE: usize = 4096;
pub(super) const CHECKSUM: usize = 4;
const VALUE: usize = 16;
const LOCK_ONLY: u64 = 1 << 63;
const CACHED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Where a block is in its run, checksum included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

pub(super) fn checksum(run: u64, offset: u64, body: &[u8]) -> [u8; CHECKSUM] {
    let mut hasher = crc32fast::Hasher::new();
    [&run.to_le_bytes(), &offset.to_le_bytes(), body].into_iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_le_bytes()
}

pub(super) fn entry_to_value(entry: Entry) -> [u64; 2] {
    [entry.xid.get() | if entry.lock_only { LOCK_ONLY } else { 0 }, entry.lsn.get()]
}

pub(super) fn value_to_entry([owner, lsn]: [u64; 2]) -> Option<Entry> {
    Some(Entry { xid: Xid::new(owner & !LOCK_ONLY), lsn: Lsn::new(lsn)?, lock_only: owner & LOCK_ONLY != 0 })
}

/// A block whose checksum has been verified and removed.
#[derive(Clone, Debug)]
pub(super) struct Block(pub(super) Arc<[u8]>);

impl Block {
    fn number_from_end(&self, index: usize) -> usize {
        let at = self.0.len() - 2 * (index + 1);
        usize::from(u16::from_le_bytes([self.0[at], self.0[at + 1]]))
    }

    pub(super) fn len(&self) -> usize {
        self.number_from_end(0)
    }

    fn end_of(&self, pair: usize) -> usize {
        self.number_from_end(self.len() - pair)
    }

    pub(super) fn key(&self, pair: usize) -> &[u8] {
        &self.0[pair.checked_sub(1).map_or(0, |before| self.end_of(before))..self.end_of(pair) - VALUE]
    }

    pub(super) fn value(&self, pair: usize) -> [u64; 2] {
        let (numbers, _) = self.0[self.end_of(pair) - VALUE..].as_chunks();
        [u64::from_le_bytes(numbers[0]), u64::from_le_bytes(numbers[1])]
    }

    /// The first pair whose key is not below `key`.
    pub(super) fn lower_bound(&self, key: &[u8]) -> usize {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.key(middle) < key { (middle + 1, high) } else { (low, middle) };
        }
        low
    }
}

#[derive(Debug, Default)]
pub(super) struct Builder {
    pairs: Vec<u8>,
    ends: Vec<u16>,
    pub(super) last_key: Vec<u8>,
}

impl Builder {
    pub(super) fn push(&mut self, key: &[u8], value: [u64; 2]) {
        self.pairs.extend_from_slice(key);
        self.pairs.extend_from_slice(value.map(u64::to_le_bytes).as_flattened());
        self.ends.push(self.pairs.len() as u16);
        key.clone_into(&mut self.last_key);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.pairs.len() + 2 * self.ends.len() >= SIZE
    }

    /// The block's bytes. The builder starts again.
    pub(super) fn take(&mut self) -> Vec<u8> {
        let mut bytes = std::mem::replace(&mut self.pairs, Vec::with_capacity(SIZE + 512));
        let count = self.ends.len() as u16;
        bytes.extend(self.ends.drain(..).chain([count]).flat_map(u16::to_le_bytes));
        bytes
    }
}

/// The blocks used last, by run and offset: about 16 MiB at most.
#[derive(Debug)]
pub(super) struct Cache(pub(super) Mutex<LruCache<(u64, u64), Block, foldhash::fast::FixedState>>);

impl Default for Cache {
    fn default() -> Self {
        let mut blocks = LruCache::unbounded_with_hasher(Default::default());
        blocks.resize(CACHED);
        Cache(Mutex::new(blocks))
    }
}
