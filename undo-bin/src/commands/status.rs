//! `status`: the transactions, their progress, and the space that they hold.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use humansize::{BINARY, format_size};
use serde_json::json;
use undo_rpc::reply::{Retention, Status};
use undo_screen::{count, shown, without_controls};

use crate::exit;
use crate::output::{expiries_in_words, history_in_words, origin_of};
use crate::root::Root;

pub(crate) fn status(root: &Root) -> Result<u8> {
    // Without a daemon, nothing undoes in the background. Pending undo is done here, which also shows if it is stuck.
    let exit_status = if root.is_owner() { root.finish().status } else { exit::DONE };
    let status = root.client()?.status()?;
    let history = root.client()?.retention(undo_rpc::Limits::default())?;
    let text = if root.json {
        as_json(&status, &history)
    } else {
        as_text(root, &undo_home::store_dir(&root.path)?, &status, &history)
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(exit_status)
}

/// The protocol's answer, with the held transactions under that name too, and history.
fn as_json(status: &Status, history: &Retention) -> String {
    let mut value = json!(status);
    value["held"] = json!(status.prepared);
    value["history"] = json!(history);
    value.to_string()
}

fn as_text(root: &Root, store: &Path, status: &Status, history: &Retention) -> String {
    let (size, Status { wal, recovery, .. }) = (|bytes| format_size(bytes, BINARY), status);
    let mut lines = vec![
        format!(
            "root      {} ({})",
            shown(root.path.as_os_str().as_bytes()),
            match root.store {
                Some(_) => "no daemon",
                None if root.is_served_by_a_run() => "no daemon; a run or another program has it open",
                None => "served by a daemon",
            }
        ),
        format!("store     {}", shown(store.as_os_str().as_bytes())),
        format!("space     {} of log ({}), {} of index", size(wal.bytes), wal.backend, size(wal.index_bytes)),
        format!("history   {}", history_in_words(history)),
        format!(
            "recovery  rolled back {}, read {} in {:.1} ms",
            count(recovery.losers, "transaction"),
            count(recovery.records_replayed, "record"),
            recovery.seconds * 1e3
        ),
    ];
    let phases = [
        ("active", &status.active),
        ("held", &status.prepared),
        ("reverting", &status.reverting),
        ("cleaning", &status.cleaning),
    ];
    for (phase, txn) in phases.iter().flat_map(|(phase, all)| all.iter().map(move |txn| (*phase, txn))) {
        let name = txn.gid.as_ref().map(|gid| format!(" {gid:?}")).unwrap_or_default();
        let done = if phase == "reverting" { format!("{} of ", txn.applied) } else { String::new() };
        let waits = txn.waits_for.map(|xid| format!(", waits for {xid}")).unwrap_or_default();
        let (records, undo, held) = (count(txn.records, "record"), size(txn.undo_bytes), size(txn.held_bytes));
        lines.push(format!(
            "{phase:<10}transaction {}{name}: {done}{records} ({undo}), holds {held} of log{waits}",
            txn.xid
        ));
        lines.extend(origin_of(txn).map(|origin| format!("          {origin}")));
        lines.extend(txn.error.iter().map(|error| format!("          failing: {}", without_controls(error, &[]))));
    }
    if phases.iter().all(|(_, all)| all.is_empty()) {
        lines.push("idle      no transaction is open, held or waiting for undo".into());
    }
    lines.extend(expiries_in_words(&status.expired).map(|words| format!("expired   {words}")));
    lines.extend(status.rescued.iter().map(|path| format!("rescued   {}", shown(&path.0))));
    lines.join("\n")
}
