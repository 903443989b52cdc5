//! The mounts of a nested sandbox: which of them are its own, and where the others lead.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FsWord};
use rustix::io::{Errno, Result};
use rustix::time::{ClockId, clock_gettime};

use crate::credentials::Proc;
use crate::stat::{Object, Stat};

/// tmpfs and ramfs, whose files end with their last mount.
const IN_MEMORY: [FsWord; 2] = [0x0102_1994, 0x8584_58f6];

/// A line of proc_pid_mountinfo(5).
#[derive(Debug, PartialEq)]
struct Mount {
    id: u64,
    device: (u32, u32),
    /// The directory that it shows, from the top of its filesystem.
    source: PathBuf,
    point: PathBuf,
}

/// Decodes a path of `mountinfo`, in which white space and backslashes are in octal, as in `\040`.
fn unescaped(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let octal = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok();
        let escape = rest.split_at_checked(3).filter(|_| first == b'\\');
        let (byte, rest) = escape.and_then(|(digits, rest)| Some((octal(digits)?, rest))).unwrap_or((first, rest));
        path.push(byte);
        field = rest;
    }
    OsString::from_vec(path).into()
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Mount> {
        let mut fields = line.split(|&byte| byte == b' ');
        let id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let (major, minor) = str::from_utf8(fields.nth(1)?).ok()?.split_once(':')?;
        let device = (major.parse().ok()?, minor.parse().ok()?);
        Some(Mount { id, device, source: unescaped(fields.next()?), point: unescaped(fields.next()?) })
    }

    /// The mounts that a process sees. `process` is its name in `/proc`.
    fn all(proc: &Proc, process: &str) -> Result<Vec<Mount>> {
        let text = proc.read(&format!("{process}/mountinfo"))?;
        let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        lines.map(|line| Mount::parse(line).ok_or(Errno::IO)).collect()
    }
}

pub struct Mounts {
    /// When the run began, by the clock that stamps files.
    began: (i64, u32),
    /// The supervisor's own mounts, as last read.
    own: Vec<Mount>,
}

impl Mounts {
    pub(crate) fn new() -> Mounts {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Mounts { began: (now.tv_sec, now.tv_nsec as u32), own: Vec::new() }
    }

    /// Whether `object` lies in memory that only a sandbox of the command has mounted.
    pub fn is_private(&mut self, proc: &Proc, object: &Object) -> Result<bool> {
        let Stat { born, device, mount, .. } = object.stat;
        // The command may enter the namespace of a container that was there before. An older kernel gives no birth time.
        let is_older = born.sec != 0 && (born.sec, born.nsec) < self.began;
        let is_known = self.own.iter().any(|own| (own.id, own.device) == (mount, device));
        if is_older || is_known || !IN_MEMORY.contains(&fs::fstatfs(&object.fd)?.f_type) {
            return Ok(false);
        }
        self.own = Mount::all(proc, "self")?;
        Ok(self.own.iter().all(|own| own.device != device))
    }
}

/// Whether `path` leads the supervisor to `object`.
pub fn leads_to(path: &Path, object: &Stat) -> bool {
    Stat::at(fs::CWD, path).is_ok_and(|found| found.is_some_and(|found| found.is(object)))
}

/// The supervisor's path to `object`, if it has one, and else that of `thread`. `None` if it is too long to tell.
pub fn path_of(proc: &Proc, thread: u32, object: &Object) -> Result<Option<PathBuf>> {
    let path = match proc.path_of(&object.fd) {
        Err(Errno::NAMETOOLONG) => return Ok(None),
        path => PathBuf::from(OsString::from_vec(path?)),
    };
    // In another mount namespace, the same path can lead elsewhere.
    if path.is_relative() || leads_to(&path, &object.stat) {
        return Ok(Some(path));
    }
    Ok(own_path(proc, thread, &object.stat, &path)?.or(Some(path)))
}

/// The supervisor's path to `object`, which `thread` has reached as `path` through a mount of its own.
fn own_path(proc: &Proc, thread: u32, object: &Stat, path: &Path) -> Result<Option<PathBuf>> {
    let theirs = Mount::all(proc, &thread.to_string())?;
    let Some(theirs) = theirs.iter().find(|mount| mount.id == object.mount) else { return Ok(None) };
    // A `chroot` shifts the mount point that the thread is shown, so each ending of the path is tried.
    let endings = || path.ancestors().filter_map(|start| path.strip_prefix(start).ok());
    Ok(Mount::all(proc, "self")?.iter().filter(|own| own.device == theirs.device).find_map(|own| {
        let top = own.point.join(theirs.source.strip_prefix(&own.source).ok()?);
        endings().map(|rest| top.join(rest).components().collect()).find(|path: &PathBuf| leads_to(path, object))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_its_paths_unescaped() {
        let mount = Mount::parse(br"36 35 98:1 /a\040b /mnt\134\9 rw master:1 - ext3 /dev/root rw");
        assert_eq!(mount, Some(Mount { id: 36, device: (98, 1), source: "/a b".into(), point: r"/mnt\\9".into() }));
        assert_eq!(Mount::parse(b"36 35 98:1 /"), None);
    }
}
