//! What a run says while it waits, and what others can ask meanwhile.

use std::io::Write;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use undo_rpc::Client;

use crate::site::{Site, outcome, read_until, wait_until};

impl Site {
    fn json(&self, args: &[&str]) -> Value {
        let (status, out, err) = self.call(&[args, &["--json"]].concat());
        assert_eq!(status, 0, "{args:?}: {err}");
        serde_json::from_str(&out).unwrap()
    }
}

#[test]
fn the_holder_of_a_lock_is_named_and_its_end_lets_the_run_go_on() {
    let [_, site] = Site::alone_and_with_a_daemon();
    let (mut holder, _) = site.start("echo held > conf; echo; read line");
    let mut run = site.run_with("--lock-timeout 600", "echo new > conf").stderr(Stdio::piped()).spawn().unwrap();
    let said = read_until(run.stderr.as_mut().unwrap(), "how long to wait\n");
    assert!(said.contains("echo held > conf") && said.contains(&format!("pid {},", holder.id())), "{said}");
    holder.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    assert!(holder.wait().unwrap().success() && run.wait().unwrap().success());
    assert_eq!(site.read("conf"), "new\n");
}

#[test]
fn a_run_that_waits_for_a_file_does_not_keep_it_from_being_restored() {
    for script in ["echo new >> conf", "echo new 1<> conf", "perl -e 'truncate q(conf), 2'"] {
        let [_, site] = Site::alone_and_with_a_daemon();
        let (mut holder, _) = site.start("echo failed > conf; echo; read line; exit 9");
        let run = site.run_with("--lock-timeout 600", script).stderr(Stdio::piped()).spawn().unwrap();
        let mut daemon = Client::find(&site.root).unwrap().unwrap();
        wait_until(|| daemon.status().unwrap().active.iter().any(|txn| txn.waits_for.is_some()));
        drop(holder.stdin.take());
        assert_eq!(holder.wait().unwrap().code(), Some(9), "{script}");
        let (status, _, err) = outcome(run.wait_with_output().unwrap());
        assert!(status == 125 && err.contains("again"), "{script}: {err}");
        site.assert_unchanged();
    }
}

#[test]
fn a_run_commits_nothing_on_changes_that_its_open_file_has_kept_from_undo() {
    let [_, site] = Site::alone_and_with_a_daemon();
    let script = r#"perl -e '$| = 1; open F, "+<", "conf" or die; print "open\n"; <STDIN>; syswrite F, "new"'"#;
    let (mut run, _) = site.start(script);
    assert_eq!(site.sh("echo failed > conf; exit 9").0, 125);
    drop(run.stdin.take());
    assert_eq!((run.wait().unwrap().code(), &*site.read("conf")), (Some(125), "failed\n"));
}

#[test]
fn a_held_transaction_in_the_way_is_named_with_the_way_out() {
    for site in Site::alone_and_with_a_daemon() {
        assert_eq!(site.sh_with("--hold edit", "echo held > conf").0, 0);
        let mut run = site.run_with("--lock-timeout 600", "rm conf").stderr(Stdio::piped()).spawn().unwrap();
        let said = read_until(run.stderr.as_mut().unwrap(), "run this again\n");
        assert!(said.contains("echo held > conf") && said.contains("undo-bin commit \"edit\""), "{said}");
        run.kill().and_then(|()| run.wait()).unwrap();
    }
}

#[test]
fn a_lock_timeout_fails_the_call_and_the_run_and_kills_nothing() {
    for site in Site::alone_and_with_a_daemon() {
        assert_eq!(site.sh_with("--hold edit", "echo held > conf").0, 0);
        let script = "rm conf; echo new > log; echo went on";
        let (status, out, err) = site.sh_with("--lock-timeout 0.05", script);
        assert_eq!((status, &*out, &*site.read("log")), (125, "went on\n", "old\n"), "{err}");
        assert!(err.contains("resource busy") && err.contains("a wait for a lock timed out, rolled back"), "{err}");
        assert!(!err.contains("the command failed"), "{err}");
        assert_eq!(site.sh_with("--lock-timeout 0 --on-failure commit", &format!("{script}; exit 9")).0, 9);
        assert_eq!(site.read("conf") + &site.read("log"), "held\nnew\n");
    }
}

