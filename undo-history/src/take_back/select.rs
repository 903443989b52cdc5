//! Choosing an entry's items by path.

use std::ops::ControlFlow;
use std::path::PathBuf;

use undo_entry::{Item, When};

use super::journals::companions;
use crate::Result;
use crate::flags::Flags;
use crate::loaded::Loaded;
use crate::tag::Items;

/// Shows `visit` the changed items among `items` that lie at or beneath one of `paths`, before or after.
fn beneath(
    entry: &Loaded,
    items: &Items,
    paths: &[PathBuf],
    mut visit: impl FnMut(u32, &Item) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    for (path, when) in paths.iter().flat_map(|path| [(path, When::Before), (path, When::After)]) {
        for row in entry.find(when, path)?.into_iter().flat_map(|top| entry.top_down(top, when)) {
            let (number, item) = row?;
            if items.contains(&number) && item.is_changed() && visit(number, &item)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// Whether any of `items` is a change at or beneath `paths`.
pub(crate) fn changes_any(entry: &Loaded, items: &Items, paths: &[PathBuf]) -> Result<bool> {
    beneath(entry, items, paths, |_, _| Ok(ControlFlow::Break(()))).map(|flow| flow.is_break())
}

/// The changed items among `items` that `paths` select, and all of them. No paths means all.
///
/// A database and its journals are selected together.
pub(super) fn select(entry: &Loaded, items: &Items, paths: &[PathBuf]) -> Result<(Flags, Flags)> {
    let mut all = Flags::default();
    for row in entry.items() {
        let (number, item) = row?;
        if items.contains(&number) && item.is_changed() {
            all.insert(number);
        }
    }
    if paths.is_empty() {
        return Ok((all.clone(), all));
    }
    let mut selected = Flags::default();
    let _all_visited = beneath(entry, items, paths, |number, item| {
        selected.insert(number);
        for spot in item.before.iter().chain(&item.after).filter(|_| !item.is_dir()) {
            for (name, when) in
                companions(&spot.name).flat_map(|name| [(name.clone(), When::Before), (name, When::After)])
            {
                if let Some(companion) = entry.child(spot.parent, when, &name)?.filter(|&it| all.has(it))
                    && !entry.item(companion)?.is_dir()
                {
                    selected.insert(companion);
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok((selected, all))
}
