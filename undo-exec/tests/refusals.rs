//! Where a command does not get what it would natively, and what it cannot get past.
#![allow(clippy::unwrap_used, reason = "a test's helper fails its test")]

mod common;

use std::path::Path;

use common::{Scene, program};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use undo_exec::{Command, Error};
use undo_fs::Store;

fn open(path: &str) -> rustix::io::Result<()> {
    fs::open(path, OFlags::WRONLY | OFlags::CREATE, Mode::RWXU).map(drop)
}

#[test]
fn the_store_cannot_be_changed() {
    program(|out, _| {
        fs::symlink(".undo", "alias").unwrap();
        let results = [
            open(".undo/new"),
            open("alias/format"),
            fs::unlink(".undo/format"),
            fs::rmdir(".undo"),
            fs::rename(".undo", "moved"),
            fs::rename("f", ".undo/f"),
            fs::link(".undo/format", "copy"),
            fs::chmod(".undo", Mode::empty()),
        ];
        assert_eq!(results, [Err(Errno::PERM); 8]);
        out.note("supervised", [".", "../outside"].map(|root| undo_exec::is_supervised(Path::new(root))));
    });
    let scene = Scene::new(0);
    assert_eq!(scene.run(false), "supervised: [true, false]\n");
    assert!(!undo_exec::is_supervised(&scene.root));
}

#[test]
fn nothing_leaves_the_root_and_the_outside_passes_through() {
    program(|_, _| {
        assert_eq!([fs::rename("f", "out/f"), fs::link("f", "out/f")], [Err(Errno::XDEV); 2]);
        assert_eq!(fs::rename("../root", "../moved"), Err(Errno::BUSY));
        fs::rename("out/o", "out/renamed").unwrap();
    });
    let scene = Scene::new(0);
    scene.run(false);
    assert!(scene.root.join("../outside/renamed").exists());
}

#[test]
#[allow(unsafe_code, reason = "raw system calls")]
fn what_undo_could_not_see_or_restore_is_refused() {
    program(|out, _| {
        let file = std::fs::File::open("f").unwrap();
        assert_eq!(fs::ioctl_setflags(&file, fs::IFlags::NODUMP), Err(Errno::OPNOTSUPP));
        for number in [libc::SYS_io_uring_setup, libc::SYS_mkdirat] {
            // SAFETY: both calls check their pointers.
            let result = unsafe { libc::syscall(number, 1, 0, 0) };
            out.note(result, std::io::Error::last_os_error().raw_os_error().unwrap());
        }
    });
    assert_eq!(Scene::new(0).run(false), format!("-1: {}\n-1: {}\n", libc::ENOSYS, libc::EFAULT));
}

#[test]
fn a_rename_cannot_slip_an_unsaved_file_under_an_open() {
    program(|_, _| {
        let renamer = std::thread::spawn(|| (0..200).for_each(|n| fs::rename(format!("d/{n}"), "f").unwrap()));
        while !renamer.is_finished() {
            std::fs::write("f", "overwritten").unwrap();
            fs::chmod("f", Mode::RWXU).unwrap();
        }
        renamer.join().unwrap();
    });
    let scene = Scene::new(0);
    (0..200).for_each(|n| std::fs::write(scene.root.join(format!("d/{n}")), n.to_string()).unwrap());
    scene.run(false);
    assert_eq!(std::fs::read(scene.root.join("d/199")).unwrap(), b"199");
}

#[test]
fn a_transaction_that_fails_stops_its_command_and_a_lock_timeout_does_not() {
    for times_out in [false, true] {
        let scene = Scene::new(0);
        let (before, store) = (scene.tree(), Store::open(&scene.root).unwrap());
        let (mut holder, mut txn) = (store.begin(), store.begin());
        if times_out {
            holder.lock("f").unwrap();
            txn.set_lock_timeout(std::time::Duration::ZERO);
        } else {
            txn.limit_undo_bytes(0);
        }
        let script = "exec 2> /dev/null; echo a > new; echo b > f; echo c > ../outside/went-on";
        let result = Command::new("sh").args(["-c", script]).current_dir(&scene.root).status(&mut txn);
        assert!(matches!(result, Err(Error::Transaction(_))), "{result:?}");
        txn.rollback_and_wait().unwrap();
        assert_eq!(before.differences(&scene.tree()), "");
        assert_eq!(scene.root.join("../outside/went-on").exists(), times_out);
    }
}

#[test]
fn a_file_is_made_where_its_path_leads_after_a_wait_for_a_lock() {
    let scene = Scene::new(0);
    let (before, store) = (scene.tree(), Store::open(&scene.root).unwrap());
    let (mut holder, mut txn) = (store.begin(), store.begin());
    holder.rename("d", "aside").and_then(|()| holder.rename("empty", "d")).unwrap();
    // So many files come first that the store no longer keeps each one open for its sync.
    let script = "for i in $(seq 40); do echo > sticky/$i; done; echo data > d/new";
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !scene.root.join("sticky/40").exists() {
                std::thread::yield_now();
            }
            // The outcome is the same if the command has not yet begun to wait.
            std::thread::sleep(std::time::Duration::from_millis(100));
            holder.rollback_and_wait().unwrap();
        });
        assert!(Command::new("sh").args(["-c", script]).current_dir(&scene.root).status(&mut txn).unwrap().success());
    });
    let made = std::fs::read(scene.root.join("d/new")).ok();
    txn.rollback_and_wait().unwrap();
    assert_eq!(before.differences(&scene.tree()), "");
    assert_eq!(made.unwrap(), b"data\n");
}

#[test]
fn a_command_that_stands_by_holds_no_lock_of_its_callers_and_never_starts_if_it_is_dropped() {
    let dir = tempfile::tempdir().unwrap();
    let locked = std::fs::File::open(&dir).unwrap();
    locked.lock().unwrap();
    let standby = Command::new("touch").arg(dir.path().join("started")).stand_by().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(50));
    drop(locked);
    std::fs::File::open(&dir).unwrap().lock().unwrap();
    drop(standby);
    assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 0);
}
