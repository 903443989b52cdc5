//! The purge: clearing an ended transaction's stash.
//!
//! | the stash holds | after a commit it is | after a revert it is |
//! |---|---|---|
//! | what the transaction removed or replaced | deleted | back in the tree |
//! | a file that the transaction made | deleted | [discarded](super::discards), or rescued if it was edited |
//! | a further link to an older file | deleted | deleted if the file is at a logged name, and else kept |
//! | anything else | rescued | rescued |
//!
//! A directory goes only by `rmdir`, so an entry that arrives at the last moment is met too.

use std::path::PathBuf;

use foldhash::HashMap;
use rustix::io::Errno;
use undo_disk::{Id, Obj, RenameFlag, path_of};
use undo_format::image::Finding;
use undo_format::key::Role;
use undo_state::FileType;
use undo_table::Table;
use undo_txn::Phase;

use super::Edits;
use super::discards::Life;
use super::links::is_at_a_logged_name;
use crate::error::unless;
use crate::namespace::dirty::Dirty;
use crate::namespace::files::Files;
use crate::namespace::stash::{Bin, PAPERS};
use crate::namespace::tree::Tree;
use crate::undo::Discards;
use crate::{Error, Result};

/// A directory that lies deeper than this is moved to the top first, which bounds both the stack and the descriptors.
const MAX_DEPTH: usize = 32;
/// The directory on a shelf that takes the too deep parts of trees that were removed whole.
const DEEP: &[u8] = b"deep";

/// Each path on a shelf that stays, and whether all beneath it stays too.
pub(crate) type KeptPaths = Table<Vec<u8>, bool>;

/// What may be deleted of a directory's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    /// The directory is a shelf or a bin, so each entry was stashed by itself.
    Stashed,
    /// Only what the transaction made.
    OnlyMade,
    All,
}

/// What becomes of an object in the stash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Delete,
    Discard(Life),
    Rescue,
}

struct Purge<'a> {
    tree: &'a Tree<'a>,
    shelf: Bin,
    is_undone: bool,
    max_depth: usize,
    /// Whether the shelf may hold something that has not been looked at.
    has_hoisted: bool,
    /// The file that was last found at a logged name. A file's links lie side by side, so one search serves them all.
    has_a_name: Option<Id>,
    dirty: &'a mut Dirty,
    go_on: &'a dyn Fn() -> bool,
}

/// Deletes the single and the shelf of the transaction whose view `tree` has. Returns whether it finished.
pub fn purge(tree: &Tree, dirty: &mut Dirty, go_on: &dyn Fn() -> bool) -> Result<bool> {
    let (stash, xid) = (&tree.files.stash, tree.view.xid());
    tree.files.touch(dirty, [&stash.top]);
    match stash.single(xid)? {
        Some(single) if single.is_dir() => tree.files.shelve_single(xid, dirty)?,
        Some(single) => {
            let mut purge = Purge::new(tree, Bin(stash.top.clone()), dirty, go_on);
            purge
                .entry(&stash.top, &single.trail.name, Rule::Stashed, 1)
                .map_err(|error| error.at(single.trail.path()))?;
        }
        None => {}
    }
    let Some(shelf) = stash.take_shelf(xid)? else { return Ok(true) };
    let mut purge = Purge::new(tree, shelf.clone(), dirty, go_on);
    let purged = purge.directory(&stash.top, &shelf.0, Rule::Stashed, 0);
    stash.forget_shelves();
    purged.map_err(|error| error.at(shelf.0.trail.path()))
}

/// Deletes all that is on `shelf` but the paths in `kept` and its papers. Returns whether it finished.
pub fn purge_around(
    tree: &Tree,
    shelf: &Obj,
    kept: &KeptPaths,
    dirty: &mut Dirty,
    go_on: &dyn Fn() -> bool,
) -> Result<bool> {
    let mut purge = Purge::new(tree, Bin(shelf.clone()), dirty, go_on);
    // Deep parts of what is deleted are moved to the shelf on the way, and are met in the next round.
    while std::mem::replace(&mut purge.has_hoisted, false) {
        if !purge.around(shelf, b"", kept)? {
            return Ok(false);
        }
    }
    if purge.is_undone {
        purge.rescue_from_entry(kept)?;
    }
    Ok(true)
}

/// How deep a purge descends. Each level keeps two descriptors open, and it takes three levels to reach the entries of
/// a directory in a bin.
pub fn max_depth(files: &Files) -> usize {
    (files.disk.handle_budget() / 4).clamp(3, MAX_DEPTH)
}

