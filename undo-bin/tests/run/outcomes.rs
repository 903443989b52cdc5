//! The ordinary life of a run, and its ends.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};

use crate::site::{Site, UNDO_BIN, WRITER, assert_gone, outcome, wait_until};

#[test]
fn sed_redirection_mmap_and_a_static_binary_are_undone() {
    for site in Site::alone_and_with_a_daemon() {
        site.compile(include_str!("../programs/static_mmap.c"), &["-static", "-nostdlib", "-fno-stack-protector"]);
        let script = "sed -i s/old/new/ conf && echo more >> log && echo made > new && ../program && cat *";
        let (status, out, err) = site.sh(&format!("{script}; exit 7"));
        assert_eq!((status, &*out), (7, "new\nold\nmore\nMld\nmade\n"));
        let summary = "undo-bin: the command failed (exit status: 7), rolled back: 1 added, 3 modified\n";
        assert_eq!(err, format!("{summary}undo-bin: that work is kept as @1; `undo-bin redo` brings it back\n"));
        site.assert_unchanged();

        assert_eq!(site.sh(script), (0, out, "undo-bin: committed: 1 added, 3 modified\n".into()));
        assert_eq!(site.read("mapped"), "Mld\n");
    }
}

#[test]
fn names_that_are_removed_and_made_again_are_undone_whatever_follows_each_removal() {
    for site in Site::alone_and_with_a_daemon() {
        let again = "rm conf; echo 1 > conf; rm log; echo 2 > log";
        for last in
            ["echo 3 > mapped", "mkdir mapped", "ln -s log mapped", "mv log mapped", "sleep 0.3; : > mapped", ":"]
        {
            let (status, _, err) = site.sh(&format!("{again}; rm mapped; {last}; exit 7"));
            assert_eq!(status, 7, "{last}: {err}");
            site.assert_unchanged();
        }
    }
}

#[test]
fn a_background_child_cannot_write_after_rollback() {
    for site in Site::alone_and_with_a_daemon() {
        let (mut run, writer) = site.start(&format!("{WRITER} read line; exit 1"));
        assert_eq!(run.wait().unwrap().code(), Some(1));
        assert_gone(&writer);
        site.assert_unchanged();
    }
}

#[test]
fn a_background_child_cannot_write_after_the_supervisor_is_killed() {
    for site in Site::alone_and_with_a_daemon() {
        for kill in [rustix::process::kill_process, rustix::process::kill_process_group] {
            let (mut run, writer) = site.start(&format!("{WRITER} wait"));
            kill(Pid::from_child(&run), Signal::KILL).unwrap();
            run.wait().unwrap();
            // A daemon ends the transaction in its own time.
            while serde_json::from_str::<Value>(&site.call(&["status", "--json"]).1).unwrap()["active"] != json!([]) {}
            assert_gone(&writer);
            assert_eq!(site.call(&["recover"]).0, 0);
            site.assert_unchanged();
        }
    }
}

#[test]
fn without_the_filter_the_command_is_not_run() {
    let site = Site::new();
    let mut command = site.command(site.compile(include_str!("../programs/without_seccomp.c"), &[]));
    let (status, out, err) =
        outcome(command.args([UNDO_BIN, "run", "sh", "-c", "echo ran; rm conf"]).output().unwrap());
    assert_eq!((status, &*out), (125, ""));
    assert!(err.contains("the command was not run: it needs seccomp"), "{err}");
    site.assert_unchanged();
}

#[test]
fn ctrl_c_rolls_back_and_the_command_keeps_its_terminal() {
    let (site, flags) = (Site::new(), OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
    let mut keyboard = File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&keyboard).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    // Even a command that takes Ctrl-C for success is rolled back.
    let script = "trap 'exit 0' INT; read line < /dev/tty; echo $line > conf; test -t 0 && cat conf; read line";
    let mut command = site.command("env");
    command.args(["--default-signal=INT", "setsid", "--ctty", UNDO_BIN, "run", "sh", "-c", script]);
    let mut run = command.stdin(terminal).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();

    let mut echoed = [0; 6];
    keyboard.write_all(b"typed\n").unwrap();
    run.stdout.as_mut().unwrap().read_exact(&mut echoed).unwrap();
    assert_eq!(&echoed, b"typed\n");
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(run.wait().unwrap().code(), Some(130));
    site.assert_unchanged();
}

