//! `rescued restore`: copying something rescued back into the tree.
//!
//! It is one transaction, and history keeps it, so what it replaces can be had back. The rescued copy stays.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde_json::json;
use undo_rpc::reply::FileType;
use undo_rpc::{Bytes, Client, Op, Timestamp};
use undo_screen::shown_path;

use crate::output::{Usage, say};
use crate::paths;
use crate::root::{Root, roll_back_quietly};
use crate::signals::{self, Phase};

/// The kernel's limit for one xattr, and for a list of their names.
const XATTR_MAX: usize = 1 << 16;

pub(super) fn restore(root: &Root, given: &Path, to: Option<&Path>, force: bool) -> Result<()> {
    let name = super::parse_file(given)?;
    let (source, shown) = (super::path_of(&root.path, &name)?, shown_path(&name));
    let meta = source.symlink_metadata().with_context(|| shown.clone())?;
    let destination = match to {
        Some(path) => paths::from_root(&root.path, path)?,
        None => {
            super::origin(&name).ok_or_else(|| Usage(format!("{shown} does not tell where it belongs; give --to")))?
        }
    };
    ensure!(
        destination != Path::new(""),
        Usage("--to takes the path that it is to have, and not its directory".into())
    );

    let mut client = root.client()?;
    client.cancel_when(|| signals::caught().is_some())?;
    signals::try_enter(Phase::Working)?;
    client.begin_labelled(Some(&format!("rescued restore {shown}")), Some(0), None)?;
    let copied = occupant(&mut client, &destination).and_then(|occupant| match occupant {
        Some(FileType::Dir) if !meta.is_dir() => {
            bail!("{} is a directory; give --to the path that the file is to have", shown_path(&destination))
        }
        Some(FileType::Dir) if !force => {
            bail!(
                "{} exists; replace it and all that it holds with --force, or give another path with --to",
                shown_path(&destination)
            )
        }
        Some(_) if !force => {
            bail!("{} exists; replace it with --force, or give another path with --to", shown_path(&destination))
        }
        // A rescued edit is a private copy of the bytes alone. A `put` leaves the file its mode, owner and xattrs.
        Some(FileType::File) if meta.is_file() => {
            let put = Op::Put { path: destination.clone(), data: Vec::new(), mode: None };
            fill(&mut client, put, &destination, &source)
        }
        _ => {
            client.apply(Vec::from_iter(occupant.map(|_| Op::RemoveTree { path: destination.clone() })))?;
            copy(&mut client, &source, &destination)
        }
    });
    copied.and_then(|()| Ok(signals::try_enter(Phase::Deciding)?)).inspect_err(|_| roll_back_quietly(&mut client))?;
    client.commit()?;
    root.note_kept();
    say(
        root.json,
        json!({ "restored": Bytes::from(&*name), "to": Bytes::from(&*destination) }),
        format_args!("restored {}; the copy {shown} is still there", shown_path(&destination)),
    );
    Ok(())
}

/// Makes the directories on the way to `path`, locks it, and says what is there.
fn occupant(client: &mut Client, path: &Path) -> Result<Option<FileType>> {
    if let Some(parent) = path.parent().filter(|parent| *parent != Path::new("")) {
        // The parent is made only if it is missing, since a symlink to a directory will do too.
        if client.stat(parent, None).is_err() {
            client.apply([Op::Mkdir { path: parent.into(), mode: None, parents: true }])?;
        }
    }
    client.apply([Op::Lock { path: path.into() }])?;
    match client.stat(path, None) {
        Err(error) if error.errno == Some(Errno::NOENT.raw_os_error()) => Ok(None),
        stat => Ok(Some(stat?.kind)),
    }
}

/// Applies `make`, which makes a file at `path`, with the data and the holes of `source`.
fn fill(client: &mut Client, make: Op, path: &Path, source: &Path) -> Result<()> {
    let file = File::open(source).with_context(|| format!("{source:?}"))?;
    let length = file.metadata()?.len();
    let find = |from| seek(&file, from).or_else(|error| if error == Errno::NXIO { Ok(length) } else { Err(error) });
    if find(SeekFrom::Hole(0))? >= length {
        seek(&file, SeekFrom::Start(0))?;
        return Ok(client.apply_from(make, &file)?);
    }
    client.apply([make, Op::Truncate { path: path.into(), length }])?;
    let mut start = find(SeekFrom::Data(0))?;
    while start < length {
        let end = find(SeekFrom::Hole(start))?;
        seek(&file, SeekFrom::Start(start))?;
        let write = Op::Write { path: path.into(), data: Vec::new(), offset: Some(start) };
        client.apply_from(write, (&file).take(end.saturating_sub(start)))?;
        signals::check()?;
        start = find(SeekFrom::Data(end))?;
    }
    Ok(())
}

fn copy(client: &mut Client, source: &Path, destination: &Path) -> Result<()> {
    let (mut first_links, mut attributes) = (HashMap::<u64, PathBuf>::new(), Vec::new());
    for entry in walkdir::WalkDir::new(source).follow_root_links(false) {
        let entry = entry?;
        let (from, meta) = (entry.path(), entry.metadata()?);
        let path: PathBuf = destination.components().chain(from.strip_prefix(source)?.components()).collect();
        signals::check()?;
        if let Some(first) = first_links.get(&meta.ino()) {
            client.apply([Op::Link { from: first.clone(), to: path }])?;
            continue;
        } else if meta.is_dir() {
            client.apply([Op::Mkdir { path: path.clone(), mode: Some(0o700), parents: false }])?;
        } else if meta.is_symlink() {
            client.apply([Op::Symlink { path: path.clone(), target: from.read_link()? }])?;
        } else {
            ensure!(meta.is_file(), "{from:?} is a pipe, a socket or a device; move it by hand");
            fill(client, Op::Create { path: path.clone(), data: Vec::new(), mode: Some(0o600) }, &path, from)?;
        }
        first_links.extend((!meta.is_dir() && meta.nlink() > 1).then(|| (meta.ino(), path.clone())));
        attributes.push(attributes_of(from, &meta, path).with_context(|| format!("{from:?}"))?);
    }
    // A directory's attributes are set after those of its entries, since its mode may deny access to them.
    attributes.into_iter().rev().try_for_each(|ops| Ok(client.apply(ops)?))
}

/// What gives `path` the attributes of `from`. As with `cp -p`, only root keeps the owner.
fn attributes_of(from: &Path, meta: &Metadata, path: PathBuf) -> Result<Vec<Op>> {
    let is_root = rustix::process::geteuid().is_root();
    let mut ops =
        Vec::from_iter(is_root.then(|| Op::Chown { path: path.clone(), uid: Some(meta.uid()), gid: Some(meta.gid()) }));
    let (mut names, mut value) = (vec![0; XATTR_MAX], vec![0; XATTR_MAX]);
    let len = rustix::fs::llistxattr(from, &mut names)
        .or_else(|error| if error == Errno::NOTSUP { Ok(0) } else { Err(error) })?;
    for name in names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        if is_root || !name.starts_with(b"security.") {
            let len = rustix::fs::lgetxattr(from, name, &mut value)?;
            ops.push(Op::SetXattr { path: path.clone(), name: name.into(), data: value[..len].into() });
        }
    }
    ops.push(Op::SetMtime {
        path: path.clone(),
        mtime: Timestamp { sec: meta.mtime(), nsec: meta.mtime_nsec() as u32 },
    });
    ops.extend((!meta.is_symlink()).then(|| Op::Chmod { path, mode: meta.mode() & 0o7777 }));
    Ok(ops)
}
