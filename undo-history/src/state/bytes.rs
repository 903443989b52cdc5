//! Finding the bytes of a file as it was in a state.
//!
//! A version is either held by an entry, or it lives on until some later entry changes it. That entry has the old
//! bytes, whole or as the parts that differ from the next version. So the search goes forward until it has them all.

use std::path::{Path, PathBuf};

use undo_entry::{Facts, Item, When};
use undo_fs::archive::Hashing;

use super::{Lead, Sighting, State, lead};
use crate::Result;
use crate::content::{Content, Patch, have_same_content};
use crate::draft::if_reachable;

impl State {
    /// The bytes of a sighted file. `None` if history does not have them.
    pub(super) fn content(&mut self, sighting: Sighting) -> Result<Option<Content>> {
        let Sighting { facts, mut stage, mut item, mut onward } = sighting;
        // The patches that lead from the version that is looked for back to the one that was asked for, oldest first.
        let (size, mut patches) = (facts.size, Vec::new());
        let found =
            |base, patches: Vec<Patch>| Some(Content { base, patches: patches.into_iter().rev().collect(), size });
        while let Some((number, Item { object, .. }, when)) = item.take() {
            let entry = self.library.entry(self.chain[stage])?;
            if let Some(parts) = object.old_bytes.as_ref().filter(|_| when == When::Before) {
                let bytes = object.whole_bytes.as_ref().unwrap_or(parts);
                patches.push(Patch::new(&entry, &object, bytes)?);
                if bytes.is_whole || bytes.is_mixed {
                    return Ok(found(None, patches).filter(|_| bytes.is_whole));
                }
            }
            let wanted = object.after;
            if wanted.size == 0 {
                return Ok(found(None, patches));
            } else if let Some(whole) = Content::inline(&entry, &wanted)? {
                return Ok(found(None, [patches, whole.patches].concat()));
            }
            // Most versions are still where the entry left them, so those paths are tried before any later entry.
            let kept = entry.blame(entry.manifest.kept_path(number))?.map(|path| entry.within(path));
            onward = onward.map_or_else(|| entry.path(number, When::After), |path| Ok(Some(path)))?;
            for path in kept.iter().chain(&onward) {
                if self.holds(path, &wanted, stage, !patches.is_empty())? {
                    return Ok(found(Some(path.clone()), patches));
                }
            }
            let last_seen = stage;
            (stage, item, onward) = self.next_sighting(stage, &wanted, onward)?;
            if item.is_none() {
                let is_there =
                    onward.as_ref().map_or(Ok(false), |it| self.holds(it, &wanted, last_seen, !patches.is_empty()))?;
                return Ok(found(onward, patches).filter(|_| is_there));
            }
        }
        Ok(found(onward, patches))
    }

    /// Whether the file at `path`, in the tree or the archive, is the version that the entry of `stage` has `sealed`.
    fn holds(&mut self, path: &Path, sealed: &Facts, stage: usize, is_to_be_patched: bool) -> Result<bool> {
        let hashing = Hashing::UnlessLike(sealed);
        let found = match path.is_absolute() {
            true => self.on_disk(|disk| Ok(if_reachable(disk.glance(path, hashing))?))?,
            false => self.in_tree(path, hashing)?,
        };
        let Some(found) = found.filter(|found| have_same_content(found, sealed)) else { return Ok(false) };
        Ok(!is_to_be_patched
            || found.digest.is_some()
            || self.library.explains_ctime(&found, sealed, &self.chain[stage + 1..])?)
    }

    /// The first later entry that has found the `wanted` version, by identity or at `path`, with its item. Last
    /// comes what has become of `path` by then, or by now if there is no such entry.
    fn next_sighting(&self, stage: usize, wanted: &Facts, mut path: Option<PathBuf>) -> Result<Next> {
        for stage in stage + 1..self.chain.len() {
            let entry = self.library.entry(self.chain[stage])?;
            let by_path = match path.take().map(|path| lead(&entry, When::Before, &path)).transpose()? {
                Some(Lead::Item(number)) => Some((number, entry.item(number)?)),
                Some(Lead::Onward(onward)) => {
                    path = Some(onward);
                    None
                }
                Some(Lead::Nowhere) | None => None,
            };
            let is_wanted = |(_, item): &(u32, Item)| have_same_content(item.object.before(), wanted);
            let by_identity = || Ok::<_, crate::Error>(entry.link(wanted.identity)?.filter(is_wanted));
            if let Some((number, item)) = by_path.filter(is_wanted).map_or_else(by_identity, |found| Ok(Some(found)))? {
                return Ok((stage, Some((number, item, When::Before)), path));
            }
        }
        Ok((self.chain.len(), None, path))
    }
}

type Next = (usize, Option<(u32, Item, When)>, Option<PathBuf>);
