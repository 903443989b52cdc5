//! The part of a step that deals with objects: finding a removed one again, and giving it its old state.

use undo_entry::{Facts, Item, Object, OldBytes};
use undo_fs::FileType;

use super::Step;
use crate::content::{Patch, have_same_content};
use crate::draft::{NodeId, ObjectId};
use crate::loaded::Loaded;
use crate::pool::Found;
use crate::{Error, Problem, Result};

/// Gives `facts` the attributes of `old`. A directory gets only those in which `old` differs from `sealed`.
pub(super) fn restore_attributes(facts: &mut Facts, old: &Facts, sealed: &Facts) {
    fn restore<T: PartialEq + Clone>(is_whole: bool, present: &mut T, old: &T, sealed: &T) {
        if is_whole || old != sealed {
            present.clone_from(old);
        }
    }
    let is_whole = facts.kind != FileType::Dir;
    restore(is_whole, &mut facts.mode, &old.mode, &sealed.mode);
    restore(is_whole, &mut facts.uid, &old.uid, &sealed.uid);
    restore(is_whole, &mut facts.gid, &old.gid, &sealed.gid);
    restore(false, &mut facts.mtime, &old.mtime, &sealed.mtime);
    if is_whole {
        facts.xattrs.clone_from(&old.xattrs);
    }
    for name in
        old.xattrs.keys().chain(sealed.xattrs.keys()).filter(|name| old.xattrs.get(*name) != sealed.xattrs.get(*name))
    {
        match old.xattrs.get(name) {
            Some(value) => facts.xattrs.insert(name.clone(), value.clone()),
            None => facts.xattrs.remove(name),
        };
    }
}

fn is_like(present: &Facts, known: &Facts) -> bool {
    have_same_content(present, known) && present.has_attributes_of(known)
}

/// All that an object held, if the entry has it.
fn whole_bytes(object: &Object) -> Option<&OldBytes> {
    object.old_bytes.iter().chain(&object.whole_bytes).find(|bytes| bytes.is_whole)
}

impl Step<'_, '_> {
    /// A node for an item that is not in the draft: the old object if it can be found, else a new one like it.
    pub(super) fn bring_back(&mut self, number: u32, item: &Item) -> Result<Option<NodeId>> {
        let (entry, object, old) = (self.entry.clone(), &item.object, item.object.before());
        if item.after.is_none() {
            if let Some(node) = self.find_removed(number, item)? {
                return Ok(Some(node));
            } else if item.kept.is_some() && !item.is_dir() && !self.bench.pool.may_have_given(entry.id) {
                let path = entry.shown_path(number)?;
                return Err(Error::damaged(entry.id, format_args!("what it kept of {path:?} is missing")));
            }
        }
        let whole = whole_bytes(object);
        if old.kind == FileType::Other || old.kind == FileType::File && whole.is_none() && old.size > 0 {
            return Ok(None);
        }
        let draft = &mut self.bench.draft;
        let node = draft.make(old.clone())?;
        if let Some(whole) = whole {
            draft.patch(draft.node(node)?.object, Patch::new(&entry, object, whole)?)?;
        }
        Ok(Some(node))
    }

    /// The object of an item that the entry's transaction removed, with its old state.
    fn find_removed(&mut self, number: u32, item: &Item) -> Result<Option<NodeId>> {
        let (entry, object, bench) = (self.entry.clone(), &item.object, &mut *self.bench);
        // The entry's own link is tried first, since a spare link of the same file may be the last one for an older
        // entry.
        let own = bench.pool.take(&mut bench.draft, &mut bench.disk, &entry, number, object)?;
        let spare = || bench.removed.spare(&bench.draft, object.after.identity);
        if let Some(node) = own.map_or_else(spare, |own| Ok(Some(own.node)))? {
            return self.restore_kept(node, number, &entry, object).map(|()| Some(node));
        }
        let bench = &mut *self.bench;
        let found = bench.pool.take_from_relatives(&mut bench.draft, &mut bench.disk, &entry, (number, item))?;
        let Some(Found { entry: holder, object: held, node }) = found else { return Ok(None) };
        // An object that is as this entry left it gets this entry's old state. One that another program had changed
        // gets the state in which the later entry found it.
        let found = bench.draft.facts(node)?;
        if item.is_dir() || is_like(&found, &object.after) && found.mtime == object.after.mtime {
            self.restore_kept(node, number, &entry, object)?;
        } else {
            self.restore_kept(node, number, &holder, &held)?;
        }
        Ok(Some(node))
    }

