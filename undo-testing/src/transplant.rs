//! A disk on which an unpacked tree has the identities that it had when it was packed.
//!
//! A store knows objects by inode number and birth time, and tar restores neither. The process also appears to be the
//! user who packed the tree, so any user can open a packed store.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use undo_disk::{Disk, Handle, Linux, Node, Stat};
use undo_fs::{Backend, Options, RenameFlag, Store, Timestamp};
use undo_wal::storage::Directory;

/// For each object beneath `root`, a line: its name, inode number, birth time, ctime, uid and gid.
pub fn identities(root: &Path) -> String {
    let script = "find . -exec stat -c '%n %i %.9W %.9Z %u %g' {} +";
    let output = Command::new("sh").args(["-c", script]).env("LC_ALL", "C").current_dir(root).output();
    String::from_utf8(output.expect("sh cannot be run").stdout).expect("a name is not UTF-8")
}

/// Opens the store of an unpacked `root`. `packed` is what [`identities`] gave before the tree was packed.
pub fn open(options: &Options, root: &Path, packed: &str) -> Store {
    let (then, now) = (parse(packed), parse(&identities(root)));
    let past = Past {
        user: then["."].owner,
        real_user: now["."].owner,
        objects: now.iter().map(|(name, now)| ((now.ino, now.born), (now.ctime, then[name]))).collect(),
    };
    let disk = Transplant(Linux::open(root, Backend::Auto).expect("the root cannot be opened"), Arc::new(past));
    let open_log = || Ok(Arc::new(Directory::open(root.join(".undo/log"), Backend::Auto)?) as _);
    options.open_on(Arc::new(disk), open_log).expect("the store cannot be opened")
}

/// One line of [`identities`].
#[derive(Clone, Copy, Debug)]
struct Row {
    ino: u64,
    born: Timestamp,
    ctime: Timestamp,
    owner: (u32, u32),
}

fn parse(text: &str) -> HashMap<String, Row> {
    let time = |text: &str| {
        let (sec, nsec) = text.split_once('.')?;
        Some(Timestamp { sec: sec.parse().ok()?, nsec: nsec.parse().ok()? })
    };
    let row = |line: &str| {
        let [name, ino, born, ctime, uid, gid] = line.split(' ').collect::<Vec<_>>().try_into().ok()?;
        let owner = (uid.parse().ok()?, gid.parse().ok()?);
        Some((name.into(), Row { ino: ino.parse().ok()?, born: time(born)?, ctime: time(ctime)?, owner }))
    };
    text.lines().map(|line| row(line).unwrap_or_else(|| panic!("{line:?} is no identity"))).collect()
}

#[derive(Debug)]
struct Past {
    /// The uid and gid that packed the tree.
    user: (u32, u32),
    /// The uid and gid that unpacked it.
    real_user: (u32, u32),
    /// By an object's real identity: its ctime once unpacked, and what it was when packed.
    objects: HashMap<(u64, Timestamp), (Timestamp, Row)>,
}

#[derive(Debug)]
struct Transplant<T>(T, Arc<Past>);

impl<T> Transplant<T> {
    fn wrap(&self, node: Handle) -> Handle {
        Arc::new(Transplant(node, self.1.clone()))
    }
}

fn inner(node: &dyn Node) -> &Handle {
    &(node as &dyn Any).downcast_ref::<Transplant<Handle>>().expect("the node is of another disk").0
}

macro_rules! pass_on {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($arg: $type),*) -> $result { self.0.$name($($arg),*) })*
    };
}

impl Disk for Transplant<Linux> {
    pass_on! {
        path() -> &Path;
        now() -> std::time::SystemTime;
        is_short_of_handles() -> bool;
        sync_everything() -> io::Result<()>;
    }

    fn uid(&self) -> u32 {
        self.1.user.0
    }

    fn may_use_group(&self, gid: u32) -> bool {
        gid == self.1.user.1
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
        let stat = Stat { uid: self.1.user.0, gid: self.1.user.1, ..stat };
        let Some(&(unpacked, old)) = self.1.objects.get(&(stat.ino, stat.born)) else { return Ok(stat) };
        let ctime = if stat.ctime == unpacked { old.ctime } else { stat.ctime };
        Ok(Stat { ino: old.ino, born: old.born, ctime, ..stat })
    }

    fn chown(&self, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
        let Past { user, real_user, .. } = *self.1;
        assert_eq!((uid.unwrap_or(user.0), gid.unwrap_or(user.1)), user, "a packed tree has only one owner");
        self.0.chown(uid.and(Some(real_user.0)), gid.and(Some(real_user.1)))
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
