//! What a commit does to what the kernel has cached, and to files that are open.

use std::fs::{self, File};
use std::io::{ErrorKind, read_to_string};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use undo_fs::Op;
use undo_mount::{Mount, Options};

use crate::support::Site;

/// More files than the mount keeps handles of.
const MANY: &str = "mkdir many; cd many; seq 1500 | xargs touch";

#[test]
fn an_open_file_stays_the_file_that_was_opened() {
    let paths = ["replaced", "removed", "moved", "tree/deep/f", "renamed/f", "linked"];
    let script = format!(
        "mkdir -p tree/deep renamed; for f in {}; do printf $f > $f; done; ln linked twin; {MANY}",
        paths.join(" ")
    );
    let Some(site) = Site::new(&script) else { return };
    let files = paths.map(|path| File::open(site.view(path)).unwrap());
    site.in_view("stat twin; cat many/*");
    site.commit(|txn| {
        txn.put("replaced", "new")?;
        txn.unlink("removed")?;
        txn.rename("moved", "many/moved")?;
        txn.remove_tree("tree")?;
        txn.rename("renamed", "elsewhere")?;
        txn.unlink("linked")
    });
    site.commit(|txn| ["many/moved", "elsewhere", "twin"].into_iter().try_for_each(|path| txn.remove_tree(path)));
    site.store.drain().unwrap();
    site.in_root(&format!("mkdir more; cd more; {MANY}"));
    site.in_view("cat more/many/*");
    assert_eq!(files.map(|file| read_to_string(file).unwrap()), paths);
    assert_eq!(site.in_view("ls; cat replaced"), "many\nmore\nreplaced\nnew");
}

#[test]
fn an_open_file_outlasts_the_removal_of_its_links_one_by_one() {
    let Some(site) = Site::new(&format!("mkdir one two; printf shared > one/f; ln one/f two/f; {MANY}")) else {
        return;
    };
    let file = File::open(site.view("one/f")).unwrap();
    site.in_view("stat two/f; cat many/*");
    ["one", "two"].into_iter().for_each(|release| site.commit(|txn| txn.remove_tree(release)));
    site.store.drain().unwrap();
    assert_eq!(read_to_string(file).unwrap(), "shared");
}

#[test]
fn an_open_file_is_found_after_the_kernel_forgets_the_directory_of_its_last_name() {
    if !rustix::process::geteuid().is_root() {
        return undo_testing::skip("it needs root");
    }
    let Some(site) = Site::new(&format!("mkdir -p d/e; for f in kept removed; do printf $f > $f; done; {MANY}")) else {
        return;
    };
    let names = ["kept", "removed"];
    let files = names.map(|name| File::open(site.view(name)).unwrap());
    site.commit(|txn| names.into_iter().try_for_each(|name| txn.rename(name, format!("d/e/{name}"))));
    site.in_view("stat d/e/*");
    // A remount drops the names that are not in use, as a shortage of memory would.
    rustix::mount::mount_remount(site.view(""), rustix::mount::MountFlags::RDONLY, "").unwrap();
    site.in_view("cat many/*");
    site.commit(|txn| txn.unlink("d/e/removed"));
    site.store.drain().unwrap();
    assert_eq!(files.map(|file| read_to_string(file).unwrap()), names);
}

#[test]
fn an_open_file_follows_commits_in_place_and_no_rollback() {
    let Some(site) = Site::new("printf old > f") else { return };
    let file = File::open(site.view("f")).unwrap();
    let read = || {
        let mut bytes = [0; 99];
        file.read_at(&mut bytes, 0).map(|len| bytes[..len].to_vec()).unwrap()
    };
    let mtime = file.metadata().unwrap().modified().unwrap();
    assert_eq!(read(), b"old");
    site.begin(|txn| txn.write_at("f", "aborted", 0)).rollback().unwrap();
    assert_eq!(read(), b"old");
    // With the same size and mtime, only the commit's notice can tell the kernel.
    site.commit(|txn| txn.write_at("f", "new", 0).and_then(|()| txn.set_mtime("f", mtime)));
    assert_eq!(read(), b"new");
}

#[test]
fn a_missing_name_appears_with_its_commit() {
    let Some(site) = Site::new(":") else { return };
    let txn = site.begin(|txn| txn.put("f", "new"));
    assert_eq!(fs::metadata(site.view("f")).unwrap_err().kind(), ErrorKind::NotFound);
    txn.commit().unwrap();
    assert_eq!(site.read("f"), "new");
}

