//! `forget`: deleting entries of history.

use anyhow::{Context, Result};
use serde_json::json;
use undo_rpc::Bytes;
use undo_screen::shown_path;

use crate::args::Global;
use crate::exit;
use crate::output::{note, say};
use crate::root::{self, Root};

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

/// Whether `--store` says whose history `forget --all` means. `UNDO_STORE` may have been set for another root, so it
/// counts only where the root has no store.
pub(crate) fn names_a_store(global: &Global) -> Result<bool> {
    let Some(store) = &global.store else { return Ok(false) };
    let has_flag = std::env::args_os().any(|arg| arg == "--store" || arg.as_encoded_bytes().starts_with(b"--store="));
    let root_has_store = || Ok::<_, anyhow::Error>(undo_home::has_store(&root::locate(global)?)?);
    Ok(has_flag || store.exists() && !root_has_store()?)
}

/// `forget --all --store DIR`.
pub(crate) fn forget_store(global: &Global) -> Result<u8> {
    let store = undo_home::StoreInfo::of(global.store.as_ref().context("no store was given")?)?;
    if store.is_attached {
        return forget(&Root::existing(&Global { root: store.root, store: None, json: global.json })?, Vec::new());
    }
    let emptied = undo_home::StoreInfo::forget_unattached(&store.dir)?;
    for path in &emptied.kept {
        note(format_args!("{} is kept; delete it yourself when you no longer need it", shown_path(path)));
    }
    let (number, is_removed) = (emptied.entries.len(), emptied.kept.is_empty());
    let kept: Vec<Bytes> = emptied.kept.iter().map(|path| Bytes::from(&**path)).collect();
    say(
        global.json,
        json!({ "forgotten": emptied.entries, "removed": is_removed, "kept": kept }),
        format_args!(
            "forgot {number} {}{}",
            if number == 1 { "entry" } else { "entries" },
            if is_removed { ", and removed the store" } else { "" }
        ),
    );
    Ok(exit::DONE)
}
