//! Git applies `diff --patch` to a copy of the old tree, and gets the new one. `UNDO_SEEDS` sets how many random
//! transactions are tried.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use fastrand::Rng;
use undo_fs::{Op, Options, RenameFlag, Transaction};

use crate::support::{holding, printed, undo_bin};

const NAMES: &[&[u8]] = &[
    b"a",
    b"b",
    b"a.x",
    b"a b",
    b" b/ ",
    b"caf\xe9",
    "caf\u{e9}".as_bytes(),
    "a\u{a0}b".as_bytes(),
    b"q\"\\",
    b"t\tn\nr\r",
    b"-\x1b\x7f",
    b"dev/null",
    b"#",
];
const LINES: &[&[u8]] = &[
    b"a\n",
    b"b\n",
    b"c\n",
    b"\n",
    b"crlf\r\n",
    b"cr\r",
    b"no end",
    b"\xe9\xff\n",
    b"-- a/x\n",
    b"++ b/x\n",
    b"@@ -1 +1 @@\n",
    b"\\ No newline at end of file\n",
    b"diff --git a/a b/a\n",
    b"space \n",
];

/// What git keeps of a file.
#[derive(Debug, PartialEq)]
enum Blob {
    File { data: Vec<u8>, is_executable: bool },
    Symlink(PathBuf),
}

/// Every path beneath `root`, parents first, without the store.
fn paths(root: &Path) -> Vec<PathBuf> {
    let (mut found, mut dirs) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(dir) = dirs.pop() {
        for entry in root.join(&dir).read_dir().unwrap().map(Result::unwrap).filter(|it| it.file_name() != ".undo") {
            found.push(dir.join(entry.file_name()));
            dirs.extend(entry.file_type().unwrap().is_dir().then(|| dir.join(entry.file_name())));
        }
    }
    found.sort();
    found
}

fn blobs(root: &Path) -> BTreeMap<PathBuf, Blob> {
    let blob = |path: PathBuf| {
        let (full, meta) = (root.join(&path), root.join(&path).symlink_metadata().unwrap());
        let file =
            || Blob::File { data: fs::read(&full).unwrap(), is_executable: meta.permissions().mode() & 0o100 != 0 };
        (!meta.is_dir()).then(|| (path, full.read_link().map_or_else(|_| file(), Blob::Symlink)))
    };
    paths(root).into_iter().filter_map(blob).collect()
}

/// Writes `blobs` as a checkout would, so without empty directories.
fn check_out(blobs: &BTreeMap<PathBuf, Blob>) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (path, blob) in blobs {
        let path = dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match blob {
            Blob::Symlink(target) => std::os::unix::fs::symlink(target, path).unwrap(),
            Blob::File { data, is_executable } => {
                fs::write(&path, data).unwrap();
                fs::set_permissions(path, fs::Permissions::from_mode(if *is_executable { 0o755 } else { 0o644 }))
                    .unwrap();
            }
        }
    }
    dir
}

fn patch(root: &Path, flags: &[&str]) -> Vec<u8> {
    let output = undo_bin(root, &["diff", "--patch", "h"]).args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn git_apply(dir: &Path, patch: &[u8], flags: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, patch).unwrap();
    let mut git = Command::new("git");
    git.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    git.env("GIT_CEILING_DIRECTORIES", dir.parent().unwrap()).current_dir(dir);
    git.arg("apply").args(flags).arg(file.path()).output().unwrap()
}

/// Applies `patch` to a checkout of `from`, and returns the result.
#[track_caller]
fn applied(from: &BTreeMap<PathBuf, Blob>, patch: &[u8], flags: &[&str]) -> BTreeMap<PathBuf, Blob> {
    let copy = check_out(from);
    let output = git_apply(copy.path(), patch, flags);
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && !complaint.contains(" has type "),
        "{complaint}{:.9000}",
        String::from_utf8_lossy(patch)
    );
    blobs(copy.path())
}

fn any_data(rng: &mut Rng) -> Vec<u8> {
    match rng.u8(..8) {
        0 => Vec::new(),
        1 => (0..rng.usize(..300)).map(|_| rng.u8(..)).chain([0]).collect(),
        _ => (0..rng.usize(..30)).flat_map(|_| LINES[rng.usize(..LINES.len())]).copied().collect(),
    }
}