    /// [`Step::restore_state`], for an object that has been out of the tree.
    fn restore_kept(&mut self, node: NodeId, number: u32, entry: &Loaded, object: &Object) -> Result<()> {
        let (loaded, draft) = (self.bench.draft.node(node)?, &mut self.bench.draft);
        if loaded.is_dir() {
            // The purge may have changed a kept directory's mode to look into it, so its sealed attributes are put
            // back.
            draft.change_facts(loaded.object, |facts| {
                (facts.mode, facts.uid, facts.gid) = (object.after.mode, object.after.uid, object.after.gid);
                facts.xattrs.clone_from(&object.after.xattrs);
            })?;
        } else if object.before.is_some() && !self.restored.has(loaded.object) {
            let present = draft.facts(node)?;
            if !is_like(&present, &object.after) && !is_like(&present, object.before()) {
                // The kept file matches neither recorded state, so it has been changed through another of its names.
                self.conflict(number, Problem::Changed)?;
            }
        }
        self.restore_state(node, number, entry, object)
    }

    /// Whether the saved parts of a large file fit the rest of the file as the draft has it. Laid over other bytes,
    /// they would make a version that never existed.
    fn parts_fit(&self, id: ObjectId, object: &Object) -> Result<bool> {
        let present = self.bench.draft.object(id)?;
        let is_mixed = object.old_bytes.as_ref().is_some_and(|bytes| bytes.is_mixed);
        if is_mixed || !have_same_content(&present.facts, &object.after) {
            return Ok(false);
        }
        // The ctime needs no check if a digest has shown the bytes to be the same, or a later entry's step has checked
        // it.
        let is_proven = present.is_patched || present.facts.digest.and(object.after.digest).is_some();
        Ok(is_proven || self.bench.pool.library.explains_ctime(&present.facts, &object.after, self.left.later())?)
    }

    /// The old bytes that can be laid over an object.
    fn fitting_bytes<'o>(&self, id: ObjectId, object: &'o Object) -> Result<Option<&'o OldBytes>> {
        match &object.old_bytes {
            Some(parts) if !parts.is_whole && self.parts_fit(id, object)? => Ok(Some(parts)),
            _ => Ok(whole_bytes(object)),
        }
    }

    fn rescue_parts(&mut self, number: u32, entry: &Loaded, object: &Object) -> Result<()> {
        let Some(parts) = object.old_bytes.as_ref().filter(|parts| !parts.data.is_empty() && !parts.path.is_empty())
        else {
            return Ok(());
        };
        let mut as_path = self.entry.shown_path(number)?.into_os_string();
        as_path.push(format!(".~@{}.old-blocks", entry.id));
        self.bench.rescues.add_path(
            entry.within(&parts.path),
            as_path.into(),
            "the saved parts of a file that has changed since",
        )
    }

    /// Takes out of the step each large file whose saved parts no longer fit, so that a later undo can try it again.
    pub(super) fn leave_unfitting_parts(&mut self) -> Result<()> {
        self.for_each_selected(|step, number, item| {
            let object = &item.object;
            let is_in_parts = item.before == item.after && object.old_bytes.is_some() && whole_bytes(object).is_none();
            let Some(node) = is_in_parts.then(|| step.find(number)).transpose()?.flatten() else { return Ok(()) };
            let node = step.bench.draft.node(node)?;
            if node.kind != FileType::File || step.parts_fit(node.object, object)? {
                return Ok(());
            }
            if !object.old_bytes.as_ref().is_some_and(|bytes| bytes.is_mixed) {
                step.conflict(number, Problem::Changed)?;
            }
            step.rescue_parts(number, &step.entry.clone(), object)?;
            step.leave(number, Problem::NotRestorable)
        })
    }

    /// Gives an object the bytes and the attributes that it had, if the entry changed them in place.
    pub(super) fn restore_state(&mut self, node: NodeId, number: u32, entry: &Loaded, object: &Object) -> Result<()> {
        let Some(old) = &object.before else { return Ok(()) };
        let id = self.bench.draft.node(node)?.object;
        if !self.restored.insert(id) {
            return Ok(());
        } else if let Some(saved) = &object.old_bytes {
            let Some(bytes) = self.fitting_bytes(id, object)? else {
                self.rescue_parts(number, entry, object)?;
                return self.conflict(number, Problem::NotRestorable);
            };
            if bytes.is_whole && !saved.is_whole {
                // The saved parts no longer fit, so the file has changed. The check of seals misses that if only the
                // ctime shows it.
                self.conflict(number, Problem::Changed)?;
            }
            self.bench.draft.patch(id, Patch::new(entry, object, bytes)?)?;
        }
        self.bench.draft.change_facts(id, |facts| {
            if object.old_bytes.is_some() {
                (facts.size, facts.digest, facts.mtime) = (old.size, old.digest, old.mtime);
            }
            restore_attributes(facts, old, &object.after);
        })
    }
}
