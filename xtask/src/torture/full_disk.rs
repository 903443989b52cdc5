//! On a full filesystem the store opens, rolls back and reads correctly.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use undo_rpc::Op;

use super::writer::{compare, on_disk, through};
use crate::daemon::Daemon;
use crate::image::Image;

/// Writes until not one more block fits.
fn fill(path: &Path) -> Result<()> {
    let mut file = std::fs::OpenOptions::new().append(true).create(true).open(path)?;
    for size in [1 << 20, 4096, 4096] {
        let block = vec![1; size];
        let full = std::iter::repeat_with(|| file.write_all(&block)).find_map(Result::err);
        ensure!(full.as_ref().is_some_and(|error| error.kind() == std::io::ErrorKind::StorageFull), "{full:?}");
        rustix::fs::syncfs(&file)?;
    }
    Ok(())
}

pub(super) fn check(program: &Path, filesystem: &str) -> Result<()> {
    let image = Image::new(filesystem, 320 << 20)?;
    let (root, filler, top) = (image.mount_point().join("root"), image.mount_point().join("filler"), Path::new("d"));
    let path = |file: usize| top.join(file.to_string());
    let mut daemon = Daemon::start(program, &root, &["--workers", "0"])?;
    daemon.client.apply([Op::Mkdir { path: top.into(), mode: None, parents: false }])?;
    daemon.client.apply(
        (0..200).map(|file| Op::Put { path: path(file), data: vec![7; 10_000], mode: None }).collect::<Vec<_>>(),
    )?;
    daemon.client.drain()?;
    let before = on_disk(&root, top, "")?;
    let change = |file: usize| match file % 4 {
        0 => Op::Truncate { path: path(file), length: 0 },
        1 => Op::Write { path: path(file), data: vec![9; 5000], offset: Some(100) },
        2 => Op::Put { path: path(file), data: vec![9; 5000], mode: None },
        _ => Op::Unlink { path: path(file) },
    };
    for crashes in [false, true] {
        daemon.client.begin()?;
        daemon.client.apply((0..200).map(change).collect::<Vec<_>>())?;
        fill(&filler)?;
        if crashes {
            drop(daemon);
            daemon = Daemon::start(program, &root, &["--workers", "0"])?;
        } else {
            let refusal = daemon.client.apply([Op::Put { path: path(0), data: vec![9; 8 << 20], mode: None }]);
            ensure!(refusal.is_err_and(|error| error.errno == Some(libc::ENOSPC)), "the disk is not full");
            daemon.client.rollback(false)?;
        }
        compare(&before, &through(&mut daemon.client, top, "")?)?;
        // The ballast pays for the blocks that undo needs.
        daemon.client.drain()?;
        compare(&before, &on_disk(&root, top, "")?)?;
        std::fs::remove_file(&filler)?;
        rustix::fs::syncfs(std::fs::File::open(&root)?)?;
    }
    drop(daemon);
    // The others make inodes for as long as they have blocks.
    if filesystem == "ext4" { without_inodes(program, &image.mount_point()) } else { Ok(()) }
}

/// A transaction that made many files is reverted when the filesystem can make no more.
fn without_inodes(program: &Path, mount_point: &Path) -> Result<()> {
    let root = mount_point.join("inodes");
    let mut daemon = Daemon::start(program, &root, &["--workers", "0"])?;
    let create = |file: usize| Op::Create { path: format!("f{file}").into(), data: Vec::new(), mode: None };
    daemon.client.begin()?;
    daemon.client.apply((0..1000).map(create).collect::<Vec<_>>())?;
    let full = (0..u32::MAX).find_map(|file| std::fs::File::create(mount_point.join(file.to_string())).err());
    ensure!(full.as_ref().is_some_and(|error| error.kind() == std::io::ErrorKind::StorageFull), "{full:?}");
    daemon.client.rollback(true)?;
    ensure!(on_disk(&root, "".as_ref(), "f")?.is_empty(), "files are left");
    Ok(())
}
