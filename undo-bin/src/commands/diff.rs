//! `diff`: what a held transaction or an entry of history changed.

use anyhow::Result;

use crate::args::{self, Review};
use crate::review::{self, entry::Entry, held::Held, state::Comparison};
use crate::root::Root;
use crate::screen::Screen;

pub(crate) fn diff(root: Root, id: &str, flags: &Review) -> Result<u8> {
    let mut screen = Screen::open(&flags.presentation, root.json)?;
    let shown = comparison(&root, id)
        .and_then(|comparison| review::show(&*comparison, &root.path, flags, root.json, &mut screen));
    // A drain would have to wait for the run.
    let is_beside_a_run = root.is_served_by_a_run() || undo_exec::is_supervised(&root.path);
    let status = if is_beside_a_run { root.conclude_reading(shown) } else { root.conclude(shown) }?;
    drop(root);
    screen.page(status)
}

/// A transaction can be held under a name such as `@1`, and is then the one that is meant.
fn comparison(root: &Root, id: &str) -> Result<Box<dyn Comparison>> {
    let is_held = || anyhow::Ok(root.client()?.status()?.prepared.iter().any(|held| held.gid.as_deref() == Some(id)));
    Ok(match args::entry(id) {
        Ok(entry) if !is_held()? => Box::new(Entry::new(root, entry)?),
        _ => Box::new(Held::new(root, id)?),
    })
}
