//! Commands beside a program that has the store open through the library.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use undo_fs::Store;

fn command(store: &Store, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_undo-bin"));
    command.args(args).current_dir(store.root()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[test]
fn a_command_names_the_program_that_it_waits_for_and_one_line_makes_that_answer() {
    let root = tempfile::tempdir().unwrap();
    let store = Store::open(&root).unwrap();
    let mut txn = undo_history::History::new(&store).begin("greet").unwrap();
    txn.put("motd", "hello").and_then(|()| txn.commit()).unwrap();

    let mut waiting = command(&store, &["cat", "motd"]).spawn().unwrap();
    let mut said = BufReader::new(waiting.stderr.take().unwrap()).lines().map(Result::unwrap);
    let said: Vec<String> = said.by_ref().take(3).collect();
    assert!(
        said[1].contains(&format!("(pid {})", std::process::id())) && said[2].contains("start_read_only"),
        "{said:?}"
    );

    let _server = undo_rpc::Server::start_read_only(&store).unwrap();
    assert_eq!(waiting.wait_with_output().unwrap().stdout, b"hello");
    for (args, expected) in [(&["status"][..], ""), (&["log"], "greet"), (&["ls"], "motd"), (&["diff", "@1"], "added")]
    {
        let output = command(&store, args).output().unwrap();
        assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    }
}
