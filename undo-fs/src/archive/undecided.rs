//! The changes of a transaction that is open or held: a manifest like an entry's, which is not written down.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use undo_entry::assemble::{NoShelf, assemble};
use undo_entry::gather::Gathered;
use undo_entry::{Changes, Difference, Facts, Manifest, Names, Outcome, Scope, States, When};
use undo_table::Scratch;
use undo_tree::namespace::locations::{Lru, lru};
use undo_txn::Xid;

use super::observe::{Observer, Purpose};
use super::{Hashing, Inspector};
use crate::{Page, Reader, Result};

/// The most diffs that are kept between pages. Each holds a few MiB and a descriptor.
const MAX_UNDER_WAY: usize = 8;

/// The diffs that have further pages, by transaction.
#[derive(Debug)]
pub(crate) struct Diffs(Mutex<Lru<Xid, (Scratch, Changes)>>);

impl Default for Diffs {
    fn default() -> Self {
        Diffs(Mutex::new(lru(MAX_UNDER_WAY)))
    }
}

impl Diffs {
    /// Drops the diffs of transactions that have ended. `open` is called only if there are any diffs.
    pub(crate) fn prune(&self, open: impl FnOnce() -> Vec<Xid>) {
        let under_way: Vec<Xid> = self.0.lock().iter().map(|(&xid, _)| xid).collect();
        let open = if under_way.is_empty() { Vec::new() } else { open() };
        under_way.into_iter().filter(|xid| !open.contains(xid)).for_each(|xid| self.forget(xid));
    }

    /// Drops a transaction's diff, which any further change makes stale.
    pub(crate) fn forget(&self, xid: Xid) {
        self.0.lock().pop(&xid);
    }
}

/// The committed state, and the transaction's.
struct Both<'a>([Inspector<'a>; 2], &'a Scratch);

impl States for Both<'_> {
    fn facts(&mut self, when: When, path: &Path) -> io::Result<Option<Facts>> {
        self.0[when as usize].glance(path, Hashing::Skip).map_err(io::Error::other)
    }

    fn names(&mut self, when: When, dir: &Path) -> io::Result<Names> {
        self.0[when as usize].names(self.1, dir).map_err(io::Error::other)
    }
}

/// One page of a transaction's differences. The first page observes the whole transaction, and later ones reuse that.
pub(crate) fn page(reader: Reader, scope: &Scope, after: Option<&Path>, limit: usize) -> Result<Page<Difference>> {
    let (files, xid) = (reader.files(), reader.look(|tree| Ok(tree.view.xid()))?);
    let under_way = files.part::<Diffs>().0.lock().pop(&xid).filter(|_| after.is_some());
    let start = |scratch: Scratch| observe(reader, xid, &scratch).map(|it| (scratch, Changes::new(Arc::new(it))));
    let (scratch, mut changes) = under_way.map_or_else(|| start(files.scratch()), Ok)?;
    let mut states = Both([Inspector::without_own_changes(reader), Inspector::of_reader(reader)], &scratch);
    let page = changes.page(&mut states, scope, after, limit)?;
    if page.more {
        files.part::<Diffs>().0.lock().put(xid, (scratch.clone(), changes));
    }
    Ok(page)
}

/// Makes the manifest of an open or held transaction, in short holds of the latch. In between, the transaction's own
/// locks keep other writers from what it has changed.
fn observe(reader: Reader, xid: Xid, scratch: &Scratch) -> Result<Manifest> {
    let (mut observer, mut gathered) =
        (Observer::new(scratch, Purpose::Diff), Gathered::new(scratch, Outcome::Committed));
    let (mut is_finished, mut missing) = (xid == Xid::NONE, Default::default());
    while !is_finished {
        is_finished = reader.look(|tree| {
            if tree.view.xid() != xid {
                return Err(undo_txn::Error::Failed("it was decided while its changes were being listed".into()).into());
            }
            tree.missing.replace(std::mem::take(&mut missing));
            let advanced = observer.advance_all(tree);
            missing = tree.missing.take();
            advanced
        })?;
        gathered.add(std::mem::take(&mut observer.observations))?;
    }
    drop(observer);
    Ok(assemble(scratch, gathered, false, &mut NoShelf)?.unwrap_or_else(|| Manifest::new(scratch, Outcome::Committed)))
}