#[test]
fn sigterm_ends_even_a_command_that_ignores_it() {
    let site = Site::new();
    let (run, _) = site.start("trap '' TERM; rm conf; echo ready; while :; do sleep 1; done");
    rustix::process::kill_process(Pid::from_child(&run), Signal::TERM).unwrap();
    assert_eq!(run.wait_with_output().unwrap().status.code(), Some(143));
    site.assert_unchanged();
}

#[test]
fn what_a_successful_command_leaves_running_is_awaited_or_killed() {
    let site = Site::new();
    assert_eq!(site.sh("(while kill -0 $$; do :; done 2>/dev/null; echo late > conf) &").0, 0);
    assert_eq!(site.read("conf"), "late\n");
    let (status, pid, _) = site.call(&["run", "--leftovers=kill", "sh", "-c", "sleep 1000 & echo $!"]);
    assert_eq!(status, 0);
    assert_gone(pid.trim());
}

#[test]
fn a_process_that_outlives_the_keeper_is_killed_at_its_next_change() {
    // The second claims a kernel whose listener must be polled.
    for wrapper in [&["env"][..], &["setarch", "--uname-2.6"]] {
        let site = Site::new();
        let script = "echo new > conf; (while :; do echo x > log; done) & kill -KILL $PPID; wait";
        let mut command = site.command(wrapper[0]);
        command.args(&wrapper[1..]).args([UNDO_BIN, "run", "sh", "-c", script]);
        let (status, _, err) = outcome(command.output().unwrap());
        assert!(status == 125 && err.contains("its keeper process was killed"), "{wrapper:?}: {status}, {err}");
        site.assert_unchanged();
    }
}

#[test]
fn a_command_that_makes_many_files_keeps_its_cpus_and_its_files() {
    let script = "cpus() { grep Cpus_allowed: /proc/$$/status; }; cpus; mkdir d; i=0
        while [ $i -lt 1100 ]; do echo $i > d/$i; i=$((i + 1)); done; sleep 0.3; cpus";
    for site in Site::alone_and_with_a_daemon() {
        let (status, out, err) = site.sh(script);
        assert_eq!((status, &*err), (0, "undo-bin: committed: 1101 added\n"));
        assert_eq!(out.lines().next().unwrap(), out.lines().nth(1).unwrap());
        assert_eq!(site.read("d/1099"), "1099\n");
    }
}

#[test]
fn exit_statuses_are_those_of_a_shell() {
    let site = Site::new();
    assert_eq!(site.sh("rm conf; kill -KILL $$").0, 137);
    assert_eq!(site.call(&["run", "./conf"]).0, 126);
    let (status, _, err) = site.call(&["run", "no\x1bsuch"]);
    assert_eq!((status, &*err), (127, "undo-bin: \"no\\u{1b}such\": No such file or directory (os error 2)\n"));
    assert_eq!(site.call(&["run", "--root", "missing", "true"]).0, 125);
    assert_eq!(site.call(&["run"]).0, 2);
    site.assert_unchanged();
}

#[test]
fn a_dry_run_lists_its_changes_and_keeps_none() {
    let site = Site::new();
    let (status, out, _) = site.call(&["run", "--dry-run", "sh", "-c", "mv conf moved; rm log"]);
    assert_eq!((status, &*out), (0, "removed  log\nrenamed  conf -> moved\n"));
    let report: Value = serde_json::from_str(&site.call(&["run", "--json", "--dry-run", "rm", "log"]).1).unwrap();
    assert_eq!((&report["outcome"], &report["removed"]), (&json!("rolled_back"), &json!(1)));
    assert_eq!(report["changes"], json!([{ "path": "log", "change": "removed" }]));
    site.assert_unchanged();
}

#[test]
fn a_held_run_is_reviewed_and_decided_later() {
    for site in Site::alone_and_with_a_daemon() {
        let hold = |script| site.call(&["run", "--hold", "edit", "sh", "-c", script]);
        assert_eq!(hold("echo new > conf").0, 0);
        assert!(site.call(&["diff", "--patch", "edit"]).1.contains("\n-old\n+new\n"));
        let (status, out, _) = hold("echo ran");
        assert_eq!((status, &*out), (125, ""));
        assert_eq!(site.call(&["rollback", "--keep-mtimes", "edit"]).0, 0);
        site.assert_unchanged();
        assert_eq!((hold("echo new > conf").0, site.call(&["commit", "edit"]).0), (0, 0));
        assert_eq!(site.read("conf"), "new\n");
    }
}

