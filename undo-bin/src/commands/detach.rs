//! `detach`: setting a store aside, without opening it.

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::json;
use undo_home::Detached;
use undo_rpc::Bytes;
use undo_screen::shown;

use crate::exit;
use crate::output::say;

pub(crate) fn detach(root: &Path, as_json: bool) -> Result<u8> {
    let detached = match undo_home::detach(root) {
        Err(error) if error.io_kind() == ErrorKind::ResourceBusy => {
            bail!("{error}; stop its daemon, or let the command that has it open finish")
        }
        detached => detached?,
    };
    let (store, is_moved) = (detached.store().as_os_str().as_bytes(), matches!(detached, Detached::MovedTo(_)));
    let what = if is_moved { "the store is set aside as" } else { "the tree no longer names the store" };
    say(
        as_json,
        json!({ "detached": Bytes(store.into()), "moved": is_moved }),
        format_args!("{what} {}", shown(store)),
    );
    Ok(exit::DONE)
}
