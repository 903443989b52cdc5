//! Which paths to show: those beneath the paths that were asked for, less those that a pattern excludes.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix_ignore::Search;
use gix_ignore::glob::pattern::Case;

use crate::version::Version;

/// Which paths to show. The default is all.
#[derive(Debug, Default)]
pub struct Selection {
    /// Empty if the whole tree is wanted.
    wanted: Vec<PathBuf>,
    excluded: Option<Search>,
}

impl Selection {
    /// What lies at or beneath the `wanted` paths, less what the `patterns` match. No paths, or the empty one, means the
    /// whole tree. The patterns are read as the lines of a `.gitignore` in the root.
    pub fn new(mut wanted: Vec<PathBuf>, patterns: &[String]) -> Selection {
        if wanted.contains(&PathBuf::new()) {
            wanted.clear();
        }
        let excluded = (!patterns.is_empty()).then(|| Search::from_overrides(patterns, Default::default()));
        Selection { wanted, excluded }
    }

    /// The paths that were asked for. None means the whole tree.
    pub fn paths(&self) -> &[PathBuf] {
        &self.wanted
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.excluded.is_none() && self.wanted.is_empty()
    }

    pub(crate) fn includes(&self, object: &Version) -> bool {
        let is_wanted = self.wanted.is_empty() || self.wanted.iter().any(|wanted| object.path.starts_with(wanted));
        is_wanted && !self.excludes(object)
    }

    /// The paths that were asked for at or beneath `dir`.
    pub(crate) fn wanted_beneath(&self, dir: &Path) -> impl Iterator<Item = &PathBuf> {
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
