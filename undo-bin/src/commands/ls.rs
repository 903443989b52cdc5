//! `ls`: a directory as it is in one state of the tree.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use undo_rpc::reply::{FileType, Stat};
use undo_rpc::{Bytes, RemoteState};
use undo_screen::shown;

use crate::args::WhichState;
use crate::output::cause_of;
use crate::paths;
use crate::root::Root;

#[derive(Serialize)]
struct Entry {
    name: Bytes,
    #[serde(flatten)]
    stat: Stat,
}

pub(crate) fn ls(root: &Root, path: &Path, which: &WhichState) -> Result<u8> {
    root.conclude_reading(root.client().and_then(|client| print(&client.into_state(which.chosen()), root, path)))
}

fn print(state: &RemoteState, root: &Root, path: &Path) -> Result<()> {
    let path = paths::from_root(&root.path, path)?;
    let found = undo_diff::follow(state, &root.path, &path)
        .map_err(cause_of)
        .with_context(|| undo_screen::shown_path(&path))?;
    let entry = |path: &Path, stat| Entry { name: Path::new(path.file_name().unwrap_or_default()).into(), stat };
    let entries = if found.is_dir() {
        found.children().map_err(cause_of)?.into_iter().map(|child| entry(&child.path, child.stat.into())).collect()
    } else {
        vec![entry(&path, found.stat.into())]
    };
    let mut out = BufWriter::new(io::stdout().lock());
    if root.json {
        writeln!(out, "{}", json!({ "entries": entries }))?;
    } else {
        for Entry { name, stat } in entries {
            writeln!(out, "{}{}", shown(&name.0), if stat.kind == FileType::Dir { "/" } else { "" })?;
        }
    }
    Ok(out.flush()?)
}
