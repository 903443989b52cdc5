//! `diff`: what a held transaction, or entries of history, changed.

use std::ffi::OsString;

use anyhow::Result;
use clap::ColorChoice;
use undo_diff::{Comparison, Difference, Format, Selection};
use undo_rpc::reply::{Change, EntryKind, Version};
use undo_rpc::{Client, Compared, Detail, Side, Which};
use undo_screen::{PLAIN, Pager, Screen};

use crate::args::{self, Review};
use crate::output::{cause_of, note};
use crate::root::Root;
use crate::{exit, paths};

pub(crate) fn diff(root: Root, mut id: Option<OsString>, since: Option<u64>, mut flags: Review) -> Result<u8> {
    flags.paths.extend(id.take_if(|_| since.is_some()).map(Into::into));
    let pager = if flags.presentation.no_pager || root.json { Ok(None) } else { Pager::choose() };
    let pager = pager.inspect_err(|error| note(format_args!("cannot use a pager: {error}"))).unwrap_or(None);
    let colour =
        (flags.presentation.color != ColorChoice::Auto).then_some(flags.presentation.color == ColorChoice::Always);
    let screen = pager.as_ref().map_or_else(|| Screen::stdout(colour), |pager| Screen::paged(pager, colour));
    let shown = show(&root, &id.unwrap_or_default().to_string_lossy(), since, &flags, screen);
    // Beside a run the command does not drain, since a drain would have to wait for the run.
    let is_beside_a_run = root.is_served_by_a_run() || undo_exec::is_supervised(&root.path);
    let status = if is_beside_a_run { root.conclude_reading(shown) } else { root.conclude(shown) }?;
    drop(root);
    let Some(mut pager) = pager else { return Ok(status) };
    // The pager's exit status would hide a failure of ours.
    if status == exit::DONE {
        pager.exec().unwrap_or_else(note);
    }
    Ok(pager.print().map(|()| status)?)
}

fn show(root: &Root, id: &str, since: Option<u64>, flags: &Review, mut screen: Screen) -> Result<()> {
    let mut client = root.client()?;
    // A transaction can be held under a name such as `@1`, and is then the one that is meant.
    let mut is_held = || anyhow::Ok(client.status()?.prepared.iter().any(|held| held.gid.as_deref() == Some(id)));
    let (compared, before, after) = match (since, args::entry(id)) {
        (Some(first), _) => {
            let mut in_effect =
                client.history(Vec::new(), None)?.entries.into_iter().filter(|it| it.kind != EntryKind::RolledBack);
            let Some(last) = in_effect.next().map(|newest| newest.id).filter(|&last| last >= first) else {
                // Only rollbacks have come since, or there is no such entry, which this reports.
                return Ok(client
                    .changes(Compared::Entry(first), Detail::Plain, Vec::new())
                    .next()
                    .transpose()
                    .map(drop)?);
            };
            (Compared::Entries(first, last), Which::Entry(first, Side::Before), Which::Entry(last, Side::After))
        }
        (_, Ok(id)) if !is_held()? => {
            (Compared::Entry(id), Which::Entry(id, Side::Before), Which::Entry(id, Side::After))
        }
        _ => (Compared::Held(id.into()), Which::Committed, Which::Held(id.into())),
    };
    let (before, after) = (root.client()?.into_state(before), root.client()?.into_state(after));
    let wanted = flags.paths.iter().map(|path| paths::from_root(&root.path, path)).collect::<Result<_>>()?;
    let (comparison, selection) = (Comparison::new(&before, &after), Selection::new(wanted, &flags.exclude));
    let format = if root.json { Format::Json } else { Format::Text };
    let mut print = || {
        if !flags.stat && !flags.patch {
            return comparison.list(differences(&mut client, &compared, None), &selection, format, &mut screen);
        }
        let expanded = Some(&selection);
        let has_rows = flags.stat
            && comparison.stat(differences(&mut client, &compared, expanded), &selection, format, &mut screen)?;
        if flags.patch {
            if has_rows {
                screen.line(PLAIN, "")?;
            }
            comparison.patch(differences(&mut client, &compared, expanded), &selection, flags.binary, &mut screen)?;
        }
        Ok(())
    };
    print().map_err(cause_of)
}

/// The changes, or every object that differs in the selection that is to be `expanded`.
fn differences(
    client: &mut Client,
    of: &Compared,
    expanded: Option<&Selection>,
) -> impl Iterator<Item = undo_diff::Result<Difference>> {
    let detail = if expanded.is_some() { Detail::Expanded } else { Detail::Versions };
    let paths = expanded.into_iter().flat_map(Selection::paths).map(|path| (&**path).into()).collect();
    let side = |version: Option<Box<Version>>| {
        version
            .map(|it| *it)
            .map(|Version { path, stat, .. }| stat.try_into().map(|stat| (path.into(), stat)))
            .transpose()
    };
    let difference = move |mut change: Change| {
        let (before, after) = (side(change.before.take())?, side(change.after.take())?);
        Ok(Difference { before, after, same_bytes: change.same_bytes, change: change.into() })
    };
    client
        .changes(of.clone(), detail, paths)
        .map(move |change| change.and_then(difference).map_err(undo_diff::Error::of_state))
}
