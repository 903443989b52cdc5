//! What the scripted tests share.
#![allow(dead_code, reason = "each test file uses a part")]

use undo_fs::{Op, Options, RenameFlag, Store};
use undo_sim::{Crash, Image, Machine, Snapshot, check_disk, check_reads};
use undo_txn::Config;

pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Every rollback is deferred, and segments and slices are small enough for a few operations to fill several.
pub(crate) fn options() -> Options {
    let mut config = Config::default();
    (config.segment_size, config.revert_slice, config.instant_abort_threshold) = (1024, 4, 0);
    Options::default().config(config).lock_timeout(std::time::Duration::ZERO)
}

/// A store with a small committed tree and nothing pending.
pub(crate) fn small_tree() -> Outcome<(Machine, Store)> {
    let machine = Machine::new(0);
    let store = machine.open(&options())?;
    let mut txn = store.begin();
    txn.mkdir_all("dir/sub")?;
    for path in ["dir/inner", "dir/sub/deep", "edited", "replaced", "removed", "other"] {
        txn.create(path, path)?;
    }
    txn.write_at("edited", "past a hole", 9000)?;
    txn.commit()?;
    store.drain()?;
    machine.wait(std::time::Duration::from_millis(1));
    Ok((machine, store))
}

/// Changes names, metadata and contents in [`small_tree`]. It leaves `other` alone.
pub(crate) fn changes() -> Vec<Op> {
    vec![
        Op::Write { path: "edited".into(), data: vec![7; 5000], offset: Some(2) },
        Op::Chmod { path: "edited".into(), mode: 0o600 },
        Op::Put { path: "replaced".into(), data: "new".into(), mode: None },
        Op::Unlink { path: "removed".into() },
        Op::Mkdir { path: "made".into(), mode: None, parents: false },
        Op::Rename { from: "dir/inner".into(), to: "made/inner".into(), flag: RenameFlag::Replace },
        Op::RemoveTree { path: "dir".into() },
    ]
}

/// The machines that each sort of crash leaves of each of `images`.
pub(crate) fn restarts(images: &[Image]) -> impl Iterator<Item = Machine> {
    images.iter().zip(0..).flat_map(|(image, seed)| Crash::ALL.map(|crash| image.restart(crash, seed)))
}

/// Opens `machine`'s store. It must give `wanted` at once, and after a drain the disk must hold it durably.
pub(crate) fn recovers_to(machine: &Machine, wanted: &Snapshot) -> Outcome {
    let store = machine.open(&options())?;
    check_reads(store.reader(), wanted)?;
    store.drain()?;
    check_disk(machine, wanted)?;
    Ok(check_disk(&machine.image().restart(Crash::LOSE_ALL, 0), wanted)?)
}

/// Whatever crash comes now, the store recovers to `wanted`.
pub(crate) fn survives_as(machine: &Machine, wanted: &Snapshot) -> Outcome {
    restarts(&[machine.image()]).try_for_each(|machine| recovers_to(&machine, wanted))
}

/// The contents of the rescued files, also of those in rescued directories.
pub(crate) fn rescued_texts(machine: &Machine, store: &Store) -> Outcome<Vec<Vec<u8>>> {
    let (mut paths, mut texts) =
        (Vec::from_iter(store.rescued()?.iter().map(|path| path.display().to_string())), Vec::new());
    while let Some(path) = paths.pop() {
        let (node, stat) = machine.node(&path).and_then(|node| node.stat().map(|stat| (node, stat)))?;
        paths.extend(machine.list(&path).iter().map(|name| format!("{path}/{name}")));
        if stat.kind == undo_fs::FileType::File {
            let mut text = vec![0; stat.size as usize];
            node.read_at(&mut text, 0)?;
            texts.push(text);
        }
    }
    Ok(texts)
}

/// The paths of root's discarded files: those that may go early, or those that have their day.
pub(crate) fn discarded(machine: &Machine, may_go_early: bool) -> Vec<String> {
    let within = |dir: String| machine.list(&dir).into_iter().map(move |name| format!("{dir}/{name}"));
    within(".undo/discarded.root".into()).filter(|dir| dir.ends_with(".own") == may_go_early).flat_map(within).collect()
}

pub(crate) fn discarded_for_a_day(machine: &Machine) -> Vec<String> {
    discarded(machine, false)
}