pub fn open_up(dir: &Obj) -> Result<()> {
    if dir.stat.mode & 0o700 != 0o700 {
        // Another user's directory refuses the chmod, but its mode may still let this user empty it.
        unless(Errno::PERM, dir.node.chmod(dir.stat.mode | 0o700))?;
    }
    Ok(())
}

/// Whether `dir` holds only files that the store has written for history.
fn is_in_papers(dir: &Obj) -> bool {
    dir.trail.ancestry().any(|step| *step.name == *PAPERS.as_bytes())
}

/// Whether `error` comes from a mount, or from something that this user may not delete.
pub fn is_undeletable(error: &Error) -> bool {
    [Errno::XDEV, Errno::BUSY, Errno::PERM, Errno::ACCESS].into_iter().any(|errno| error.is(errno))
}

impl<'a> Purge<'a> {
    fn new(tree: &'a Tree<'a>, shelf: Bin, dirty: &'a mut Dirty, go_on: &'a dyn Fn() -> bool) -> Purge<'a> {
        let phase = tree.view.transaction(tree.view.xid()).map_or(Phase::Reverted, |txn| txn.phase);
        assert!(matches!(phase, Phase::Committed | Phase::Reverted), "undo may yet need a shelf that is {phase:?}");
        let is_undone = phase == Phase::Reverted;
        Purge {
            tree,
            shelf,
            is_undone,
            max_depth: max_depth(tree.files),
            has_hoisted: true,
            has_a_name: None,
            dirty,
            go_on,
        }
    }

    /// Purges `bin` but for the paths in `kept`. `prefix` is the path of `bin` on the shelf. Like the other methods
    /// that delete, it returns whether it finished.
    fn around(&mut self, bin: &Obj, prefix: &[u8], kept: &KeptPaths) -> Result<bool> {
        self.tree.files.touch(self.dirty, [bin]);
        let depth = 1 + usize::from(!prefix.is_empty());
        bin.all_names::<Error>(|name| {
            let path = [prefix, name].concat();
            let is_inner_bin = prefix.is_empty() && name.iter().all(u8::is_ascii_digit);
            let is_finished = match kept.get(&path)? {
                _ if path == PAPERS.as_bytes() => true,
                Some(true) => true,
                // The directory stays, but its entries were stashed one by one. Any that it holds now and that the
                // transaction did not make are another program's.
                Some(false) => match bin.lookup(name)? {
                    Some(dir) if dir.is_dir() => open_up(&dir).and_then(|()| {
                        dir.all_names::<Error>(|name| self.entry(&dir, name, Rule::OnlyMade, depth + 1))
                    })?,
                    _ => true,
                },
                None if is_inner_bin => {
                    let Some(inner) = bin.lookup(name)? else { return Ok(true) };
                    let is_finished = self.around(&inner, &[name, b"/"].concat(), kept)?;
                    unless(Errno::NOTEMPTY, bin.node.remove_dir(name))?;
                    is_finished
                }
                None => self.entry(bin, name, Rule::Stashed, depth)? && (self.go_on)(),
            };
            Ok(is_finished)
        })
    }

    /// Rescues, by a link, the other programs' files among `kept`. They would otherwise be lost when the entry of
    /// history expires.
    fn rescue_from_entry(&mut self, kept: &KeptPaths) -> Result<()> {
        let (log, files, mut links) = (&self.tree.log, self.tree.files, HashMap::<Id, u64>::default());
        for row in kept.scan(&()) {
            let (path, _) = row?;
            let found = if path.starts_with(PAPERS.as_bytes()) { None } else { self.shelf.0.lookup_path(&path)? };
            let Some(file) = found.filter(|file| !file.is_dir()) else { continue };
            if self.finding(&file)?.is_some_and(|finding| finding != Finding::Edited) {
                continue;
            }
            // A file that the transaction has only linked keeps a name elsewhere.
            let met = links.entry(file.id()).and_modify(|met| *met += 1).or_insert(1);
            let has_no_name_elsewhere = *met >= file.stat.nlink;
            // A file that the transaction has made gets this far only if another program has edited it.
            let is_edited = || log.has_made(file.id());
            let mut decide_to_rescue_link = || self.fate_of_link(&file).map(|fate| fate == Fate::Rescue);
            if has_no_name_elsewhere || is_edited()? || decide_to_rescue_link()? {
                let dir = files.rescue_dir(self.tree.view.xid(), self.dirty)?;
                files.rescue_link(&dir, &file, &log.logged_path(file.id())?)?;
            }
        }
        Ok(())
    }

    fn directory(&mut self, parent: &Obj, dir: &Obj, rule: Rule, depth: usize) -> Result<bool> {
        open_up(dir)?;
        if depth > self.max_depth {
            self.has_hoisted = true;
            let top = if rule == Rule::All { Bin(self.shelf.0.own_dir(DEEP)?) } else { self.shelf.clone() };
            let hoist =
                |name: &[u8]| Ok(parent.node.rename(&dir.trail.name, &*top.0.node, name, RenameFlag::NoReplace)?);
            return top.add(dir.id(), hoist).map(|_| true);
        }
        let mut may_hold_more = true;
        loop {
            match parent.node.remove_dir(&dir.trail.name) {
                Err(error) if may_hold_more && Errno::from_io_error(&error) == Some(Errno::NOTEMPTY) => {}
                removed => return unless(Errno::NOENT, removed).map(|_| true),
            }
            may_hold_more = false;
            let finished = dir.all_names::<Error>(|name| {
                may_hold_more = true;
                Ok(self.entry(dir, name, rule, depth + 1)? && (self.go_on)())
            })?;
            if !finished {
                return Ok(false);
            }
        }
    }

    fn entry(&mut self, dir: &Obj, name: &[u8], rule: Rule, depth: usize) -> Result<bool> {
        assert!(
            dir.trail.ancestry().any(|step| step.id == self.tree.files.stash.top.id()),
            "a purge stays in the stash"
        );
        assert!(rule != Rule::All || !self.is_undone || is_in_papers(dir), "a rollback looks at all that it deletes");
        let is_removed_by_commit = rule == Rule::Stashed && !self.is_undone;
        let needs_no_look = rule == Rule::All || is_removed_by_commit;
        let unlink_unless_dir = || unless(Errno::ISDIR, unless(Errno::NOENT, dir.node.unlink(name)));
        if needs_no_look && unlink_unless_dir()?.is_some() {
            return Ok(true);
        }
        let Some(obj) = dir.lookup(name)? else { return Ok(true) };
        let is_papers = depth == 1 && name == PAPERS.as_bytes();
        let is_bin = || obj.is_dir() && self.tree.files.stash.is_bin(&obj);
        match rule {
            Rule::All => self.directory(dir, &obj, Rule::All, depth),
            Rule::OnlyMade => {
                let fate = self.fate_of_made(&obj)?.map_or_else(|| self.fate_of_unknown(dir, &obj), Ok)?;
                self.carry_out(fate, dir, &obj, depth)
            }
            Rule::Stashed if is_papers => self.directory(dir, &obj, Rule::All, depth),
            Rule::Stashed if is_bin() => self.directory(dir, &obj, rule, depth),
            Rule::Stashed => match self.stashed(dir, &obj, depth) {
                Err(error) if is_undeletable(&error) => self.rescue(
                    dir,
                    &obj,
                    self.tree.log.logged_path(obj.id())?,
                    &format!("what cannot be deleted ({error})"),
                ),
                finished => finished,
            },
        }
    }

    fn stashed(&mut self, bin: &Obj, obj: &Obj, depth: usize) -> Result<bool> {
        let (tree, id) = (self.tree, obj.id());
        if !self.is_undone {
            let has = |role| tree.log.has_role(id, tree.view.xid(), role);
            // A directory that was empty when it was stashed can gain entries from a program that is still in it.
            let has_been_empty = has(Role::Emptied)? || tree.log.has_made(id)?;
            let was_empty = has_been_empty && !tree.log.has_taken_whole(id)?;
            return self.directory(bin, obj, if was_empty { Rule::OnlyMade } else { Rule::All }, depth);
        }
        let fate = self.fate_of_made(obj)?.map_or_else(|| self.fate_of_link(obj), Ok)?;
        self.carry_out(fate, bin, obj, depth)
    }

    /// `None` if the transaction has not made `obj`.
    fn finding(&self, obj: &Obj) -> Result<Option<Finding>> {
        let examine = || if self.is_undone { Edits { tree: self.tree }.examine_made(obj) } else { Ok(Finding::Own) };
        self.tree.log.has_made(obj.id())?.then(examine).transpose()
    }

    /// `None` if the transaction has not made `obj`.
    fn fate_of_made(&self, obj: &Obj) -> Result<Option<Fate>> {
        let holds_anything = matches!(obj.stat.kind, FileType::File | FileType::Symlink);
        let is_worth_keeping = self.is_undone && holds_anything;
        let is_still_written = self.is_undone && self.is_still_written(obj)?;
        Ok(self.finding(obj)?.map(|finding| match finding {
            Finding::Edited => Fate::Rescue,
            _ if !is_worth_keeping => Fate::Delete,
            _ if is_still_written => Fate::Discard(Life::Day),
            finding => Fate::Discard(Life::of(finding)),
        }))
    }

    /// The fate of an object in `dir` of which the log knows nothing. It is another program's, unless a command was
    /// stopped between making it and logging that.
    fn fate_of_unknown(&self, dir: &Obj, obj: &Obj) -> Result<Fate> {
        let tree = self.tree;
        let is_announced =
            self.is_undone && tree.log.has_announced_all_in(dir.id())? && (Edits { tree }).is_born_in_time(obj)?;
        let is_empty = is_announced
            && match obj.stat.kind {
                FileType::File => obj.stat.size == 0,
                FileType::Dir => obj.stat.mode & 0o200 != 0 && unless(Errno::ACCESS, obj.is_empty())? == Some(true),
                FileType::Symlink => false,
                FileType::Other => true,
            };
        Ok(if is_empty { Fate::Discard(Life::Day) } else { Fate::Rescue })
    }

    /// Whether another program has a command's file open for writing. Only a close would have shown its edit.
    fn is_still_written(&self, obj: &Obj) -> Result<bool> {
        let may_be_a_commands_file = obj.stat.kind == FileType::File && self.tree.log.has_command()?;
        if !may_be_a_commands_file {
            return Ok(false);
        }
        let file = unless(Errno::ACCESS, obj.node.open(false))?;
        Ok(file.map_or(Ok(None), |file| file.has_writer())? == Some(true))
    }

    /// The fate of an older object that a revert has stashed. Such an object is a further link that the transaction
    /// made, unless another program has put it at a name which undo emptied.
    fn fate_of_link(&mut self, obj: &Obj) -> Result<Fate> {
        let (tree, id, xid) = (self.tree, obj.id(), self.tree.view.xid());
        let may_be_own_link = !obj.is_dir() && tree.log.has_role(id, xid, Role::Moved)?;
        if !may_be_own_link {
            return Ok(Fate::Rescue);
        }
        let has_other_links = obj.node.stat()?.nlink > 1;
        let is_known_to_have_a_name = self.has_a_name == Some(id);
        if has_other_links && (is_known_to_have_a_name || is_at_a_logged_name(tree, id)?) {
            self.has_a_name = Some(id);
            return Ok(Fate::Delete);
        }
        // A later transaction that has moved the file may have removed it on purpose.
        let mut later = tree.log.lockers(id)?.into_iter().filter(|locker| locker.xid != xid);
        let is_moved =
            later.try_fold(false, |is, it| Ok::<_, Error>(is || tree.log.has_role(id, it.xid, Role::Moved)?))?;
        Ok(if is_moved { Fate::Discard(Life::Day) } else { Fate::Rescue })
    }

    fn carry_out(&mut self, fate: Fate, dir: &Obj, obj: &Obj, depth: usize) -> Result<bool> {
        let (tree, log) = (self.tree, &self.tree.log);
        match fate {
            Fate::Rescue => {
                let path = match tree.files.stash.is_bin(dir) {
                    true => log.logged_path(obj.id())?,
                    false => log.logged_path(dir.id())?.join(path_of(&obj.trail.name)),
                };
                self.rescue(dir, obj, path, "another program's file")
            }
            Fate::Discard(life) if tree.files.part::<Discards>().take(tree, [dir, obj], life, self.dirty)? => Ok(true),
            _ if obj.is_dir() => self.directory(dir, obj, Rule::OnlyMade, depth),
            _ => unless(Errno::NOENT, dir.node.unlink(&obj.trail.name)).map(|_| true),
        }
    }

    fn rescue(&mut self, from: &Obj, obj: &Obj, path: PathBuf, why: &str) -> Result<bool> {
        let files = self.tree.files;
        let to = files.rescue_dir(self.tree.view.xid(), self.dirty)?;
        // A directory that changes its parent must be writable.
        if obj.is_dir() && obj.stat.mode & 0o200 == 0 {
            unless(Errno::PERM, obj.node.chmod(obj.stat.mode | 0o200))?;
        }
        let rename = |name: &[u8]| Ok(from.node.rename(&obj.trail.name, &*to.node, name, RenameFlag::NoReplace)?);
        files.keep(&to, &super::rescue::flatten(&path), obj.id(), why, rename).map(|()| true)
    }
}
