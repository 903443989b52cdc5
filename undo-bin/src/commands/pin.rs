//! `pin` and `unpin`: keeping entries of history for good.

use anyhow::Result;
use serde_json::json;

use crate::output::say;
use crate::root::Root;

pub(crate) fn pin(root: &Root, entries: Vec<u64>, is_pinned: bool) -> Result<u8> {
    let (mut client, verb) = (root.client()?, if is_pinned { "pinned" } else { "unpinned" });
    let result = if is_pinned { client.pin(entries.clone()) } else { client.unpin(entries.clone()) };
    let names: Vec<String> = entries.iter().map(|id| format!("@{id}")).collect();
    let report = |()| say(root.json, json!({ verb: entries }), format_args!("{verb} {}", names.join(" ")));
    root.conclude(result.map(report).map_err(Into::into))
}
