//! `--stat`: how many lines each file has gained and lost.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use undo_rpc::Bytes;
use undo_rpc::reply::{ChangeKind, FileType};

use super::compare::{self, Aspect, Content};
use super::lines::LineDiff;
use super::pairs::Pair;
use super::state::Version;
use crate::changes::verb;
use crate::output::{count, shown};
use crate::screen::{self, PLAIN, Screen};

/// A longer name sticks out of its column.
const MAX_NAME_WIDTH: usize = 50;
const MAX_BAR_WIDTH: usize = 24;

#[derive(Serialize)]
struct Row {
    path: Bytes,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<Bytes>,
    change: ChangeKind,
    insertions: usize,
    deletions: usize,
    /// What the change is, if it cannot be told in lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    remark: Option<String>,
}

pub(super) fn print(pairs: &[Pair], as_json: bool, screen: &mut Screen) -> Result<()> {
    let mut rows = Vec::new();
    for (index, pair) in pairs.iter().enumerate() {
        if !is_implied(pair, pairs.get(index + 1)) {
            rows.push(Row::of(pair)?);
        }
    }
    let insertions: usize = rows.iter().map(|row| row.insertions).sum();
    let deletions: usize = rows.iter().map(|row| row.deletions).sum();
    if as_json {
        return Ok(screen.json(&json!({ "files": rows, "insertions": insertions, "deletions": deletions }))?);
    }
    let Some(most) = rows.iter().map(Row::lines).max() else { return Ok(()) };
    let name_width = rows.iter().map(|row| row.name().chars().count()).max().unwrap_or(0).min(MAX_NAME_WIDTH);
    let count_width = most.to_string().len();
    let bar = |mark: &str, lines: usize| mark.repeat((lines * MAX_BAR_WIDTH).div_ceil(most.max(MAX_BAR_WIDTH)));
    for row in &rows {
        screen.write(PLAIN, format!(" {:<name_width$} | ", row.name()))?;
        if let Some(remark) = &row.remark {
            screen.line(screen::REMARK, remark)?;
        } else {
            screen.write(PLAIN, format!("{:>count_width$} ", row.lines()))?;
            screen.write(screen::ADDED, bar("+", row.insertions))?;
            screen.line(screen::REMOVED, bar("-", row.deletions))?;
        }
    }
    let [files, insertions, deletions] = [(rows.len(), "file"), (insertions, "insertion"), (deletions, "deletion")]
        .map(|(n, noun)| count(n as u64, noun));
    Ok(screen.line(PLAIN, format!(" {files} changed, {insertions}(+), {deletions}(-)"))?)
}

/// Whether `pair` is a directory that needs no row, because the rows of its contents say all that happened to it.
fn is_implied(pair: &Pair, next: Option<&Pair>) -> bool {
    let dir = pair.latest();
    let is_beneath = |next: &Pair| next.latest().path != dir.path && next.latest().path.starts_with(&dir.path);
    dir.is_dir() && next.is_some_and(is_beneath) && !changes_metadata(pair)
}

/// Whether the mode, the owner or the extended attributes differ.
fn changes_metadata(pair: &Pair) -> bool {
    let Pair::Changed { old, new, .. } = pair else { return false };
    compare::metadata_aspects(&old.stat, &new.stat).iter().any(|aspect| *aspect != Aspect::Mtime)
}

impl Row {
    fn of(pair: &Pair) -> Result<Row> {
        let from = pair.moved_from().map(Bytes::from);
        let change = match pair {
            Pair::Removed(_) => ChangeKind::Removed,
            Pair::Added(_) => ChangeKind::Added,
            Pair::Changed { .. } if from.is_some() => ChangeKind::Renamed,
            Pair::Changed { .. } => ChangeKind::Modified,
        };
        let path = &*pair.latest().path;
        let path = if path == "" { Bytes(b".".into()) } else { path.into() };
        let row = Row { path, from, change, insertions: 0, deletions: 0, remark: None };
        let size = |version: Option<&Version>| version.map_or(0, |version| version.stat.size);
        let remark = match Content::of(pair)? {
            Content::Text { old, new } => {
                let diff = LineDiff::new(&old, &new);
                return Ok(Row { insertions: diff.insertions(), deletions: diff.deletions(), ..row });
            }
            Content::Binary => format!("binary, {} -> {} bytes", size(pair.before()), size(pair.after())),
            Content::NotKept => "bytes not kept".into(),
            Content::Same if changes_metadata(pair) => "metadata only".into(),
            Content::Same => match (change, pair.latest().stat.kind) {
                (ChangeKind::Modified, _) if pair.has_new_mtime() => "mtime only".into(),
                (ChangeKind::Modified, _) => "no difference".into(),
                (ChangeKind::Renamed, _) => "renamed".into(),
                (_, FileType::Dir) => format!("directory {}", verb(change)),
                (_, FileType::Other) => format!("special file {}", verb(change)),
                _ => format!("empty file {}", verb(change)),
            },
        };
        Ok(Row { remark: Some(remark), ..row })
    }

    fn lines(&self) -> usize {
        self.insertions + self.deletions
    }

    fn name(&self) -> String {
        let from = self.from.as_ref().map(|from| format!("{} -> ", shown(&from.0)));
        from.unwrap_or_default() + &shown(&self.path.0)
    }
}
