//! A program gets the results and errors that it would get natively, and all that it does is undone.
#![allow(clippy::unwrap_used, reason = "a test's helper fails its test")]

mod common;

use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use common::{Transcript, assert_same_as_native, program};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Uid, XattrFlags};
use rustix::io::Errno;
use rustix::process;

const NOBODY: u32 = 65534;
const THEN: fs::Timespec = fs::Timespec { tv_sec: 1_000_000_000, tv_nsec: 7 };
const TIMES: fs::Timestamps = fs::Timestamps { last_access: THEN, last_modification: THEN };
const NEW: OFlags = OFlags::WRONLY.union(OFlags::CREATE);

fn mode(bits: u32) -> Mode {
    Mode::from_bits_retain(bits)
}

fn write(fd: OwnedFd) -> (OFlags, rustix::io::FdFlags, rustix::io::Result<usize>) {
    (fs::fcntl_getfl(&fd).unwrap(), rustix::io::fcntl_getfd(&fd).unwrap(), rustix::io::write(&fd, b"new"))
}

fn random_path(rng: &mut fastrand::Rng) -> String {
    const DIRS: [&str; 12] =
        ["", "", "", "", "d/", "ld/", "d/e/", "sticky/", "x/", "d/../", "/proc/self/cwd/", "../outside/in/"];
    const NAMES: [&str; 14] = ["f", "f", "g", "h", "d", "e", "l", "ld", "dangling", "loop", "empty", "x", "x", "y"];
    let end = match rng.u8(..30) {
        0 | 1 => "/",
        2 => "/.",
        _ => "",
    };
    format!("{}{}{end}", rng.choice(DIRS).unwrap(), rng.choice(NAMES).unwrap())
}

fn random_call(out: &mut Transcript, rng: &mut fastrand::Rng) {
    let (a, b) = (random_path(rng), random_path(rng));
    let bits = rng.choice([0o777, 0o777, 0o755, 0o700, 0o2775, 0o555, 0o644]).unwrap();
    let follow = rng.choice([AtFlags::empty(), AtFlags::SYMLINK_NOFOLLOW]).unwrap();
    match rng.u8(..20) {
        0..4 => {
            let mut flags = rng.choice([OFlags::WRONLY, OFlags::RDWR, OFlags::RDONLY]).unwrap();
            let extras = [OFlags::CREATE, OFlags::CREATE, OFlags::EXCL, OFlags::TRUNC, OFlags::APPEND, OFlags::CLOEXEC];
            flags.extend(extras.into_iter().chain([OFlags::NOFOLLOW]).filter(|_| rng.u8(..4) == 0));
            let result = fs::open(&a, flags, mode(bits)).map(write);
            out.note(format!("open {a} {flags:?}"), result.map(|(kept, fd, n)| (kept - OFlags::NOFOLLOW, fd, n)));
        }
        4 | 5 => out.note(format!("mkdir {a}"), fs::mkdir(&a, mode(bits))),
        6 => out.note(format!("mknod {a}"), fs::mknodat(CWD, &a, FileType::RegularFile, mode(bits), 0)),
        7 => out.note(format!("symlink {a}"), fs::symlink(rng.choice(["f", "d", "y", "x/", ""]).unwrap(), &a)),
        8 | 9 => {
            let flags = rng.choice([AtFlags::empty(), AtFlags::SYMLINK_FOLLOW]).unwrap();
            out.note(format!("link {a} {b} {flags:?}"), fs::linkat(CWD, &a, CWD, &b, flags));
        }
        10..13 => {
            let flags = rng.choice([RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE]).unwrap();
            // Kernels differ in which error they give when a trailing slash is not the only fault.
            let has_slash = a.ends_with('/') || b.ends_with('/');
            let either = |errno| {
                if has_slash && matches!(errno, Errno::INVAL | Errno::NOTEMPTY) { Errno::NOTDIR } else { errno }
            };
            out.note(format!("rename {a} {b} {flags:?}"), fs::renameat_with(CWD, &a, CWD, &b, flags).map_err(either));
        }
        13 => out.note(format!("unlink {a}"), fs::unlink(&a)),
        14 => out.note(format!("rmdir {a}"), fs::rmdir(&a)),
        15 => out.note(format!("chmod {a} {bits:o}"), fs::chmod(&a, mode(bits))),
        16 => out.note(format!("chown {a}"), fs::chownat(CWD, &a, Some(Uid::from_raw(NOBODY)), None, follow)),
        17 => out.note(format!("utimensat {a}"), fs::utimensat(CWD, &a, &TIMES, follow)),
        18 if rng.bool() => out.note(format!("removexattr {a}"), fs::lremovexattr(&a, "user.a")),
        18 => out.note(format!("setxattr {a}"), fs::setxattr(&a, "user.a", b.as_bytes(), XattrFlags::empty())),
        _ => out.note("umask", process::umask(mode(rng.choice([0, 0o022, 0o077]).unwrap()))),
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("UNDO_TEST_SEEDS").map_or(5, |count| count.parse().unwrap())
}

#[test]
fn random_calls() {
    program(|out, seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..400).for_each(|_| random_call(out, &mut rng));
    });
    seeds().for_each(assert_same_as_native);
}

