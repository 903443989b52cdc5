//! `rescued`: listing, restoring and deleting what undo has set aside.
//!
//! A rescued file lies in the store, as `rescued/XID/NAME`, and `XID/NAME` is what these commands call it. What comes
//! out of history has `history` in place of the XID. What a rollback has discarded is called `discarded/XID/NAME`.

mod restore;

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use undo_rpc::Bytes;

use crate::args::{Global, Rescued};
use crate::output::{Usage, count, say, shown_path};
use crate::root::Root;

const DIR: &str = "rescued";
const DISCARDED: &str = "discarded";
const HISTORY: &str = "history";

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

fn top(root: &Root) -> io::Result<PathBuf> {
    Ok(undo_home::store_dir(&root.path)?.join(DIR))
}

/// Where the file is that these commands call `name`.
fn path_of(root: &Root, name: &Path) -> io::Result<PathBuf> {
    match name.strip_prefix(DISCARDED) {
        Ok(rest) => Ok(undo_home::discarded_dir(&root.path)?.join(rest)),
        Err(_) => Ok(top(root)?.join(name)),
    }
}

/// Every name, newest transaction first.
fn all(top: &Path) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    if top.try_exists()? {
        let newest_first = |entry: &walkdir::DirEntry| {
            let xid = Path::new(entry.file_name()).file_stem().and_then(|stem| stem.to_str()?.parse::<u64>().ok());
            let xid = xid.filter(|_| entry.depth() == 1);
            (std::cmp::Reverse(xid), entry.file_name().to_owned())
        };
        for entry in walkdir::WalkDir::new(top).min_depth(2).max_depth(2).sort_by_key(newest_first) {
            // The walk opens each directory that it lists, and a rescued one may be unreadable.
            match entry {
                Err(error) if error.depth() == 2 => {}
                // Discarded files can expire at any time.
                Err(error) if error.io_error().is_some_and(|it| it.kind() == io::ErrorKind::NotFound) => {}
                entry => names.push(entry?.path().strip_prefix(top)?.into()),
            }
        }
    }
    Ok(names)
}

/// `XID/NAME` or `XID`, from that or from any path that ends in `rescued/` and that, as other commands print it.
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
    let mut tops = vec![(top(root)?, "")];
    if with_discarded {
        tops.push((undo_home::discarded_dir(&root.path)?, DISCARDED));
    }
    let mut files = Vec::new();
    for (top, prefix) in tops {
        files.extend(all(&top)?.into_iter().map(|name| (top.join(&name), Path::new(prefix).join(name))));
    }
    for (path, name) in files {
        let meta = match path.symlink_metadata() {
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

fn origin(name: &Path) -> Option<PathBuf> {
    undo_tree::rescued_from(name.file_name().filter(|_| !name.starts_with(HISTORY))?)
}

/// No `names` means all. Each is checked before any is deleted.
fn clear(root: &Root, names: &[PathBuf]) -> Result<()> {
    anyhow::ensure!(
        !names.iter().any(|name| name.starts_with(DISCARDED)),
        Usage("discarded files go by themselves after a day; `undo-bin forget --all` deletes them, and history".into())
    );
    let (top, wanted) = (top(root)?, names.iter().map(|name| parse(name)).collect::<Result<Vec<_>, _>>()?);
    for name in &wanted {
        top.join(name).symlink_metadata().with_context(|| shown_path(name))?;
    }
    let wanted: std::collections::HashSet<&Path> = wanted.iter().map(PathBuf::as_path).collect();
    let mut doomed = all(&top)?;
    doomed.retain(|name| names.is_empty() || name.ancestors().any(|name| wanted.contains(name)));
    for name in &doomed {
        delete(&top.join(name)).with_context(|| format!("cannot delete {}", shown_path(name)))?;
    }
    let cleared: Vec<Bytes> = doomed.iter().map(|name| name.as_path().into()).collect();
    say(
        root.json,
        json!({ "cleared": cleared }),
        format_args!("deleted {}", count(doomed.len() as u64, "rescued file")),
    );
    Ok(())
}

fn delete(path: &Path) -> Result<()> {
    if !path.symlink_metadata()?.is_dir() {
        return Ok(std::fs::remove_file(path)?);
    }
    // Undo rescues what it cannot delete, and that includes a directory in which something is mounted.
    let mut dirs = vec![path.to_owned()];
    while let Some(dir) = dirs.pop() {
        let stat = rustix::fs::statx(
            rustix::fs::CWD,
            &dir,
            rustix::fs::AtFlags::SYMLINK_NOFOLLOW,
            rustix::fs::StatxFlags::MODE,
        )?;
        anyhow::ensure!(
            !stat.stx_attributes.contains(rustix::fs::StatxAttributes::MOUNT_ROOT),
            "{dir:?} is a mount point"
        );
        if stat.stx_mode & 0o700 != 0o700 {
            std::fs::set_permissions(&dir, std::fs::Permissions::from_mode(u32::from(stat.stx_mode) | 0o700))?;
        }
        for entry in dir.read_dir()? {
            let entry = entry?;
            dirs.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    Ok(std::fs::remove_dir_all(path)?)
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
