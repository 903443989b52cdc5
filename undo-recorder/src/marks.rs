//! Setting marks, from inside a recording and from beside it.
//!
//! A process inside reaches its recorder through the filter itself: by a `symlinkat` in a directory that no process can
//! have open. That needs no socket and no variable, which a sandbox may take away. Anywhere else the call fails.

use std::io;
use std::path::Path;
use std::time::Duration;

use undo_history::MAX_LABEL;
use undo_journal::Spool;
use undo_journal::control::{Recordings, Request};

use crate::sys;

/// The number of that directory.
pub(crate) const RECORDER: i32 = -0x756e_646f;
/// The symlink's name says what is asked. Its target is one character, and then the label.
pub(crate) const ASK: &str = "ask";
pub(crate) const MARK: &str = "mark";
const PATIENCE: Duration = Duration::from_secs(30);

/// Whether this process is being recorded.
pub fn is_inside() -> bool {
    sys::ask_recorder(ASK, "-").is_ok()
}

/// `label` as far as it is kept. A C string cannot hold a NUL.
fn fitted(label: &str) -> String {
    label[..label.floor_char_boundary(MAX_LABEL)].replace('\0', " ")
}

/// Ends the present entry of the recording that this process is in, and gives the next `label`, or else the recording's
/// own. Returns false outside a recording.
pub fn mark_inside(label: Option<&str>) -> io::Result<bool> {
    match sys::ask_recorder(MARK, &format!("-{}", fitted(label.unwrap_or_default()))) {
        Ok(0) => Ok(true),
        Ok(errno) => Err(io::Error::from_raw_os_error(errno as i32)),
        Err(_) => Ok(false),
    }
}

/// Like [`mark_inside`], for all of this user's recordings on `root`. The next entries count as begun in `cwd`. Returns
/// false if there is none.
pub fn mark_all(root: &Path, label: Option<&str>, cwd: &Path) -> io::Result<bool> {
    let Some(mut all) = Spool::find(root)?.map(|spool| Recordings::new(spool, PATIENCE)) else { return Ok(false) };
    all.refresh()?;
    all.ask(&Request::Mark(label.map(fitted), undo_disk::bytes_of(cwd).into()))?;
    Ok(!all.is_empty())
}
