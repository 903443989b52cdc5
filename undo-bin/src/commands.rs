//! The one-shot commands that look at transactions, or decide them.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use serde_json::json;
use undo_rpc::reply::{Change, ChangeKind};
use undo_rpc::{Client, ErrorKind};

use crate::cli::Global;
use crate::output::{self, count, say, shown};
use crate::root::{self, Root};
use crate::signals::{self, Phase};

/// Closing the connection would roll back too, but a drain on another could overtake that.
pub(crate) fn roll_back_quietly(client: &mut Client) {
    if let Err(error) = client.rollback(false) {
        tracing::debug!(%error, "the drain that follows reports what is pending");
    }
}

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

pub(crate) fn diff(root: &Root, id: &str, as_patch: bool) -> Result<u8> {
    let work = || {
        let mut client = root.client()?;
        let changes = changes(&mut client, Some(id))?;
        if as_patch { crate::patch::print(&mut client, id, changes) } else { Ok(print_changes(&changes, root.json)?) }
    };
    root.conclude(work())
}

pub(crate) fn commit(root: &Root, id: &str) -> Result<u8> {
    let mut client = root.client()?;
    signals::try_enter(Phase::Deciding)?;
    let committed = client.commit_prepared(id).map(|()| {
        root.note_kept();
        say(root.json, json!({ "committed": id }), format_args!("committed {id:?}"));
    });
    root.conclude(committed.map_err(Into::into))
}

pub(crate) fn rollback(root: &Root, id: &str) -> Result<u8> {
    let mut client = root.client()?;
    let held = client.status()?.prepared.into_iter().find(|held| held.gid.as_deref() == Some(id));
    signals::try_enter(Phase::Deciding)?;
    match client.rollback_prepared(id, false) {
        // It is decided all the same, and the drain says why its undo is stuck.
        Err(error) if error.kind != ErrorKind::RevertFailed => return root.conclude(Err(error.into())),
        _ => {}
    }
    let finished = root.finish();
    let rescued = &finished.rescued;
    if held.map_or(finished.status == crate::status::DONE, |held| finished.has_undone(held.xid)) {
        say(root.json, json!({ "rolled_back": id, "rescued": rescued }), format_args!("rolled back {id:?}"));
    } else {
        say(root.json, json!({ "pending": id, "rescued": rescued }), format_args!("the undo of {id:?} is pending"));
    }
    Ok(finished.status)
}

pub(crate) fn abandon(root: &Root, xid: u64) -> Result<u8> {
    let report = |()| say(root.json, json!({ "abandoned": xid }), format_args!("transaction {xid} is finished"));
    signals::enter(Phase::Undoing);
    root.conclude(root.client()?.abandon(xid).map(report).map_err(Into::into))
}

pub(crate) fn recover(global: &Global) -> Result<u8> {
    let chosen = root::choose(global)?;
    // A crash can come before the store is made.
    if chosen.is_dir()
        && !chosen.join(undo_fs::STORE_DIR).try_exists()?
        && undo_fs::find_root(&chosen.canonicalize()?).is_none()
    {
        say(
            global.json,
            json!({ "transactions": 0, "records": 0 }),
            format_args!("{chosen:?} has no store: nothing to recover"),
        );
        return Ok(crate::status::DONE);
    }
    let root = Root::open(global)?;
    let pending = || -> Result<(u64, u64)> {
        let reverting = root.client()?.status()?.reverting;
        Ok((reverting.len() as u64, reverting.iter().map(|txn| txn.records - txn.applied).sum()))
    };
    let (before, status, after) = (pending()?, root.finish().status, pending()?);
    let (transactions, records) = (before.0.saturating_sub(after.0), before.1.saturating_sub(after.1));
    let text = format_args!("rolled back {} ({})", count(transactions, "transaction"), count(records, "record"));
    say(root.json, json!({ "transactions": transactions, "records": records }), text);
    Ok(status)
}

pub(crate) fn show_status(root: &Root) -> Result<u8> {
    // Without a daemon nothing else would finish what a crash left, and only trying shows whether it can be.
    let exit = if root.store.is_some() { root.finish().status } else { crate::status::DONE };
    let status = root.client()?.status()?;
    let text = if root.json { json!(status).to_string() } else { output::status_text(root, &status) };
    writeln!(io::stdout(), "{text}")?;
    Ok(exit)
}
