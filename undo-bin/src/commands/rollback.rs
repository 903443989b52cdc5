//! `rollback`: undoing a held transaction's changes.

use anyhow::Result;
use serde_json::json;
use undo_rpc::reply::EntryKind;
use undo_rpc::{Compared, Detail, ErrorKind};

use crate::args::Mtimes;
use crate::changes::print_changes;
use crate::output::say;
use crate::root::Root;
use crate::signals::{self, Phase};
use crate::{exit, hints};

pub(crate) fn rollback(root: &Root, id: &str, mtimes: Mtimes) -> Result<u8> {
    let mut client = root.client()?;
    let held = client.status()?.prepared.into_iter().find(|held| held.gid.as_deref() == Some(id));
    let newest = hints::newest(root);
    signals::try_enter(Phase::Deciding)?;
    match client.rollback_prepared_with_mtimes(id, false, mtimes.keep_mtimes) {
        // `RevertFailed` means that the transaction is aborted but its undo is stuck, which `finish` reports.
        Err(error) if error.kind != ErrorKind::RevertFailed => return root.conclude(Err(error.into())),
        _ => {}
    }
    let finished = root.finish();
    let rescued = &finished.rescued;
    if held.map_or(finished.status == exit::DONE, |held| finished.has_undone(held.xid)) {
        say(root.json, json!({ "rolled_back": id, "rescued": rescued }), format_args!("rolled back {id:?}"));
    } else {
        say(root.json, json!({ "pending": id, "rescued": rescued }), format_args!("the undo of {id:?} is pending"));
    }
    hints::own_entry(root, newest, |entry| entry.kind == EntryKind::RolledBack).inspect(hints::tell);
    Ok(finished.status)
}

/// `rollback --dry-run`.
pub(crate) fn preview(root: &Root, id: &str) -> Result<u8> {
    let work = || {
        let mut client = root.client()?;
        let all = client.changes(Compared::Held(id.into()), Detail::Plain, Vec::new()).map(|change| Ok(change?));
        let changes = if root.json { all.collect::<Result<_>>()? } else { print_changes(all).map(|()| Vec::new())? };
        let value = json!({ "held": id, "changes": changes });
        say(root.json, value, format_args!("would roll back {id:?}, which stays held"));
        Ok(())
    };
    root.conclude_reading(work())
}