/// Makes one random change, unless the filesystem refuses it.
fn try_any_change(txn: &mut Transaction, rng: &mut Rng, empty_dir: &Path, is_growing: bool) {
    let root = txn.root().to_owned();
    let all = paths(&root);
    let dirs: Vec<_> = all.iter().filter(|path| root.join(path).symlink_metadata().unwrap().is_dir()).collect();
    let dir = dirs.get(rng.usize(..=dirs.len())).map_or(Path::new(""), |dir| dir);
    let new = dir.join(OsStr::from_bytes(NAMES[rng.usize(..NAMES.len())]));
    let [old, other] = [(); 2].map(|()| rng.choice(&all).unwrap_or(&new).clone());
    // No symlink leads to others: git refuses even its own patch if it finds one through a symlink that it is to remove.
    let target = *rng.choice(&[Path::new("nowhere"), Path::new("no where\n"), empty_dir]).unwrap();
    let data = any_data(rng);
    txn.savepoint("change").unwrap();
    let changed = match rng.u8(..if is_growing { 6 } else { 20 }) {
        0..3 => txn.mkdir_all(Path::new(".").join(new.parent().unwrap())).and_then(|()| txn.put(new, data)),
        3 | 4 => txn.mkdir(new),
        5 => txn.symlink(target, new),
        6 => txn.put(old, data),
        7 => txn.append(old, data),
        8 | 9 => txn.write_at(&old, LINES[rng.usize(..LINES.len())], rng.u64(..40)),
        10 => txn.truncate(old, rng.u64(..2) * rng.u64(..20)),
        11 => txn.chmod(
            &old,
            if root.join(&old).is_dir() { 0o700 } else { *rng.choice(&[0o755, 0o644, 0o600, 0o750]).unwrap() },
        ),
        12 => txn.remove_tree(old),
        13 | 14 => txn.rename(old, new),
        15 => txn.rename(old, other),
        16 | 17 => txn.apply(&[Op::Rename { from: old, to: other, flag: RenameFlag::Exchange }]),
        18 => txn.remove_tree(&old).and_then(|()| txn.mkdir(&old)).and_then(|()| txn.put(old.join("a"), data)),
        _ => {
            txn.remove_tree(&old).and_then(|()| if rng.bool() { txn.put(old, data) } else { txn.symlink(target, old) })
        }
    };
    if changed.is_err() {
        txn.rollback_to("change").unwrap();
    }
}

#[test]
fn the_patches_of_random_changes_give_the_same_tree() {
    if !undo_testing::has_program("git") {
        return undo_testing::skip("it needs git");
    }
    let seeds = std::env::var("UNDO_SEEDS").map_or(40, |seeds| seeds.parse().unwrap());
    let (mut changed_trees, mut headers) = (0, String::new());
    let empty_dir = tempfile::tempdir().unwrap();
    for seed in 0..seeds {
        println!("seed {seed}");
        let (dir, rng) = (tempfile::tempdir().unwrap(), &mut Rng::with_seed(seed));
        let store = Options::default().workers(0).open(dir.path()).unwrap();
        let mut txn = store.begin();
        (0..25).for_each(|_| try_any_change(&mut txn, rng, empty_dir.path(), true));
        txn.commit().unwrap();
        let (before, mut txn) = (blobs(dir.path()), store.begin());
        (0..rng.usize(1..30)).for_each(|_| try_any_change(&mut txn, rng, empty_dir.path(), false));
        txn.prepare("h").unwrap();
        drop((txn, store));

        let (after, patch) = (blobs(dir.path()), patch(dir.path(), &["--binary"]));
        assert_eq!(applied(&before, &patch, &["--allow-empty"]), after, "{}", String::from_utf8_lossy(&patch));
        changed_trees += u64::from(before != after);
        headers += &String::from_utf8_lossy(&patch);
    }
    assert!(changed_trees > seeds / 2);
    for kind in
        ["\nrename from \"", "\nold mode", "mode 120000", "GIT binary patch", "directory renamed", "\n\\ No newline"]
    {
        assert!(headers.contains(kind), "no patch has {kind:?}");
    }
}

#[test]
fn files_larger_than_one_read_are_patched_and_binaries_only_on_request() {
    if !undo_testing::has_program("git") {
        return undo_testing::skip("it needs git");
    }
    let dir = tempfile::tempdir().unwrap();
    let text: String = (0..17_000).map(|line| format!("{line:01000}\n")).collect();
    let binary: Vec<u8> = (0..17 << 20).map(|at: u32| (at >> 12) as u8).collect();
    fs::write(dir.path().join("text"), &text).and_then(|()| fs::write(dir.path().join("binary"), binary)).unwrap();
    let (before, store) = (blobs(dir.path()), Options::default().workers(0).open(dir.path()).unwrap());
    let mut txn = store.begin();
    txn.append("text", "more\n").and_then(|()| txn.write_at("binary", "new", (17 << 20) - 9)).unwrap();
    txn.prepare("h").unwrap();
    drop((txn, store));

    let (after, whole) = (blobs(dir.path()), patch(dir.path(), &["--binary"]));
    assert!(whole.ends_with(b"016999\n+more\n"));
    assert!(applied(&before, &whole, &[]) == after);
    assert!(applied(&after, &whole, &["--reverse"]) == before);
    assert!(!git_apply(check_out(&before).path(), &patch(dir.path(), &["--", "binary"]), &[]).status.success());
    assert!(printed(dir.path(), "cat text") == text);
}

#[test]
fn changes_to_a_repositorys_own_files_do_not_spoil_the_patch() {
    if !undo_testing::has_program("git") {
        return undo_testing::skip("it needs git");
    }
    let script = r"mv .git/out f; printf '\0' > .git/index; mkdir -p sub/.GIT.; echo 1 > sub/.GIT./x; ln -s f .gitmodules; ln f g";
    let dir = holding("mkdir .git; echo out > .git/out", script);
    let out = || Blob::File { data: "out\n".into(), is_executable: false };
    let result = applied(&BTreeMap::new(), &patch(dir.path(), &["--binary", "--stat"]), &[]);
    assert_eq!(result, [("f".into(), out()), ("g".into(), out())].into());
}
