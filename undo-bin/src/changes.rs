//! Listing what a transaction has changed.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use serde_json::json;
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

pub(crate) fn print_changes(changes: &[Change], json: bool) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    if json {
        writeln!(out, "{}", json!({ "changes": changes }))?;
    }
    for Change { path, change, from, .. } in changes.iter().filter(|_| !json) {
        let verb = match change {
            ChangeKind::Added => "added",
            ChangeKind::Removed => "removed",
            ChangeKind::Modified => "modified",
            ChangeKind::Renamed => "renamed",
        };
        let from = from.as_ref().map(|from| format!("{} -> ", shown(&from.0))).unwrap_or_default();
        writeln!(out, "{verb:<9}{from}{}", shown(&path.0))?;
    }
    out.flush()
}
