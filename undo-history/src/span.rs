//! The difference that several entries make together.
//!
//! Their items say at which paths to look, and the two states say what is there. Identities change from entry to entry,
//! as when an editor saves a file or an undo makes a directory anew. So a directory goes by its path, and identity only
//! shows which files have moved.

use std::path::Path;

use twox_hash::XxHash3_128;
use undo_disk::{Id, PlaceBuf, bytes_of};
use undo_entry::assemble::{NoShelf, assemble};
use undo_entry::gather::Gathered;
use undo_entry::observation::{Observation, Observed};
use undo_entry::{Facts, Manifest, OldBytes, Outcome, When};
use undo_fs::FileType;
use undo_table::Table;

use crate::Result;
use crate::content::have_same_content;
use crate::draft::path_of;
use crate::loaded::Library;
use crate::state::State;

fn id_at(path: &Path) -> Id {
    if path == "" { Id::ROOT } else { Id(XxHash3_128::oneshot(bytes_of(path)).to_be_bytes()) }
}

struct Span<'a> {
    states: &'a mut [State; 2],
    gathered: Gathered,
    /// The paths that have been compared, and whether all beneath them has been too.
    compared: Table<Vec<u8>, bool>,
    /// Each object in the first state, and in the last.
    objects: Table<Id, [Option<Facts>; 2]>,
}

/// A manifest from the first of `states` to the second. Only `entries` have changed the tree in between.
pub(crate) fn manifest(
    library: &Library,
    entries: impl IntoIterator<Item = u64>,
    states: &mut [State; 2],
) -> Result<Manifest> {
    let scratch = &library.scratch;
    let gathered = Gathered::new(scratch, Outcome::Committed);
    let mut span = Span { states, gathered, compared: Table::new(scratch), objects: Table::new(scratch) };
    for id in entries {
        let entry = library.entry(id)?;
        for row in entry.items() {
            let (number, item) = row?;
            for when in [When::Before, When::After] {
                if let Some(path) = entry.path(number, when)? {
                    span.compare(&path, item.is_dir() && item.before != item.after)?;
                }
            }
        }
    }
    let Span { mut gathered, objects, .. } = span;
    for row in objects.scan(&()) {
        let (id, [old, new]) = row?;
        let Some(live) = new.clone().or(old.clone()) else { continue };
        // An mtime alone is no difference, since an undo gives a file its old bytes and the present time.
        let logged = old.filter(|_| new.is_some());
        let old_bytes =
            logged.as_ref().filter(|old| !have_same_content(old, &live)).map(|old| OldBytes::dense(old.size));
        let logged = logged.filter(|old| old_bytes.is_some() || !old.has_attributes_of(&live));
        gathered.add(vec![Observation::Object(id, Box::new(Observed { live, logged, old_bytes, is_whole: false }))])?;
    }
    Ok(assemble(scratch, gathered, true, &mut NoShelf)?.unwrap_or_else(|| Manifest::new(scratch, Outcome::Committed)))
}

impl Span<'_> {
    /// Compares what the states have at `top`, and if it `is_deep` all beneath that.
    fn compare(&mut self, top: &Path, is_deep: bool) -> Result<()> {
        let mut pending = vec![top.to_path_buf()];
        while let Some(path) = pending.pop() {
            let key = bytes_of(&path).to_vec();
            if self.compared.get(&key)?.is_some_and(|was_deep| was_deep || !is_deep) {
                continue;
            }
            self.compared.insert(&key, &is_deep)?;
            let found = [self.states[0].facts(&path)?, self.states[1].facts(&path)?];
            for (state, facts) in self.states.iter_mut().zip(&found) {
                if is_deep && facts.as_ref().is_some_and(|facts| facts.kind == FileType::Dir) {
                    for row in state.names(&path)?.scan(&()) {
                        pending.push(path.join(path_of(&row?.0)));
                    }
                }
            }
            self.note(&path, found)?;
        }
        Ok(())
    }

    fn note(&mut self, path: &Path, found: [Option<Facts>; 2]) -> Result<()> {
        let is_alike = matches!(&found, [Some(old), Some(new)] if have_same_content(old, new));
        let id_of = |facts: &Facts| match facts.kind == FileType::Dir || is_alike {
            true => id_at(path),
            false => Id::new(facts.identity.ino, facts.identity.born),
        };
        let ids = found.each_ref().map(|facts| facts.as_ref().map(id_of));
        for (side, facts) in found.into_iter().enumerate() {
            let Some(id) = ids[side] else { continue };
            let mut both = self.objects.get(&id)?.unwrap_or_default();
            both[side] = facts;
            self.objects.insert(&id, &both)?;
        }
        let Some((dir, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        let place = PlaceBuf { dir: id_at(dir), name: bytes_of(name.as_ref()).into() };
        Ok(self.gathered.add(vec![Observation::Slot { place, logged: ids[0], live: ids[1] }])?)
    }
}
