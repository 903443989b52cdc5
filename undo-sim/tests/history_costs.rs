//! Reading and undoing an entry cost what they cover, whatever else history holds.

mod common;

use undo_fs::{Op, Options, State, Store};
use undo_history::{History, Request, Scope, Side, Target};
use undo_sim::Machine;
use undo_txn::Config;

use common::Outcome;

/// Its tables spill and its cache is small, so work on them shows as calls.
fn start() -> Outcome<(Machine, Store, History)> {
    let (machine, mut config) = (Machine::new(0), Config::default());
    config.revert_slice = 64;
    let store = machine.open(&Options::default().config(config))?;
    Ok((machine, store.clone(), History::new(&store)))
}

fn commit(history: &History, ops: impl IntoIterator<Item = Op>) -> Outcome {
    let mut txn = history.begin("work")?;
    Ok(txn.apply(&Vec::from_iter(ops)).and_then(|()| txn.commit())?)
}

fn put(path: impl ToString, data: &str) -> Op {
    Op::Put { path: path.to_string().into(), data: data.into(), mode: None }
}

fn calls(machine: &Machine, work: impl FnOnce() -> Outcome) -> Outcome<u64> {
    let before = machine.counts().calls;
    work().map(|()| machine.counts().calls - before)
}

#[test]
fn a_small_diff_behind_large_entries_costs_what_it_shows() -> Outcome {
    let cost = |files: usize| {
        let (machine, store, history) = start()?;
        commit(&history, [Op::Mkdir { path: "dir".into(), mode: None, parents: false }, put("dir/inner", "inner")])?;
        commit(&history, [Op::Rename { from: "dir".into(), to: "moved".into(), flag: Default::default() }])?;
        for data in ["one", "two"] {
            commit(&history, (0..files).map(|number| put(number, data)))?;
        }
        commit(&history, [put("moved/inner", "later")])?;
        store.drain()?;
        calls(&machine, || {
            let mut scope = Scope::default();
            scope.expands = true;
            assert_eq!(history.diff(2)?.page(&scope, None, usize::MAX)?.items.len(), 4);
            assert_eq!(history.state(2, Side::Before)?.part("dir/inner".as_ref(), 0, 99, None)?.data, b"inner");
            Ok(())
        })
    };
    let (small, large) = (cost(200)?, cost(1600)?);
    assert!(large <= small + small / 4, "{small} calls, and then {large}");
    Ok(())
}

#[test]
fn many_links_of_one_file_come_back_from_later_entries_in_linear_time() -> Outcome {
    for target in [Target::Entry(1), Target::Since(1)] {
        let cost = |links: usize| {
            let ((machine, store, history), mut request) = (start()?, Request::default());
            let (mut txn, names) = (store.begin(), (0..links).map(|number| format!("{number:0200}")));
            txn.create("file", "")?;
            txn.apply(&Vec::from_iter(names.clone().map(|to| Op::Link { from: "file".into(), to: to.into() })))?;
            txn.commit()?;
            commit(&history, names.map(|path| Op::Unlink { path: path.into() }))?;
            history.undo(&request).and_then(|_| history.redo(&request))?;
            store.drain()?;
            (request.target, request.dry_run) = (target, true);
            calls(&machine, || {
                assert_eq!(history.undo(&request)?.counts.added, links as u64);
                Ok(())
            })
        };
        let (few, many) = (cost(200)?, cost(600)?);
        assert!(many <= 4 * few, "{target:?}: {few} calls, and then {many}");
    }
    Ok(())
}

#[test]
fn a_diff_that_catches_up_keeps_its_place_and_knows_the_new_entries() -> Outcome {
    let (machine, store, history) = start()?;
    commit(&history, (1000..2600).map(|number| put(number, "")))?;
    commit(&history, [put("file", "old"), Op::Mkdir { path: "dir".into(), mode: None, parents: false }])?;
    let (mut diff, mut state, scope) = (history.diff(1)?, history.state(2, Side::After)?, Scope::default());
    let mut page_cost = |after: &str, limit| {
        diff.page(&scope, None, limit)?;
        commit(&history, [put("dir/new", after)])?;
        diff.catch_up()?;
        calls(&machine, || {
            assert_eq!(diff.page(&scope, Some(after.as_ref()), 10)?.items.len(), 10);
            Ok(())
        })
    };
    let (early, late) = (page_cost("1009", 10)?, page_cost("2499", 1500)?);
    assert!(late <= early + 20, "{early} calls, and then {late}");

    state.catch_up()?;
    assert_eq!((state.all_names("dir".as_ref())?.len(), store.reader().list("dir")?.len()), (0, 1));
    history.forget(&[1])?;
    assert!(matches!(diff.catch_up(), Err(undo_history::Error::UnknownEntry(1))));
    Ok(())
}
