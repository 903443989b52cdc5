//! Random changes in a small tree, made by a process that is told each burst's seed. Most names are taken, so the changes
//! get in each other's way, and many fail.

use std::fs::{self, File};
use std::io::{self, BufRead, Write};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use fastrand::Rng;
use rustix::fs::{CWD, RenameFlags, XattrFlags};

use crate::shell::cmd;

const LARGE: u64 = 5 << 20;

#[derive(clap::Args)]
pub(crate) struct Worker {
    /// A directory outside the root, on its filesystem
    outside: PathBuf,
}

/// The changes of one process, with the files that it keeps open from burst to burst.
pub(super) struct Changer {
    pub(super) top: PathBuf,
    pub(super) outside: PathBuf,
    pub(super) open: Vec<File>,
}

impl Changer {
    fn path(&self, rng: &mut Rng) -> PathBuf {
        (0..rng.choice([1, 1, 2, 2, 3]).unwrap_or(1))
            .fold(self.top.clone(), |path, _| path.join(rng.char('a'..='d').to_string()))
    }

    pub(super) fn burst(&mut self, seed: u64, count: usize) {
        let mut rng = Rng::with_seed(seed);
        // A change that fails is part of the test, and fails in the same way bare.
        (0..count).for_each(|_| drop(self.change(&mut rng)));
    }

    fn change(&mut self, rng: &mut Rng) -> io::Result<()> {
        let (path, other) = (self.path(rng), self.path(rng));
        let bytes = format!("{}\n", rng.u64(..)).repeat(rng.choice([1, 1, 1, 300, 2000]).unwrap_or(1)).into_bytes();
        let (offset, away) = (rng.choice([0, 9, 5000, LARGE]).unwrap_or(0), self.outside.join(rng.u64(..).to_string()));
        match rng.u8(..22) {
            0..=2 => fs::create_dir(path),
            3..=5 => fs::write(path, bytes),
            6 => File::options().append(true).open(path)?.write_all(&bytes),
            7 => File::options().write(true).open(path)?.write_all_at(&bytes, offset),
            8 => File::options().append(true).open(path)?.set_len(offset),
            9 => fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)),
            10 => fs::remove_dir_all(path),
            11 | 12 => fs::rename(path, other),
            13 => Ok(rustix::fs::renameat_with(CWD, path, CWD, other, RenameFlags::EXCHANGE)?),
            14 => fs::hard_link(path, other),
            15 => symlink(other.file_name().map_or(Path::new("a"), Path::new), path),
            16 => fs::set_permissions(path, fs::Permissions::from_mode(0o700 | rng.u32(..0o100))),
            17 => Ok(rustix::fs::setxattr(path, "user.note", &bytes[..8], XattrFlags::empty())?),
            18 => File::open(path)?.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(rng.u64(..1 << 30))),
            19 if rng.bool() => fs::rename(path, away),
            19 => fs::write(&away, bytes).and_then(|()| fs::rename(away, path)),
            20 => {
                let appends = rng.bool();
                self.open.push(File::options().create(true).truncate(false).append(appends).write(true).open(path)?);
                self.open.drain(..self.open.len().saturating_sub(3));
                Ok(())
            }
            _ => {
                // What is written to a file that has left the tree alters the entry that holds it, as the manual says.
                let is_named = |file: &&File| {
                    let path = fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(*file)));
                    path.is_ok_and(|path| path.starts_with(&self.top) && path.exists())
                };
                self.open.iter().filter(is_named).try_for_each(|file| file.write_all_at(&bytes, offset))
            }
        }
    }
}

/// Obeys the lines of standard input, and answers each. `SEED COUNT` is a burst, and `close` closes the open files.
pub(crate) fn work(Worker { outside }: Worker) -> Result<()> {
    let mut changer = Changer { top: std::env::current_dir()?, outside, open: Vec::new() };
    println!("{}", std::os::unix::process::parent_id());
    for line in io::stdin().lock().lines() {
        match line?.split(' ').collect::<Vec<_>>()[..] {
            [seed, count] => changer.burst(seed.parse()?, count.parse()?),
            // Several processes race each other within one recording.
            [seed, count, "racing"] => {
                let start = |turn: u64| {
                    let mut child = cmd!(std::env::current_exe()?, "record-worker", &changer.outside)
                        .stdin(Stdio::piped())
                        .stdout(Stdio::null())
                        .spawn()?;
                    writeln!(child.stdin.take().context("no input")?, "{} {count}", seed.parse::<u64>()? ^ turn)?;
                    anyhow::Ok(child)
                };
                for mut child in [start(1)?, start(2)?, start(3)?] {
                    child.wait()?;
                }
            }
            _ => changer.open.clear(),
        }
        println!("done");
    }
    Ok(())
}
