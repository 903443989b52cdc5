//! Taking back what the kernel was told, once it is no longer true.
//!
//! A commit calls this before it returns, with the latch free, since the kernel may wait for a request that is under way.
//! It never waits for a program that merely has a file open. Only what the kernel knows costs anything.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use undo_fs::nodes::{Notice, Observer};

use crate::Shared;
use crate::kernel::{Extent, Kernel};
use crate::table::{Answer, Number, Place, Table};

/// How often a name that the kernel does not have yet is tried again, and the pause before each try.
const RETRIES: (usize, Duration) = (20, Duration::from_micros(100));

/// What may have changed, of all that the kernel knows.
#[derive(Debug, Default)]
pub(crate) struct Suspects {
    names: HashSet<Place>,
    inodes: HashMap<Number, Extent>,
}

impl Suspects {
    pub(crate) fn add_inode(&mut self, number: Number, extent: Extent) {
        self.inodes.entry(number).and_modify(|known| *known = extent.max(*known)).or_insert(extent);
    }

    pub(crate) fn add_name(&mut self, table: &mut Table, place: Place) {
        table.touch(place.0);
        self.add_inode(place.0, Extent::Attributes);
        self.names.extend(table.answer(&place).map(|_| place));
    }

    pub(crate) fn add_all(&mut self, table: &mut Table, extent: Extent) {
        for number in table.known.keys().copied().collect::<Vec<_>>() {
            table.touch(number);
            self.add_inode(number, extent);
            self.names.extend(table.known[&number].entries.keys().map(|name| (number, name.clone())));
        }
    }
}

/// Objects that are adrift and have no handle. No commit returns, and so no purge deletes one, until this is dropped.
#[derive(Debug, Default)]
pub(crate) struct Unopened {
    numbers: Vec<Number>,
    token: Arc<()>,
}

impl Observer for Shared {
    fn changed(&self, notices: &[Notice]) {
        let (mut suspects, mut table) = (Suspects::default(), self.table.lock());
        for notice in notices {
            match notice {
                Notice::Name(dir, name) => {
                    for dir in table.numbers_of(*dir).collect::<Vec<_>>() {
                        suspects.add_name(&mut table, (dir, name.as_os_str().into()));
                    }
                }
                Notice::Object(ino) => table.numbers_of(*ino).for_each(|it| suspects.add_inode(it, Extent::Contents)),
                Notice::Links(ino) => table.numbers_of(*ino).for_each(|it| suspects.add_inode(it, Extent::Attributes)),
                _ => suspects.add_all(&mut table, Extent::Contents),
            }
        }
        drop(table);
        self.invalidate(suspects);
        // A lookup, the watcher or another commit may have taken back one of these names first. The commit waits until
        // those threads have pinned their objects, or its purge could delete one.
        let others = self.table.lock().pinning.clone();
        while others.iter().any(|token| token.strong_count() > 0) {
            std::thread::sleep(RETRIES.1);
        }
    }
}

impl Shared {
    pub(crate) fn invalidate(&self, Suspects { names, inodes }: Suspects) {
        let Some(kernel) = self.kernel.get() else { return };
        // From the top down, so that the handles that one directory needs are still open from the last.
        let (mut names, table) = (Vec::from_iter(names), self.table.lock());
        names.sort_by_cached_key(|(dir, _)| table.known.get(dir).map(|known| known.since));
        drop(table);
        let stale: Vec<(Place, Answer)> = names.into_iter().filter_map(|place| self.if_stale(place)).collect();
        // The objects are set adrift before their names are dropped, since a lookup of a name's new holder would
        // overwrite the record of the old one.
        let unopened = set_adrift(&mut self.table.lock(), stale.iter().filter_map(|it| it.1.holds).collect());
        self.drop_names(kernel, stale);
        for (number, extent) in inodes {
            kernel.drop_inode(number, extent);
        }
        self.pin(unopened);
    }

    /// Opens, and thereby pins, those of the objects that the kernel has not let go of.
    pub(crate) fn pin(&self, adrift: Unopened) {
        let is_in_use =
            |&number: &Number| self.kernel.get().is_some_and(|it| it.drop_inode(number, Extent::Attributes));
        for number in adrift.numbers.iter().copied().filter(is_in_use) {
            if let Err(error) = self.open(number) {
                tracing::debug!(?error, number, "an object that is in use in the mount is gone");
            }
        }
    }

