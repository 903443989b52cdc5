//! `diff`: what a held transaction changed.

use anyhow::Result;

use crate::args::Review;
use crate::review::{self, held::Held};
use crate::root::Root;
use crate::screen::Screen;

pub(crate) fn diff(root: Root, id: &str, flags: &Review) -> Result<u8> {
    let mut screen = Screen::open(&flags.presentation, root.json)?;
    let shown = Held::new(&root, id).and_then(|held| review::show(&held, &root.path, flags, root.json, &mut screen));
    let status = root.conclude(shown)?;
    drop(root);
    screen.page(status)
}
