//! Which paths to show: those beneath the paths that were asked for, less those that a pattern excludes.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gix_ignore::Search;
use gix_ignore::glob::pattern::Case;

use super::state::Version;
use crate::paths;

pub(super) struct Selection {
    /// Never empty: without a choice it holds the root.
    wanted: Vec<PathBuf>,
    excluded: Option<Search>,
}

impl Selection {
    /// The patterns are read as the lines of a `.gitignore` in the root.
    pub(super) fn new(root: &Path, given: &[PathBuf], patterns: &[String]) -> Result<Selection> {
        let mut wanted = given.iter().map(|path| paths::from_root(root, path)).collect::<Result<Vec<_>>>()?;
        if wanted.is_empty() {
            wanted.push(PathBuf::new());
        }
        let excluded = (!patterns.is_empty()).then(|| Search::from_overrides(patterns, Default::default()));
        Ok(Selection { wanted, excluded })
    }

    /// The paths that were asked for. None means all.
    pub(super) fn on_the_wire(&self) -> Vec<undo_rpc::Bytes> {
        let is_all = self.wanted.iter().any(|wanted| wanted == "");
        self.wanted.iter().filter(|_| !is_all).map(|path| (&**path).into()).collect()
    }

    pub(super) fn is_everything(&self) -> bool {
        self.excluded.is_none() && self.wanted.iter().any(|wanted| wanted == "")
    }

    pub(super) fn includes(&self, object: &Version) -> bool {
        self.wanted.iter().any(|wanted| object.path.starts_with(wanted)) && !self.excludes(object)
    }

    /// The paths that were asked for at or beneath `dir`.
    pub(super) fn wanted_beneath(&self, dir: &Path) -> impl Iterator<Item = &PathBuf> {
        self.wanted.iter().filter(move |wanted| wanted.starts_with(dir))
    }

    /// As in git, nothing beneath an excluded directory can be included again.
    fn excludes(&self, object: &Version) -> bool {
        let paths = object.path.ancestors().take_while(|path| *path != "");
        let is_dir = std::iter::once(object.is_dir()).chain(std::iter::repeat(true));
        let Some(excluded) = &self.excluded else { return false };
        paths.zip(is_dir).any(|(path, is_dir)| {
            let found = excluded.pattern_matching_relative_path(
                path.as_os_str().as_bytes().into(),
                Some(is_dir),
                Case::Sensitive,
            );
            found.is_some_and(|found| !found.pattern.is_negative())
        })
    }
}
