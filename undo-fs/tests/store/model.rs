//! Random interleaved transactions against the kernel's own behaviour. `UNDO_MODEL_SEEDS=N` runs more seeds.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use fastrand::Rng;
use tempfile::TempDir;
use undo_fs::{ErrorKind, FileType, Op, RenameFlag, Store, Timestamp, Transaction, Xid};
use undo_mount::Mount;

use crate::support::{Fixture, Tree, as_ordinary_user, assert_same, is_root, on_disk, through};
use crate::twin::perform;

const NAMES: [&str; 4] = ["a", "b", "c", "d e"];

/// An ACL that gives user 7 these permissions.
fn acl(permissions: u16) -> Vec<u8> {
    let entries: [(u16, u16, u32); 5] =
        [(1, 7, !0), (2, permissions, 7), (4, 5, !0), (0x10, permissions | 5, !0), (0x20, 0, !0)];
    let encode = |(tag, allowed, id): (u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &allowed.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    2u32.to_le_bytes().into_iter().chain(entries.into_iter().flat_map(encode)).collect()
}

fn draw(rng: &mut Rng) -> Op {
    let mut path = || (0..[1, 1, 2, 2, 2, 3][rng.usize(..6)]).map(|_| NAMES[rng.usize(..4)]).collect::<PathBuf>();
    let (to, path) = (path(), path());
    let data = vec![rng.u8(1..); [1, 40, 4096, 9000][rng.usize(..4)]];
    let name = ["user.x", "user.y"][rng.usize(..2)].into();
    match rng.usize(..40) {
        0..3 => Op::Create { path, data, mode: None },
        3..5 => Op::Put { path, data, mode: None },
        5..8 => Op::Write { path, data, offset: (rng.u8(..4) > 0).then(|| rng.u64(..20_000)) },
        8..10 => Op::Truncate { path, length: rng.u64(..20_000) },
        10..12 => Op::Chmod { path, mode: [0o700, 0o755, 0o4755, 0o2775, 0o1764][rng.usize(..5)] },
        12 if is_root() => Op::Chown { path, uid: Some(rng.u32(..3)), gid: Some(rng.u32(..3)) },
        12 | 13 => Op::SetXattr { path, name, data: vec![rng.u8(..); rng.usize(..60)] },
        14 => Op::RemoveXattr { path, name },
        15 => Op::SetXattr { path, name: "system.posix_acl_access".into(), data: acl(rng.u16(..8)) },
        16 => Op::SetXattr { path, name: "system.posix_acl_default".into(), data: acl(rng.u16(..8)) },
        17 => Op::SetMtime { path, mtime: Timestamp { sec: rng.i64(-9..1 << 30), nsec: rng.u32(..1_000_000_000) } },
        18..23 => Op::Mkdir { path, mode: None, parents: false },
        23 => Op::Symlink { path, target: NAMES[rng.usize(..4)].into() },
        24..27 => Op::Link { from: path, to },
        27..36 => Op::Rename {
            from: path,
            to,
            flag: [RenameFlag::Replace, RenameFlag::NoReplace, RenameFlag::Exchange][rng.usize(..3)],
        },
        36 => Op::Unlink { path },
        37 | 38 => Op::Rmdir { path },
        _ => Op::RemoveTree { path },
    }
}

/// What two trees that the same operations built share: inode numbers become groups of hard links.
fn portable(mut tree: Tree) -> Tree {
    let mut groups = HashMap::new();
    for (number, facts) in tree.values_mut().enumerate() {
        (facts.ino, facts.mtime) = (*groups.entry(facts.ino).or_insert(number as u64), (0, 0));
    }
    tree
}

fn replay<'a>(ops: impl IntoIterator<Item = &'a Op>) -> TempDir {
    let twin = tempfile::tempdir().unwrap();
    ops.into_iter().for_each(|op| _ = perform(twin.path(), op).unwrap_or_else(|error| panic!("{op:.99?}: {error}")));
    twin
}

