//! Reads several sorted layers as one, and decides which runs a checkpoint merges.

use std::collections::btree_map;

use super::Entry;
use super::run::Cursor;
use crate::error::Result;

pub(super) enum Source<'a> {
    Run(Cursor<'a>),
    Map(Option<(&'a [u8], Entry)>, btree_map::Range<'a, Box<[u8]>, Entry>),
}

impl Source<'_> {
    fn current(&self) -> Option<(&[u8], Entry)> {
        match self {
            Source::Run(cursor) => cursor.current(),
            Source::Map(current, _) => *current,
        }
    }

    fn advance(&mut self) -> Result<()> {
        match self {
            Source::Run(cursor) => cursor.advance()?,
            Source::Map(current, rest) => *current = rest.next().map(|(key, entry)| (&**key, *entry)),
        }
        Ok(())
    }
}

pub(super) struct Merge<'a> {
    /// Oldest first.
    sources: Vec<Source<'a>>,
    /// The sources that stand at the key returned last.
    spent: Vec<usize>,
}

impl<'a> Merge<'a> {
    pub(super) fn new(sources: Vec<Source<'a>>) -> Self {
        Merge { sources, spent: Vec::new() }
    }

    /// The next key, with its newest entry.
    pub(super) fn next(&mut self) -> Result<Option<(&[u8], Entry)>> {
        self.spent.drain(..).try_for_each(|source| self.sources[source].advance())?;
        let mut least: Option<(&[u8], Entry)> = None;
        for (number, source) in self.sources.iter().enumerate() {
            let Some((key, entry)) = source.current() else { continue };
            match least.map(|(least, _)| key.cmp(least)) {
                Some(std::cmp::Ordering::Greater) => continue,
                Some(std::cmp::Ordering::Less) => self.spent.clear(),
                _ => {}
            }
            least = Some((key, entry));
            self.spent.push(number);
        }
        Ok(least)
    }
}

/// How many runs of one size class are merged into one of the next.
const FAN_IN: usize = 4;
/// Dead entries up to this many are not worth a merge of their own.
const SLACK: u64 = 1 << 16;

/// How many of the oldest runs stay as they are when `fresh` entries are written. `live` bounds the live entries.
///
/// Size classes never rise from old to new, and each has under [`FAN_IN`] runs. So a lookup meets a logarithmic
/// number of runs, and a small checkpoint merges small runs only.
pub(super) fn runs_to_keep(sizes: &[u64], fresh: u64, live: u64) -> usize {
    // Each live entry can need one dead one to hide it. Well beyond that, most entries are dead, so all runs are
    // merged.
    if sizes.iter().sum::<u64>() > 3 * live + SLACK {
        return 0;
    }
    let class = |entries: u64| entries.max(1).ilog(FAN_IN as u64);
    let (mut kept, mut size) = (sizes.len(), fresh);
    loop {
        let newest = || sizes[..kept].iter().rev();
        let smaller = newest().take_while(|&&run| class(run) < class(size)).count();
        let equal = newest().take_while(|&&run| class(run) == class(size)).count();
        let taken = if equal + 1 >= FAN_IN { equal } else { smaller };
        if taken == 0 {
            return kept;
        }
        size += newest().take(taken).sum::<u64>();
        kept -= taken;
    }
}
