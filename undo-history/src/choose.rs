//! Which entries an undo or a redo takes back.

use std::path::{Path, PathBuf};

use undo_entry::{Counts, When};
use undo_fs::FileType;
use undo_fs::archive::Hashing;

use crate::content::have_same_content;
use crate::draft::if_reachable;
use crate::ledger::{Ledger, Row};
use crate::loaded::Library;
use crate::tag::Role;
use crate::take_back::changes_any;
use crate::{Error, History, Kind, Request, Result, Target, git};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Undo,
    Redo,
}

impl Direction {
    /// Whether taking back this entry goes in this direction, for a request that names none.
    fn fits(self, row: &Row) -> bool {
        match self {
            Direction::Undo => row.kind() == Kind::Committed || row.tag.role == Role::RedoAsWork,
            Direction::Redo => matches!(row.kind(), Kind::Undo | Kind::RolledBack),
        }
    }
}

pub(crate) fn nothing<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::NothingToDo(reason.into()))
}

/// The entry to take back, for a request that names entry `id`.
fn named(ledger: &Ledger, id: u64, direction: Direction) -> Result<u64> {
    let row = ledger.row(id)?;
    let is_forward = matches!(row.kind(), Kind::Committed | Kind::Redo);
    if is_forward == (direction == Direction::Undo) || row.kind() == Kind::Undo && !row.is_undone() {
        let verb = if direction == Direction::Undo { "undone" } else { "redone" };
        return if row.is_undone() { nothing(format!("entry @{id} is already {verb}")) } else { Ok(id) };
    }
    let took_it_back = |later: &Row| later.tag.effects.iter().any(|effect| effect.entry == id && effect.is_undone);
    match ledger.rows().find(|(_, later)| !later.is_undone() && took_it_back(later)) {
        Some((later, _)) if !row.undone.is_empty() => Ok(later),
        _ if is_forward && !row.undone.is_empty() => {
            nothing(format!("the undo of entry @{id} is no longer in history"))
        }
        _ if is_forward => nothing(format!("entry @{id} is in effect, so there is nothing to redo")),
        _ => nothing(format!("the changes of entry @{id} are not in effect; `redo` brings them back")),
    }
}

/// Entry `id`, and the other parts of its work that are in effect, newest first. A recorder splits an entry where it must,
/// which may be in the middle of a command: the state in between can have a lock file in it, or half a checkout.
fn with_its_parts(ledger: &Ledger, id: u64) -> Result<Vec<u64>> {
    let origin = &ledger.row(id)?.tag.origin;
    let is_part = |(other, row): &(u64, &Row)| *other == id || !row.is_undone() && row.tag.origin.is_same_work(origin);
    Ok(ledger.rows().filter(is_part).map(|(id, _)| id).collect())
}

/// Whether `paths` are files that the first of `parts` found otherwise than the earlier ones had left them. Those versions are
/// another program's, and going on to the earlier parts would only conflict with them.
fn has_found_others_work(library: &Library, parts: &[u64], paths: &[PathBuf]) -> Result<bool> {
    let Some((part, earlier @ [_, ..])) = parts.split_first() else { return Ok(false) };
    let object = |id: u64, when, path: &Path| {
        let entry = library.entry(id)?;
        entry.find(when, path)?.map(|item| Ok::<_, Error>(entry.item(item)?.object)).transpose()
    };
    for path in paths {
        let Some(found) = object(*part, When::Before, path)?.filter(|it| it.after.kind != FileType::Dir) else {
            return Ok(false);
        };
        let left = earlier.iter().find_map(|&id| object(id, When::After, path).transpose()).transpose()?;
        if left.is_some_and(|it| {
            have_same_content(&it.after, found.before()) && it.after.has_attributes_of(found.before())
        }) {
            return Ok(false);
        }
    }
    Ok(!paths.is_empty())
}