/// The supervisor makes these itself, since the program has a second thread.
#[test]
fn random_calls_outside_the_root() {
    program(|out, seed| {
        let copy = std::process::Command::new("sh").args(["-c", "mkdir ../copy && cp -a * ../copy"]).status();
        assert!(copy.unwrap().success());
        process::chdir("../copy").unwrap();
        // It would lead back into the root.
        fs::unlink("../outside/in").unwrap();
        std::thread::spawn(|| std::thread::sleep(std::time::Duration::MAX));
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..400).for_each(|_| random_call(out, &mut rng));
        for path in ["", ".", "..", "./.", "../copy/.."] {
            out.note(path, [fs::rmdir(path), fs::unlink(path), fs::rename(path, "z"), fs::rename("g", path)]);
        }
        let socket = UnixListener::bind("./socket").map(|socket| socket.local_addr().unwrap());
        out.note("bind", (socket, fs::stat("socket").map(|stat| stat.st_mode)));
        out.note("fchmod, a handle", fs::fchmod(fs::open(".", OFlags::PATH, mode(0)).unwrap(), mode(0o700)));
    });
    seeds().for_each(assert_same_as_native);
}

/// Without root the change of user fails, in both runs alike.
#[test]
fn random_calls_after_dropping_privileges() {
    program(|out, seed| {
        let mut rng = fastrand::Rng::with_seed(!seed);
        (0..100).for_each(|_| random_call(out, &mut rng));
        out.note("chmod", fs::chmod(".", mode(if rng.bool() { 0o777 } else { 0o1777 })));
        out.note("setgroups", rustix::thread::set_thread_groups(&[]));
        out.note("setgid", rustix::thread::set_thread_gid(Gid::from_raw(NOBODY)));
        out.note("setuid", rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)));
        (0..300).for_each(|_| random_call(out, &mut rng));
    });
    seeds().for_each(assert_same_as_native);
}

#[test]
fn calls_on_descriptors() {
    program(|out, _| {
        let (file, dir) = (std::fs::File::open("f").unwrap(), std::fs::File::open("d").unwrap());
        out.note("fchmod", fs::fchmod(&file, mode(0o600)));
        out.note("futimens", fs::futimens(&file, &TIMES));
        out.note("fsetxattr", fs::fsetxattr(&dir, "user.a", b"1", XattrFlags::CREATE));
        out.note("ftruncate, read-only", fs::ftruncate(&file, 0));
        out.note("reopen", fs::open(format!("/dev/fd/{}", file.as_raw_fd()), OFlags::RDWR, mode(0)).map(write));
        let made = fs::open("made", NEW, mode(0o600)).unwrap();
        out.note("fchmod, made", fs::fchmod(&made, mode(0o640)));
        let number = made.as_raw_fd();
        drop(made);
        let old = std::fs::File::open("sticky/f").unwrap();
        assert_eq!(old.as_raw_fd(), number);
        out.note("by the number of a made file", [fs::fchmod(&old, mode(0o600)), fs::futimens(&old, &TIMES)]);
        fs::rename("d", "moved").unwrap();
        out.note("in a moved directory", fs::openat(&dir, "new", NEW, mode(0o640)).map(write));
        out.note("from a file", fs::mkdirat(&file, "new", mode(0o755)));
        out.note("from nothing", fs::mkdirat(fs::ABS, "new", mode(0o755)));

        let old = fs::open("moved/f", OFlags::RDWR, mode(0)).unwrap();
        out.note("fallocate", fs::fallocate(&old, fs::FallocateFlags::empty(), 0, 100_000));
        fs::unlink("moved/f").unwrap();
        out.note("fchmod, unlinked", fs::fchmod(&old, mode(0o400)));
        let link = |fd: &OwnedFd, to| {
            fs::linkat(CWD, format!("/proc/self/fd/{}", fd.as_raw_fd()), CWD, to, AtFlags::SYMLINK_FOLLOW)
        };
        out.note("fsetxattr, unlinked", fs::fsetxattr(&old, "user.late", b"1", fs::XattrFlags::empty()));
        out.note("link, unlinked", link(&old, "back"));
        out.note("write, unlinked", write(old));

        let removed = std::fs::File::open("empty").unwrap();
        fs::rmdir("empty").unwrap();
        out.note("in a removed directory", fs::openat(&removed, "new", NEW, mode(0o644)).map(write));

        let unnamed = fs::open(".", OFlags::TMPFILE | OFlags::RDWR, mode(0o600)).unwrap();
        out.note("write, unnamed", rustix::io::write(&unnamed, b"data"));
        out.note("fchmod, unnamed", fs::fchmod(&unnamed, mode(0o640)));
        out.note("link, unnamed", [link(&unnamed, "named"), link(&unnamed, "twice"), link(&unnamed, "g")]);
        out.note("fchmod, named", fs::fchmod(&unnamed, mode(0o644)));
    });
    assert_same_as_native(0);
}

