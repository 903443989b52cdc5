//! A read in parts that outlasts one opening of the store.

mod common;

use std::time::Duration;

use common::{Outcome, options, small_tree};
use undo_fs::ErrorKind;

#[test]
fn a_file_at_rest_keeps_its_version_in_the_next_opening_until_it_is_written() -> Outcome {
    let (machine, store) = small_tree()?;
    machine.wait(Duration::from_secs(60));
    let version = store.reader().read_part_of("other", 0, 1, None)?.version;
    let rest = |store: &undo_fs::Store| {
        store.reader().read_part_of("other", 1, 99, version.as_deref()).map(|part| part.data).map_err(|it| it.kind())
    };
    drop(store);
    let store = machine.open(&options())?;
    assert_eq!(rest(&store), Ok(b"ther".to_vec()));

    let (mtime, mut txn) = (store.reader().stat("other")?.mtime, store.begin());
    txn.write_at("other", "OTHER", 0).and_then(|()| txn.set_mtime("other", mtime))?;
    txn.commit()?;
    drop(store);
    machine.wait(Duration::from_secs(60));
    assert_eq!(rest(&machine.open(&options())?), Err(ErrorKind::Conflict));
    Ok(())
}
