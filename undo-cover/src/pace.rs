//! When a transaction takes a cover, how large, and in which direction.
//!
//! It works as a kernel's read-ahead does. A cover has a few entries for each change since the last one, so covers grow
//! quickly while they are used, and what they waste stays within a constant factor of the work. One that is hardly used
//! doubles the wait for the next.

use std::sync::Arc;

use undo_disk::Trail;

const ENTRIES_PER_CHANGE: usize = 8;
const MIN_ENTRIES: usize = 32;
/// This bounds what recovery compares after a power cut.
const MAX_ENTRIES: usize = 2048;
const MAX_WAIT: usize = 4096;

/// The order in which a program goes through a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// As the directory gives its names, like `rm -r` and `find`.
    Listed,
    /// By bytes, like git and a shell's patterns.
    Sorted,
    /// Shorter names first, like a loop over numbers.
    Counted,
}

/// How much the next cover is to hold.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// How many names to look up.
    pub entries: usize,
    /// Whether the transaction changes older objects. If it only makes new ones, the names are enough.
    pub takes_entries: bool,
    /// Whether the transaction writes or dates older files.
    pub takes_bytes: bool,
    /// Which names come next.
    pub order: Order,
    /// Whether to go on to other directories.
    pub roams: bool,
}

impl Default for Budget {
    fn default() -> Budget {
        Budget { entries: MIN_ENTRIES, takes_entries: true, takes_bytes: false, order: Order::Listed, roams: true }
    }
}

/// What one transaction has done since its last cover.
#[derive(Debug)]
pub struct Pace {
    least_wait: usize,
    /// How many changes make the next cover due.
    wait: usize,
    changes: usize,
    /// How many of those have needed no flush.
    hits: usize,
    has_covered: bool,
    has_altered: bool,
    /// How many older files it has written or dated.
    writes: usize,
    last: Option<Arc<Trail>>,
    /// How many steps have led from one older object to another, and how many of those forward in each sorted order.
    steps: [usize; 3],
    /// The depth at which those steps have parted. Deeper ones do not count: a small directory is covered whole in any
    /// order, and the same few names in each may happen to be listed in a sorted one.
    depth: usize,
}

impl Pace {
    /// The first cover is due after so many changes.
    pub fn new(wait: usize) -> Pace {
        let (changes, hits, has_covered, has_altered, writes, last, steps) = Default::default();
        Pace { least_wait: wait, wait, changes, hits, has_covered, has_altered, writes, last, steps, depth: usize::MAX }
    }

    /// Counts a change. `is_hit` says that it has needed no flush.
    pub fn note_change(&mut self, is_hit: bool) {
        (self.changes, self.hits) = (self.changes + 1, self.hits + usize::from(is_hit));
    }

    /// Notes that an older object is about to change. `is_written` says that its bytes or its mtime are.
    pub fn note_older(&mut self, trail: &Arc<Trail>, is_written: bool) {
        let last = self.last.replace(trail.clone());
        let is_another = last.as_ref().is_none_or(|last| last.id != trail.id);
        (self.has_altered, self.writes) =
            (true, self.writes + usize::from(is_written && (is_another || self.writes == 0)));
        let step = last.as_ref().and_then(|last| parting(last, trail));
        if let Some((depth, from, to)) = step.filter(|&(depth, ..)| depth <= self.depth) {
            if std::mem::replace(&mut self.depth, depth) > depth {
                self.steps = [0; 3];
            }
            let is_forward = [true, from < to, (from.len(), from) < (to.len(), to)];
            self.steps.iter_mut().zip(is_forward).for_each(|(count, is)| *count += usize::from(is));
        }
    }

    /// Whether the transaction has made enough changes to be taken for a long one.
    pub fn is_under_way(&self) -> bool {
        self.has_covered || self.changes >= self.least_wait
    }

    /// The budget of a cover before the first is due: just the directory of a change, for the next few changes there.
    pub fn early_budget(&self) -> Option<Budget> {
        (!self.is_under_way()).then(|| Budget { roams: false, ..Budget::default() })
    }