#[test]
fn sockets_fifos_and_odd_paths() {
    program(|out, _| {
        for path in ["socket", "socket", "d/socket", "x/socket"] {
            out.note(path, UnixListener::bind(path).map(drop).map_err(|error| error.kind()));
        }
        out.note("rename a socket", fs::rename("d/socket", "renamed"));
        out.note("chmod a socket", fs::chmod("socket", mode(0o600)));
        out.note("mkfifo", fs::mknodat(CWD, "fifo", FileType::Fifo, mode(0o666), 0));
        let reader = std::thread::spawn(|| std::fs::read("fifo").unwrap());
        std::fs::File::create("fifo").unwrap().write_all(b"through").unwrap();
        out.note("a FIFO's open blocks nothing else", reader.join().unwrap());
        for path in ["", ".", "..", "/", "d/..", &"n".repeat(256), &"d/../".repeat(1000), "out/o", "/dev/null", "\n"] {
            out.note(path.len(), (fs::open(path, NEW, mode(0o644)).map(write), fs::mkdir(path, mode(0o755))));
        }
        for resolve in [ResolveFlags::BENEATH, ResolveFlags::IN_ROOT, ResolveFlags::NO_SYMLINKS] {
            for path in ["ld/new", "../root/new", "/d/../../rooted", "l"] {
                if resolve != ResolveFlags::NO_SYMLINKS || !path.starts_with('/') {
                    out.note(path, fs::openat2(CWD, path, NEW, mode(0o644), resolve).map(write));
                }
            }
        }
        let limit = process::getrlimit(process::Resource::Nofile);
        process::setrlimit(process::Resource::Nofile, process::Rlimit { current: Some(3), ..limit }).unwrap();
        out.note("out of descriptors", fs::open("never", NEW, mode(0o644)).map(write));
    });
    assert_same_as_native(0);
}

#[test]
fn a_default_acl_takes_the_place_of_the_umask() {
    program(|out, _| {
        let entry = |tag: u8| [tag, 0, 7, 0, 0xff, 0xff, 0xff, 0xff];
        let acl = [&[2, 0, 0, 0][..], &entry(1), &entry(4), &entry(0x20)].concat();
        out.note("setfacl", fs::setxattr("d", "system.posix_acl_default", &acl, XattrFlags::empty()));
        process::umask(mode(0o077));
        for path in ["new", "d/new"] {
            out.note(path, fs::open(path, NEW, mode(0o666)).map(|fd| fs::fstat(fd).unwrap().st_mode));
        }
    });
    assert_same_as_native(0);
}

#[test]
#[allow(unsafe_code, reason = "only libc can signal one thread")]
fn a_signal_neither_repeats_nor_loses_a_call() {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if release.split(['.', '-']).take(2).map(|number| number.parse().unwrap_or(0)).lt([5, 19]) {
        return undo_testing::skip("before Linux 5.19, a storm of signals can hold a call up or repeat it");
    }
    program(|out, _| {
        signal_hook::flag::register(libc::SIGUSR1, Arc::default()).unwrap();
        // SAFETY: it has no preconditions.
        let (target, is_done) = (unsafe { libc::pthread_self() }, AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    // SAFETY: the target outlives this scope.
                    assert_eq!(unsafe { libc::pthread_kill(target, libc::SIGUSR1) }, 0);
                    std::thread::sleep(std::time::Duration::from_micros(50));
                }
            });
            for n in 0..200 {
                out.note("mkdir", fs::mkdir(format!("d{n}"), mode(0o755)));
                out.note("create", fs::open(format!("d{n}/a"), NEW | OFlags::EXCL, mode(0o644)).map(write));
                out.note("rename", fs::rename(format!("d{n}/a"), format!("d{n}/b")));
            }
            is_done.store(true, Ordering::Relaxed);
        });
    });
    assert_same_as_native(0);
}
