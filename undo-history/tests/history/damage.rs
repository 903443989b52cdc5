//! An entry that is not as it was written is refused by name, and harms nothing else.

use std::fs;
use std::path::{Path, PathBuf};

use undo_history::{Error, Target};

use crate::support::{Site, request};

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

#[test]
fn any_file_of_an_entry_may_be_altered_cut_or_removed() {
    let flip = |path: &Path| {
        let (mut bytes, mtime) = (fs::read(path).unwrap(), path.metadata().unwrap().modified().unwrap());
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(path, bytes).and_then(|()| fs::File::open(path)?.set_modified(mtime)).unwrap();
    };
    let harms: [&dyn Fn(&Path); 3] =
        [&flip, &|path| fs::write(path, "x").unwrap(), &|path| fs::remove_file(path).unwrap()];
    for (harm, victim) in harms.iter().flat_map(|harm| (0..3).map(move |victim| (harm, victim))) {
        let site = Site::new(&["removed", "written", "other"]);
        // The old bytes of a smaller file would lie in the manifest.
        fs::write(site.path("written"), [1; 20_000]).unwrap();
        let id = site.commit(|txn| txn.unlink("removed").and_then(|()| txn.append("written", "!")));
        let later = site.commit(|txn| txn.unlink("other"));
        let (tree, files) = (site.tree(), files_in(&site.archive().join(id.to_string())));
        assert_eq!(files.len(), 3);
        harm(&files[victim]);

        let refusal = site.history.undo(&request(Target::Entry(id), &[]));
        assert!(
            matches!(refusal, Err(Error::Damaged { id: named, .. }) if named == id),
            "{:?}: {refusal:?}",
            files[victim]
        );
        site.assert_holds(&tree, "refused");
        site.history.undo(&request(Target::Entry(later), &[])).unwrap();
        site.history.forget(&[id]).unwrap();
        assert_eq!((site.ids().len(), &*site.read("other")), (2, "other"));
    }
}

#[test]
fn a_damaged_cache_changes_nothing() {
    let site = Site::new(&[]);
    (0..20).for_each(|number| _ = site.commit(|txn| txn.create(number.to_string(), "")));
    let (entries, cache) = (site.history.entries(&[]).unwrap(), site.archive().join("catalog.cache"));
    let len = cache.metadata().unwrap().len();
    fs::write(cache, vec![0; len as usize]).unwrap();
    assert_eq!(site.history.entries(&[]).unwrap(), entries);
}

#[test]
fn observations_that_end_early_make_no_partial_entry() {
    /// The last batch, which is empty: its length, its checksum and its one byte.
    const END: u64 = 13;
    for (cut, counts) in [(0, &[1000][..]), (END, &[])] {
        let site = Site::new(&[]);
        let mut txn = site.history.begin("many").unwrap();
        let make = |number: u32| undo_fs::Op::Put { path: number.to_string().into(), data: Vec::new(), mode: None };
        txn.apply(&Vec::from_iter((0..1000).map(make))).and_then(|()| txn.prepare("held")).unwrap();
        let sealed = files_in(&site.path(".undo/stash")).into_iter().find(|path| path.ends_with("sealed")).unwrap();
        let len = sealed.metadata().unwrap().len();
        fs::File::options().write(true).open(sealed).and_then(|file| file.set_len(len - cut)).unwrap();

        site.store.commit_prepared("held").and_then(|()| site.store.drain()).unwrap();
        let entries = site.history.entries(&[]).unwrap();
        assert_eq!(Vec::from_iter(entries.iter().map(|entry| entry.counts.added)), counts);
        assert!(site.path("999").exists());
    }
}
