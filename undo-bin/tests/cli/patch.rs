//! What `diff --patch` shows a reviewer.

use crate::support::run;

/// The headers and remarks of the patch for what `args` holds, after `set_up`.
fn outline(set_up: &str, args: &[&str], input: &str) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(run(dir.path(), &["run", "--", "sh", "-ec", set_up], "").0, 0);
    assert_eq!(run(dir.path(), args, input).0, 0);
    let (code, patch) = run(dir.path(), &["diff", "--patch", "h"], "");
    assert_eq!(code, 0, "{patch}");
    let wanted = |line: &&str| ["diff", "deleted", "#", "Binary"].iter().any(|start| line.starts_with(start));
    patch
        .lines()
        .filter(wanted)
        .map(|line| line.trim_start_matches("diff --git ").replace(" file mode 100644", ""))
        .collect()
}

fn of_script(set_up: &str, script: &str) -> Vec<String> {
    outline(
        &format!("umask 22; {set_up}"),
        &["run", "--hold", "h", "--", "sh", "-ec", &format!("umask 22; {script}")],
        "",
    )
}

#[test]
fn each_old_file_is_shown_once() {
    let set_up = "mkdir old; echo 1 > old/gone; echo 2 > old/moved; echo 3 > victim";
    let old = ["# old: directory removed", "a/old/gone b/old/gone", "deleted"];
    let victim = ["a/victim b/victim", "deleted", "a/old/moved b/victim"];
    assert_eq!(of_script(set_up, "mv old/moved victim; rm -r old"), [old, victim].concat());
}

#[test]
fn a_replaced_directory_shows_all_that_it_held() {
    let set_up = "umask 22; mkdir d; echo 1 > d/a; echo 2 > d/b";
    let plan =
        r#"{"op": "remove_tree", "path": "d"} {"op": "mkdir", "path": "d"} {"op": "put", "path": "d/b", "data": "3"}"#;
    let expected = ["# d: directory removed", "# d: new directory, mode 0755", "a/d/a b/d/a", "deleted", "a/d/b b/d/b"];
    assert_eq!(outline(set_up, &["apply", "--hold", "h", "-"], plan), expected);
    assert_eq!(of_script(set_up, "rm -r d; mkdir d; echo 3 > d/b"), expected);
}

#[test]
fn an_old_symlink_is_not_followed() {
    for target in ["real", "/"] {
        let set_up = format!("mkdir real; echo 1 > real/f; echo 2 > m; ln -s {target} d");
        let expected = ["a/d b/d", "deleted file mode 120000", "# d: new directory, mode 0755", "a/m b/d/f"];
        assert_eq!(of_script(&set_up, "rm d; mkdir d; mv m d/f"), expected);
    }
}

#[test]
fn no_change_goes_unmentioned() {
    let script = r"printf 'b\0' > binary; touch -r हिंदी binary; touch -d @1 हिंदी";
    let expected = ["a/binary b/binary", "Binary files a/binary and b/binary differ", "# हिंदी: mtime changed"];
    assert_eq!(of_script(r"printf 'a\0' > binary; touch -r binary हिंदी", script), expected);
}

#[test]
fn what_git_cannot_express_is_in_remarks() {
    let set_up = "mkdir d .git; echo 1 > d/f; echo 2 > key; echo 3 > .git/HEAD; echo 4 > one; ln one two";
    let script = "chmod 700 d; mv d e; chmod 600 key; echo 5 > .git/HEAD; mkfifo pipe; echo 6 >> one";
    let expected = [
        "# .git/HEAD: git does not write to this path, so its diff is a remark",
        "# diff --git a/.git/HEAD b/.git/HEAD",
        "# --- a/.git/HEAD",
        "# +++ b/.git/HEAD",
        "# @@ -1 +1 @@",
        "# -3",
        "# +5",
        "# e: directory renamed from d",
        "# e: mode 0755 -> 0700",
        "a/d/f b/e/f",
        "# key: mode 0644 -> 0600",
        "# one: the edit shows under all 2 hard links to this file",
        "a/one b/one",
        "# pipe: new special file, mode 0644",
    ];
    assert_eq!(of_script(set_up, script), expected);
}
