//! `stores`: listing the user's stores under the state directory.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use humansize::{BINARY, format_size};
use serde_json::json;
use undo_rpc::Bytes;
use undo_screen::shown_path;

use crate::exit;
use crate::output::{note, say};

pub(crate) fn stores(as_json: bool) -> Result<u8> {
    let (mut values, mut lines, mut status) = (Vec::new(), Vec::new(), exit::DONE);
    for store in undo_home::StoreInfo::in_state_home()? {
        let sized = store
            .map_err(anyhow::Error::from)
            .and_then(|store| Ok((size_of(&store.dir).with_context(|| format!("{:?}", store.dir))?, store)));
        let (bytes, store) = match sized {
            Ok(sized) => sized,
            Err(error) => {
                note(format_args!("{error:#}"));
                status = exit::FAILED;
                continue;
            }
        };
        let remark = match (store.is_root_gone, store.is_attached) {
            (true, _) => " (gone)",
            (false, false) => " (detached)",
            (false, true) => "",
        };
        let root = store.root.as_deref().map_or_else(|| "an unknown root".into(), shown_path);
        lines.push(format!("{:>10}  {}  {root}{remark}", format_size(bytes, BINARY), shown_path(&store.dir)));
        values.push(json!({
            "store": Bytes::from(&*store.dir),
            "root": store.root.as_deref().map(Bytes::from),
            "bytes": bytes,
            "gone": store.is_root_gone,
            "attached": store.is_attached,
        }));
    }
    say(as_json, json!({ "stores": values }), if lines.is_empty() { "no stores".into() } else { lines.join("\n") });
    Ok(status)
}

/// The disk space that `dir` takes. A store changes while it is in use, and history keeps directories with their
/// modes, so what has vanished or is closed to its owner is left out.
fn size_of(dir: &Path) -> io::Result<u64> {
    let (mut bytes, mut linked) = (0, HashSet::new());
    for entry in walkdir::WalkDir::new(dir).same_file_system(true) {
        match entry.and_then(|entry| entry.metadata()).map_err(io::Error::from) {
            Ok(found) if found.is_dir() || found.nlink() == 1 || linked.insert(found.ino()) => {
                bytes += found.blocks() * 512
            }
            Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(bytes)
}
