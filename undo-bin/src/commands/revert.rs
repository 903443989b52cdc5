//! `undo` and `redo`: taking back an entry of history.

use anyhow::Result;
use serde_json::json;
use undo_rpc::Client;
use undo_rpc::reply::{Conflict, EntryKind, Problem, Reverted};

use crate::args::Revert;
use crate::changes::{counted, print_changes};
use crate::output::{count, note, say, shown, without_controls};
use crate::root::Root;
use crate::signals::{self, Phase};
use crate::{exit, hints, paths};

type Call = fn(&mut Client, undo_rpc::Revert) -> undo_rpc::Result<Reverted>;

pub(crate) fn undo(root: &Root, since: Option<u64>, flags: &Revert) -> Result<u8> {
    revert(root, since, flags, Client::undo, ["undid", "would undo"])
}

pub(crate) fn redo(root: &Root, flags: &Revert) -> Result<u8> {
    revert(root, None, flags, Client::redo, ["redid", "would redo"])
}

fn revert(root: &Root, since: Option<u64>, flags: &Revert, call: Call, [did, would]: [&str; 2]) -> Result<u8> {
    let mut what = undo_rpc::Revert::default();
    (what.id, what.since, what.force, what.dry_run) = (flags.entry, since, flags.force, flags.dry_run);
    what.paths = paths::on_the_wire(&root.path, &flags.paths)?;
    let mut client = root.client()?;
    client.cancel_when(|| signals::caught().is_some())?;
    if !flags.dry_run {
        signals::try_enter(Phase::Deciding)?;
    }
    let reverted = match call(&mut client, what) {
        Err(mut error) if !error.conflicts.is_empty() => {
            error.conflicts.iter().for_each(|conflict| note(describe(conflict)));
            let conflicts = count(error.conflicts.len() as u64, "conflict");
            error.message =
                format!("{conflicts}, so nothing was changed; --force goes on, and keeps what it displaces");
            return root.conclude(Err(error.into()));
        }
        Err(error) => return root.conclude(Err(error.into())),
        Ok(reverted) => reverted,
    };
    let Reverted { added, modified, renamed, removed, .. } = reverted;
    let left: Vec<&Conflict> =
        reverted.conflicts.iter().filter(|conflict| conflict.problem == Problem::NotRestorable).collect();
    left.iter().for_each(|conflict| note(format_args!("{}, and stays as it is", describe(conflict))));
    if flags.dry_run && !root.json {
        print_changes(&reverted.changes)?;
    }
    let (verb, label) = (if flags.dry_run { would } else { did }, without_controls(&reverted.label, &[]));
    say(root.json, json!(reverted), format_args!("{verb} {label}: {}", counted([added, modified, renamed, removed])));
    if flags.dry_run {
        return root.conclude(Ok(()));
    }
    root.note_kept();
    let status = root.conclude(Ok(()))?;
    let is_own = |entry: &undo_rpc::reply::Entry| entry.kind != EntryKind::RolledBack && entry.label == reverted.label;
    hints::own_entry(root, 0, is_own).inspect(hints::tell);
    Ok(if left.is_empty() { status } else { exit::NEEDS_ATTENTION })
}

fn describe(conflict: &Conflict) -> String {
    let problem = match conflict.problem {
        Problem::Missing => "has been removed since",
        Problem::New => "has been added since",
        Problem::NotRestorable => "cannot be restored from what was kept",
        Problem::InUse => "is in use by another program",
        _ => "has changed since",
    };
    format!("{} {problem}", shown(&conflict.path.0))
}
