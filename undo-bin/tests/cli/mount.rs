//! `daemon --mount` and `mount`.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use undo_rpc::{Client, Op};

use crate::support::{Daemon, holding, printed, run, undo_bin, wait_until};

/// A mount point. Dropping it clears what a killed daemon has left there.
pub(crate) struct View(tempfile::TempDir);

impl View {
    /// `None` where there is no FUSE.
    pub(crate) fn new() -> Option<View> {
        undo_testing::can_mount().then(|| View(tempfile::tempdir().unwrap()))
    }

    pub(crate) fn dir(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    #[track_caller]
    fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.path(path)).unwrap()
    }

    fn is_mounted(&self) -> bool {
        undo_mount::is_mounted(self.0.path()).unwrap()
    }

    /// Runs `undo-bin mount`, and returns once it serves.
    fn mount(&self, root: &Path, flags: &[&str]) -> Daemon {
        let mut child = Daemon(undo_bin(root, &["mount", self.dir()]).args(flags).spawn().unwrap());
        let line = BufReader::new(child.0.stdout.take().unwrap()).lines().next();
        assert!(line.is_some_and(|line| line.unwrap().starts_with("serving")), "{}", child.stop());
        child
    }
}

impl Drop for View {
    fn drop(&mut self) {
        undo_mount::clear_dead(self.0.path()).unwrap();
    }
}

fn put(client: &mut Client, path: &str, data: &str) -> undo_rpc::Result<()> {
    client.apply([Op::Put { path: path.into(), data: data.into(), mode: None }])
}

#[test]
fn a_restarted_daemon_replaces_its_dead_mount_and_hides_the_crash() {
    let (Some(view), root) = (View::new(), tempfile::tempdir().unwrap()) else { return };
    let flags = ["--mount", &format!("{}/", view.dir()), "--workers", "0"];
    let (daemon, mut client) = Daemon::start(root.path(), &flags);
    put(&mut client, "f", "committed")
        .and_then(|()| client.begin())
        .and_then(|_| put(&mut client, "f", "lost"))
        .unwrap();
    let _keeps_it_busy = std::fs::File::open(view.path("f")).unwrap();
    drop(daemon);

    let (daemon, _) = Daemon::start(root.path(), &flags);
    assert_eq!([view.read("f"), std::fs::read_to_string(root.path().join("f")).unwrap()], ["committed", "lost"]);
    let _keeps_it_busy = std::fs::File::open(view.path("f")).unwrap();
    assert!(!daemon.stop().contains("WARN"));
    assert!(!view.is_mounted());
}

#[test]
fn a_daemon_that_is_killed_while_it_invalidates_dies_and_frees_its_readers() {
    let (Some(view), root) = (View::new(), tempfile::tempdir().unwrap()) else { return };
    let mut rng = fastrand::Rng::with_seed(1);
    std::fs::write(root.path().join("f"), vec![0; 4 << 20]).unwrap();
    // Without the mount's guard, about one round in four hangs.
    for _ in 0..20 {
        let (mut daemon, mut client) = Daemon::start(root.path(), &["--mount", view.dir()]);
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            // Each commit drops the file's pages, and so waits for those that are being read.
            for _ in 0..4 {
                scope.spawn(|| {
                    (0..)
                        .take_while(|_| !is_over.load(Ordering::Relaxed))
                        .all(|_| std::fs::read(view.path("f")).is_ok())
                });
            }
            scope.spawn(|| {
                while client.apply([Op::Write { path: "f".into(), data: vec![1], offset: Some(0) }]).is_ok() {}
            });
            std::thread::sleep(Duration::from_millis(rng.u64(60..120)));
            daemon.0.kill().unwrap();
            is_over.store(true, Ordering::Relaxed);
            let mut attempts = (0..6000).inspect(|_| std::thread::sleep(Duration::from_millis(5)));
            if !attempts.any(|_| daemon.0.try_wait().unwrap().is_some()) {
                panic!("the daemon hangs: {:?}", Command::new("umount").args(["-f", view.dir()]).status());
            }
        });
    }
}

#[test]
fn mount_serves_as_the_daemon_and_shows_run_undo_and_redo() {
    let Some(view) = View::new() else { return };
    let root = holding("echo 1 > f", "echo held > g");
    let mount = view.mount(root.path(), &[]);
    for (command, expected) in [
        ("run -- sed -i s/1/2/ f", "2\n"),
        ("undo", "1\n"),
        ("redo", "2\n"),
        ("run -- cp g f", "held\n"),
        ("undo", "2\n"),
    ] {
        printed(root.path(), command);
        assert_eq!(view.read("f"), expected, "after {command}");
    }
    let (code, text) = run(&view.path(""), &["undo"], "");
    assert!(code == 1 && text.contains("read-only mount"), "{text}");
    assert!(!view.path("g").exists());
    printed(root.path(), "commit h");
    assert_eq!(view.read("g"), "held\n");
    assert_eq!(mount.stop(), "");
    assert!(!view.is_mounted());
}

