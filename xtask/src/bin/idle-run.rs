//! The floor of a `run` whose command changes nothing: the same system calls on the same store, and nothing else.
//!
//! It is a program of its own, since starting one is a part of the cost. It leaves out the rarer calls, so it errs on
//! the fast side. Its arguments are the store's directory and the command, and it starts in the root.
#![allow(unsafe_code)]

#[path = "../bench/filter.rs"]
mod filter;

use std::fs::{self, File};
use std::io::{Read, Result, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, openat, readlinkat, statx};

/// Finds the root's store, as each layer does for itself.
fn find_store(root: &Path, store: &Path) -> Result<()> {
    fs::metadata(root.canonicalize()?)?;
    rustix::fs::getxattr(root, "user.undo.store", &mut [0u8; 4200])?;
    fs::metadata(store.canonicalize()?)?;
    let tree = openat(File::open(store)?, "tree", OFlags::RDONLY, Mode::empty())?;
    File::from(tree).read_to_end(&mut Vec::with_capacity(4200)).map(drop)
}

/// Makes sure that the root lies in no store and beneath no other root.
fn search_above(root: &Path) {
    for dir in root.ancestors() {
        let _found = (fs::metadata(dir.join("format")), fs::metadata(dir));
    }
}

/// Checks the links in the root's `.undo`.
fn check_links(root: &File) -> Result<()> {
    rustix::fs::fgetxattr(root, "user.undo.store", &mut [0u8; 4200])?;
    let folder = File::from(openat(root, ".undo", OFlags::PATH, Mode::empty())?);
    folder.metadata()?;
    File::from(openat(&folder, ".gitignore", OFlags::RDONLY, Mode::empty())?).read_exact(&mut [0])?;
    ["format", "log", "stash", "rescued"].into_iter().try_for_each(|name| readlinkat(&folder, name, []).map(drop))?;
    for name in ["daemon", "socket", "unfinished"] {
        let _absent = readlinkat(&folder, name, []);
    }
    Ok(())
}

fn look_up(dir: &File, name: &str) -> Result<()> {
    let found = openat(dir, name, OFlags::PATH, Mode::empty())?;
    Ok(statx(found, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS).map(drop)?)
}

/// Locks the log and reads its last segment. Returns the descriptors that stay open.
fn open_store(store: &Path) -> Result<Vec<File>> {
    let (home, log) = (File::open(store)?, File::open(store.join("log"))?);
    log.lock()?;
    for name in ["/proc/sys/kernel/osrelease", "/proc/sys/kernel/random/boot_id", "/proc/thread-self/status"] {
        File::open(name)?.read_to_end(&mut Vec::with_capacity(4096))?;
    }
    let mut segment = None;
    for _ in 0..7 {
        let names = fs::read_dir(store.join("log"))?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        segment = names.into_iter().find(|path| path.extension().is_some_and(|ending| ending == "seg"));
        ["format", "stash"].into_iter().try_for_each(|name| look_up(&home, name))?;
    }
    let segment = File::open(segment.unwrap_or_default())?;
    let mut window = vec![0; 32 << 10];
    for offset in (0..segment.metadata()?.len()).step_by(window.len()) {
        segment.read_at(&mut window, offset)?;
    }
    (0..32).map(|_| home.try_clone()).chain([Ok(log), Ok(segment)]).collect()
}

/// Looks for rescued files, and reads the head of an entry of history.
fn read_status(store: &Path) -> Result<()> {
    for _ in 0..2 {
        look_up(&File::open(store)?, "rescued")?;
        fs::read_dir(store.join("rescued"))?.try_for_each(|entry| entry.map(drop))?;
    }
    let history = File::open(store.join(undo_home::history_of(rustix::process::geteuid().as_raw())))?;
    ["1", "1/papers", "1/papers/manifest"].into_iter().try_for_each(|path| look_up(&history, path))?;
    let manifest = File::from(openat(&history, "1/papers/manifest", OFlags::RDONLY, Mode::empty())?);
    (0..5).try_for_each(|_| manifest.read_exact_at(&mut [0; 12], 0))
}

/// Looks at each open descriptor.
fn scan_descriptors() -> Result<()> {
    let dir = File::open("/proc/self/fd")?;
    for entry in rustix::fs::Dir::new(dir.try_clone()?)? {
        // Another thread may have closed it.
        let _found = statx(&dir, entry?.file_name(), AtFlags::empty(), StatxFlags::BASIC_STATS);
        rustix::io::fcntl_getfd(&dir)?;
    }
    Ok(())
}

/// Forks. The parent waits for the child, which returns under the filter.
fn split(filter: &[libc::sock_filter]) -> Result<()> {
    // SAFETY: the process has one thread, and nothing that the child goes on to call takes a lock that another held.
    match unsafe { libc::fork() } {
        -1 => Err(std::io::Error::last_os_error()),
        0 => filter::install(filter).map(drop),
        // SAFETY: the process never returns to the code that owns its descriptors.
        _ => unsafe {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
            libc::wait(std::ptr::null_mut());
            libc::_exit(0)
        },
    }
}

/// Passes the messages that start the command, hand over its descriptors and report its end.
fn exchange_messages() -> Result<()> {
    let (mut own, mut theirs) = UnixStream::pair()?;
    (0..8).try_for_each(|_| own.write_all(&[0]).and_then(|()| theirs.read_exact(&mut [0])))
}

/// A thread that waits until the returned socket is closed.
fn waiting_thread() -> Result<(UnixStream, thread::JoinHandle<Result<usize>>)> {
    let (own, mut theirs) = UnixStream::pair()?;
    Ok((own, thread::Builder::new().spawn(move || theirs.read(&mut [0]))?))
}

fn main() -> Result<()> {
    let mut args = std::env::args_os().skip(1);
    let (store, root) = (PathBuf::from(args.next().unwrap_or_default()), std::env::current_dir()?);
    fs::read("/proc/self/status")?;
    let _for_signals = waiting_thread()?;
    scan_descriptors()?;
    search_above(&root);
    (0..11).try_for_each(|_| find_store(&root, &store))?;
    let (_held, top) = (open_store(&store)?, File::open(&root)?);
    read_status(&store)?;
    let _for_callers = ["/proc", "/proc/thread-self/fd", "/proc/self/cmdline"].map(File::open);
    let _ring = undo_wal::storage::Ring::new()?;
    let [companion, spawning] = [waiting_thread()?, waiting_thread()?];

    let (mut command, filter) = (Command::new(args.next().unwrap_or_default()), undo_exec::filter_program());
    // SAFETY: see `split`.
    let mut keeper = unsafe { command.args(args).pre_exec(move || split(&filter)) }.spawn()?;
    exchange_messages()?;
    let answering = waiting_thread()?;
    keeper.wait()?;
    for (socket, thread) in [spawning, answering, companion] {
        drop(socket);
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    }
    (0..4).try_for_each(|_| check_links(&top))
}
