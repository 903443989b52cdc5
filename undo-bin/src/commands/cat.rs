//! `cat`: a file as it is in one state of the tree.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use undo_fs::FileType;
use undo_rpc::{Bytes, RemoteState};
use undo_screen::{shown_path, terminal_safe};

use crate::args::WhichState;
use crate::output::cause_of;
use crate::paths;
use crate::root::Root;

pub(crate) fn cat(root: &Root, path: &Path, which: &WhichState) -> Result<u8> {
    root.conclude_reading(root.client().and_then(|client| print(&client.into_state(which.chosen()), root, path)))
}

fn print(state: &RemoteState, root: &Root, path: &Path) -> Result<()> {
    let path = paths::from_root(&root.path, path)?;
    let file = undo_diff::follow(state, &root.path, &path).map_err(cause_of).with_context(|| shown_path(&path))?;
    ensure!(file.stat.kind == FileType::File, "{}: not a regular file", shown_path(&file.path));
    let (mut out, mut parts) = (io::stdout().lock(), file.parts().peekable());
    loop {
        // An empty file has no parts, and is printed as one empty part.
        let part = parts.next().transpose().map_err(cause_of)?.unwrap_or_default();
        let is_last = parts.peek().is_none();
        if root.json {
            writeln!(out, "{}", json!({ "data": Bytes(part), "eof": is_last }))?;
        } else if out.is_terminal() {
            out.write_all(terminal_safe(&part).as_bytes())?;
        } else {
            out.write_all(&part)?;
        }
        if is_last {
            return Ok(out.flush()?);
        }
    }
}
