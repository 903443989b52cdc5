//! Keeping git repositories whole.
//!
//! Later work in a repository may point to any object that an entry added, and nothing short of a walk through all of
//! history could tell. So an undo removes objects only from a repository that is just as the entry left it, and is
//! taken back whole. Otherwise they stay, unreferenced at worst, until git collects them.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use undo_entry::{Item, When};
use undo_fs::FileType;

use super::{Step, Workbench};
use crate::content::Content;
use crate::draft::NodeId;
use crate::flags::Flags;
use crate::git::{self, Head, Restored};
use crate::{Error, Problem, Result};

/// The names in a git directory that hold the objects, or say which of them are missing on purpose.
const OBJECT_STORE: [&[u8]; 2] = [b"objects", b"shallow"];
/// The paths in a git directory that point to objects, or list them. All that lies beneath them counts too.
const POINTERS: [&str; 12] = [
    "index",
    "packed-refs",
    "shallow",
    "refs",
    "logs",
    "reftable",
    "worktrees",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
    "objects/info",
    "objects/pack",
];

/// A git directory that stays through the step.
pub(super) struct Repository {
    item: u32,
    node: NodeId,
    /// The changed items that are in effect: those of [`OBJECT_STORE`], and the rest.
    objects: Flags,
    others: Flags,
}

impl Step<'_, '_> {
    /// Takes the objects of each repository that has changed since out of the step. Returns all the repositories.
    pub(super) fn guard_repositories(&mut self) -> Result<Vec<Repository>> {
        let repositories = self.find_repositories()?;
        for repository in
            repositories.iter().filter(|it| it.objects.iter().any(|item| self.selected.has(item))).collect::<Vec<_>>()
        {
            if self.is_as_left(repository)? {
                continue;
            }
            for number in repository.objects.iter() {
                let item = self.entry.item(number)?;
                if item.after.is_some() || self.is_name_taken(&item)? {
                    self.selected.remove(number);
                }
            }
        }
        Ok(repositories)
    }

    fn find_repositories(&mut self) -> Result<Vec<Repository>> {
        // Only a directory that holds a selected item is looked at, so that no other is locked.
        let (mut above, mut repositories) = (Flags::default(), Vec::new());
        self.for_each_selected(|step, _, item| {
            let mut dirs: Vec<u32> = item.before.iter().chain(&item.after).map(|spot| spot.parent).collect();
            while let Some(dir) = dirs.pop() {
                if above.insert(dir) {
                    let dir = step.entry.item(dir)?;
                    dirs.extend(dir.before.iter().chain(&dir.after).map(|spot| spot.parent));
                }
            }
            Ok(())
        })?;
        for item in above.iter() {
            let is_going = self.selected.has(item) && self.entry.item(item)?.before.is_none();
            let Some(node) = (!is_going).then(|| self.find(item)).transpose()?.flatten() else { continue };
            let has = |name: &[u8]| self.bench.draft.peek(&self.bench.disk, node, name).map(|found| found.is_some());
            if has(b"HEAD")? && has(b"objects")? {
                repositories.push(self.sort_items(item, node)?);
            }
        }
        Ok(repositories)
    }

    fn sort_items(&self, item: u32, node: NodeId) -> Result<Repository> {
        let mut repository = Repository { item, node, objects: Flags::default(), others: Flags::default() };
        for when in [When::Before, When::After] {
            for child in self.entry.manifest.children(item, when) {
                let (name, top) = self.entry.blame(child)?;
                let items =
                    if OBJECT_STORE.contains(&&name[..]) { &mut repository.objects } else { &mut repository.others };
                for row in self.entry.top_down(top, when) {
                    let (number, item) = row?;
                    if item.is_changed() && !self.undone.contains(&number) {
                        items.insert(number);
                    }
                }
            }
        }
        Ok(repository)
    }

    /// Whether something is at the name that a removed item had.
    fn is_name_taken(&mut self, item: &Item) -> Result<bool> {
        let Some(spot) = &item.before else { return Ok(false) };
        let Some(dir) = self.find(spot.parent)? else { return Ok(false) };
        Ok(self.bench.draft.peek(&self.bench.disk, dir, &spot.name)?.is_some())
    }

    /// Whether the step takes back all that the entry did to the repository, and nothing has been done to it since.
    fn is_as_left(&mut self, repository: &Repository) -> Result<bool> {
        let mut new_dirs = Vec::new();
        for number in repository.others.iter().chain(repository.objects.iter()) {
            let item = self.entry.item(number)?;
            let is_refilled = |step: &mut Self| match (&item.before, &item.after) {
                (Some(was), None) if step.entry.child(was.parent, When::After, &was.name)?.is_none() => {
                    step.is_name_taken(&item)
                }
                _ => Ok(false),
            };
            if !self.selected.has(number) || self.examine(number, &item)?.is_some() || is_refilled(self)? {
                return Ok(false);
            }
            new_dirs.extend(self.node(number).filter(|_| item.is_dir() && item.before.is_none()));
        }
        let (claimed, bench) = (self.claimed(), &mut *self.bench);
        for dir in new_dirs {
            let mut children = bench.draft.list(&mut bench.disk, dir)?;
            while let Some((_, child)) = bench.draft.next_child(&mut children)? {
                if !claimed.has(child) {
                    return Ok(false);
                }
            }
        }
        Ok(!self.has_later_pointers(repository.node, &claimed)?)
    }

