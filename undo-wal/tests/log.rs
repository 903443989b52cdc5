//! The log on a real directory.
#![allow(clippy::unwrap_used)]
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::Path;

use undo_wal::storage::{Backend, Directory};
use undo_wal::{Error, Options, Position, Wal};

fn small() -> Options {
    Options::default().segment_size(4096)
}

fn all(wal: &Wal) -> Vec<(Position, Vec<u8>)> {
    wal.entries(wal.start()).collect::<Result<_, _>>().unwrap()
}

fn fill(wal: &Wal, count: usize) -> Vec<(Position, Vec<u8>)> {
    let entries = (0..count).map(|i| vec![i as u8 + 1; 100]);
    entries.map(|entry| (wal.append(&entry).inspect(|&at| wal.flush_to(at).unwrap()).unwrap(), entry)).collect()
}

fn overwrite(dir: &Path, at: Position, skip: u32, bytes: &[u8]) {
    let file = std::fs::File::options().write(true).open(dir.join(format!("{:010}.seg", at.segment()))).unwrap();
    file.write_all_at(bytes, (at.offset() + skip).into()).unwrap();
}

#[test]
fn entries_of_any_size_come_back_on_either_back_end() {
    let (dir, mut rng, mut written) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1), Vec::new());
    for backend in [Backend::Auto, Backend::Sync, Backend::Auto] {
        let wal = small().backend(backend).open(&dir).unwrap();
        for _ in 0..100 {
            let entry = vec![rng.u8(..); rng.choice([0, 1, 256, 4032, 4033, 20_000]).unwrap()];
            written.push((wal.append(&entry).unwrap(), entry));
        }
        written.iter().for_each(|(at, entry)| assert_eq!(&wal.read(*at).unwrap(), entry));
        let mut backwards = wal.backwards();
        written.iter().rev().chain(&written).for_each(|(at, entry)| assert_eq!(&backwards.read(*at).unwrap(), entry));
        wal.flush().unwrap();
        assert_eq!(all(&wal), written);
    }
    assert_eq!(all(&small().open(&dir).unwrap()), written);
}

#[test]
fn threads_lose_nothing_that_they_waited_for() {
    let dir = tempfile::tempdir().unwrap();
    let wal = small().open(&dir).unwrap();
    let mut written: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..16).map(|_| scope.spawn(|| fill(&wal, 40))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    written.sort();
    drop(wal);
    assert_eq!(all(&small().open(&dir).unwrap()), written);
}

#[test]
fn a_flipped_byte_in_any_flushed_entry_is_reported_with_its_position() {
    for (victim, skip) in [(0, 0), (3, 13), (3, 50), (34, 20), (39, 115)] {
        let dir = tempfile::tempdir().unwrap();
        let written = fill(&small().open(&dir).unwrap(), 40);
        overwrite(dir.path(), written[victim].0, skip, &[0xA5]);
        assert!(matches!(small().open(&dir), Err(Error::Damaged(at)) if at == written[victim].0), "{victim}");

        let (mut entries, mut damage) = (0, Vec::new());
        undo_wal::inspect(&Directory::read_only(&dir).unwrap(), |found| {
            found.map_or_else(|error| damage.push(error.to_string()), |_| entries += 1);
            ControlFlow::Continue(())
        })
        .unwrap();
        assert_eq!((entries, damage), (39, vec![format!("the log is damaged at {}", written[victim].0)]));
    }
}

#[test]
fn a_torn_tail_is_dropped_and_cannot_come_back() {
    let dir = tempfile::tempdir().unwrap();
    let wal = small().open(&dir).unwrap();
    let mut written = fill(&wal, 3);
    let torn = wal.append(b"torn").unwrap();
    wal.append(b"whole, but after the tear").unwrap();
    wal.write_out().unwrap();
    drop(wal);
    overwrite(dir.path(), torn, 17, b"?");

    let wal = small().open(&dir).unwrap();
    written.push((wal.append(b"same").unwrap(), b"same".to_vec()));
    wal.write_out().unwrap();
    drop(wal);
    assert_eq!(all(&small().open(&dir).unwrap()), written);
}

