//! `log`: the entries of history, a line each.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use undo_rpc::reply::{Entry, EntryKind};
use undo_screen::without_controls;

use crate::args::Global;
use crate::changes::counted;
use crate::output::note;
use crate::paths;
use crate::root::Root;

/// A longer label is cut short, so that an entry takes one line.
const LABEL_WIDTH: usize = 48;

pub(crate) fn log(global: &Global, paths: &[PathBuf], limit: Option<usize>) -> Result<u8> {
    let root = Root::for_reading(global)?;
    let work = || {
        let history = root.client()?.history(paths::on_the_wire(&root.path, paths)?, limit)?;
        let mut out = BufWriter::new(io::stdout().lock());
        if root.json {
            writeln!(out, "{}", serde_json::to_string(&history)?)?;
        } else if history.entries.is_empty() && limit != Some(0) {
            note(if paths.is_empty() { "history is empty" } else { "no entry has changed that" });
        } else {
            print(&history.entries, &root.path, undo_fs::Timestamp::from(SystemTime::now()).sec, &mut out)?;
        }
        Ok(out.flush()?)
    };
    root.conclude_reading(work())
}

fn print(entries: &[Entry], root: &Path, now: i64, out: &mut impl Write) -> io::Result<()> {
    let labels: Vec<String> = entries.iter().map(|entry| shortened(without_controls(&entry.label, &[]))).collect();
    let label_width = labels.iter().map(|label| label.chars().count()).max().unwrap_or(0);
    let id_width = entries.first().map_or(0, |newest| newest.id.to_string().len());
    let here = paths::cwd();
    for (entry, label) in entries.iter().zip(labels) {
        let Entry { id, added, modified, renamed, removed, .. } = *entry;
        if entry.damaged {
            writeln!(out, "@{id:<id_width$}  damaged; `undo-bin forget @{id}` deletes it")?;
        } else {
            let (age, counts) = (age(now.saturating_sub(entry.time)), counted([added, modified, renamed, removed]));
            writeln!(
                out,
                "@{id:<id_width$}  {age:>8}  {label:<label_width$}  {}: {counts}{}",
                outcome(entry),
                remarks(entry, root, here.as_deref())
            )?;
        }
    }
    Ok(())
}

/// A failed status, the directory if it is not the current one, what is missing from it, and a pin.
fn remarks(entry: &Entry, root: &Path, here: Option<&Path>) -> String {
    let status = entry.status.filter(|&status| status != 0).map(|status| format!("; status {status}"));
    let dir = paths::elsewhere(entry.cwd.as_ref(), here).map(|dir| format!("; in {dir}"));
    let beneath = entry
        .outside
        .iter()
        .filter_map(|path| Some(PathBuf::from(path.clone()).strip_prefix(root).ok()?.display().to_string()));
    let mut missing = entry.unrecorded.iter().cloned().chain(beneath);
    let unrecorded = missing.next().map(|first| {
        format!(
            "; not recorded: {}{}",
            without_controls(&first, &[]),
            if missing.next().is_some() { " and more" } else { "" }
        )
    });
    [status, dir, unrecorded, entry.incomplete.then(|| "; incomplete".into()), entry.pinned.then(|| "; pinned".into())]
        .into_iter()
        .flatten()
        .collect()
}

fn shortened(label: String) -> String {
    if label.chars().count() <= LABEL_WIDTH {
        label
    } else {
        label.chars().take(LABEL_WIDTH - 1).chain(['…']).collect()
    }
}

fn outcome(entry: &Entry) -> &'static str {
    match (entry.kind, entry.undone) {
        (EntryKind::RolledBack, false) => "rolled back",
        (EntryKind::RolledBack, true) => "rolled back, then redone",
        (EntryKind::Undo, false) => "undo",
        (EntryKind::Undo, true) => "undo, then redone",
        (EntryKind::Redo, false) => "redo",
        (EntryKind::Redo, true) => "redo, then undone",
        (_, false) => "committed",
        (_, true) => "committed, then undone",
    }
}

fn age(seconds: i64) -> String {
    let units = [(24 * 60 * 60, 'd'), (60 * 60, 'h'), (60, 'm')];
    units
        .iter()
        .find(|(length, _)| seconds >= *length)
        .map_or("just now".into(), |(length, unit)| format!("{}{unit} ago", seconds / length))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_age_is_given_in_its_largest_unit() {
        assert_eq!([-5, 59, 60, 7199, 200_000].map(super::age), ["just now", "just now", "1m ago", "1h ago", "2d ago"]);
    }
}
