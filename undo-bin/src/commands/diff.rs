//! `diff`: what a held transaction or an entry of history changed.

use anyhow::Result;
use undo_rpc::{Bytes, Client, Compared, Detail, Side};

use crate::args::{self, Review};
use crate::review::entry::EntryState;
use crate::review::held::StoreState;
use crate::review::state::Comparison;
use crate::review::{self, Changes, Source};
use crate::root::Root;
use crate::screen::Screen;

pub(crate) fn diff(root: Root, id: &str, flags: &Review) -> Result<u8> {
    let mut screen = Screen::open(&flags.presentation, root.json)?;
    let shown = comparison(&root, id).and_then(|(comparison, mut source)| {
        review::show(&comparison, &mut source, &root.path, flags, root.json, &mut screen)
    });
    // A drain would have to wait for the run.
    let is_beside_a_run = root.is_served_by_a_run() || undo_exec::is_supervised(&root.path);
    let status = if is_beside_a_run { root.conclude_reading(shown) } else { root.conclude(shown) }?;
    drop(root);
    screen.page(status)
}

/// A transaction can be held under a name such as `@1`, and is then the one that is meant.
fn comparison(root: &Root, id: &str) -> Result<(Comparison, Served)> {
    let mut client = root.client()?;
    let mut is_held = || anyhow::Ok(client.status()?.prepared.iter().any(|held| held.gid.as_deref() == Some(id)));
    let (comparison, compared) = match args::entry(id) {
        Ok(entry) if !is_held()? => {
            let state = |side| EntryState::new(root, entry, side).map(Box::new);
            (Comparison { before: state(Side::Before)?, after: state(Side::After)? }, Compared::Entry(entry))
        }
        _ => {
            let state = |held| StoreState::new(root, held).map(Box::new);
            (Comparison { before: state(None)?, after: state(Some(id))? }, Compared::Held(id.into()))
        }
    };
    Ok((comparison, Served(client, compared)))
}

/// The changes that the store serves.
struct Served(Client, Compared);

impl Source for Served {
    fn changes(&mut self, detail: Detail, paths: Vec<Bytes>) -> Changes<'_> {
        Box::new(self.0.changes(self.1.clone(), detail, paths).map(|change| Ok(change?)))
    }
}
