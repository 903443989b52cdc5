//! `ls`: a directory as it is in one state of the tree.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use undo_rpc::Bytes;
use undo_rpc::reply::{FileType, Stat};

use crate::args::WhichState;
use crate::output::shown;
use crate::paths;
use crate::review::entry::chosen;
use crate::review::state::{self, State};
use crate::root::Root;

#[derive(Serialize)]
struct Entry {
    name: Bytes,
    #[serde(flatten)]
    stat: Stat,
}

pub(crate) fn ls(root: &Root, path: &Path, which: &WhichState) -> Result<u8> {
    root.conclude_reading(chosen(root, which).and_then(|state| print(&*state, root, path)))
}

fn print(state: &dyn State, root: &Root, path: &Path) -> Result<()> {
    let path = paths::from_root(&root.path, path)?;
    let found = state::follow(state, &root.path, &path)?;
    let entry = |path: &Path, stat| Entry { name: Path::new(path.file_name().unwrap_or_default()).into(), stat };
    let entries = if found.is_dir() {
        found.children()?.into_iter().map(|child| entry(&child.path, child.stat)).collect()
    } else {
        vec![entry(&path, found.stat)]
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
