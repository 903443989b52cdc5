//! `rescued`: listing, restoring and deleting what undo has set aside.

mod restore;

use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use undo_fs::rescued::{self, DIR, DISCARDED, HISTORY, origin, path_of};
use undo_rpc::Bytes;
use undo_screen::{count, shown_path};

use crate::args::{Global, Rescued};
use crate::output::{Usage, say};
use crate::root::Root;

pub(crate) fn rescued(global: &Global, action: Option<Rescued>) -> Result<u8> {
    match action.unwrap_or(Rescued::List { discarded: false }) {
        Rescued::List { discarded } => {
            Root::for_reading(global).and_then(|root| root.conclude_reading(list(&root, discarded)))
        }
        Rescued::Restore { name, to, force } => {
            Root::existing(global).and_then(|root| root.conclude(restore::restore(&root, &name, to.as_deref(), force)))
        }
        Rescued::Clear { names, .. } => Root::existing(global).and_then(|root| root.conclude(clear(&root, &names))),
    }
}

/// Extracts `XID/NAME` or `XID`, given alone or after `rescued/` at the end of a path, as other commands print it.
fn parse(given: &Path) -> Result<PathBuf, Usage> {
    let parts: Vec<Component> = given.components().collect();
    let is_xid =
        |part: &Component| part.as_os_str().to_str().is_some_and(|text| text == HISTORY || text.parse::<u64>().is_ok());
    let starts_at = |at: usize| is_xid(&parts[at]) && (at == 0 || parts[at - 1].as_os_str() == DIR);
    let tail = (parts.len().saturating_sub(2)..parts.len()).find(|&at| starts_at(at)).map(|at| &parts[at..]);
    let tail = tail.filter(|tail| tail.iter().all(|part| matches!(part, Component::Normal(_))));
    let refusal = || Usage(format!("{given:?} is not a name that `undo-bin rescued` lists, such as 12/etc%app.conf"));
    tail.map(|tail| tail.iter().collect()).ok_or_else(refusal)
}

/// The name of one file, rescued or discarded.
fn parse_file(given: &Path) -> Result<PathBuf, Usage> {
    let parts: Vec<Component> = given.components().collect();
    match parts[..] {
        [top, Component::Normal(_), Component::Normal(_)] if top.as_os_str() == DISCARDED => Ok(parts.iter().collect()),
        _ => match parse(given)? {
            name if name.components().count() == 2 => Ok(name),
            name => Err(Usage(format!("{} is a transaction; name one of its files", shown_path(&name)))),
        },
    }
}

fn list(root: &Root, with_discarded: bool) -> Result<()> {
    let (mut out, mut entries) = (io::BufWriter::new(io::stdout().lock()), Vec::new());
    let discarded = if with_discarded { rescued::discarded(&root.path)? } else { Vec::new() };
    for name in rescued::rescued(&root.path)?.into_iter().chain(discarded) {
        let meta = match path_of(&root.path, &name)?.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            meta => meta.with_context(|| shown_path(&name))?,
        };
        let origin = origin(&name);
        let kind = match meta.file_type() {
            kind if kind.is_file() => "file",
            kind if kind.is_dir() => "dir",
            kind if kind.is_symlink() => "symlink",
            _ => "other",
        };
        if root.json {
            let (name, from) = (Bytes::from(&*name), origin.as_deref().map(Bytes::from));
            entries.push(json!({ "name": name, "type": kind, "size": meta.len(), "from": from }));
        } else {
            let what = if meta.is_file() { humansize::format_size(meta.len(), humansize::BINARY) } else { kind.into() };
            let from = origin.map(|path| format!(", from {}", shown_path(&path))).unwrap_or_default();
            writeln!(out, "{}  ({what}{from})", shown_path(&name))?;
        }
    }
    if root.json {
        writeln!(out, "{}", json!({ "rescued": entries }))?;
    }
    Ok(out.flush()?)
}

/// No `names` means all. Each is checked before any is deleted.
fn clear(root: &Root, names: &[PathBuf]) -> Result<()> {
    anyhow::ensure!(
        !names.iter().any(|name| name.starts_with(DISCARDED)),
        Usage("discarded files go by themselves after a day; `undo-bin forget --all` deletes them, and history".into())
    );
    let wanted = names.iter().map(|name| parse(name)).collect::<Result<Vec<_>, _>>()?;
    for name in &wanted {
        path_of(&root.path, name)?.symlink_metadata().with_context(|| shown_path(name))?;
    }
    let wanted: std::collections::HashSet<&Path> = wanted.iter().map(PathBuf::as_path).collect();
    let mut doomed = rescued::rescued(&root.path)?;
    doomed.retain(|name| names.is_empty() || name.ancestors().any(|name| wanted.contains(name)));
    for name in &doomed {
        rescued::delete(&root.path, name).with_context(|| format!("cannot delete {}", shown_path(name)))?;
    }
    let cleared: Vec<Bytes> = doomed.iter().map(|name| name.as_path().into()).collect();
    say(
        root.json,
        json!({ "cleared": cleared }),
        format_args!("deleted {}", count(doomed.len() as u64, "rescued file")),
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_lead_out_of_the_rescued_files() {
        let parse = |given: &str| super::parse(given.as_ref()).ok().map(|name| name.to_string_lossy().into_owned());
        for (given, name) in [
            ("7", "7"),
            ("7/a%b", "7/a%b"),
            (".undo/rescued/7/8", "7/8"),
            ("/s/rescued/7/", "7"),
            ("history/a", "history/a"),
        ] {
            assert_eq!(parse(given).as_deref(), Some(name));
        }
        for given in ["", ".", "..", "7/..", "../log", "a%b", "7/a/b", "/7/a", "stash/7"] {
            assert_eq!(parse(given), None, "{given}");
        }
    }
}
