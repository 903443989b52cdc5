//! Two states, the changes between them, and the three forms that those are shown in.

use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use undo_screen::Screen;
use undo_state::{Change, ChangeKind, Metadata, State};

use crate::version::{AnyState, Version};
use crate::{Result, Selection, list, pair, patch, stat};

/// Two states of the tree. An object that is in both has the same `ino` in both, and no two objects share one.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub(crate) before: &'a dyn AnyState,
    pub(crate) after: &'a dyn AnyState,
}

/// One change, with the two versions that it compares. Each has its path from the root.
#[derive(Clone, Debug)]
pub struct Difference {
    /// The path, and what became of it.
    pub change: Change,
    /// The old version, if there is one.
    pub before: Option<(PathBuf, Metadata)>,
    /// The new version, if there is one. A removed path has one if its object has moved elsewhere.
    pub after: Option<(PathBuf, Metadata)>,
    /// Whether both have the same bytes, if that is known without reading them.
    pub same_bytes: Option<bool>,
}

impl Difference {
    /// The difference at a path that both states have.
    pub fn modified(comparison: &Comparison, path: &Path) -> Result<Difference> {
        let version = |state: &dyn AnyState| -> Result<_> {
            Ok(Some((path.into(), state.stat(path)?.ok_or(io::Error::from(Errno::NOENT))?)))
        };
        let change = Change::new(path.into(), ChangeKind::Modified);
        Ok(Difference {
            change,
            before: version(comparison.before)?,
            after: version(comparison.after)?,
            same_bytes: None,
        })
    }
}

/// Whom a list or a table is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A person: a line for each change.
    Text,
    /// A program: one JSON object.
    Json,
}

/// Each method takes the `differences` sorted by path, shows those in `selection`, and flushes the screen.
impl<'a> Comparison<'a> {
    /// Nothing is read yet.
    pub fn new(before: &'a impl State, after: &'a impl State) -> Comparison<'a> {
        Comparison { before, after }
    }

    /// Lists the changes. A directory that is removed or renamed may stand for all that it holds.
    pub fn list(
        &self,
        differences: impl IntoIterator<Item = Result<Difference>>,
        selection: &Selection,
        format: Format,
        screen: &mut Screen,
    ) -> Result<()> {
        list::print(self, differences.into_iter(), selection, format == Format::Json, screen)?;
        Ok(screen.flush()?)
    }

    /// Counts the lines that each file has gained and lost. It needs a difference for every object that differs, and
    /// returns whether it has shown any.
    pub fn stat(
        &self,
        differences: impl IntoIterator<Item = Result<Difference>>,
        selection: &Selection,
        format: Format,
        screen: &mut Screen,
    ) -> Result<bool> {
        let pairs = pair::pairs(self, differences.into_iter(), selection, |_, _| false);
        let has_rows = stat::print(pairs, format == Format::Json, screen)?;
        Ok(screen.flush().map(|()| has_rows)?)
    }

    /// Prints a patch in git's format. It needs a difference for every object that differs, and holds the bytes of
    /// binary files only `with_binaries`.
    pub fn patch(
        &self,
        differences: impl IntoIterator<Item = Result<Difference>>,
        selection: &Selection,
        with_binaries: bool,
        screen: &mut Screen,
    ) -> Result<()> {
        let pairs = pair::pairs(self, differences.into_iter(), selection, patch::must_be_split);
        patch::print(pairs, with_binaries, screen)?;
        Ok(screen.flush()?)
    }

    /// Takes the old and the new version out of `difference`.
    pub(crate) fn versions(&self, difference: &mut Difference) -> [Option<Version<'a>>; 2] {
        [(self.before, difference.before.take()), (self.after, difference.after.take())].map(|(state, version)| {
            let (path, stat) = version?;
            Some(Version { state, path: if path == Path::new(".") { PathBuf::new() } else { path }, stat })
        })
    }
}
