//! How many lines each file has gained and lost.

use crate::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;
use undo_state::Bytes;
use undo_state::{ChangeKind, FileType};

use crate::compare::{self, Aspect, Content};
use crate::lines::LineDiff;
use crate::pair::Pair;
use crate::verb;
use crate::version::Version;
use undo_screen::Spool;
use undo_screen::{PLAIN, Screen};
use undo_screen::{count, shown};

/// A longer name sticks out of its column.
const MAX_NAME_WIDTH: usize = 50;
const MAX_BAR_WIDTH: usize = 24;

#[derive(Serialize, Deserialize)]
struct Row {
    path: Bytes,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<Bytes>,
    change: String,
    insertions: usize,
    deletions: usize,
    /// What the change is, if it cannot be told in lines.
    #[serde(skip_serializing_if = "Option::is_none")]
    remark: Option<String>,
}

/// The rows, which are printed only when the widths of their columns are known.
#[derive(Default)]
struct Rows {
    all: Spool<Row>,
    count: usize,
    insertions: usize,
    deletions: usize,
    most_lines: usize,
    name_width: usize,
}

impl Rows {
    fn add(&mut self, pair: &Pair) -> Result<()> {
        let row = Row::of(pair)?;
        (self.insertions, self.deletions) = (self.insertions + row.insertions, self.deletions + row.deletions);
        (self.count, self.most_lines) = (self.count + 1, self.most_lines.max(row.lines()));
        self.name_width = self.name_width.max(row.name().chars().count().min(MAX_NAME_WIDTH));
        Ok(self.all.push(&row)?)
    }

    /// A directory needs no row if the rows of its contents say all that happened to it.
    fn of<'a>(pairs: impl Iterator<Item = Result<Pair<'a>>>) -> Result<Rows> {
        // The directories whose contents may yet follow, each with a slash after its path. The last sorts first.
        let (mut rows, mut waiting) = (Rows::default(), Vec::<(Vec<u8>, Pair)>::new());
        for pair in pairs {
            let pair = pair?;
            let path = Bytes::from(&*pair.latest().path).0;
            while let Some((prefix, dir)) = waiting.pop_if(|(prefix, _)| *prefix < path) {
                if !path.starts_with(&prefix) {
                    rows.add(&dir)?;
                }
            }
            if pair.latest().is_dir() && !path.is_empty() && !changes_metadata(&pair) {
                waiting.push(([&path[..], b"/"].concat(), pair));
            } else {
                rows.add(&pair)?;
            }
        }
        waiting.iter().rev().try_for_each(|(_, dir)| rows.add(dir)).map(|()| rows)
    }
}

/// Returns whether there were any rows.
pub(crate) fn print<'a>(
    pairs: impl Iterator<Item = Result<Pair<'a>>>,
    as_json: bool,
    screen: &mut Screen,
) -> Result<bool> {
    let Rows { all, count: files, insertions, deletions, most_lines: most, name_width } = Rows::of(pairs)?;
    if as_json {
        let totals = json!({ "insertions": insertions, "deletions": deletions });
        return screen.json_list("files", all.into_items()?.map(|row| Ok(json!(row?))), &totals).map(|()| files > 0);
    } else if files == 0 {
        return Ok(false);
    }
    let count_width = most.to_string().len();
    let bar = |mark: &str, lines: usize| mark.repeat((lines * MAX_BAR_WIDTH).div_ceil(most.max(MAX_BAR_WIDTH)));
    for row in all.into_items()? {
        let row = row?;
        screen.write(PLAIN, format!(" {:<name_width$} | ", row.name()))?;
        if let Some(remark) = &row.remark {
            screen.line(undo_screen::REMARK, remark)?;
        } else {
            screen.write(PLAIN, format!("{:>count_width$} ", row.lines()))?;
            screen.write(undo_screen::ADDED, bar("+", row.insertions))?;
            screen.line(undo_screen::REMOVED, bar("-", row.deletions))?;
        }
    }
    let [files, insertions, deletions] =
        [(files, "file"), (insertions, "insertion"), (deletions, "deletion")].map(|(n, noun)| count(n as u64, noun));
    screen.line(PLAIN, format!(" {files} changed, {insertions}(+), {deletions}(-)"))?;
    Ok(true)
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
            Pair::Changed { .. } => {
                pair.moved_from().map_or(ChangeKind::Modified, |from| ChangeKind::Renamed(from.into()))
            }
        };
        let path = &*pair.latest().path;
        let path = if path == "" { Bytes(b".".into()) } else { path.into() };
        let row = Row { path, from, change: verb(&change).into(), insertions: 0, deletions: 0, remark: None };
        let size = |version: Option<&Version>| version.map_or(0, |version| version.stat.size);
        let remark = match Content::of(pair)? {
            Content::Text { old, new } => {
                let diff = LineDiff::new(&old, &new);
                return Ok(Row { insertions: diff.insertions(), deletions: diff.deletions(), ..row });
            }
            Content::Binary => format!("binary, {} -> {} bytes", size(pair.before()), size(pair.after())),
            Content::NotKept => "bytes not kept".into(),
            Content::Same if changes_metadata(pair) => "metadata only".into(),
            Content::Same => match (&change, pair.latest().stat.kind) {
                (ChangeKind::Modified, _) if pair.has_new_mtime() => "mtime only".into(),
                (ChangeKind::Modified, _) => "no difference".into(),
                (ChangeKind::Renamed(_), _) => "renamed".into(),
                (_, FileType::Dir) => format!("directory {}", verb(&change)),
                (_, FileType::Other) => format!("special file {}", verb(&change)),
                _ => format!("empty file {}", verb(&change)),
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
