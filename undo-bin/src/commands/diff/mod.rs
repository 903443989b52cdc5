//! `diff`: what a held transaction changed.

mod patch;

use anyhow::Result;

use crate::changes::{changes, print_changes};
use crate::root::Root;

pub(crate) fn diff(root: &Root, id: &str, as_patch: bool) -> Result<u8> {
    let work = || {
        let mut client = root.client()?;
        let changes = changes(&mut client, Some(id))?;
        if as_patch { patch::print(&mut client, id, changes) } else { Ok(print_changes(&changes, root.json)?) }
    };
    root.conclude(work())
}
