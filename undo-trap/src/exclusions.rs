//! The paths beneath the root whose changes pass through: those that `.undoignore` or the caller's patterns match.
//!
//! A move must not lead the transaction's work out of its sight, or a later removal there would destroy what a rollback
//! has to put back. So neither end of a logged move is excluded, nor a logged link, nor any directory above one. What
//! lies in a directory that the transaction has moved is excluded only if it also was under its first path.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use undo_ignore::Patterns;

use crate::moves::{self, rebased};

const FILE: &str = ".undoignore";

#[derive(Debug)]
pub struct Exclusions {
    patterns: Patterns,
    /// The path that each moved object has now, and the one that it had at first. A path that an object has left stays
    /// here if a pattern may match it.
    moved: BTreeMap<PathBuf, PathBuf>,
    /// A directory that no pattern matches, nor any above it. Calls come in runs in one directory.
    last_included: PathBuf,
}

impl Exclusions {
    /// Reads the root's file, once, and adds the `extra` lines.
    pub fn load(root: &Path, extra: &[String]) -> io::Result<Exclusions> {
        let text = match std::fs::read(root.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            text => text.map_err(|error| io::Error::new(error.kind(), format!("{FILE}: {error}")))?,
        };
        let invalid = |problem: String| io::Error::new(io::ErrorKind::InvalidInput, problem);
        let mut patterns = Patterns::default();
        let lines = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).split(|&byte| byte == b'\n');
        for (line, number) in lines.zip(1..) {
            let added = patterns.add(line.strip_suffix(b"\r").unwrap_or(line));
            added.map_err(|problem| invalid(format!("{FILE}, line {number}: {problem}")))?;
        }
        for line in extra {
            patterns.add(line.as_bytes()).map_err(invalid)?;
        }
        Ok(Exclusions { patterns, moved: BTreeMap::new(), last_included: PathBuf::new() })
    }

    pub fn lines(&self) -> Vec<Vec<u8>> {
        self.patterns.lines().into()
    }

    /// Whether changes at `path`, from the root, pass through.
    pub fn cover(&mut self, path: &Path, is_dir: bool) -> bool {
        self.matches_now_and_at_first(path, is_dir) && !self.leads_to_a_move(path)
    }

    /// Whether changes in the directory `path` pass through, although one to the directory itself may not.
    pub fn cover_contents(&mut self, path: &Path) -> bool {
        self.matches_now_and_at_first(path, true)
    }

    fn matches_now_and_at_first(&mut self, path: &Path, is_dir: bool) -> bool {
        self.matches(path, is_dir) && self.matches(&self.first_path(path), is_dir)
    }

    fn leads_to_a_move(&self, path: &Path) -> bool {
        let mut after = self.moved.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        after.next().is_some_and(|(moved, _)| moved.starts_with(path))
    }

    /// As in git, nothing beneath an excluded directory can be included again.
    fn matches(&mut self, path: &Path, is_dir: bool) -> bool {
        let Some(parent) = path.parent().filter(|_| !self.patterns.is_empty() && path != Path::new(".")) else {
            return false;
        };
        let mut unknown = parent.ancestors().take_while(|dir| !self.last_included.starts_with(dir));
        if unknown.any(|dir| self.patterns.exclude(dir, true)) {
            return true;
        }
        self.last_included = parent.into();
        self.patterns.exclude(path, is_dir)
    }

    fn first_path(&self, path: &Path) -> PathBuf {
        let mapped = path.ancestors().find_map(|moved| Some(rebased(path, moved, self.moved.get(moved)?)));
        mapped.unwrap_or_else(|| path.into())
    }

    /// Notes a logged link. An excluded `from` stays excluded, since a snapshot by hard links must not draw live data
    /// into the transaction.
    pub fn note_link(&mut self, from: &Path, to: &Path) {
        if !self.patterns.is_empty() {
            self.moved.insert(to.into(), self.first_path(from));
        }
    }

    /// The transaction has moved an object from each first path to the second, all at once.
    pub fn note_moves(&mut self, moves: &[(&Path, &Path)]) {
        if self.patterns.is_empty() {
            return;
        }
        // Undo needs the old name and its directory. After a rename of one link onto another, it still holds the object.
        let mut ends = Vec::new();
        for &(from, _) in moves {
            if self.moved.contains_key(from) || self.matches(from, true) {
                ends.push((from.to_owned(), self.first_path(from)));
            }
        }
        let arrivals: Vec<_> = moves.iter().map(|&(from, to)| (to.to_owned(), self.first_path(from))).collect();
        moves::follow(&mut self.moved, moves);
        self.moved.extend(ends.into_iter().chain(arrivals));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exclusions(lines: &[&str]) -> Exclusions {
        Exclusions::load(Path::new("/no/such/root"), &lines.iter().map(|&line| line.into()).collect::<Vec<_>>())
            .unwrap()
    }

    #[test]
    fn patterns_are_read_as_git_reads_them() {
        let mut it = exclusions(&["log/", "*.tmp", "!keep.tmp", "!log/back", "/top"]);
        let files = ["log", "a/log/x", "a/b.tmp", "a/keep.tmp", "log/back", "top", "a/top", "."];
        assert_eq!(
            files.map(|path| it.cover(path.as_ref(), false)),
            [false, true, true, false, true, true, false, false]
        );
        assert!(it.cover("log".as_ref(), true));
        assert!(!exclusions(&["*"]).cover(".".as_ref(), true));
    }

    #[test]
    fn braces_and_unfinished_patterns_mean_what_they_do_in_git() {
        let mut it = exclusions(&["{arch}", "*.{a,b}", "x{y", "[", "z\\", "$v"]);
        let files = ["{arch}", "arch", "f.a", "f.{a,b}", "x{y", "z", "$v", "v"];
        assert_eq!(
            files.map(|path| it.cover(path.as_ref(), false)),
            [true, false, false, true, true, false, true, false]
        );
    }

    #[test]
    fn no_chain_of_moves_hides_what_was_included() {
        let mut it = exclusions(&["/a/data/", "*.log"]);
        for (from, to) in [("f", "b/f.log"), ("b", "c"), ("c", "a")] {
            it.note_moves(&[(from.as_ref(), to.as_ref())]);
        }
        assert_eq!(["a/data/x", "a/f.log", "a/g.log"].map(|path| it.cover(path.as_ref(), false)), [false, false, true]);
    }
}
