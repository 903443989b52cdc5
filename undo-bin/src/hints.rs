//! What a command says about the entry that it has left in history.

use humansize::{BINARY, format_size};
use undo_rpc::reply::{Entry, EntryKind};

use crate::output::note;
use crate::root::Root;

/// From this size on, the user is told how to free an entry's space.
const LARGE: u64 = 100 << 20;

/// The newest entry's number, or 0. Take it before a transaction ends.
pub(crate) fn newest(root: &Root) -> u64 {
    recent(root, 1).first().map_or(0, |entry| entry.id)
}

/// Lets go of the entries that a new one has pushed past the limits, and names them.
pub(crate) fn name_expiries(root: &Root) {
    recent(root, 0);
}

/// The newest `limit` entries, or none on an error: a hint is not worth failing a command for, and `log` reports it.
fn recent(root: &Root, limit: usize) -> Vec<Entry> {
    let entries = root.client().and_then(|mut client| {
        let entries = client.history(Vec::new(), Some(limit))?.entries;
        // Listing history lets entries expire.
        root.name_expiries(&client.status()?);
        Ok(entries)
    });
    entries.inspect_err(|error| tracing::debug!(%error, "history cannot be listed")).unwrap_or_default()
}

/// The entry that the command's transaction has left: the newest that is later than `since`, and `is_own`.
pub(crate) fn own_entry(root: &Root, since: u64, is_own: impl Fn(&Entry) -> bool) -> Option<Entry> {
    recent(root, 16).into_iter().find(|entry| entry.id > since && is_own(entry))
}

/// Says how to bring back what was rolled back, how to free the space of a large entry, and that the caller's
/// directory has gone into the entry.
pub(crate) fn tell(entry: &Entry) {
    let id = entry.id;
    if entry.kind == EntryKind::RolledBack {
        note(format_args!("that work is kept as @{id}; `undo-bin redo` brings it back"));
    }
    let is_in_store = |here: std::path::PathBuf| {
        undo_home::root_of_store_around(&here).is_some() || here.iter().any(|name| name == undo_home::STORE_DIR)
    };
    if std::env::current_dir().is_ok_and(is_in_store) {
        note(format_args!("the current directory is now in @{id}, and no longer in the tree; `cd` out of it"));
    }
    if entry.bytes >= LARGE {
        note(format_args!(
            "history holds {} for this; `undo-bin forget @{id}` frees it",
            format_size(entry.bytes, BINARY)
        ));
    }
}
