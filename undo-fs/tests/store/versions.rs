//! A read in parts gives one version of a file, or a conflict.

use std::io::Read;
use std::os::unix::fs::FileExt;

use undo_fs::{Error, ErrorKind, Reader, Result, Transaction};

use crate::support::Fixture;

const PATH: &str = "dir/file";

fn version(reader: Reader) -> String {
    reader.read_part_of(PATH, 0, 1, None).unwrap().version.unwrap()
}

/// The rest of the file, unless `version` is gone.
#[track_caller]
fn rest(reader: Reader, version: &str) -> Option<String> {
    let part = reader.read_part_of(PATH, 1, 99, Some(version));
    let part = part.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Conflict, "{error}"));
    part.ok().map(|part| String::from_utf8(part.data).unwrap())
}

/// Leaves no trace in the size or the mtime.
fn overwrite(txn: &mut Transaction) -> Result<()> {
    let mtime = txn.reader().stat(PATH)?.mtime;
    txn.write_at(PATH, "DIR/FILE", 0)?;
    txn.set_mtime(PATH, mtime)
}

#[test]
fn a_change_ends_a_version_when_it_commits_and_never_if_it_is_rolled_back() {
    let changes: [fn(&mut Transaction) -> Result<()>; 7] = [
        overwrite,
        |txn| txn.append(PATH, "more"),
        |txn| txn.truncate(PATH, 2).and_then(|()| txn.truncate(PATH, 8)),
        |txn| txn.put(PATH, "DIR/FILE"),
        |txn| txn.unlink(PATH),
        |txn| txn.remove_tree("dir").and_then(|()| txn.put("dir", "")),
        |txn| txn.link(PATH, "alias").and_then(|()| txn.write_at("alias", "I", 1)),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        for (reads_first, is_prepared) in [(true, false), (false, false), (true, true), (false, true)] {
            let fixture = Fixture::new(&[PATH]);
            let (reader, mut txn) = (fixture.store.reader(), fixture.store.begin());
            let early = reads_first.then(|| version(reader));
            change(&mut txn).unwrap();
            let first = early.unwrap_or_else(|| version(reader));
            let stands = || assert_eq!(rest(reader, &first).as_deref(), Some("ir/file"), "change {number}");
            if reads_first {
                txn.rollback().unwrap();
                stands();
                fixture.store.drain().unwrap();
                stands();
                txn = fixture.store.begin();
                change(&mut txn).unwrap();
            }
            stands();
            if is_prepared {
                txn.prepare("gid").unwrap();
                stands();
                fixture.store.commit_prepared("gid").unwrap();
            } else {
                txn.commit().unwrap();
            }
            assert_eq!(rest(reader, &first), None, "change {number}");
        }
    }
}

#[test]
fn a_commit_that_leaves_the_bytes_alone_is_no_conflict() {
    let fixture = Fixture::new(&[PATH, "other"]);
    let first = version(fixture.store.reader());
    fixture.commit(|txn| txn.chmod(PATH, 0o600).and_then(|()| txn.append("other", "more")));
    assert_eq!(rest(fixture.store.reader(), &first).unwrap(), "ir/file");
}

#[test]
fn a_transaction_has_versions_of_its_own_writes() {
    let fixture = Fixture::new(&[PATH]);
    let mut txn = fixture.store.begin();
    let before = version(txn.reader());
    txn.savepoint("start").and_then(|()| overwrite(&mut txn)).unwrap();
    assert_eq!(rest(txn.reader(), &before), None);
    let written = version(txn.reader());
    txn.rollback_to("start").unwrap();
    assert_eq!(rest(txn.reader(), &written), None);

    overwrite(&mut txn).and_then(|()| txn.prepare("gid")).unwrap();
    let held = version(fixture.store.prepared_reader("gid"));
    assert_eq!(rest(fixture.store.reader(), &held), None);
    fixture.store.commit_prepared("gid").unwrap();
    assert_eq!(rest(fixture.store.reader(), &held).unwrap(), "IR/FILE");
}

#[test]
fn a_commit_after_a_reopening_and_another_programs_write_are_noticed() {
    let fixture = Fixture::new(&[PATH]);
    let first = version(fixture.store.reader());
    let fixture = fixture.reopen();
    fixture.commit(overwrite);
    assert_eq!(rest(fixture.store.reader(), &first), None);

    let second = version(fixture.store.reader());
    std::fs::File::options().write(true).open(fixture.path(PATH)).unwrap().write_all_at(b"longer", 6).unwrap();
    assert_eq!(rest(fixture.store.reader(), &second), None);
}

#[test]
fn a_stream_is_one_version_or_fails() {
    const PART: usize = 1 << 20;
    for (size, is_one_part) in [(PART, true), (PART + 1, false)] {
        let fixture = Fixture::new(&[PATH]);
        fixture.commit(|txn| txn.put(PATH, vec![1; size]));
        let (mut stream, mut read) = (fixture.store.reader().open(PATH).unwrap(), vec![0]);
        stream.read_exact(&mut read).unwrap();
        fixture.commit(|txn| txn.write_at(PATH, [2; 2], size as u64 - 1));
        let outcome =
            stream.read_to_end(&mut read).map(drop).map_err(|error| error.downcast::<Error>().unwrap().kind());
        assert_eq!(outcome, if is_one_part { Ok(()) } else { Err(ErrorKind::Conflict) });
        assert!(read == vec![1; PART]);
    }
}
