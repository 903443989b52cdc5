//! A command and its store: daemons that die, or that could not undo it.

use std::os::unix::process::CommandExt;

use crate::site::{Site, WRITER, assert_gone, outcome};

#[test]
fn no_revert_begins_under_a_command_whose_daemon_has_restarted() {
    let [_, mut site] = Site::alone_and_with_a_daemon();
    let (mut run, writer) = site.start(&format!("{WRITER} wait"));
    // Stopped, the supervisor does not notice that its daemon has gone, and the command writes on.
    let signal = |signal| rustix::process::kill_process(rustix::process::Pid::from_child(&run), signal).unwrap();
    signal(rustix::process::Signal::STOP);
    site.serve(site.undo(&[]));
    let mut recover = site.undo(&["recover"]).stdout(std::process::Stdio::null()).spawn().unwrap();
    // The outcome must be the same however far the daemon has got.
    std::thread::sleep(std::time::Duration::from_millis(300));
    signal(rustix::process::Signal::CONT);
    assert_eq!((run.wait().unwrap().code(), recover.wait().unwrap().code()), (Some(125), Some(0)));
    assert_gone(&writer);
    site.assert_unchanged();
}

#[test]
fn recover_waits_for_a_dying_run_and_not_for_a_live_one() {
    for site in Site::alone_and_with_a_daemon() {
        let (mut run, writer) = site.start(&format!("sh -c 'sh -c \"sleep 60; :\"; :' & {WRITER} wait"));
        if site.daemon.is_some() {
            assert_eq!(site.call(&["recover"]).0, 0);
        }
        run.kill().and_then(|()| run.wait()).unwrap();
        assert_eq!(site.call(&["recover"]).0, 0);
        assert_gone(&writer);
        site.assert_unchanged();
    }
}

#[test]
fn a_run_with_more_rights_than_its_daemon_is_refused() {
    if !rustix::process::geteuid().is_root() {
        return undo_testing::skip("it needs root");
    }
    let mut site = Site::new();
    // The build directory may be closed to the other user.
    let copy = site.dir.path().join("undo-bin");
    site.bare("cp \"$UNDO_BIN\" ..; chown -R 65534:65534 ..");
    let mut as_nobody = site.command(&copy);
    as_nobody.uid(65534).gid(65534);
    site.serve(as_nobody);
    for (uid, gid, expected, reason) in [(0, 0, 125, "as user 0"), (65534, 1, 125, "in group 1"), (65534, 65534, 0, "")]
    {
        let run = site.command(&copy).uid(uid).gid(gid).args(["run", "touch", "new"]).output();
        let (status, _, err) = outcome(run.unwrap());
        assert!(status == expected && err.contains(reason), "{status}, {err}");
        assert_eq!(site.root.join("new").exists(), expected == 0);
    }
}

#[test]
fn a_rollback_is_reported_only_when_it_is_done() {
    let site = Site::new();
    let hold = |script| assert_eq!(site.call(&["run", "--hold", "h", "sh", "-c", script]).0, 0);
    hold("mkdir d");
    site.bare("echo theirs > d/x");
    let (status, out, _) = site.call(&["rollback", "--json", "h"]);
    let report: serde_json::Value = serde_json::from_str(&out).unwrap();
    assert_eq!((status, report["rolled_back"].as_str()), (3, Some("h")));
    assert!(site.root.join(report["rescued"][0].as_str().unwrap()).exists());

    hold("rm conf");
    // What is lost cannot be reported either, so the undo sticks.
    site.bare("cd .undo/stash; for xid in *; do rm -r $xid; : > ../rescued/$xid; done");
    let (status, out, _) = site.call(&["rollback", "h"]);
    assert_eq!((status, &*out), (3, "the undo of \"h\" is pending\n"));
}
