//! Directories moved into one another, far more densely than the seeded workloads do it.

mod common;

use std::path::PathBuf;

use common::{Outcome, options};
use fastrand::Rng;
use undo_fs::{FileType, Op, RenameFlag};
use undo_sim::{Machine, check_disk, check_reads};

/// A change of names that the tree on `machine` is likely to allow.
fn any_move(machine: &Machine, rng: &mut Rng) -> Op {
    let tree = machine.snapshot();
    let paths = tree.paths();
    let dirs: Vec<_> = paths.iter().filter(|(_, kind)| *kind == FileType::Dir).map(|(path, _)| path).collect();
    let new = rng.choice(dirs).map(PathBuf::from).unwrap_or_default().join(rng.char('a'..='d').to_string());
    let [from, to] = [(); 2].map(|()| PathBuf::from(paths[rng.usize(..paths.len())].0));
    match rng.u8(..16) {
        0..3 => Op::Put { path: new, data: vec![rng.u8(..)], mode: None },
        3 => Op::Mkdir { path: new, mode: None, parents: false },
        4 => Op::Unlink { path: from },
        5 => Op::Rmdir { path: from },
        6 => Op::Link { from, to: new },
        7..10 => Op::Rename { from, to: new, flag: RenameFlag::Replace },
        _ => Op::Rename { from, to, flag: RenameFlag::Exchange },
    }
}

fn tangle(seed: u64) -> Outcome {
    let (machine, rng) = (Machine::new(0), &mut Rng::with_seed(seed));
    let store = machine.open(&options())?;
    let mut txn = store.begin();
    ["a/a/a", "a/b", "b/a"].into_iter().try_for_each(|dir| txn.mkdir_all(dir))?;
    txn.create("c", "file").and_then(|()| txn.commit())?;
    let old = machine.snapshot();
    for _ in 0..3 {
        let mut txn = store.begin();
        for _ in 0..30 {
            // The next transaction meets whatever the last one's revert has not reached.
            txn.savepoint("step")?;
            if txn.apply(&[any_move(&machine, rng)]).is_err() {
                txn.rollback_to("step")?;
            }
        }
        txn.rollback()?;
        (0..rng.u8(..20)).for_each(|_| _ = store.work(0, &|| true));
        check_reads(store.reader(), &old)?;
    }
    store.drain()?;
    Ok(check_disk(&machine, &old)?)
}

#[test]
fn any_tangle_of_moves_is_undone() -> Outcome {
    (0..1000).try_for_each(|seed| tangle(seed).map_err(|error| format!("seed {seed}: {error}").into()))
}

#[test]
fn a_stashed_directory_returns_to_a_parent_that_lies_within_it() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&options())?;
    let mut txn = store.begin();
    txn.mkdir_all("outer/inner").and_then(|()| txn.commit())?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    txn.rename("outer", "moved")?;
    txn.create("moved/inner/file", "")?;
    txn.rename("moved/inner", "inner")?;
    txn.create("moved/inner", "")?;
    txn.rename("inner", "last")?;
    txn.apply(&[Op::Rename { from: "moved".into(), to: "last/file".into(), flag: RenameFlag::Exchange }])?;
    txn.rollback_and_wait()?;
    Ok(check_disk(&machine, &old)?)
}

#[test]
fn a_file_that_undo_has_moved_is_found_without_a_search() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&undo_fs::Options::default())?;
    let mut txn = store.begin();
    txn.create("0", "file").and_then(|()| txn.commit())?;
    let mut txn = store.begin();
    txn.rename("0", "1").and_then(|()| txn.rename("1", "2")).and_then(|()| txn.savepoint("here"))?;
    (2..200).try_for_each(|number| txn.rename(number.to_string(), (number + 1).to_string()))?;
    // This leaves it at neither its first nor its last noted place.
    txn.rollback_to("here")?;
    assert_eq!(machine.within(30, || store.read("0"))?, b"file");
    Ok(())
}
