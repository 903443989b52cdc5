//! What the tables of one job share: a nameless file for their runs, and a cache of blocks.

use std::io::Result;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::fast::FixedState;
use lru::LruCache;
use parking_lot::Mutex;
use undo_disk::{BLOCK, Handle};

use crate::run::{Block, Run, Writer};

/// The cache's size, as a multiple of one table's budget.
const CACHE_SHARE: usize = 8;

/// Room for [`Table`](super::Table)s. Clones share it.
/// Nothing of it outlasts the last clone, or a crash.
#[derive(Clone, Debug)]
pub struct Scratch(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    dir: Handle,
    budget: usize,
    /// The file, once a table has needed it, and where the next run goes.
    file: Mutex<Option<(Handle, u64)>>,
    cache: Mutex<Cache>,
    next_id: AtomicU64,
}

#[derive(Debug)]
struct Cache {
    /// By run and offset.
    blocks: LruCache<(u64, u64), Arc<Block>, FixedState>,
    bytes: usize,
}

impl Scratch {
    /// Scratch space whose file is made in `dir`. Each table keeps about `budget` bytes in memory.
    pub fn new(dir: Handle, budget: usize) -> Scratch {
        let cache = Mutex::new(Cache { blocks: LruCache::unbounded_with_hasher(FixedState::default()), bytes: 0 });
        Scratch(Arc::new(Shared { dir, budget, file: Mutex::default(), cache, next_id: AtomicU64::default() }))
    }

    pub(super) fn budget(&self) -> usize {
        self.0.budget
    }

    pub(super) fn next_id(&self) -> u64 {
        self.0.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn cached(&self, key: (u64, u64), read: impl FnOnce() -> Result<Block>) -> Result<Arc<Block>> {
        let mut cache = self.0.cache.lock();
        if let Some(block) = cache.blocks.get(&key) {
            return Ok(block.clone());
        }
        let block = Arc::new(read()?);
        cache.bytes += block.size();
        cache.blocks.put(key, block.clone());
        while cache.bytes > (CACHE_SHARE * self.0.budget).max(64 << 10)
            && let Some((_, oldest)) = cache.blocks.pop_lru()
        {
            cache.bytes -= oldest.size();
        }
        Ok(block)
    }

    /// Writes the rows that `fill` gives as a new run. `None` if there are none.
    pub(super) fn write_run(&self, fill: impl FnOnce(&mut Writer) -> Result<()>) -> Result<Option<Run>> {
        let mut file = self.0.file.lock();
        let (handle, end) = match &mut *file {
            Some(made) => made,
            none => none.insert((self.0.dir.make_file(0o600)?, 0)),
        };
        let mut writer = Writer::new(handle, *end);
        let root = fill(&mut writer).and_then(|()| writer.finish());
        let written = *end..writer.end().next_multiple_of(BLOCK);
        *end = written.end;
        let root = root.inspect_err(|_| punch(handle, written))?;
        Ok(root.map(|root| Run::new(self, Arc::new(handle.clone()), root)))
    }

    /// Frees the space of a run that [`Scratch::write_run`] has made.
    pub(super) fn free(&self, run: Run) {
        if let Some((handle, _)) = &*self.0.file.lock() {
            punch(handle, run.root.span.start..run.root.span.end.next_multiple_of(BLOCK));
        }
    }
}

fn punch(file: &Handle, range: Range<u64>) {
    if !range.is_empty()
        && let Err(error) = file.punch_hole(range)
    {
        tracing::debug!(%error, "scratch space stays in use until its file is closed");
    }
}
