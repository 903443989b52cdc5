//! A disk on which an unpacked tree has the identities that it had when it was packed.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use undo_fs::disk::{Disk, Handle, Linux, Node, Stat};
use undo_fs::{RenameFlag, Timestamp};

/// For each object, by name: its inode number, birth time, ctime, uid and gid.
pub(crate) fn identities(root: &Path) -> String {
    let script = "find . -exec stat -c '%n %i %.9W %.9Z %u %g' {} +";
    String::from_utf8(
        Command::new("sh").args(["-c", script]).env("LC_ALL", "C").current_dir(root).output().unwrap().stdout,
    )
    .unwrap()
}

type Old = Arc<HashMap<(u64, Timestamp), Vec<String>>>;

#[derive(Debug)]
pub(crate) struct Transplant<T>(T, Old);

fn time(text: &str) -> Timestamp {
    let (sec, nsec) = text.split_once('.').unwrap();
    Timestamp { sec: sec.parse().unwrap(), nsec: nsec.parse().unwrap() }
}

impl Transplant<Linux> {
    pub(crate) fn new(root: &Path, old: &str) -> Self {
        let table = |text: &str| -> HashMap<String, Vec<String>> {
            text.lines()
                .map(|line| line.split(' ').map(String::from).collect::<Vec<_>>())
                .map(|row| (row[0].clone(), row))
                .collect()
        };
        let old = table(old);
        let new = table(&identities(root))
            .into_iter()
            .map(|(name, row)| ((row[1].parse().unwrap(), time(&row[2])), old[&name].clone()));
        Transplant(Linux::open(root, undo_fs::Backend::Auto).unwrap(), Arc::new(new.collect()))
    }
}

impl<T> Transplant<T> {
    fn wrap(&self, node: Handle) -> Handle {
        Arc::new(Transplant(node, self.1.clone()))
    }
}

fn inner(node: &dyn Node) -> &Handle {
    &(node as &dyn Any).downcast_ref::<Transplant<Handle>>().unwrap().0
}

macro_rules! pass_on {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($arg: $type),*) -> $result { self.0.$name($($arg),*) })*
    };
}

impl Disk for Transplant<Linux> {
    pass_on! {
        path() -> &Path;
        uid() -> u32;
        may_use_group(gid: u32) -> bool;
        now() -> std::time::SystemTime;
        is_short_of_handles() -> bool;
        sync_everything() -> io::Result<()>;
    }

    fn root(&self) -> Handle {
        self.wrap(self.0.root())
    }

    fn sync(&self, nodes: &[Handle]) -> io::Result<bool> {
        self.0.sync(&nodes.iter().map(|node| inner(&**node).clone()).collect::<Vec<_>>())
    }
}

impl Node for Transplant<Handle> {
    pass_on! {
        names(visit: &mut dyn FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<()>;
        target() -> io::Result<Vec<u8>>;
        xattr_names() -> io::Result<Vec<Vec<u8>>>;
        xattr(name: &[u8]) -> io::Result<Vec<u8>>;
        set_xattr(name: &[u8], value: Option<&[u8]>) -> io::Result<()>;
        chmod(mode: u32) -> io::Result<()>;
        chown(uid: Option<u32>, gid: Option<u32>) -> io::Result<()>;
        set_mtime(mtime: Timestamp) -> io::Result<()>;
        make_dir(name: &[u8], mode: u32) -> io::Result<()>;
        make_symlink(name: &[u8], target: &[u8]) -> io::Result<()>;
        unlink(name: &[u8]) -> io::Result<()>;
        remove_dir(name: &[u8]) -> io::Result<()>;
        read_at(buffer: &mut [u8], offset: u64) -> io::Result<usize>;
        write_at(bytes: &[u8], offset: u64) -> io::Result<()>;
        set_len(len: u64) -> io::Result<()>;
        punch_hole(range: Range<u64>) -> io::Result<()>;
        next_hole(offset: u64) -> io::Result<u64>;
        next_data(offset: u64) -> io::Result<Option<u64>>;
    }

    fn stat(&self) -> io::Result<Stat> {
        let stat = self.0.stat()?;
        let Some(old) = self.1.get(&(stat.ino, stat.born)) else { return Ok(stat) };
        let (ino, uid, gid) = (old[1].parse().unwrap(), old[4].parse().unwrap(), old[5].parse().unwrap());
        Ok(Stat { ino, born: time(&old[2]), ctime: time(&old[3]), uid, gid, ..stat })
    }

    fn lookup(&self, name: &[u8]) -> io::Result<(Handle, Stat)> {
        let node = self.wrap(self.0.lookup(name)?.0);
        node.stat().map(|stat| (node, stat))
    }

    fn make_file(&self, mode: u32) -> io::Result<Handle> {
        self.0.make_file(mode).map(|node| self.wrap(node))
    }

    fn open(&self, write: bool) -> io::Result<Handle> {
        self.0.open(write).map(|node| self.wrap(node))
    }

    fn link(&self, name: &[u8], node: &dyn Node) -> io::Result<()> {
        self.0.link(name, &**inner(node))
    }

    fn rename(&self, name: &[u8], to: &dyn Node, to_name: &[u8], flag: RenameFlag) -> io::Result<()> {
        self.0.rename(name, &**inner(to), to_name, flag)
    }
}