impl History {
    /// The entries to take back, newest first. For [`Target::Newest`], the `passed` ones do not count.
    pub(crate) fn choose(
        &self,
        library: &Library,
        ledger: &Ledger,
        direction: Direction,
        request: &Request,
        passed: &[u64],
    ) -> Result<Vec<u64>> {
        match request.target {
            Target::Entry(id) => {
                let id = named(ledger, id, direction)?;
                let mut parts = with_its_parts(ledger, id)?;
                let at = parts.iter().position(|&part| part == id).unwrap_or(0);
                if has_found_others_work(library, &parts[at..], &request.paths)? {
                    parts.truncate(at + 1);
                }
                Ok(parts)
            }
            Target::Since(id) if direction == Direction::Undo => {
                let id = with_its_parts(ledger, id)?.pop().unwrap_or(id);
                let first = (ledger.row(id)?.kind() != Kind::RolledBack).then_some(id);
                match ledger.forgotten.range(id..).next() {
                    Some((&gap, _)) if !request.force => Err(Error::Gap(gap)),
                    _ => Ok(ledger.later(id).into_iter().rev().chain(first).collect()),
                }
            }
            Target::Since(_) => Err(undo_fs::Error::Invalid("only an undo can go since an entry").into()),
            Target::Newest => with_its_parts(ledger, self.newest(library, ledger, direction, request, passed)?),
        }
    }

    /// The newest entry that fits `direction`, and that changed the request's paths or else began in its work tree.
    fn newest(
        &self,
        library: &Library,
        ledger: &Ledger,
        direction: Direction,
        request: &Request,
        passed: &[u64],
    ) -> Result<u64> {
        let (paths, root) = (&request.paths, self.store.root());
        let own =
            request.cwd.as_deref().filter(|_| paths.is_empty()).map_or(Ok(None), |cwd| self.work_tree(Some(cwd)))?;
        // The newest entry that began in no work tree at all, and the newest that began in another work tree.
        let (mut unowned, mut anothers) = (None, None);
        for &id in ledger.entries.keys().rev() {
            let row = ledger.row(id)?;
            // Nobody means `git status` by "the last change".
            let is_trifle = || Ok::<_, Error>(direction == Direction::Undo && self.is_mere_refresh(library, id, row)?);
            if !direction.fits(row) || row.is_undone() || passed.contains(&id) || paths.is_empty() && is_trifle()? {
                continue;
            } else if own.is_none() && (paths.is_empty() || changes_any(&*library.entry(id)?, &row.remaining(), paths)?)
            {
                return Ok(id);
            } else if own.is_some() {
                match self.work_tree(row.tag.origin.cwd(root).as_deref())? {
                    tree if tree == own => return Ok(id),
                    None => unowned = unowned.or(Some(id)),
                    Some(tree) => anothers = anothers.or(Some((id, tree))),
                }
            }
        }
        let verb = if direction == Direction::Undo { "undo" } else { "redo" };
        unowned.map_or_else(
            || match anothers {
                Some((id, tree)) => nothing(format!(
                    "there is nothing to {verb} in this work tree; entry @{id} began in {tree:?}, and `{verb} @{id}` takes that"
                )),
                None => nothing(format!("there is nothing to {verb}{}", if paths.is_empty() { "" } else { " at those paths" })),
            },
            Ok,
        )
    }

    /// Whether entry `id` has done nothing but refresh a git index. That is not known of a damaged one.
    fn is_mere_refresh(&self, library: &Library, id: u64, row: &Row) -> Result<bool> {
        if row.summary.counts != (Counts { modified: 1, ..Counts::default() }) {
            return Ok(false);
        }
        match library.entry(id).and_then(|entry| git::has_refreshed_an_index(&self.store.archive().inspector(), &entry))
        {
            Err(Error::Damaged { .. }) => Ok(false),
            verdict => verdict,
        }
    }

    /// The git work tree that a working directory lies in, if its top is the root or beneath. A directory that is
    /// unknown, or outside the root, counts as the root.
    fn work_tree(&self, cwd: Option<&Path>) -> Result<Option<PathBuf>> {
        let (root, disk) = (self.store.root(), self.store.archive().inspector());
        for dir in cwd.and_then(|cwd| cwd.strip_prefix(root).ok()).unwrap_or(Path::new("")).ancestors() {
            let found = disk.glance(&dir.join(".git"), Hashing::Skip);
            let found = found
                .or_else(|error| if error.kind() == undo_fs::ErrorKind::OutsideRoot { Ok(None) } else { Err(error) });
            if if_reachable(found)?.is_some() {
                return Ok(Some(root.join(dir).components().collect()));
            }
        }
        Ok(None)
    }
}