#[test]
fn leftover_processes_are_named_with_the_way_out() {
    let site = Site::new();
    let mut run = site.run_with("", "exec 3<&0; cat <&3 & echo $! > pid");
    let mut run = run.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let said = read_until(run.stderr.as_mut().unwrap(), "do not wait\n");
    assert!(said.contains(&format!("(pid {})", site.read("pid").trim())) && said.contains("--leftovers"), "{said}");
    assert!(run.wait().unwrap().success());
}

#[test]
fn reading_commands_answer_beside_a_run_and_inside_it() {
    for site in Site::alone_and_with_a_daemon() {
        assert_eq!((site.sh("rm mapped").0, site.sh_with("--hold edit", "echo held > log").0), (0, 0));
        let (mut run, _) = site.start("echo new > conf; echo; read line");
        let status = site.json(&["status"]);
        let (active, held) = (&status["active"][0], &status["held"][0]);
        assert!(active["pid"] == run.id() && active["age_seconds"].as_f64().unwrap() > 0.0, "{status}");
        assert!(held["command"].as_str().unwrap().ends_with("sh -c 'echo held > log'"), "{status}");
        assert!(site.call(&["status"]).1.contains(&format!("read line'`, pid {}, begun ", run.id())));
        assert_eq!(site.json(&["log"])["entries"][0]["removed"], 1);
        assert_eq!(site.json(&["diff", "@1"])["changes"][0]["path"], "mapped");
        assert!(site.call(&["diff", "--patch", "edit"]).1.contains("\n-old\n+held\n"));
        assert_eq!(site.call(&["cat", "conf"]).1, "old\n");
        assert_eq!(run.try_wait().unwrap(), None);
        assert_eq!(run.wait().unwrap().code(), Some(1));

        let (status, out, err) = site.sh("for it in status log 'diff edit'; do \"$UNDO_BIN\" $it || exit; done");
        assert!(status == 0 && out.contains("active ") && out.ends_with("modified log\n"), "{out}{err}");
    }
}

#[test]
fn a_run_serves_no_changes_and_a_reader_outlives_it() {
    let site = Site::new();
    let (mut run, _) = site.start("echo; read line");
    let root = site.root.clone();
    let find = || {
        let root = root.clone();
        Client::find_reader(&site.root, move || Ok(Client::local(&undo_fs::Store::open(&root).unwrap())))
    };
    wait_until(|| find().is_some());
    let mut reader = find().unwrap();
    assert!(reader.apply([undo_rpc::Op::Unlink { path: "conf".into() }]).is_err() && reader.begin().is_err());

    let mut second = site.run_with("", "rm log").stderr(Stdio::piped()).spawn().unwrap();
    assert!(read_until(second.stderr.as_mut().unwrap(), "side by side\n").contains(&format!("(pid {})", run.id())));
    run.wait().unwrap();
    assert_eq!(outcome(second.wait_with_output().unwrap()).0, 0);
    assert!(reader.stat("conf", None).is_ok() && reader.stat("log", None).is_err());
}

#[test]
fn a_run_that_is_stopped_while_it_waits_for_the_store_leaves_no_process_and_starts_nothing() {
    for signal in [Signal::TERM, Signal::KILL] {
        let site = Site::new();
        let (mut holder, _) = site.start("echo; read line");
        let mut waiter = site.run_with("", "echo started");
        let mut waiter = waiter.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        read_until(waiter.stderr.as_mut().unwrap(), "side by side\n");
        kill_process(Pid::from_child(&waiter), signal).unwrap();
        // The output ends only when every process that has it is gone.
        let output = waiter.wait_with_output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.stdout.is_empty() && said.lines().all(|line| line.starts_with("undo-bin: ")), "{said}");
        holder.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        assert!(holder.wait().unwrap().success());
    }
}