#[test]
fn a_commit_that_fails_changes_nothing() {
    let Some(site) = Site::new("printf old > f") else { return };
    let mut txn = site.begin(|txn| txn.put("f", "new"));
    txn.set_instant_abort_threshold(u64::MAX);
    txn.apply(&["f", "missing"].map(|path| Op::Unlink { path: path.into() })).unwrap_err();
    txn.commit().unwrap_err();
    site.store.drain().unwrap();
    assert_eq!(site.read("f"), "old");
}

#[test]
fn a_commit_too_large_to_list_is_seen_too() {
    let Some(site) = Site::new("printf old | tee replaced written; mkdir d") else { return };
    let old = File::open(site.view("replaced")).unwrap();
    assert_eq!(site.in_view("cat written; ls d"), "old");
    site.commit(|txn| {
        txn.put("replaced", "new")?;
        txn.write_at("written", "new", 0)?;
        // Each new file is two notices.
        let create = |n| Op::Create { path: format!("d/{n}").into(), data: Vec::new(), mode: None };
        txn.apply(&(0..16_500).map(create).collect::<Vec<_>>())
    });
    assert_eq!(site.in_view("cat replaced written; ls d | wc -l"), "newnew16500\n");
    assert_eq!(read_to_string(old).unwrap(), "old");
}

#[test]
fn a_held_transaction_is_shown_until_it_is_decided() {
    let Some(site) = Site::new("printf old | tee f g; mkdir ../held") else { return };
    let read = |path| fs::read_to_string(site.top.path().join("held").join(path)).unwrap();
    site.begin(|txn| txn.put("f", "held").and_then(|()| txn.append("g", "er"))).prepare("h").unwrap();
    let nodes = site.store.prepared_nodes("h").unwrap();
    let _mount = Mount::new(nodes, site.top.path().join("held"), &Options::default()).unwrap();
    site.commit(|txn| txn.put("other", "committed"));
    assert_eq!([read("f"), read("g"), read("other"), site.read("f")], ["held", "older", "committed", "old"]);
    site.store.rollback_prepared("h", false).unwrap();
    site.begin(|txn| txn.put("f", "a later one of that name")).prepare("h").unwrap();
    assert_eq!([read("f"), read("g")], ["old", "old"]);
}

/// Readers check that the number in `path` is whole, and at least that of the last commit that had returned.
fn race(path: &str, commits: u64, publish: impl Fn(&mut undo_fs::Transaction, String) -> undo_fs::Result<()> + Sync) {
    let Some(site) = Site::with_workers(&format!("mkdir -p d/e; echo 0 > {path}"), 1) else { return };
    let committed = AtomicU64::new(0);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for n in 1..=commits {
                site.begin(|txn| publish(txn, "aborted\n".into())).rollback().unwrap();
                site.commit(|txn| publish(txn, format!("{n}\n").repeat(3000)));
                committed.store(n, Ordering::SeqCst);
            }
        });
        std::thread::scope(|readers| {
            for _ in 0..3 {
                readers.spawn(|| {
                    while !writer.is_finished() {
                        let (least, text) = (committed.load(Ordering::SeqCst), site.read(path));
                        let number: u64 = text.lines().next().unwrap().parse().unwrap();
                        assert!(number >= least, "{number} was read after commit {least}");
                        assert!(number == 0 || text == format!("{number}\n").repeat(3000), "{number} is torn");
                    }
                });
            }
        });
    });
}

#[test]
fn readers_that_race_a_replaced_file_never_fall_behind() {
    race("f", 150, |txn, text| txn.put("f", text));
}

#[test]
fn readers_that_race_a_replaced_directory_never_miss_its_file() {
    race("d/e/f", 80, |txn, text| {
        txn.remove_tree("d")?;
        txn.mkdir_all("d/e")?;
        txn.put("d/e/f", text)
    });
}

#[test]
fn a_rollback_that_gives_the_present_time_shows_it() {
    let Some(site) = Site::new("echo old > written; echo old > replaced; touch -d @1000 *") else { return };
    let mut txn = site.begin(|txn| txn.write_at("written", "new", 0).and_then(|()| txn.put("replaced", "new")));
    txn.prepare("gid").unwrap();
    assert_eq!(site.in_view("stat -c %Y *"), "1000\n1000\n");
    site.store.rollback_prepared_with_mtimes("gid", true, false).unwrap();
    assert_eq!(site.in_view("find * -newermt @1000; stat -c %y *"), site.in_root("ls; stat -c %y *"));
}
