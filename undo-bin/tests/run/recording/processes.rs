//! The command does what it would do bare.

use super::{check, path};
use crate::site::Site;
use crate::terminal::Terminal;

#[test]
fn the_status_is_the_commands_and_nothing_is_rolled_back() {
    check(
        r#"exits 7 record 'echo 1 > f; exit 7'; has "$(undo-bin log)" "status 7"
        same "$(perl -e 'system qw(undo-bin record -- sh -c), q(echo 2 > f; kill -USR1 $$); print $? & 127')" 10
        exits 127 undo-bin record -- no-such-program; exits 126 undo-bin record -- ./f
        exits 125 undo-bin record --exclude ../x/.. -- touch g; same "$(ls; cat f)" "f
2""#,
    );
}

#[test]
fn a_signal_reaches_the_command_and_so_does_a_kill() {
    check(
        r#"undo-bin record -- perl -e '$SIG{$_} = sub { mkdir $_[0] } for qw(TERM HUP); symlink $$, "../pid"; sleep 1 for 1..60' &
        await test -L ../pid; kill $!; await test -d TERM; kill -HUP $!; await test -d HUP
        kill -KILL $!; await test ! -e /proc/$(readlink ../pid)
        undo-bin undo; same "$(ls)" """#,
    );
}

#[test]
fn the_command_inherits_what_it_would_and_nobody_else_keeps_it() {
    check(
        r#"look='grep -E "^Sig(Ign|Blk)" /proc/self/status; ls /proc/self/fd; umask; ulimit -n'
        ignoring() { (trap '' PIPE USR2; umask 027; "$@" sh -c "$look" 5< /dev/null); }
        same "$(ignoring undo-bin record --)" "$(ignoring)"; same "$(undo-bin record -- sh -c "$look")" "$(sh -c "$look")"
        mkfifo ../gate; undo-bin record -- sh -c 'exec >&- 3>&-; cat ../gate > /dev/null' 3>&1 | { cat; : > ../gate; }"#,
    );
}

#[test]
fn an_empty_root_stays_empty() {
    check(r#"same "$(record 'ls -A; touch f')" ""; undo-bin undo; same "$(record 'ls -A')" """#);
}

#[test]
fn the_command_goes_on_if_the_recorder_is_killed() {
    check(
        r#"echo 1 > f; beside 'echo 2 > f; mkdir d; echo $PPID > ../pid'; kill -KILL $(cat ../pid)
        go_on 'touch later'; echo 'exit 4' >&7; status=0; finish || status=$?; same $status 4
        undo-bin undo --force; same "$(ls | xargs; cat f)" "f later
1""#,
    );
}

#[test]
fn the_command_goes_on_if_the_recorder_is_killed_as_it_receives_the_first_call() {
    check(
        r#"needs strace -V; needs test $(id -u) = 0; mkfifo ../gate
        undo-bin record -- sh -c 'echo $PPID; read go < ../gate; exec touch f' > ../pid & front=$!
        exec 8> ../gate; recorder=$(cat ../pid)
        strace -f -p $recorder -e trace=ioctl -e inject=ioctl:delay_exit=2s 2> ../trace &
        await grep -q attached ../trace; echo >&8; await grep -q DELAYED ../trace
        kill -KILL $recorder; await test -e f; wait $front"#,
    );
}

#[test]
fn a_process_that_is_left_goes_on_unrecorded() {
    check(
        r#"mkfifo ../gate; record 'touch f; (cat ../gate; touch later) > /dev/null 2>&1 &'
        : > ../gate; await test -e later; same "$(changes @1)" "added f""#,
    );
}

#[test]
fn job_control_works_and_history_does_while_the_job_is_suspended() {
    for command in ["sh", "timeout 60 sh"] {
        let site = Site::new();
        let mut terminal =
            Terminal::start(site.command("env"), &["env", &path(), "PS1=outer> ", "bash", "--norc", "-i"]);
        terminal.enter("", "outer> ");
        terminal.enter(
            &format!("undo-bin record -- {command} -c 'read a; rm conf; expr $a + 2; read b; exit $b'\n40\n"),
            "42\r\n",
        );
        terminal.enter("\x1a", "Stopped");
        // A `read` that has yet to stop may take one more byte.
        terminal.enter(" undo-bin undo\n", "1 added");
        terminal.enter("fg\n", "exit $b'\r\n");
        terminal.enter("3\n", "outer> ");
        terminal.enter("expr $? + 50; exit\n", "53\r\n");
        assert_eq!((terminal.status(), site.read("conf")), (0, "old\n".into()));
    }
}

#[test]
fn with_no_shell_to_continue_it_the_command_outlasts_ctrl_z() {
    let site = Site::new();
    let words = ["env", &path(), "undo-bin", "record", "--", "sh", "-c", "echo ready; read line; echo got $line"];
    let mut terminal = Terminal::start(site.command("env"), &words);
    terminal.enter("", "ready");
    terminal.enter("\x1a", "^Z");
    terminal.enter("it\n", "got it");
    assert_eq!(terminal.status(), 0);
}