    /// The budget of the next cover, if one is due. Call it for a change that the present cover does not account for.
    pub fn take_budget(&mut self) -> Option<Budget> {
        if self.changes < self.wait {
            return None;
        }
        let [all, sorted, counted] = self.steps;
        let order = match sorted.max(counted) {
            forward if forward * 5 < all * 4 => Order::Listed,
            forward if forward == sorted => Order::Sorted,
            _ => Order::Counted,
        };
        let entries = (self.changes * ENTRIES_PER_CHANGE).clamp(MIN_ENTRIES, MAX_ENTRIES);
        // Covered bytes have to be erased afterwards, so one write among other changes is no reason to take them.
        let takes_bytes = self.writes > 1 || self.writes == 1 && self.changes <= 2;
        let budget = Budget { entries, takes_entries: self.has_altered, takes_bytes, order, roams: true };
        let was_wasted = self.has_covered && self.hits * 2 < self.changes;
        let wait = if was_wasted { MAX_WAIT.min(self.wait.max(1) * 2) } else { self.least_wait };
        *self = Pace { wait, has_covered: true, last: self.last.take(), ..Pace::new(self.least_wait) };
        Some(budget)
    }
}

/// The depth and the two names at which the paths of `a` and `b` part, unless one leads to the other.
fn parting<'a>(a: &'a Trail, b: &'a Trail) -> Option<(usize, &'a [u8], &'a [u8])> {
    let level = |own: &'a Trail, other: &Trail| own.ancestry().skip(own.depth.saturating_sub(other.depth));
    let (a, b) = level(a, b).zip(level(b, a)).find(|(a, b)| a.place().dir == b.place().dir)?;
    (a.name != b.name).then_some((a.depth, &a.name, &b.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The entries of each cover that so many changes take, if each cover serves that share of its entries.
    fn covers(changes: usize, percent_used: usize) -> Vec<usize> {
        let (mut pace, mut left, mut sizes) = (Pace::new(4), 0, Vec::new());
        for _ in 0..changes {
            pace.note_change(left > 0);
            match left {
                0 => {
                    left = pace
                        .take_budget()
                        .inspect(|it| sizes.push(it.entries))
                        .map_or(0, |it| it.entries * percent_used / 100)
                }
                _ => left -= 1,
            }
        }
        sizes
    }

    /// The order that is guessed after the files of each of `dirs` have changed.
    fn order(dirs: &str, files: &str) -> Option<Order> {
        let child = |parent: &Arc<Trail>, name: u8| {
            let (id, depth) = (undo_disk::Id::new(name.into(), Default::default()), parent.depth + 1);
            Arc::new(Trail { id, name: [name].into(), parent: Some(parent.clone()), depth })
        };
        let root = Arc::new(Trail { id: undo_disk::Id::ROOT, name: [].into(), parent: None, depth: 0 });
        let mut pace = Pace::new(0);
        for dir in dirs.bytes().map(|name| child(&root, name)) {
            files.bytes().for_each(|name| pace.note_older(&child(&dir, name), false));
        }
        pace.take_budget().map(|budget| budget.order)
    }

    #[test]
    fn the_order_among_directories_outweighs_that_within_them() {
        assert_eq!(order("DBEAC", "abcde"), Some(Order::Listed));
        assert_eq!(order("ABCDE", "dbeac"), Some(Order::Sorted));
        assert_eq!(order("A", "abcde"), Some(Order::Sorted));
        assert_eq!(order("A", "dbeac"), Some(Order::Listed));
    }

    #[test]
    fn covers_that_are_used_grow_and_those_that_are_not_become_rare() {
        assert_eq!(covers(3, 100), []);
        assert_eq!(covers(4000, 100), [32, 264, 2048, 2048]);
        let wasted = covers(100_000, 0);
        assert!(wasted.len() < 40 && wasted.iter().sum::<usize>() < 100_000, "{wasted:?}");
    }
}
