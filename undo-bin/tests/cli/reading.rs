//! `cat` and `ls`.

use std::io::Read;

use serde_json::{Value, json};

use crate::support::{Daemon, holding, printed, run, undo_bin};

#[test]
fn cat_and_ls_show_the_committed_state_or_a_held_one() {
    let set_up = r"mkdir d; echo old > d/f; echo gone > d/gone; : > empty; printf '\377' > byte";
    let dir = holding(set_up, "echo new > d/f; rm d/gone; mkdir d/sub");
    let root = dir.path();
    for has_daemon in [false, true] {
        let _daemon = has_daemon.then(|| Daemon::start(root, &[]));
        assert_eq!([printed(root, "cat d/f"), printed(root, "cat --held h d/f")], ["old\n", "new\n"]);
        assert_eq!([printed(root, "ls d"), printed(root, "ls --held h d")], ["f\ngone\n", "f\nsub/\n"]);
        assert_eq!([printed(root, "ls"), printed(root, "ls d/f")], ["byte\nd/\nempty\n", "f\n"]);
        assert_eq!([printed(&root.join("d"), "ls"), printed(&root.join("d"), "cat gone")], ["f\ngone\n", "gone\n"]);

        let json = |args| serde_json::from_str::<Value>(&printed(root, args)).unwrap();
        assert_eq!(json("cat --json empty"), json!({ "data": "", "eof": true }));
        assert_eq!(json("cat --json byte"), json!({ "data": { "base64": "/w==" }, "eof": true }));
        let entry = &json("ls --json d")["entries"][1];
        assert_eq!([&entry["name"], &entry["type"], &entry["size"]], [&json!("gone"), &json!("file"), &json!(5)]);

        let refusal =
            |args: &[&str], code, text: &str| assert_eq!(run(root, args, ""), (code, format!("undo-bin: {text}\n")));
        refusal(&["cat", "--held", "h", "d/gone"], 1, "d/gone: No such file or directory (os error 2)");
        refusal(&["cat", "d"], 1, "d: not a regular file");
        refusal(&["ls", "--held", "typo"], 1, ".: no transaction is held as \"typo\"");
        refusal(&["apply", "--hold", "h", "-"], 1, "a transaction is already held as \"h\"");
        assert_eq!(run(root, &["ls", ".."], "").0, 2);
    }
}

#[test]
fn cat_fails_rather_than_join_two_versions() {
    let in_place = "printf b | dd of=f bs=1M seek=32 conv=notrunc status=none";
    for change in ["yes b | head -c 33M > new; mv new f", in_place] {
        let dir = holding("yes a | head -c 33M > f", change);
        let _daemon = Daemon::start(dir.path(), &[]);
        // It waits for this pipe, with the last part still to read.
        let mut cat = undo_bin(dir.path(), &["cat", "f"]).spawn().unwrap();
        cat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        printed(dir.path(), "commit h");
        let output = cat.wait_with_output().unwrap();
        assert!(output.status.code() == Some(1) && !output.stdout.contains(&b'b'), "{change}");
        let message =
            "undo-bin: \"f\": it was changed or replaced while it was being read; read it again, or lock it first\n";
        assert_eq!(String::from_utf8_lossy(&output.stderr), message);
    }
}

#[test]
fn symlinks_are_followed_in_the_state_that_is_read_and_only_beneath_the_root() {
    let set_up = r#"mkdir v1 v2; echo 1 > v1/f; echo 2 > v2/f; ln -s v1 now; ln -s ../now/f v2/up
                    ln -s "$PWD/now" absolute; ln -s .. out; ln -s ring ring"#;
    let dir = holding(set_up, "ln -sfn v2 now");
    for path in ["now/f", "v2/up", "absolute/f"] {
        let both = [format!("cat {path}"), format!("cat --held h {path}")].map(|args| printed(dir.path(), &args));
        assert_eq!(both, ["1\n", "2\n"], "{path}");
    }
    for (path, reason) in [("out", "out of the root"), ("ring", "os error 40"), ("v1/f/x", "os error 20")] {
        let (code, text) = run(dir.path(), &["ls", path], "");
        assert!(code == 1 && text.contains(reason), "{text}");
    }
}
