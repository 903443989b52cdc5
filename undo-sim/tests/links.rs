//! Undo keeps a file that it displaces, though later transactions make, move and remove the file's other links.
//!
//! One transaction works on `a` and `b`, and rolls back. Before that is undone, later ones run a script on `a` and a
//! link at `d/c`. At some step of it, another program may move the file to `b`, which undo empties.

mod common;

use undo_disk::Disk;
use undo_fs::{RenameFlag, Store, Transaction, Xid};
use undo_history::History;
use undo_sim::Machine;

use common::{Outcome, discarded_for_a_day, options};

const SEEDS: u64 = 2000;
const TEXT: &[u8] = b"the only copy";
const NAMES: [&str; 5] = ["a", "x", "d/c", "e", "m"];

/// A command, and its paths. After `commit` or `rollback`, a new transaction goes on.
type Step = &'static str;

/// The other program's step.
const DISPLACE: Step = "displace";
const FIRSTS: [&[Step]; 4] = [&["mv a b"], &["ln a m", "mv a b"], &["ln a b"], &["ln a m", "mv m b"]];
#[rustfmt::skip]
const STEPS: [Step; 17] = [
    "ln a d/c", "ln a m", "ln d/c a", "ln d/c e",
    "mv a x", "mv x a", "mv d/c e", "mv e d/c",
    "rm a", "rm x", "rm d/c", "rm d", "put a", "put d/c",
    "rollback_to", "rollback", "commit",
];

#[derive(Clone, Debug)]
struct Case {
    first: &'static [Step],
    /// Steps that cannot run are passed over.
    script: Vec<Step>,
    /// Whether `d/c` is there from the start. Otherwise the first step makes it.
    is_linked_before: bool,
    /// Whether the last transaction is still open during the purge. It then goes back to its start.
    stays_open: bool,
    has_history: bool,
}

impl Case {
    fn random(seed: u64, has_outsider: bool) -> Case {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut script: Vec<Step> = (0..rng.usize(..10)).map(|_| STEPS[rng.usize(..STEPS.len())]).collect();
        if has_outsider {
            script.insert(rng.usize(..=script.len()), DISPLACE);
        }
        let first = FIRSTS[rng.usize(..FIRSTS.len())];
        Case { first, script, is_linked_before: rng.bool(), stays_open: rng.bool(), has_history: rng.bool() }
    }
}

fn begin(store: &Store) -> Outcome<Transaction> {
    let mut txn = store.begin();
    Ok(txn.savepoint("start").map(|()| txn)?)
}

fn perform(txn: &mut Transaction, step: Step) -> undo_fs::Result<()> {
    match step.split(' ').collect::<Vec<_>>()[..] {
        ["ln", from, to] => txn.link(from, to),
        ["mv", from, to] => txn.rename(from, to),
        ["rm", path] => txn.remove_tree(path),
        ["put", path] => txn.put(path, "another file"),
        _ => txn.rollback_to("start"),
    }
}

fn holds_the_file(machine: &Machine, path: &str) -> bool {
    let mut found = [0; TEXT.len()];
    machine.node(path).and_then(|file| file.read_at(&mut found, 0)).is_ok() && found == TEXT
}

/// Moves the file to `b`, over the first transaction's link if that is there. Returns whether it found the file.
fn displace(machine: &Machine) -> Outcome<bool> {
    let Some(name) = ["a", "x"].into_iter().find(|name| holds_the_file(machine, name)) else { return Ok(false) };
    let root = machine.root();
    if machine.node("b").is_ok() {
        root.unlink(b"b")?;
    }
    Ok(root.rename(name.as_bytes(), &*root, b"b", RenameFlag::NoReplace).map(|()| true)?)
}

/// Reverts and purges one transaction ahead of the others. Where nothing fails, that is all that abandoning does.
fn finish_alone(store: &Store, xid: Xid) -> undo_fs::Result<()> {
    store.abandon(xid)
}

