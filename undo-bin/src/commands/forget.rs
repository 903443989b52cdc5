//! `forget`: deleting entries of history.

use anyhow::Result;
use serde_json::json;

use crate::output::say;
use crate::root::Root;

/// No `entries` means all of them.
pub(crate) fn forget(root: &Root, entries: Vec<u64>) -> Result<u8> {
    let mut client = root.client()?;
    let result = if entries.is_empty() { client.forget_all() } else { client.forget(entries) };
    let report = |result: undo_rpc::reply::Forgotten| {
        let number = result.forgotten.len();
        say(
            root.json,
            json!(result),
            format_args!("forgot {number} {}", if number == 1 { "entry" } else { "entries" }),
        );
    };
    root.conclude(result.map(report).map_err(Into::into))
}