    /// Whether any ref, HEAD, reflog, index or pack that is none of the entry's items is later work.
    fn has_later_pointers(&mut self, repository: NodeId, claimed: &Flags) -> Result<bool> {
        let (draft, disk, mut pending) = (&mut self.bench.draft, &mut self.bench.disk, Vec::new());
        for path in POINTERS {
            pending.extend(draft.descend(disk, repository, Path::new(path))?);
        }
        let mut children = draft.list(disk, repository)?;
        while let Some((name, child)) = draft.next_child(&mut children)? {
            pending.extend(name.ends_with(b"HEAD").then_some(child));
        }
        while let Some(node) = pending.pop() {
            if self.bench.draft.node(node)?.is_dir() {
                let mut children = self.bench.draft.list(&mut self.bench.disk, node)?;
                while let Some((_, child)) = self.bench.draft.next_child(&mut children)? {
                    pending.push(child);
                }
            } else if !claimed.has(node) && self.is_later_work(node)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether `node` is a git index that differs from the one which the entry left only in its cache of file times.
    pub(super) fn stages_the_same(&self, node: NodeId, item: &Item) -> Result<bool> {
        let (draft, disk) = (&self.bench.draft, &self.bench.disk);
        let is_index =
            item.after.as_ref().is_some_and(|spot| spot.name == b"index") && draft.node(node)?.kind == FileType::File;
        let Some(left) = is_index.then(|| Content::inline(&self.entry, &item.object.after)).transpose()?.flatten()
        else {
            return Ok(false);
        };
        git::stage_the_same(disk, &left, &draft.content(draft.node(node)?.object)?)
    }

    /// The HEADs of `repositories` that name a branch which does not exist.
    pub(super) fn unborn_heads(&mut self, repositories: &[Repository]) -> Result<Vec<Head>> {
        let (Workbench { draft, disk, .. }, mut heads) = (&mut *self.bench, Vec::new());
        for repository in repositories {
            heads.extend(git::unborn_heads(draft, disk, repository.node)?);
        }
        Ok(heads)
    }

    /// Notes each HEAD that the step has left on a branch which does not exist, though the entry did not find it so. git would
    /// show no commits there. `before` has the unborn HEADs of before the step.
    pub(super) fn check_heads(&mut self, repositories: &[Repository], before: &[Head]) -> Result<()> {
        let after = self.unborn_heads(repositories)?;
        // A further step can mend what an earlier one has left.
        self.bench.stranded_heads.retain(|(head, _)| after.contains(head) || !before.contains(head));
        for head in after.into_iter().filter(|head| !before.contains(head)) {
            let (top, file) = (self.bench.draft.path(head.repository)?, self.bench.draft.path(head.file)?);
            let is_taken_back = |path: &Path, when| {
                let item = self.entry.find(when, path.strip_prefix(".").unwrap_or(path))?;
                Ok::<_, Error>(item.is_some_and(|item| self.selected.has(item)))
            };
            let branch = top.join(&head.branch);
            let conflict = if !is_taken_back(&file, When::Before)? {
                self.is_later_work(head.file)?.then_some((file, Problem::Changed))
            } else if is_taken_back(&branch, When::After)? {
                None
            } else {
                let Workbench { draft, disk, .. } = &mut *self.bench;
                git::may_have_lost_branch(draft, disk, &head, self.entry.time)?.then_some((branch, Problem::Missing))
            };
            self.bench.stranded_heads.extend(conflict.map(|conflict| (head, conflict)));
        }
        Ok(())
    }

    /// Notes the files that now point to objects again, for [`git::check`].
    pub(super) fn note_restored_in(&mut self, repositories: &[Repository]) -> Result<()> {
        for repository in repositories {
            let Some(top) = self.entry.path(repository.item, When::Before)? else { continue };
            for number in repository.others.iter().filter(|&number| self.selected.has(number)) {
                let path = self.entry.path(number, When::Before)?;
                let within = path.as_ref().and_then(|path| path.strip_prefix(&top).ok());
                if let Some(node) = self.node(number)
                    && within.is_some_and(|path| git::points_to_objects(path.as_os_str().as_bytes()))
                {
                    self.bench.restored_in_git.push(Restored {
                        entry: self.entry.id,
                        repository: repository.node,
                        node,
                    });
                }
            }
        }
        Ok(())
    }
}
