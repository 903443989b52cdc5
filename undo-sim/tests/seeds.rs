//! A short run of the simulator.

use undo_sim::{FIRST_BRIEF_SEED, Failure, run_seed};

#[test]
fn random_workloads_keep_every_promise() -> Result<(), Failure> {
    let reports = (0..32).map(run_seed).collect::<Result<Vec<_>, _>>()?;
    let total = |count: fn(&undo_sim::Report) -> u64| reports.iter().map(count).sum::<u64>();
    assert!(total(|report| report.recoveries) > 4000);
    assert!(total(|report| report.nested) > 1000);
    assert!(total(|report| report.beside_an_outsider) > 1000);
    assert!(total(|report| report.with_history) > 100);
    assert!(total(|report| report.commits) > 50);
    assert!(total(|report| report.faults) > 20);
    Ok(())
}

#[test]
fn brief_seeds_try_many_workloads_with_few_crashes() -> Result<(), Failure> {
    let reports = (FIRST_BRIEF_SEED..).take(160).map(run_seed).collect::<Result<Vec<_>, _>>()?;
    let total = |count: fn(&undo_sim::Report) -> u64| reports.iter().map(count).sum::<u64>();
    assert!((1000..8000).contains(&total(|report| report.recoveries)));
    assert!(total(|report| report.commits) > 100);
    Ok(())
}

#[test]
fn a_seed_replays_exactly_on_any_thread() -> Result<(), Failure> {
    for seed in 100..102 {
        let elsewhere = std::thread::spawn(move || run_seed(seed));
        assert_eq!(run_seed(seed)?, elsewhere.join().expect("a seed catches its panics")?);
    }
    Ok(())
}

#[test]
fn seeds_that_meet_rare_faults_pass() -> Result<(), Failure> {
    let seeds = [
        904,
        2988,
        1032,
        2898,          // A lost write that is told late, and a power cut while undo empties a new file.
        810,           // A symlink that is made halfway, and taken back to a savepoint.
        965,           // Another program's directory in a kept rollback.
        10_439,        // A checkpoint after a drain, whose failed flush closes the log.
        100_289,       // A held file that is out of sight when it is sealed.
        103_321,       // A ring of directories that another program has closed.
        110_032,       // A link that a power cut has doubled, while a later transaction has the file in its stash.
        113_797,       // A file whose only other link is in history.
        133_561,       // An edit soon after an earlier writer, in a file that a held transaction has handed over.
        139_085,       // An old, empty file that is moved to a name which was announced before a crash.
        200_044,       // A link that a crash has kept a later transaction from making, to a file that a third removes.
        212_983,       // A kill before a file is adopted, at a name in a new directory that has been used before.
        221_536,       // A heartbeat after an idle spell, which a power cut loses once undo has relied on it.
        240_374,       // A `put` that fails halfway, in a transaction that goes back to a savepoint and is then held.
        240_466,       // Undo that begins promptly and fails, goes on a minute later, and is killed.
        241_758,       // One undo of two entries: a link to a file, and a write through it before its removal.
        242_910,       // The same for the owner of a symlink.
        1_001_638,     // A power cut while the observations of a rollback that leaves no entry are deleted.
        1_049_715,     // A held file that is edited, with its mtime kept, and moved into a new directory.
        1_080_961,     // A displaced file whose only other link is one that a savepoint has taken back.
        1_153_417, // Another program's directory with the transaction's work in it, at a name that a writer needs first.
        50_000_016, // A power cut that loses a covered directory, in which an older file had got a link.
        50_160_059, // A file that is cut short under a cover, and moved by another program after the power cut.
        56_010_046, // A power cut that keeps the rescue of a file, and loses the link for its rollback's entry.
        4_294_975_556, // A block's restore that fails before it has put the mtime back.
        4_294_993_202, // A file that its owner may not read, under a cover that has lapsed long before the power cut.
        4_298_968_194, // A covered change to a file whose earlier move is lost.
        4_298_971_230, // One undo that brings a link back, and then moves it while it looks for another.
        4_298_972_780, // Two power cuts after a small batch, whose new file its owner may not read.
        4_294_982_408, // A restore that goes on after it has failed to lower a lifted mode.
        4_298_984_020, // A change through another link, to what a small batch has replaced and not yet forced.
        4_298_995_494, // A small batch that fails after its changes, and whose promise cannot be taken back.
        4_298_973_127, // A verdict whose flush fails on a full disk, and a second try once there is room.
        4_374_986_263, // A kill before a commit's flush, and a power cut while the store opens.
        4_375_040_462, // A redo of two names of a symlink, for which the rollback's entry has one link.
        4_455_009_854, // The same for a file that a power cut has left empty.
        4_375_073_350, // A small batch that closes a directory, and then puts a file in it.
        4_787_127_864, // A cover that is taken after a full disk has stopped the lowering of a lifted mode.
        4_985_208_498, // A small batch whose directory is then removed under a cover, and a power cut that loses both records.
        5_003_687_600, // A rollback whose first flush fails on a full disk, long after its changes under a cover.
        5_026_008_640, // A block that is restored after a full disk has stopped the lift of its file's mode.
        5_031_099_736, // A kill of the process that has recovered from a failed log, with an unreadable file under a cover.
        5_059_368_296, // A reader that lifts a mode, and whose sync is told of an earlier lost write.
    ];
    seeds.into_iter().try_for_each(|seed| run_seed(seed).map(drop))
}
