//! `undo-bin record`. `cargo xtask record` has its model test.

mod entries;
mod going_back;
mod marks;
mod neighbours;
mod processes;

use crate::site::{Site, UNDO_BIN};

const PRELUDE: &str = include_str!("../../prelude.sh");

/// `labels` prints the entries' labels, oldest first. `beside SCRIPT` starts a recording that does the script and then waits,
/// `go_on SCRIPT` has it do another, and `finish` ends it. `sealed` waits until its last changes are sealed.
const HELPERS: &str = r#"
    rm conf log mapped; mkdir ../out
    labels() { undo-bin log --json | grep -Po '"label":"\K(\\.|[^"])*' | tac | paste -sd'|'; }
    changes() { undo-bin diff "$@" | xargs; }
    go_on() { echo "$1; : > ../done" >&7; await rm ../done 2>/dev/null; }
    beside() { rm -f ../in; mkfifo ../in; undo-bin record --label beside -- sh -e < ../in & recording=$!; exec 7> ../in; go_on "$1"; }
    finish() { exec 7>&-; wait $recording; }
    sealed() { sleep 2; }
"#;

fn path() -> String {
    format!("PATH={}:{}", UNDO_BIN.trim_end_matches("/undo-bin"), std::env::var("PATH").unwrap())
}

/// Runs `script` in an empty root.
#[track_caller]
fn check(script: &str) {
    let (site, script) = (Site::new(), format!("{PRELUDE}\n{HELPERS}\nset -x\n{script}"));
    let output = site.command("env").args([&path(), "bash", "-ec", &script]).output().unwrap();
    let text = format!("{}{}", String::from_utf8_lossy(&output.stderr), String::from_utf8_lossy(&output.stdout));
    match output.status.code() {
        Some(77) => undo_testing::skip(text.lines().last().unwrap()),
        code => assert_eq!(code, Some(0), "{text}"),
    }
}