struct Open {
    txn: Transaction,
    ops: Vec<Op>,
}

/// A few batches under one savepoint. Each ends in an operation that fails, if it meets one. `check` follows each.
fn take_turn(open: &mut Open, committed: &[Op], rng: &mut Rng, when: &str, mut check: impl FnMut()) {
    let (twin, mark) = (replay(committed.iter().chain(&open.ops)), open.ops.len());
    let (mut batch, mut failing) = (Vec::new(), Vec::new());
    let size = [2, 5, 12][rng.usize(..3)];
    while batch.len() < size {
        let op = draw(rng);
        match perform(twin.path(), &op) {
            Ok(has_changed) => batch.extend(has_changed.then_some(op)),
            Err(error) => failing.push((batch.len(), op, error.raw_os_error())),
        }
    }
    open.txn.savepoint("turn").unwrap();
    let mut done = 0;
    let mut outcome = Ok(());
    for (position, op, errno) in failing.into_iter().filter(|_| rng.u8(..6) == 0) {
        outcome = open.txn.apply(&batch[std::mem::replace(&mut done, position)..position]);
        check();
        if outcome.is_err() {
            break;
        }
        open.txn.savepoint("probe").unwrap();
        let error = open.txn.apply(std::slice::from_ref(&op)).expect_err(when);
        assert!(
            error.kind() == ErrorKind::LockTimeout || error.raw_os_error() == errno,
            "{when}: {op:.99?}: {error}, not {errno:?}"
        );
        open.txn.rollback_to("probe").unwrap();
    }
    match outcome.and_then(|()| open.txn.apply(&batch[done..])) {
        Err(error) => assert_eq!(error.kind(), ErrorKind::LockTimeout, "{when}: {error}"),
        Ok(()) => {
            assert_same(&portable(on_disk(twin.path())), &portable(through(open.txn.reader())), when);
            open.ops.extend(batch);
        }
    }
    check();
    if open.ops.len() == mark || rng.u8(..5) == 0 {
        open.txn.rollback_to("turn").unwrap();
        open.ops.truncate(mark);
        check();
    }
}

/// A mount of the store, which must show the committed state at every step.
struct Mounted {
    mount: Option<Mount>,
    dir: TempDir,
    /// The commits that have removed a tree. A hard link in one counts until it is purged.
    removers: Vec<Xid>,
}

/// What a new mount shows. The kernel has nothing of it cached, so every answer comes from the store as it is now.
fn through_new_mount(nodes: undo_fs::nodes::Nodes) -> Tree {
    let dir = tempfile::tempdir().unwrap();
    let _mount = Mount::new(nodes, &dir, &undo_mount::Options::default()).unwrap();
    on_disk(dir.path())
}

