//! Listing what a transaction has changed.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use undo_diff::{names, verb};
use undo_rpc::reply::{Change, ChangeKind, Entry};
use undo_rpc::{Client, Compared, Detail};
use undo_screen::Spool;

/// The kinds of change, in the order in which they are counted.
const KINDS: [ChangeKind; 4] = [ChangeKind::Added, ChangeKind::Modified, ChangeKind::Renamed, ChangeKind::Removed];
pub(crate) const VERBS: [&str; 4] = ["added", "modified", "renamed", "removed"];

/// The changes of an open or held transaction.
#[derive(Default)]
pub(crate) struct Tally {
    /// The number of changes of each kind, in the order of [`KINDS`].
    pub(crate) counts: [u64; 4],
    /// The changes themselves. Empty unless the list was asked for.
    pub(crate) list: Spool<Change>,
}

impl Tally {
    pub(crate) fn of_entry(entry: &Entry) -> Tally {
        Tally { counts: [entry.added, entry.modified, entry.renamed, entry.removed], ..Tally::default() }
    }

    pub(crate) fn take(client: &mut Client, of: Compared, wants_list: bool) -> Result<Tally> {
        let mut tally = Tally::default();
        for change in client.changes(of, Detail::Plain, Vec::new()) {
            let change = change?;
            KINDS.iter().zip(&mut tally.counts).for_each(|(kind, count)| *count += u64::from(*kind == change.change));
            if wants_list {
                tally.list.push(&change)?;
            }
        }
        Ok(tally)
    }
}

/// Prints a line for each change.
pub(crate) fn print_changes(changes: impl Iterator<Item = Result<Change>>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    for change in changes {
        let change = undo_fs::Change::from(change?);
        writeln!(out, "{:<9}{}", verb(&change.kind), names(&change))?;
    }
    Ok(out.flush()?)
}

/// The numbers of added, modified, renamed and removed paths, in words.
pub(crate) fn counted(counts: [u64; 4]) -> String {
    let named = counts.iter().zip(VERBS).filter(|(count, _)| **count > 0);
    let words: Vec<String> = named.map(|(count, verb)| format!("{count} {verb}")).collect();
    if words.is_empty() { "no changes".into() } else { words.join(", ") }
}