    /// The record of a name, unless the name still holds that. To drop a directory's name needlessly would lose all that
    /// is cached beneath it.
    fn if_stale(&self, place: Place) -> Option<(Place, Answer)> {
        let present = self.open(place.0).ok().and_then(|dir| self.nodes.lookup(&dir, &place.1).ok());
        let mut table = self.table.lock();
        let answer = table.answer(&place)?;
        let told = answer.holds.and_then(|number| table.known.get(&number)).map(|known| known.identity);
        let is_true = !answer.is_mixed && present.is_some_and(|node| node.map(|node| node.identity()) == told);
        table.known.get_mut(&place.0)?.entries.get_mut(&place.1)?.is_stale |= !is_true;
        (!is_true).then_some((place, answer))
    }

    /// A name that the kernel does not have may be on its way there, in an answer that the reader has yet to take.
    /// Recent kernels do not wait for that. So it is tried again, and if the doubt remains, every name is dropped.
    fn drop_names(&self, kernel: &Kernel, mut stale: Vec<(Place, Answer)>) {
        for round in 0..=RETRIES.0 {
            stale.retain(|(place, answer)| {
                let is_dropped = kernel.drop_name(place.0, &place.1);
                let mut table = self.table.lock();
                let is_dropped = is_dropped || answer.given <= table.dropped_until;
                !settle(&mut table, place, answer, is_dropped)
            });
            if stale.is_empty() {
                return;
            } else if round < RETRIES.0 {
                std::thread::sleep(RETRIES.1);
            }
        }
        tracing::debug!(names = stale.len(), "the kernel is told to drop every name");
        let now = self.table.lock().tick();
        kernel.drop_all_names();
        let mut table = self.table.lock();
        table.dropped_until = now.max(table.dropped_until);
        stale.iter().for_each(|(place, answer)| _ = settle(&mut table, place, answer, true));
    }
}

/// Erases the record of an answer that the kernel has dropped. Returns whether the kernel is known to be rid of it.
fn settle(table: &mut Table, place: &Place, answer: &Answer, is_dropped: bool) -> bool {
    // With no record, the kernel has forgotten the object or its directory, or another thread has dropped the name.
    let Some(latest) = table.answer(place) else { return true };
    if is_dropped && latest.given == answer.given {
        table.erase(place);
    }
    is_dropped
}

/// Marks those of `pending`, and of what lies beneath them, that no trusted name leads to. It pins those that have a
/// handle, and returns the others.
pub(crate) fn set_adrift(table: &mut Table, mut pending: Vec<Number>) -> Unopened {
    let mut reached = HashSet::default();
    while let Some(number) = pending.pop() {
        if let Some(known) = table.known.get(&number).filter(|_| reached.insert(number)) {
            pending.extend(known.entries.values().filter_map(|answer| answer.holds));
        }
    }
    let (mut unopened, mut top_down) = (Unopened::default(), Vec::from_iter(reached.iter().copied()));
    top_down.sort_by_cached_key(|number| table.known[number].since);
    for number in top_down {
        let (known, is_lost) =
            (&table.known[&number], |place: &Place| reached.contains(&place.0) || !table.is_trusted(place));
        if known.is_dir || known.places.iter().all(is_lost) {
            table.known.entry(number).and_modify(|known| known.is_adrift = true);
            table.touch(number);
            match table.handles.get(number) {
                Some(node) => drop(table.handles.put(number, node, true)),
                None => unopened.numbers.push(number),
            }
        }
    }
    table.pinning.retain(|token| token.strong_count() > 0);
    table.pinning.extend((!unopened.numbers.is_empty()).then(|| Arc::downgrade(&unopened.token)));
    unopened
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::ROOT;
    use crate::{Mount, Options};

    #[test]
    fn a_commit_waits_for_another_thread_to_pin_what_it_removes() {
        if !undo_testing::can_mount() {
            return;
        }
        let [root, view] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        std::fs::write(root.path().join("f"), "old").unwrap();
        let store = undo_fs::Store::open(&root).unwrap();
        let mount = Mount::new(store.nodes(), &view, &Options::default()).unwrap();
        let (file, shared) = (std::fs::File::open(view.path().join("f")).unwrap(), mount.shared.as_ref().unwrap());

        // The watcher has taken the name back, and the file's handle is long closed.
        let (place, mut table) = ((ROOT, std::ffi::OsStr::new("f").into()), shared.table.lock());
        let number = table.answer(&place).unwrap().holds.unwrap();
        table.erase(&place);
        table.handles.remove(number);
        let unopened = set_adrift(&mut table, vec![number]);
        drop(table);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let mut txn = store.begin();
                txn.unlink("f").and_then(|()| txn.commit()).and_then(|()| store.drain()).unwrap();
            });
            (0..200).take_while(|_| !writer.is_finished()).for_each(|_| std::thread::sleep(Duration::from_millis(1)));
            shared.pin(unopened);
        });
        assert_eq!(std::io::read_to_string(file).unwrap(), "old");
    }
}
