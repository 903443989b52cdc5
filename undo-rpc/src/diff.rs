//! `diff`: the changes of an open or held transaction, or of an entry, a page at a time.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use undo_fs::Page;
use undo_history::{Difference, Scope};

use crate::reply::{Change, Changes, Version};
use crate::request::Request;
use crate::{Bytes, Client, Error, ErrorKind, Result};

/// The client asks for so many changes at once. With their versions they take a few MiB as JSON.
const PAGE: usize = 1000;

/// Whose changes are wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Compared {
    /// Those of the connection's open transaction.
    Open,
    /// Those of the transaction that is held under this name.
    Held(String),
    /// Those of this entry of history.
    Entry(u64),
    /// Those of the entries from the first to the second, taken together.
    Entries(u64, u64),
}

/// How much a diff says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Detail {
    /// Each change's path and kind.
    #[default]
    Plain,
    /// Also the versions that it compares.
    Versions,
    /// The versions too, for every object that differs: see [`Scope::expands`].
    Expanded,
}

impl Detail {
    pub(crate) fn is_plain(&self) -> bool {
        *self == Detail::Plain
    }
}

/// The parameters of one page.
pub(crate) struct Query {
    pub(crate) detail: Detail,
    pub(crate) paths: Vec<Bytes>,
    pub(crate) after: Option<Bytes>,
    pub(crate) limit: usize,
}

impl Query {
    pub(crate) fn answer<E: Into<Error>>(
        &self,
        page: impl FnOnce(&Scope, Option<&Path>, usize) -> Result<Page<Difference>, E>,
    ) -> Result<Value> {
        let mut scope = Scope::default();
        (scope.expands, scope.paths) = (self.detail == Detail::Expanded, crate::history::to_paths(self.paths.clone()));
        if !scope.expands && !scope.paths.is_empty() {
            return Err(Error::new(ErrorKind::Invalid, "`paths` needs `\"detail\": \"expanded\"`"));
        }
        let page = page(&scope, self.after.clone().map(PathBuf::from).as_deref(), self.limit).map_err(Into::into)?;
        let version = |it: undo_history::Version| {
            Box::new(Version { path: (&*it.path).into(), stat: undo_fs::Metadata::from(it.facts).into() })
        };
        let change = |Difference { change, before, after, has_same_bytes, .. }| match self.detail {
            Detail::Plain => change.into(),
            _ => Change {
                before: before.map(version),
                after: after.map(version),
                same_bytes: has_same_bytes,
                ..change.into()
            },
        };
        Ok(json!(Changes { changes: page.items.into_iter().map(change).collect(), more: page.more }))
    }
}

impl Client {
    pub(crate) fn diff_page(
        &mut self,
        of: &Compared,
        detail: Detail,
        paths: &[Bytes],
        after: Option<Bytes>,
    ) -> Result<Changes> {
        let (gid, since, entry) = match of {
            Compared::Open => (None, None, None),
            Compared::Held(gid) => (Some(gid.clone()), None, None),
            Compared::Entry(id) => (None, None, Some(*id)),
            Compared::Entries(first, last) => (None, Some(*first), Some(*last)),
        };
        self.call(Request::Diff { entry, since, gid, after, limit: Some(PAGE), detail, paths: paths.into() })
    }

    /// All the changes, by path, fetched a page at a time. It ends after an error.
    ///
    /// With [`Detail::Expanded`], `paths` leaves out what lies neither beneath one of them nor on the way to one.
    pub fn changes(&mut self, of: Compared, detail: Detail, paths: Vec<Bytes>) -> impl Iterator<Item = Result<Change>> {
        let (mut page, mut after, mut more) = (Vec::new().into_iter(), None, true);
        std::iter::from_fn(move || {
            if page.as_slice().is_empty() && std::mem::take(&mut more) {
                match self.diff_page(&of, detail, &paths, after.take()) {
                    Ok(next) => {
                        (after, more) = (next.changes.last().map(|last| last.path.clone()), next.more);
                        page = next.changes.into_iter();
                    }
                    Err(error) => return Some(Err(error)),
                }
            }
            page.next().map(Ok)
        })
    }
}
