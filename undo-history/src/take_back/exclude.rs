//! The part of a step that leaves out what the request excludes. That stays in effect.

use std::path::Path;

use undo_entry::{Item, When};
use undo_fs::FileType;

use super::Step;
use super::journals::companions;
use crate::Result;
use crate::flags::Flags;

impl Step<'_, '_> {
    /// As in git, all beneath an excluded directory is excluded.
    fn is_excluded(&self, path: &Path, is_dir: bool) -> bool {
        let mut way = path.ancestors().filter(|step| *step != "");
        way.any(|step| self.bench.excluded.exclude(step, is_dir || step != path))
    }

    /// Whether a directory that is to go holds anything that is excluded, also if that is none of the entry's.
    fn holds_excluded(&mut self, number: u32, item: &Item) -> Result<bool> {
        let Some(dir) = (item.is_dir() && item.before.is_none()).then(|| self.find(number)).transpose()?.flatten()
        else {
            return Ok(false);
        };
        let mut children = self.bench.draft.list(&mut self.bench.disk, dir)?;
        while let Some((_, child)) = self.bench.draft.next_child(&mut children)? {
            if self.is_excluded(&self.bench.draft.path(child)?, self.bench.draft.node(child)?.kind == FileType::Dir) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn leave_excluded(&mut self) -> Result<()> {
        if self.bench.excluded.is_empty() {
            return Ok(());
        }
        let mut left = Flags::default();
        self.for_each_selected(|step, number, item| {
            let paths = [step.entry.path(number, When::Before)?, step.entry.path(number, When::After)?];
            if !paths.iter().flatten().any(|path| step.is_excluded(path, item.is_dir()))
                && !step.holds_excluded(number, item)?
            {
                return Ok(());
            }
            left.insert(number);
            // A database stays with its journals.
            for spot in item.before.iter().chain(&item.after).filter(|_| !item.is_dir()) {
                for (name, when) in
                    companions(&spot.name).flat_map(|name| [(name.clone(), When::Before), (name, When::After)])
                {
                    step.entry
                        .child(spot.parent, when, &name)?
                        .into_iter()
                        .for_each(|companion| _ = left.insert(companion));
                }
            }
            let mut above = item.after.as_ref().map(|spot| spot.parent);
            while let Some(dir) = above.filter(|&dir| !left.has(dir)) {
                let dir_item = step.entry.item(dir)?;
                above =
                    dir_item.after.map(|spot| spot.parent).filter(|_| dir_item.before.is_none() && left.insert(dir));
            }
            Ok(())
        })?;
        left.iter().for_each(|number| _ = self.selected.remove(number) | self.taken.remove(number));
        Ok(())
    }
}
