//! `undo` and `redo`: taking back an entry of history.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use undo_rpc::reply::{Conflict, EntryKind, Problem, Reverted};
use undo_rpc::{Bytes, Client, ErrorKind};
use undo_screen::{count, shown, without_controls};

use crate::args::Revert;
use crate::changes::{counted, print_changes};
use crate::output::{note, say};
use crate::root::Root;
use crate::signals::{self, Phase};
use crate::{exit, hints, paths, patterns};

/// How many paths outside the root are named.
const MAX_NAMED: usize = 10;

type Call = fn(&mut Client, undo_rpc::Revert) -> undo_rpc::Result<Reverted>;

pub(crate) fn undo(root: &Root, since: Option<u64>, flags: &Revert) -> Result<u8> {
    revert(root, since, flags, Client::undo)
}

pub(crate) fn redo(root: &Root, flags: &Revert) -> Result<u8> {
    revert(root, None, flags, Client::redo)
}

fn revert(root: &Root, since: Option<u64>, flags: &Revert, call: Call) -> Result<u8> {
    let mut what = undo_rpc::Revert::default();
    (what.id, what.since, what.force, what.dry_run) = (flags.entry, since, flags.force, flags.dry_run);
    what.paths = paths::on_the_wire(&root.path, &flags.paths)?;
    (what.merge, what.exclude) =
        (flags.merge, flags.exclude.iter().map(|it| patterns::from_root(&root.path, it)).collect());
    (what.keep_mtimes, what.cwd) = (flags.mtimes.keep_mtimes, paths::cwd().as_deref().map(Into::into));
    what.limit = (!flags.dry_run && !root.json && flags.paths.is_empty()).then_some(0);
    let mut client = root.client()?;
    client.cancel_when(|| signals::caught().is_some())?;
    if !flags.dry_run {
        signals::try_enter(Phase::Deciding)?;
    }
    let asked = what.paths.clone();
    let reverted = match call(&mut client, what) {
        Err(mut error) if !error.conflicts.is_empty() => {
            error.conflicts.iter().for_each(|conflict| note(describe(conflict)));
            let conflicts = count(error.conflicts.len() as u64, "conflict");
            let has = |problem| error.conflicts.iter().any(|conflict| conflict.problem == problem);
            let way_out = if has(Problem::ObjectsGone) {
                "; first undo what deleted them, if history has it, or name other paths after --"
            } else if error.conflicts.iter().all(|conflict| conflict.mergeable) {
                "; --merge keeps the later edits, and takes back the entry's"
            } else if flags.force {
                ""
            } else if has(Problem::InUse) {
                "; stop that program first (`fuser PATH` names it), or leave out mere output with --exclude"
            } else {
                "; --force goes on, and keeps what it displaces"
            };
            error.message = format!("{conflicts}, so nothing was changed{way_out}");
            return root.conclude(Err(error.into()));
        }
        Err(error) => {
            if error.kind == ErrorKind::LockTimeout {
                let held = client.status()?.prepared.into_iter().filter_map(|held| Some((held.xid, held.gid?)));
                held.for_each(|(xid, id)| note(format_args!("transaction {xid} is held as {id:?}")));
            }
            return root.conclude(Err(error.into()));
        }
        Ok(reverted) => reverted,
    };
    let Reverted { added, modified, renamed, removed, .. } = reverted;
    let left: Vec<&Conflict> =
        reverted.conflicts.iter().filter(|conflict| conflict.problem == Problem::NotRestorable).collect();
    left.iter().for_each(|conflict| note(format_args!("{}, and stays as it is", describe(conflict))));
    for path in asked.iter().filter(|path| !changes_any_at(&reverted, path)) {
        note(format_args!("nothing of that entry lies at {}", shown(&path.0)));
    }
    let [did, would] = if reverted.kind == EntryKind::Undo { ["undid", "would undo"] } else { ["redid", "would redo"] };
    let least_status = if left.is_empty() { exit::DONE } else { exit::NEEDS_ATTENTION };
    if flags.dry_run && !root.json {
        print_changes(reverted.changes.iter().cloned().map(Ok))?;
    }
    let (verb, label) = (if flags.dry_run { would } else { did }, without_controls(&reverted.label, &[]));
    let began = paths::elsewhere(reverted.cwd.as_ref(), paths::cwd().as_deref())
        .map(|dir| format!(" (in {dir})"))
        .unwrap_or_default();
    let counts = counted([added, modified, renamed, removed]);
    say(root.json, json!(reverted), format_args!("{verb} {label}{began}: {counts}"));
    for path in reverted.outside.iter().take(MAX_NAMED) {
        let how = if PathBuf::from(path.clone()).starts_with(&root.path) { "unrecorded" } else { "outside the root" };
        note(format_args!("changed {how}, and not taken back: {}", shown(&path.0)));
    }
    if let Some(more @ 1..) = reverted.outside.len().checked_sub(MAX_NAMED) {
        note(format_args!("changed outside the root, and not taken back: {more} more, which `log --json` lists"));
    }
    for name in reverted.unrecorded.iter().take(MAX_NAMED) {
        note(format_args!("what {name:?} may have changed was not recorded, and is not taken back"));
    }
    if flags.dry_run {
        return Ok(root.conclude(Ok(()))?.max(least_status));
    }
    root.note_kept();
    let status = root.conclude(Ok(()))?;
    let is_own = |entry: &undo_rpc::reply::Entry| entry.kind != EntryKind::RolledBack && entry.label == reverted.label;
    hints::own_entry(root, 0, is_own).inspect(hints::tell);
    Ok(status.max(least_status))
}

/// Whether `reverted` changes anything at or beneath `path`. True also if its list of changes is cut short.
fn changes_any_at(reverted: &Reverted, path: &Bytes) -> bool {
    let (path, Reverted { added, modified, renamed, removed, .. }) = (PathBuf::from(path.clone()), reverted);
    let mut changed = reverted.changes.iter().flat_map(|change| change.from.iter().chain([&change.path]));
    (reverted.changes.len() as u64) < added + modified + renamed + removed
        || changed.any(|changed| Path::new(".").join(PathBuf::from(changed.clone())).starts_with(&path))
}

fn describe(conflict: &Conflict) -> String {
    let problem = match conflict.problem {
        Problem::Missing => "has been removed since",
        Problem::New => "has been added since",
        Problem::NotRestorable => "cannot be restored from what was kept",
        Problem::InUse => "is in use by another program",
        Problem::Journal => "is a journal that has been written since, and would corrupt the older database",
        Problem::ObjectsGone => "would point to git objects that have been deleted since",
        _ if conflict.mergeable => "has changed since, in other lines, which --merge would keep",
        _ => "has changed since",
    };
    format!("{} {problem}", shown(&conflict.path.0))
}
