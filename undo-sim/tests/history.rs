//! Scripted walks through history.

mod common;

use common::{Outcome, small_tree};
use undo_history::{History, Request, Target};
use undo_sim::Crash;

#[test]
fn a_closed_directory_that_an_undo_brings_back_keeps_its_mode_through_a_power_cut() -> Outcome {
    let (machine, store) = small_tree()?;
    let (history, mut txn) = (History::new(&store), store.begin());
    txn.mkdir("empty").and_then(|()| txn.commit())?;
    let mut txn = history.begin("close")?;
    txn.chmod("empty", 0o555).and_then(|()| txn.commit())?;
    let mut txn = history.begin("remove")?;
    txn.rmdir("empty").and_then(|()| txn.commit())?;

    let mut request = Request::default();
    request.target = Target::Since(history.entries(&[])?[1].id);
    history.undo(&request)?;
    let machine = machine.image().restart(Crash::LOSE_ALL, 0);
    assert_eq!(machine.node("empty")?.stat()?.mode, 0o755);
    Ok(())
}