/// Returns whether the file was displaced.
fn run(case: &Case) -> Outcome<bool> {
    let machine = Machine::new(0);
    let store = machine.open(&options())?;
    let mut maker = if case.has_history { History::new(&store).begin("make")? } else { store.begin() };
    maker.create("a", TEXT).and_then(|()| maker.mkdir_all("d"))?;
    if case.is_linked_before {
        maker.link("a", "d/c")?;
    }
    maker.commit().and_then(|()| store.drain())?;
    let mut first = store.begin();
    let first_xid = first.xid();
    case.first.iter().try_for_each(|step| perform(&mut first, step)).and_then(|()| first.rollback())?;

    let (mut txn, mut is_displaced) = (begin(&store)?, false);
    // Either has undo put the file back at `a`, ahead of the rest.
    if case.is_linked_before { txn.chmod("a", 0o600) } else { txn.link("a", "d/c") }?;
    for (index, &step) in case.script.iter().enumerate() {
        let has_rolled_back = case.script[..index].iter().any(|step| step.starts_with("rollback"));
        match step {
            // Undo may have brought the file back, and these would then remove it on purpose.
            "rm a" | "rm x" | "put a" if is_displaced && has_rolled_back => {}
            DISPLACE => is_displaced = displace(&machine)?,
            "purge" => finish_alone(&store, first_xid)?,
            "commit" => std::mem::replace(&mut txn, begin(&store)?).commit()?,
            "rollback" => _ = std::mem::replace(&mut txn, begin(&store)?).rollback()?,
            _ => {
                txn.savepoint("step")?;
                perform(&mut txn, step).or_else(|_| txn.rollback_to("step"))?;
            }
        }
    }
    if case.stays_open {
        // A drain would wait for the open transaction.
        while store.work(0, &|| true) {}
        txn.rollback_to("start")?;
    }
    txn.commit().and_then(|()| store.drain())?;

    let rescued = Vec::from_iter(store.rescued()?.iter().map(|path| path.to_string_lossy().into_owned()));
    if !is_displaced && !rescued.is_empty() {
        return Err(format!("rescued needlessly: {rescued:?}").into());
    } else if is_displaced
        && !rescued
            .iter()
            .chain(&discarded_for_a_day(&machine))
            .map(String::as_str)
            .chain(NAMES)
            .any(|path| holds_the_file(&machine, path))
    {
        return Err("the file is lost".into());
    }
    Ok(is_displaced)
}

/// Returns in how many of `cases` the file was displaced.
fn run_all(cases: impl Iterator<Item = Case>) -> usize {
    cases.filter(|case| run(case).unwrap_or_else(|error| panic!("{case:?}: {error}"))).count()
}

/// `script` after each first transaction, with and without history and an open transaction.
fn variants(script: &'static str, is_linked_before: bool) -> impl Iterator<Item = Case> {
    FIRSTS.into_iter().flat_map(move |first| {
        [(false, false), (false, true), (true, false), (true, true)].map(|(stays_open, has_history)| Case {
            first,
            script: script.split("; ").collect(),
            is_linked_before,
            stays_open,
            has_history,
        })
    })
}

#[test]
fn a_file_that_undo_displaces_is_kept() {
    assert!(run_all((0..SEEDS).map(|seed| Case::random(seed, true))) > SEEDS as usize / 2);
    for (script, is_linked_before) in [
        ("mv d/c e; displace", false),
        ("rm d/c; ln a d/c; mv a x; displace", false),
        ("ln a m; displace", false),
        ("displace; ln d/c a", false),
        ("commit; rm d/c; displace; put a", false),
        ("rm d; displace", true),
        ("mv a x; mv x a; rm d/c; displace", true),
        ("mv a x; commit; rm d/c; displace", true),
        ("displace; ln d/c e; rollback; rm d/c", true),
        ("mv a x; rollback; rm d; commit; displace; purge", true),
        ("displace; ln d/c a; mv d/c e; mv a x; rollback; rm d", true),
    ] {
        assert_eq!(run_all(variants(script, is_linked_before)), 4 * FIRSTS.len(), "{script}");
    }
}

#[test]
fn nothing_is_rescued_without_another_program() {
    let scripted = variants("mv d/c e; rollback_to; put a; commit; rm d", true);
    assert_eq!(run_all((0..SEEDS).map(|seed| Case::random(seed, false)).chain(scripted)), 0);
}

#[test]
fn what_has_become_of_an_earlier_transactions_link_does_not_count() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&options())?;
    let mut earlier = store.begin();
    earlier.create("a", TEXT).and_then(|()| earlier.link("a", "e")).and_then(|()| earlier.commit())?;
    machine.root().unlink(b"e")?;
    let (mut first, mut later) = (store.begin(), store.begin());
    let first_xid = first.xid();
    first.link("a", "b").and_then(|()| first.rollback())?;
    later.unlink("a").and_then(|()| later.commit())?;
    finish_alone(&store, first_xid).and_then(|()| store.drain())?;
    assert!(store.rescued()?.is_empty());
    Ok(())
}