impl Mounted {
    fn check(&mut self, store: &Store, committed: &Tree, when: &str) {
        let (dir, when) = (self.dir.path(), format!("{when}, through the mount"));
        self.mount.get_or_insert_with(|| Mount::new(store.nodes(), dir, &undo_mount::Options::default()).unwrap());
        let mut seen = on_disk(dir);
        assert_same(&portable(committed.clone()), &portable(seen.clone()), &when);
        // An object has another number while the kernel still knows a deleted one by its own.
        seen.iter_mut().for_each(|(path, facts)| facts.ino = committed[path].ino);
        assert_same(committed, &seen, &when);

        let is_purged = !store.status().transactions.iter().any(|txn| self.removers.contains(&txn.xid));
        for (path, facts) in committed.iter().filter(|(_, facts)| facts.kind != FileType::Dir) {
            let names = committed.values().filter(|other| other.ino == facts.ino).count() as u64;
            let links = || dir.join(path).symlink_metadata().unwrap().nlink();
            // The mount hears of such a purge through inotify.
            for _ in (0..3000).take_while(|_| !self.removers.is_empty() && is_purged && links() > names) {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            assert!(
                links() == names || !is_purged && links() > names,
                "{when}: {path:?}: {} links, not {names}",
                links()
            );
        }
    }
}

fn run(seed: u64, is_mounted: bool) {
    let (mut rng, mut fixture) = (Rng::with_seed(seed), Fixture::new(&[]));
    let mut mounted =
        is_mounted.then(|| Mounted { mount: None, dir: tempfile::tempdir().unwrap(), removers: Vec::new() });
    let (mut committed, mut exact, mut open) = (Vec::new(), Tree::new(), Vec::<Open>::new());
    for turn in 0..40 {
        let when = format!("seed {seed}, turn {turn}");
        if open.is_empty() || open.len() < 3 && rng.u8(..3) == 0 {
            open.push(Open { txn: fixture.store.begin(), ops: Vec::new() });
        }
        let chosen = rng.usize(..open.len());
        take_turn(&mut open[chosen], &committed, &mut rng, &when, || {
            mounted.iter_mut().for_each(|mounted| mounted.check(&fixture.store, &exact, &when));
        });
        match rng.u8(..12) {
            0..4 => {
                let Open { mut txn, ops } = open.remove(chosen);
                let removes_tree = ops.iter().any(|op| matches!(op, Op::RemoveTree { .. }));
                mounted.iter_mut().filter(|_| removes_tree).for_each(|mounted| mounted.removers.push(txn.xid()));
                if rng.bool() {
                    txn.commit()
                } else {
                    txn.prepare("p").unwrap();
                    if let Some(mounted) = &mut mounted {
                        mounted.check(&fixture.store, &exact, &when);
                        let held = through_new_mount(fixture.store.prepared_nodes("p").unwrap());
                        assert_same(&through(fixture.store.prepared_reader("p")), &held, &format!("{when}, held"));
                    }
                    fixture.store.commit_prepared("p")
                }
                .unwrap();
                committed.extend(ops);
                exact = through(fixture.store.reader());
                assert_same(&portable(on_disk(replay(&committed).path())), &portable(exact.clone()), &when);
            }
            4..6 => _ = open.remove(chosen).txn.rollback().unwrap(),
            6 => _ = open.remove(chosen).txn.rollback_and_wait().unwrap(),
            7 => {
                open.clear();
                mounted.iter_mut().for_each(|mounted| mounted.mount = None);
                fixture = fixture.reopen();
            }
            8 => fixture.store.checkpoint().unwrap(),
            9 => {
                let budget = std::cell::Cell::new(rng.u32(..20));
                fixture.store.work(rng.usize(..), &|| budget.replace(budget.get().saturating_sub(1)) > 0);
            }
            _ => {}
        }
        assert_same(&exact, &through(fixture.store.reader()), &when);
        if let Some(mounted) = &mut mounted {
            mounted.check(&fixture.store, &exact, &when);
            assert_same(&exact, &through_new_mount(fixture.store.nodes()), &format!("{when}, through a new mount"));
        }
    }
    open.clear();
    fixture.assert_settles_to(&exact);
    mounted.iter_mut().for_each(|mounted| mounted.check(&fixture.store, &exact, &format!("seed {seed}, at the end")));
}

fn seeds() -> u64 {
    std::env::var("UNDO_MODEL_SEEDS").map_or(4, |count| count.parse().unwrap())
}

#[test]
fn interleaved_transactions_agree_with_the_kernel() {
    (0..seeds()).for_each(|seed| run(seed, false));
}

#[test]
fn the_mount_shows_the_committed_state_at_every_step() {
    if undo_testing::can_mount() {
        (2000..2000 + seeds()).for_each(|seed| run(seed, true));
    }
}

#[test]
fn interleaved_transactions_agree_with_the_kernel_without_root() {
    as_ordinary_user(|| (1000..1000 + seeds()).for_each(|seed| run(seed, false)));
}
