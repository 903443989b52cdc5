//! The forms of `diff`, the choice of paths, and what it does on a terminal.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};

use crate::support::{holding, printed, run, undo_bin};

#[test]
fn an_edit_is_told_from_a_new_mtime_and_from_other_metadata() {
    let set_up = "mkdir d; for f in d/f edit mode same; do echo a > $f; touch -d @1 $f; done";
    let script = "mv d e; touch e/f; echo b > edit; touch -d @1 edit; chmod 600 mode; cp same new; mv new same";
    let dir = holding(set_up, script);
    let listed = "renamed  d -> e\ntouched  e/f\nmodified edit\nmetadata mode\ntouched  same\n";
    assert_eq!(printed(dir.path(), "diff h"), listed);
    let modified = |path, differs| json!({ "path": path, "change": "modified", "differs": [differs] });
    assert_eq!(
        serde_json::from_str::<Value>(&printed(dir.path(), "diff --json h")).unwrap()["changes"],
        json!([
            { "path": "e", "change": "renamed", "from": "d", "differs": [] },
            modified("e/f", "mtime"), modified("edit", "content"), modified("mode", "mode"), modified("same", "mtime"),
        ])
    );
}

#[test]
fn stat_counts_lines() {
    let set_up = r"mkdir d; seq 3 > d/f; seq 5 > edit; printf '\0' > bin; echo a > mode; touch -d @1 time";
    let script = r"rm -r d; sed -i 's/2/x\ny/' edit; printf '\0\0' > bin; chmod +x mode; touch time; mkdir new";
    let dir = holding(set_up, script);
    let expected = [
        " bin  | binary, 1 -> 2 bytes\n",
        " d/f  | 3 ---\n",
        " edit | 3 ++-\n",
        " mode | metadata only\n",
        " new  | directory added\n",
        " time | mtime only\n",
        " 6 files changed, 2 insertions(+), 4 deletions(-)\n",
    ];
    assert_eq!(printed(dir.path(), "diff --stat h"), expected.concat());
    let file = json!({ "path": "edit", "change": "modified", "insertions": 2, "deletions": 1 });
    assert_eq!(
        serde_json::from_str::<Value>(&printed(dir.path(), "diff --stat --json h -- edit")).unwrap(),
        json!({ "files": [file], "insertions": 2, "deletions": 1 })
    );
}

#[test]
fn paths_and_patterns_choose_what_is_shown() {
    let set_up = "mkdir src old; touch src/a src/moved old/x old/y";
    let script =
        "echo 1 > src/a; mv src/moved out; rm -r old; mkdir src/build; touch build src/build/keep.o a.o keep.o";
    let dir = holding(set_up, script);
    let (root, src) = (dir.path(), &dir.path().join("src"));
    assert_eq!(printed(src, "diff h -- a ../a.o"), "added    a.o\nmodified src/a\n");
    assert_eq!(printed(Path::new("/"), &format!("diff --root {} h -- src/a", root.display())), "modified src/a\n");
    assert_eq!(printed(root, "diff h -- old/x src/moved"), "removed  old\nremoved  old/x\nrenamed  src/moved -> out\n");
    assert_eq!(printed(root, "diff h -- old/never sr"), "");
    assert_eq!(
        printed(src, "diff h --exclude build/ --exclude *.o --exclude !keep.o --exclude /o* --exclude moved"),
        "added    build\nadded    keep.o\nmodified src/a\n"
    );
    let deleted = |path| format!("diff --git a/{path} b/{path}\ndeleted file mode 100644\n");
    assert_eq!(printed(root, "diff --patch h -- old/x src/moved"), deleted("old/x") + &deleted("src/moved"));
    assert_eq!(
        printed(root, "diff --patch h --exclude y -- old"),
        format!("# old: directory removed\n{}", deleted("old/x"))
    );
    for bad in [&["--", ".."][..], &["--binary"]] {
        assert_eq!(run(root, &[&["diff", "h"], bad].concat(), "").0, 2, "{bad:?}");
    }
}

/// What a terminal receives from a command.
fn on_a_terminal(root: &Path, args: &[&str], env: &[(&str, &str)]) -> String {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut display = File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&display).unwrap();
    let mut command = undo_bin(root, args);
    command.env_remove("NO_COLOR").env("TERM", "xterm").envs(env.iter().copied());
    let output = command.stdout(pty::ioctl_tiocgptpeer(&display, flags).unwrap()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    drop(command);
    // Once the other side is closed, a read fails with EIO.
    let mut shown = Vec::new();
    assert_eq!(display.read_to_end(&mut shown).unwrap_err().raw_os_error(), Some(libc::EIO));
    String::from_utf8(shown).unwrap().replace("\r\n", "\n")
}

#[test]
fn a_terminal_gets_colour_and_a_pager_and_no_control_character_of_a_file() {
    let dir = holding("echo a > f", r"printf '\033[2J\377\n' > f");
    let patch = |env: &[(&str, &str)]| on_a_terminal(dir.path(), &["diff", "--patch", "h"], env);
    let (plain, green) = ("\n-a\n+\\u{1b}[2J\\xff\n", "\x1b[32m+\\u{1b}[2J\\xff\x1b[0m\n");
    assert!(patch(&[("PAGER", "")]).ends_with(green));
    assert!(patch(&[("PAGER", "no-such-pager")]).ends_with(green));
    assert!(patch(&[("PAGER", ""), ("NO_COLOR", "1")]).ends_with(plain));
    assert!(patch(&[("PAGER", "false"), ("TERM", "dumb")]).ends_with(plain));
    assert_eq!(patch(&[("PAGER", "tail -n 1")]), green);
    // The store is free while the pager runs.
    let pager = format!("wc -l; '{}' cat f", env!("CARGO_BIN_EXE_undo-bin"));
    assert_eq!(patch(&[("PAGER", &pager)]), "6\na\n");
    let unpaged = on_a_terminal(dir.path(), &["diff", "--no-pager", "--color=never", "h"], &[("PAGER", "false")]);
    assert_eq!(unpaged, "modified f\n");
    assert_eq!(on_a_terminal(dir.path(), &["cat", "--held", "h", "f"], &[]), "\\u{1b}[2J\\xff\n");
    assert_eq!(printed(dir.path(), "diff --color=always h"), "\x1b[33mmodified \x1b[0mf\n");
}
