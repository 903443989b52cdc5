//! A program's own Landlock rules allow just what they do natively, and what they allow is undone.
#![allow(clippy::unwrap_used, reason = "a test's helper fails its test")]
#![allow(unsafe_code, reason = "raw system calls")]

mod common;

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use common::{Transcript, assert_same_as_native, program};
use rustix::fs::{self, CWD, FileType, Mode, OFlags, RenameFlags};

const EXECUTE_AND_LIST: u64 = 0b1001;
const READ_FILE: u64 = 0b100;
const OF_FILES: u64 = 0x4007;

/// The rights that this kernel knows, up to `TRUNCATE`. `None` if it has no Landlock.
fn known_rights() -> Option<u64> {
    // SAFETY: with this flag it takes no attributes, and returns the version.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, 1) };
    (version > 0).then(|| (1 << (12 + version.min(3))) - 1)
}

fn has_landlock() -> bool {
    known_rights().ok_or_else(|| undo_testing::skip("it needs Landlock")).is_ok()
}

fn ruleset(handled: u64, rules: &[(&str, u64)]) -> OwnedFd {
    // SAFETY: the kernel reads the given length, and makes a new descriptor.
    let ruleset =
        unsafe { OwnedFd::from_raw_fd(libc::syscall(libc::SYS_landlock_create_ruleset, &handled, 8usize, 0) as i32) };
    for &(path, rights) in rules {
        let Ok(beneath) = fs::open(path, OFlags::PATH, Mode::empty()) else { continue };
        let rule = [rights, beneath.as_raw_fd() as u64];
        // SAFETY: the kernel reads 12 bytes. It refuses some of the rules, which must then allow nothing.
        unsafe { libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), 1, &rule, 0) };
    }
    ruleset
}

fn restrict(ruleset: &OwnedFd) {
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: it takes plain numbers.
    assert_eq!(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }, 0);
}

fn random_call(out: &mut Transcript, rng: &mut fastrand::Rng) {
    let [a, b] = [(); 2].map(|()| {
        let dir = rng.choice(["", "", "d/", "ld/", "d/e/", "sticky/", "empty/"]).unwrap();
        format!("{dir}{}", rng.choice(["f", "f", "g", "e", "l", "empty", "x", "y"]).unwrap())
    });
    match rng.u8(..13) {
        0..3 => {
            let mut flags = rng.choice([OFlags::WRONLY, OFlags::RDWR, OFlags::RDONLY | OFlags::CREATE]).unwrap();
            flags.extend([OFlags::TRUNC, OFlags::APPEND].into_iter().filter(|_| rng.u8(..3) == 0));
            flags.set(OFlags::CREATE, flags.contains(OFlags::CREATE) || rng.bool());
            let result = fs::open(&a, flags | OFlags::NONBLOCK, Mode::RWXU);
            out.note(format!("open {a} {flags:?}"), result.map(|file| fs::ftruncate(file, 2)));
        }
        3 => out.note(format!("mkdir {a}"), fs::mkdir(&a, Mode::RWXU)),
        4 => out.note(format!("mknod {a}"), fs::mknodat(CWD, &a, FileType::Socket, Mode::RWXU, 0)),
        5 => out.note(format!("symlink {a}"), fs::symlink("f", &a)),
        6 => out.note(format!("link {a} {b}"), fs::link(&a, &b)),
        7 => out.note(format!("unlink {a}"), fs::unlink(&a)),
        8 => out.note(format!("rmdir {a}"), fs::rmdir(&a)),
        9 => {
            let path = std::ffi::CString::new(&*a).unwrap();
            // SAFETY: the path ends in a NUL.
            out.note(format!("truncate {a}"), unsafe { libc::truncate(path.as_ptr(), 1) });
        }
        10 => out.note(format!("bind {a}"), UnixListener::bind(&a).map(drop).map_err(|error| error.kind())),
        _ => {
            let flags = rng.choice([RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE]).unwrap();
            out.note(format!("rename {a} {b} {flags:?}"), fs::renameat_with(CWD, &a, CWD, &b, flags));
        }
    }
}

#[test]
fn random_rules_allow_what_they_do_natively() {
    program(|out, seed| {
        let (mut rng, known) = (fastrand::Rng::with_seed(seed), known_rights().unwrap());
        for _layer in 0..3 {
            let handled = known & (rng.u64(..) | rng.u64(..) | rng.u64(..));
            let rules = ["..", ".", "d", "d/e", "sticky", "empty", "f", "d/f"].map(|path| {
                let rights = if path.starts_with('.') { rng.u64(..) & rng.u64(..) } else { rng.u64(..) | rng.u64(..) };
                let fitting = if rng.u8(..8) == 0 { known } else { handled };
                (path, rights & fitting & if path.ends_with('f') && rng.bool() { OF_FILES } else { u64::MAX })
            });
            restrict(&ruleset(handled, &rules));
            (0..150).for_each(|_| random_call(out, &mut rng));
        }
    });
    if has_landlock() {
        (0..24).for_each(assert_same_as_native);
    }
}

#[test]
fn rules_bind_a_thread_and_its_descendants_and_nobody_else() {
    program(|out, _| {
        let changes = known_rights().unwrap() & !EXECUTE_AND_LIST & !READ_FILE;
        let sh = |script: &str, rules: Option<OwnedFd>| {
            let mut sh = Command::new("bash");
            // SAFETY: it only makes system calls.
            unsafe {
                sh.pre_exec(move || {
                    rules.iter().for_each(restrict);
                    Ok(())
                })
            };
            String::from_utf8(sh.args(["-c", script]).output().unwrap().stdout).unwrap()
        };
        let script = "try() { for f; do rm $f; echo $?; done; }; try g d/f; ulimit -x 5; (try h &) | cat";
        out.note("child", sh(script, Some(ruleset(changes, &[("d", changes)]))));
        out.note("its sibling", sh("rm g; echo $?", None));
        let confined = std::thread::spawn(move || {
            restrict(&ruleset(changes, &[("sticky", changes)]));
            let later = std::thread::spawn(|| fs::unlink("f")).join().unwrap();
            (fs::unlink("f"), fs::unlink("sticky/f"), later, sh("rm f; echo $?; mkdir sticky/d; echo $?", None))
        });
        out.note("thread", confined.join().unwrap());
        out.note("its sibling", fs::unlink("f"));
    });
    if has_landlock() {
        assert_same_as_native(0);
    }
}
