//! The part of a step that deals with objects: finding a removed one again, and giving it its old state.

use undo_fs::FileType;
use undo_fs::archive::{Facts, Object};

use super::Step;
use crate::draft::{NodeId, Patch, have_same_content};
use crate::pool::{Found, Loaded};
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

impl Step<'_, '_, '_> {
    /// A node for an item that is not in the draft: the old object if it can be found, else a new one like it.
    pub(super) fn bring_back(&mut self, index: usize) -> Result<Option<NodeId>> {
        let entry = self.entry.clone();
        let (item, bench) = (&entry.manifest.items[index], &mut *self.bench);
        let object = entry.manifest.object(item);
        let old = object.before();
        if item.after.is_none() {
            // The entry's own link comes first. A spare one of the same file may be the last for an older entry.
            if let Some(Found { node, .. }) = bench.pool.take_own(&mut bench.draft, &mut bench.disk, &entry, index)? {
                self.restore_kept(node, index, &entry, object);
                return Ok(Some(node));
            }
            let spares = bench.removed.get_mut(&old.identity).map(|spares| std::iter::from_fn(|| spares.pop()));
            let spare = spares.and_then(|mut spares| spares.find(|&node| bench.draft.nodes[node].place.is_none()));
            if spare.is_none()
                && let Some(Found { entry: holder, item, node }) =
                    bench.pool.take_from_relatives(&mut bench.draft, &mut bench.disk, &entry, index)?
            {
                // A redo gives back an object as the undo found it, unless another program had changed it.
                let found = bench.draft.facts(node);
                if old.kind == FileType::Dir || is_like(found, &object.after) && found.mtime == object.after.mtime {
                    self.restore_kept(node, index, &entry, object);
                } else {
                    self.restore_kept(node, index, &holder, holder.manifest.object(&holder.manifest.items[item]));
                }
                return Ok(Some(node));
            }
            if let Some(node) = spare {
                self.restore_kept(node, index, &entry, object);
                return Ok(Some(node));
            } else if item.kept.is_some() && old.kind != FileType::Dir && !bench.pool.may_have_given(entry.id) {
                let path = entry.manifest.path(index, |item| &item.before).unwrap_or_default();
                return Err(Error::damaged(entry.id, format_args!("what it kept of {path:?} is missing")));
            }
        }
        let whole = object.old_bytes.clone().filter(|bytes| bytes.is_whole);
        if old.kind == FileType::Other || old.kind == FileType::File && whole.is_none() && old.size > 0 {
            return Ok(None);
        }
        let node = bench.draft.make(old.clone());
        bench.draft.object_mut(node).patches.extend(whole.map(|bytes| Patch {
            entry: entry.id,
            bytes,
            size: old.size,
        }));
        Ok(Some(node))
    }

    /// [`Step::restore_state`], for an object that has been out of the tree.
    fn restore_kept(&mut self, node: NodeId, index: usize, entry: &Loaded, object: &Object) {
        let draft = &mut self.bench.draft;
        if draft.is_dir(node) {
            // The purge may have changed its mode, to look into it.
            let facts = &mut draft.object_mut(node).facts;
            (facts.mode, facts.uid, facts.gid) = (object.after.mode, object.after.uid, object.after.gid);
            facts.xattrs.clone_from(&object.after.xattrs);
        } else if object.before.is_some()
            && !self.restored.contains(&draft.nodes[node].object)
            && ![&object.after, object.before()].iter().any(|known| is_like(draft.facts(node), known))
        {
            // It has been changed through another of its names.
            self.conflict(index, Problem::Changed);
        }
        self.restore_state(node, index, entry, object);
    }

    /// Gives an object the bytes and the attributes that it had, if the entry changed them in place.
    pub(super) fn restore_state(&mut self, node: NodeId, index: usize, entry: &Loaded, object: &Object) {
        let Some(old) = object.before.as_ref().filter(|_| self.restored.insert(self.bench.draft.nodes[node].object))
        else {
            return;
        };
        let present = self.bench.draft.object_mut(node);
        if let Some(bytes) = object.old_bytes.clone() {
            if bytes.is_whole {
                (present.patches, present.is_lost) = (Vec::new(), false);
            } else if bytes.is_mixed || !have_same_content(&present.facts, &object.after) {
                // Old ranges in a file that has changed since would make one that never was.
                present.is_lost = true;
                return self.conflict(index, Problem::NotRestorable);
            }
            present.patches.push(Patch { entry: entry.id, bytes, size: old.size });
            (present.facts.size, present.facts.digest, present.facts.mtime) = (old.size, old.digest, old.mtime);
        }
        restore_attributes(&mut present.facts, old, &object.after);
    }
}