#[test]
fn a_missing_last_segment_is_noticed() {
    let dir = tempfile::tempdir().unwrap();
    fill(&small().open(&dir).unwrap(), 40);
    std::fs::remove_file(dir.path().join("0000000002.seg")).unwrap();
    assert!(matches!(small().open(&dir), Err(Error::Missing(2))));
}

#[test]
fn pruning_spares_what_is_kept() {
    let dir = tempfile::tempdir().unwrap();
    let wal = small().open(&dir).unwrap();
    let written = fill(&wal, 120);
    wal.prune(wal.end(), |segment| segment == 1).unwrap();
    assert_eq!(wal.size(), 2 * 4096);
    assert_eq!(wal.read(written[0].0).unwrap(), written[0].1);
    assert!(matches!(wal.read(written[40].0), Err(Error::Missing(2))));
}

#[test]
fn a_second_opener_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let _first = Wal::open(&dir).unwrap();
    assert_eq!(Wal::open(&dir).unwrap_err().to_string(), "cannot open the log's directory: it is open elsewhere");
}

#[test]
fn segments_grow_from_the_least_size_and_shrink_back() {
    let (dir, options) = (tempfile::tempdir().unwrap(), small().least_segment_size(Some(512)));
    for count in [1, 2, 60, 75] {
        let wal = options.open(&dir).unwrap();
        assert_eq!(wal.size(), 512);
        let (before, written) = (all(&wal), fill(&wal, count));
        assert_eq!(wal.segment_sizes().values().any(|&len| len == 4096), count >= 60);
        wal.shrink().and_then(|()| wal.flush()).unwrap();
        assert_eq!(all(&wal), [before, written].concat());
        wal.prune(wal.end(), |_| false).unwrap();
        let files = dir.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len());
        assert_eq!(files.collect::<Vec<_>>(), [512]);
    }
}

#[test]
fn entries_stop_where_the_log_is_durable_so_a_saved_position_outlives_a_crash() {
    let dir = tempfile::tempdir().unwrap();
    let wal = small().open(&dir).unwrap();
    let written = fill(&wal, 3);
    let only_written = wal.append(b"in the page cache").unwrap();
    wal.write_out().unwrap();
    wal.append(b"in the buffer").unwrap();
    assert_eq!((all(&wal), wal.durable_end()), (written, only_written));
    let saved = wal.durable_end();
    drop(wal);
    overwrite(dir.path(), only_written, 17, b"?");

    let wal = small().open(&dir).unwrap();
    assert_eq!(wal.entries(saved).count(), 0);
    let later = fill(&wal, 50);
    assert_eq!(wal.entries(saved).collect::<Result<Vec<_>, _>>().unwrap(), later);
    assert_eq!(wal.durable_end(), wal.end());
}

#[test]
fn a_durable_position_outside_its_segment_is_damage() {
    let dir = tempfile::tempdir().unwrap();
    let written = fill(&small().open(&dir).unwrap(), 3);
    for offset in [0, 31, 4081, 4096, 5000, u32::MAX] {
        let opened = small().durable_to(Position::from(1 << 32 | u64::from(offset))).open(&dir);
        assert!(matches!(opened, Err(Error::Damaged(_))), "{offset}");
    }
    assert_eq!(all(&small().open(&dir).unwrap()), written);
}

#[test]
fn a_parked_log_opens_with_its_unflushed_end_and_goes_on() {
    let dir = tempfile::tempdir().unwrap();
    let mut written = fill(&small().open(&dir).unwrap(), 1);
    for turn in 0..100 {
        let wal = small().open(&dir).unwrap();
        assert_eq!(wal.written_entries(wal.start()).map(Result::unwrap).collect::<Vec<_>>(), written);
        if turn % 7 == 6 {
            assert!(wal.durable_end() <= written[written.len() - 1].0);
            wal.flush().unwrap();
            assert_eq!(all(&wal), written);
        }
        if turn % 3 > 0 || turn % 7 == 6 {
            written.push((wal.append(&[turn; 100]).unwrap(), vec![turn; 100]));
        }
        wal.park().unwrap();
    }
}