#[test]
fn a_large_file_is_shown_as_committed_however_a_command_writes_it() {
    let Some(view) = View::new() else { return };
    let writes = "echo x | dd of=part bs=1 seek=5000000 conv=notrunc status=none; echo x >> longer; echo x > shorter";
    let root = holding("seq 1500000 | tee part longer shorter > same", writes);
    let (daemon, _) = Daemon::start(root.path(), &["--mount", view.dir(), "--workers", "0"]);
    let names = ["part", "longer", "shorter"];
    assert!(names.iter().all(|name| view.read(name) == view.read("same")));
    printed(root.path(), "commit h");
    assert!(names.iter().all(|name| view.read(name) == std::fs::read_to_string(root.path().join(name)).unwrap()));
    assert!(names.iter().all(|name| view.read(name) != view.read("same")));
    daemon.stop();
}

#[test]
fn a_file_that_a_rollback_leaves_because_it_is_in_use_shows_as_it_is() {
    let Some(view) = View::new() else { return };
    let root = holding("echo old | tee db > other", "echo new | tee db other db-journal");
    let (daemon, _) = Daemon::start(root.path(), &["--mount", view.dir()]);
    let _in_use = std::fs::File::options().write(true).open(root.path().join("db")).unwrap();
    assert!(view.read("db") == "old\n" && !view.path("db-journal").exists());
    assert_eq!(run(root.path(), &["rollback", "h"], "").0, 3);
    assert_eq!(["db", "db-journal", "other"].map(|name| view.read(name)), ["new\n", "new\n", "old\n"]);
    daemon.stop();
}

#[test]
fn mount_beside_a_daemon_lasts_as_long_as_both() {
    let Some(view) = View::new() else { return };
    let root = holding("echo old > f", "echo held > f");
    let (daemon, _) = Daemon::start(root.path(), &[]);
    let (code, text) = run(root.path(), &["mount", view.dir(), "--held", "other"], "");
    assert!(code == 1 && text.contains("held"), "{text}");

    let mount = view.mount(root.path(), &["--held", "h"]);
    assert_eq!(view.read("f"), "held\n");
    assert_eq!(mount.stop(), "");
    assert!(!view.is_mounted());

    drop(view.mount(root.path(), &[]));
    wait_until(|| (!view.is_mounted()).then_some(()));

    let mut mount = view.mount(root.path(), &[]);
    assert_eq!(view.read("f"), "old\n");
    drop(daemon);
    assert_eq!(mount.0.wait().unwrap().code(), Some(1));
    assert!(!view.is_mounted());
}

#[test]
fn a_mount_point_beneath_the_root_is_refused() {
    let root = holding("mkdir view", "touch f");
    for command in [&["mount", "view"][..], &["daemon", "--metrics", "off", "--mount", "view"]] {
        let (code, text) = run(root.path(), command, "");
        assert!(code == 1 && text.contains("it lies within the root"), "{text}");
    }
}

/// What `script` prints in a mount namespace of its own, with the program as `./undo-bin`. `None` if there can be none.
fn in_namespace(script: &str) -> Option<String> {
    let can = rustix::process::geteuid().is_root()
        && Command::new("unshare").args(["-m", "true"]).output().is_ok_and(|it| it.status.success());
    if !can {
        undo_testing::skip("it needs root, and a mount namespace");
        return None;
    }
    let dir = tempfile::tempdir().unwrap();
    let script = format!("exec 2>&1; chmod 755 .; cp \"$0\" undo-bin; mkdir root view; {script}");
    let mut command = Command::new("unshare");
    command.args(["-m", "sh", "-ec", &script, env!("CARGO_BIN_EXE_undo-bin")]).env("UNDO_METRICS", "off");
    Some(String::from_utf8(command.current_dir(&dir).output().unwrap().stdout).unwrap())
}

#[test]
fn without_the_device_only_the_mount_is_refused() {
    let script =
        "mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; ./undo-bin daemon --root root --mount view || echo $?
                  echo '{\"op\": \"mkdir\", \"path\": \"d\"}' | ./undo-bin apply --root root -";
    let Some(text) = in_namespace(script) else { return };
    assert!(text.contains("the mount needs FUSE, and /dev/fuse cannot be opened: No such file"), "{text}");
    assert!(text.ends_with("\n1\ncommitted 1 operation\n"), "{text}");
}

#[test]
fn an_ordinary_user_mounts_through_fusermount3() {
    if !undo_testing::can_mount() {
        return;
    } else if !undo_testing::has_program("fusermount3") {
        return undo_testing::skip("it needs fusermount3");
    }
    // The namespace gets what a desktop or a server has: a device that every user may open, and fusectl.
    let script = r#"mkdir dev; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
        mountpoint -q /sys/fs/fuse/connections || mount -t fusectl none /sys/fs/fuse/connections
        echo old > root/f; chown -R 65534:65534 . ; exec setpriv --reuid 65534 --regid 65534 --clear-groups sh -ec '
        start() { : > log; ./undo-bin daemon --root root --mount view 2> log & until grep -q ready log; do kill -0 $! || { cat log; exit; }; sleep 0.02; done; }
        trap "kill \$! 2> /dev/null" EXIT
        start; ./undo-bin run --root root --hold h -- sh -c "echo new > root/f; chmod 0 root/f" 2> /dev/null; cat view/f
        kill -9 $!; wait $! 2> /dev/null || :
        start; cat view/f; ./undo-bin commit --root root h; stat -c %a view/f
        kill $!; wait $!; grep WARN log || ls view; echo end'"#;
    let Some(text) = in_namespace(script) else { return };
    assert_eq!(text, "old\nold\ncommitted \"h\"\n0\nend\n");
}