#[test]
fn undo_bin_inside_a_run_is_refused_and_does_not_hang() {
    for site in Site::alone_and_with_a_daemon() {
        for (args, expected, reason) in [
            ("run touch inner", 125, "inside `undo-bin run`"),
            ("recover", 1, "inside `undo-bin run`"),
            ("run --root ../other touch inner", 125, "cannot be nested"),
        ] {
            let (status, _, err) = site.sh(&format!("mkdir -p ../other; env -i \"$UNDO_BIN\" {args}"));
            assert!(status == expected && err.contains(reason), "{args}: {status}, {err}");
        }
        site.assert_unchanged();
    }
}

#[test]
fn a_failed_command_is_held_or_committed_on_request() {
    for site in Site::alone_and_with_a_daemon() {
        let (status, _, err) = site.sh_with("--on-failure hold --hold half", "echo half > conf; exit 7");
        assert_eq!(err, "undo-bin: the command failed (exit status: 7), holding as \"half\": 1 modified\n");
        assert_eq!((status, site.call(&["rollback", "half"]).0), (7, 0));
        assert_eq!(site.sh_with("--on-failure commit", "echo half > conf; kill $$").0, 143);
        assert_eq!(site.read("conf"), "half\n");
    }
}

#[test]
fn flags_that_contradict_each_other_run_nothing() {
    let site = Site::new();
    for flags in [
        "--on-failure hold",
        "--on-failure commit --dry-run",
        "--leftovers release --hold h",
        "--lock-timeout=-1",
        "--lock-timeout nan",
        "--max-undo-bytes lots",
    ] {
        let (status, out, _) = site.sh_with(flags, "echo ran");
        assert_eq!((status, &*out), (2, ""), "{flags}");
    }
    assert_eq!(site.sh_with("--lock-timeout 1e18", "rm conf").0, 0);
}

#[test]
fn a_command_that_needs_too_much_undo_is_stopped_and_undone() {
    for mut site in Site::alone_and_with_a_daemon() {
        site.bare("yes | head -c 1M > small; yes | head -c 20M > large");
        site.settle();
        for script in ["rm conf; : > small", "rm conf; : > large"] {
            let (status, _, err) = site.sh_with("--max-undo-bytes 100K --on-failure commit", script);
            assert!(status == 125 && err.contains("the command was stopped"), "{script}: {status}, {err}");
            site.assert_unchanged();
        }
        assert_eq!(site.sh_with("--max-undo-bytes 100K", "rm large; echo new > conf").0, 0);
    }
}

#[test]
fn released_processes_run_on_outside_any_transaction() {
    for site in Site::alone_and_with_a_daemon() {
        site.bare("mkfifo ../go");
        let service = "(read line < ../go; mkdir up; echo late > log; mv up done) > /dev/null 2>&1 & echo $! $PPID";
        // Its output ends, so nothing that stays has the run's streams.
        let (status, pids, err) = site.sh_with("--leftovers release", &format!("echo new > conf; {service}"));
        assert!(status == 0 && err.contains("left running, outside any transaction: sh (pid "), "{err}");
        // Nor does it hold the store.
        assert_eq!((site.sh("rm conf; exit 7").0, site.call(&["recover"]).0), (7, 0));
        site.bare("echo > ../go");
        wait_until(|| site.root.join("done").exists());
        assert_eq!(site.read("conf") + &site.read("log"), "new\nlate\n");
        for pid in pids.split_whitespace() {
            wait_until(|| std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |it| it.contains(") Z ")));
        }
    }
}

#[test]
fn nothing_is_released_from_a_run_that_is_undone() {
    let site = Site::new();
    for (flags, end) in [("", "exit 1"), ("--dry-run", ":")] {
        let script = format!("rm conf; sleep 1000 & echo $! > ../pid; {end}");
        site.sh_with(&format!("--leftovers release {flags}"), &script);
        assert_gone(site.read("../pid").trim());
        site.assert_unchanged();
    }
}
