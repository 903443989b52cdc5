//! Listing what a transaction has changed.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use undo_rpc::Client;
use undo_rpc::reply::{Change, ChangeKind};

use crate::output::shown;

/// All the changes of the open transaction, or of a held one.
pub(crate) fn changes(client: &mut Client, id: Option<&str>) -> Result<Vec<Change>> {
    let mut changes: Vec<Change> = Vec::new();
    loop {
        let page = client.diff(changes.last().map(|last| last.path.clone()), id)?;
        changes.extend(page.changes);
        if !page.more {
            return Ok(changes);
        }
    }
}

/// Prints a line for each change.
pub(crate) fn print_changes(changes: &[Change]) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    for change in changes {
        writeln!(out, "{:<9}{}", verb(change.change), names(change))?;
    }
    out.flush()
}

pub(crate) fn verb(kind: ChangeKind) -> &'static str {
    match kind {
        ChangeKind::Added => "added",
        ChangeKind::Removed => "removed",
        ChangeKind::Modified => "modified",
        ChangeKind::Renamed => "renamed",
    }
}

/// The change's path, or both paths of a rename.
pub(crate) fn names(change: &Change) -> String {
    let from = change.from.as_ref().map(|from| format!("{} -> ", shown(&from.0)));
    from.unwrap_or_default() + &shown(&change.path.0)
}

/// The numbers of added, modified, renamed and removed paths, in words.
pub(crate) fn counted(counts: [u64; 4]) -> String {
    let named = counts.iter().zip(["added", "modified", "renamed", "removed"]).filter(|(count, _)| **count > 0);
    let words: Vec<String> = named.map(|(count, verb)| format!("{count} {verb}")).collect();
    if words.is_empty() { "no changes".into() } else { words.join(", ") }
}
