//! The changes in git's patch format.
//!
//! Git knows regular files, which are executable or not, and symlinks. Whatever else has changed goes into a *remark*,
//! a line that starts with `#`, which `git apply` and `patch` skip. If the patch cannot give a file's bytes, it says
//! that they differ in the words that make `git apply` refuse it whole. So it never applies with a file left wrong.

mod binary;
mod names;
mod remarks;

use std::io;
use std::ops::Range;

use crate::Result;
use undo_screen::Style;
use undo_state::FileType;

use crate::compare::{self, Content};
use crate::lines::{Hunk, LineDiff};
use crate::pair::Pair;
use crate::version::Version;
use undo_screen::shown_path;
use undo_screen::{HEADING, PLAIN, Screen};

/// Prints the patch. It holds the bytes of binary files only if `with_binaries` is set.
pub(crate) fn print<'a>(
    mut pairs: impl Iterator<Item = Result<Pair<'a>>>,
    with_binaries: bool,
    screen: &mut Screen,
) -> Result<()> {
    let mut printer = Printer { screen, with_binaries, margin: "" };
    pairs.try_for_each(|pair| printer.pair(&pair?))
}

/// Whether a change has to be written as a removal and an addition.
pub(crate) fn must_be_split(old: &Version, new: &Version) -> bool {
    match new.stat.kind {
        // Only those two headers say that it is a symlink, which git must know to put a directory in its place.
        FileType::Symlink => old.path != new.path || old.stat.target != new.stat.target,
        FileType::File => names::git_refuses(old) != names::git_refuses(new),
        FileType::Dir | FileType::Other => false,
    }
}

/// The mode that git records, for a file or a symlink.
fn git_mode(version: &Version) -> u32 {
    match version.stat.kind {
        FileType::Symlink => 0o120_000,
        _ if version.stat.mode & 0o100 != 0 => 0o100_755,
        _ => 0o100_644,
    }
}

/// The lines that follow `diff --git`.
fn extended_header(pair: &Pair) -> Vec<String> {
    let mut lines = Vec::new();
    match pair {
        Pair::Removed(old) => lines.push(format!("deleted file mode {:o}", git_mode(old))),
        Pair::Added(new) => lines.push(format!("new file mode {:o}", git_mode(new))),
        Pair::Changed { old, new, .. } => {
            if git_mode(old) != git_mode(new) {
                lines.extend([format!("old mode {:o}", git_mode(old)), format!("new mode {:o}", git_mode(new))]);
            }
            if old.path != new.path {
                lines.push(format!("rename from {}", names::quoted("", &old.path)));
                lines.push(format!("rename to {}", names::quoted("", &new.path)));
            }
        }
    }
    lines
}

struct Printer<'a, 's> {
    screen: &'a mut Screen<'s>,
    with_binaries: bool,
    /// What each line of the current file's diff starts with. It is `# ` where git is to skip the file.
    margin: &'static str,
}

impl Printer<'_, '_> {
    fn line(&mut self, style: Style, text: impl AsRef<[u8]>) -> io::Result<()> {
        self.screen.write(PLAIN, self.margin)?;
        self.screen.line(style, text)
    }

    fn remark(&mut self, about: &Version, text: impl std::fmt::Display) -> io::Result<()> {
        self.screen.line(undo_screen::REMARK, format!("# {}: {text}", shown_path(&about.path)))
    }

    fn pair(&mut self, pair: &Pair) -> Result<()> {
        let (latest, content) = (pair.latest(), Content::of(pair)?);
        let is_known_to_git = matches!(latest.stat.kind, FileType::File | FileType::Symlink);
        let header = if is_known_to_git { extended_header(pair) } else { Vec::new() };
        let has_diff = !header.is_empty() || !matches!(content, Content::Same);
        let remarks = remarks::about(pair, &content);
        for remark in &remarks {
            self.remark(latest, remark)?;
        }
        if has_diff {
            self.diff(pair, header, content)?;
        } else if remarks.is_empty() {
            self.remark(latest, if pair.has_new_mtime() { "mtime changed" } else { "no difference" })?;
        }
        Ok(())
    }

    fn diff(&mut self, pair: &Pair, header: Vec<String>, mut content: Content) -> Result<()> {
        let (earliest, latest) = (pair.before().unwrap_or(pair.latest()), pair.latest());
        let is_refused = names::git_refuses(latest);
        self.margin = if is_refused { "# " } else { "" };
        if is_refused {
            self.remark(latest, "git does not write to this path, so its diff is a remark")?;
        }
        // This reads every byte, and so finds any that were not kept before a part of the diff is printed.
        let mut index = None;
        if matches!(content, Content::Binary) && self.with_binaries && !is_refused {
            index = compare::if_kept(binary::index_line(pair))?;
            if index.is_none() {
                content = Content::NotKept;
            }
        }
        if matches!(content, Content::NotKept) {
            self.remark(latest, crate::Error::NotKept)?;
        }

        let (a, b) = (names::quoted("a/", &earliest.path), names::quoted("b/", &latest.path));
        self.line(HEADING, format!("diff --git {a} {b}"))?;
        header.iter().chain(&index).try_for_each(|line| self.line(HEADING, line))?;
        let (a, b) = (pair.before().map_or("/dev/null", |_| &a), pair.after().map_or("/dev/null", |_| &b));
        match content {
            Content::Same => {}
            Content::Text { old, new } => {
                // A tab marks the end of a name that holds a space.
                let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
                self.line(HEADING, format!("--- {a}{}", end(a)))?;
                self.line(HEADING, format!("+++ {b}{}", end(b)))?;
                let diff = LineDiff::new(&old, &new);
                diff.hunks().try_for_each(|hunk| self.hunk(&diff, hunk))?;
            }
            Content::Binary if index.is_some() => binary::print(pair, self.screen)?,
            Content::Binary => self.line(PLAIN, format!("Binary files {a} and {b} differ"))?,
            Content::NotKept => self.line(PLAIN, format!("Files {a} and {b} differ"))?,
        }
        Ok(())
    }

    fn hunk(&mut self, diff: &LineDiff, Hunk { span, edits }: Hunk) -> io::Result<()> {
        // Lines count from 1, and an empty range is named by the line before it.
        let range = |lines: &Range<usize>| match lines.len() {
            0 => format!("{},0", lines.start),
            1 => format!("{}", lines.start + 1),
            len => format!("{},{len}", lines.start + 1),
        };
        self.line(undo_screen::POSITION, format!("@@ -{} +{} @@", range(&span.old), range(&span.new)))?;
        let mut shown = span.old.start;
        for edit in edits {
            self.text(PLAIN, b' ', &diff.old[shown..edit.old.start])?;
            self.text(undo_screen::REMOVED, b'-', &diff.old[edit.old.clone()])?;
            self.text(undo_screen::ADDED, b'+', &diff.new[edit.new.clone()])?;
            shown = edit.old.end;
        }
        self.text(PLAIN, b' ', &diff.old[shown..span.old.end])
    }

    fn text(&mut self, style: Style, mark: u8, lines: &[&[u8]]) -> io::Result<()> {
        for line in lines {
            let ended = line.strip_suffix(b"\n");
            self.line(style, [&[mark], ended.unwrap_or(line)].concat())?;
            if ended.is_none() {
                self.line(PLAIN, "\\ No newline at end of file")?;
            }
        }
        Ok(())
    }
}
