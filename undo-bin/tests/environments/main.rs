//! The program among other users, in containers, and on filesystems that lack something. These tests need root.
#![allow(clippy::unwrap_used)]

mod covers;
mod discards;
mod filesystems;
mod flushes;
mod full_disk;
mod handles;
mod history;
mod inode_flags;
mod large_files;
mod outside;
mod overlay;
mod owners;
mod realms;
mod recording;
mod sandboxes;
mod watched;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

const PRELUDE: &str = include_str!("../prelude.sh");

/// Runs `script` as root in `$TOP`, a new directory, with mounts of its own. Any user can run `undo-bin` there. If a
/// command that follows `needs` fails, the rest of the script is skipped.
#[track_caller]
fn check(script: &str) {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-exc"]);
        command
    };
    if !rustix::process::geteuid().is_root() || !unshare().arg(":").output().is_ok_and(|run| run.status.success()) {
        return undo_testing::skip("it needs root and a mount namespace");
    }
    let top = tempfile::tempdir().unwrap();
    let (built, program) = (env!("CARGO_BIN_EXE_undo-bin"), top.path().join("undo-bin"));
    fs::set_permissions(&top, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(&program, "").unwrap();
    let output = unshare()
        .arg(format!("{PRELUDE}\nneeds mount --bind \"$BUILT\" undo-bin\n{script}"))
        .env("PATH", format!("{}:{}", top.path().display(), std::env::var("PATH").unwrap()))
        .envs([("TOP", top.path().as_os_str()), ("BUILT", built.as_ref()), ("PRELUDE", PRELUDE.as_ref())])
        .env("XDG_STATE_HOME", top.path().join("state"))
        .env_remove("UNDO_ROOT")
        .current_dir(&top)
        .output()
        .unwrap();
    let text = format!("{}{}", String::from_utf8_lossy(&output.stderr), String::from_utf8_lossy(&output.stdout));
    match output.status.code() {
        Some(77) => {
            let needed = text.lines().rev().find_map(|line| line.strip_prefix("needs: ")).expect(&text);
            undo_testing::skip(format_args!("this machine cannot do `{needed}`"));
        }
        code => assert_eq!(code, Some(0), "{text}"),
    }
}
