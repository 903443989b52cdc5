//! Moving to the next segment.
#![allow(clippy::unwrap_used)]
use std::io;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use undo_wal::storage::{Backend, Directory, File, Storage};
use undo_wal::{Error, Options, Position, Wal};

#[derive(Debug, Default)]
struct Controls {
    syncs: AtomicU32,
    writebacks: AtomicU32,
    /// The number of the sync that fails, counting from 1.
    failing_sync: AtomicU32,
    is_full: AtomicBool,
}

#[derive(Debug)]
struct Counted<T>(T, Arc<Controls>);

impl Controls {
    fn sync(&self) -> io::Result<()> {
        let fails = self.syncs.fetch_add(1, SeqCst) + 1 == self.failing_sync.load(SeqCst);
        if fails { Err(io::Error::other("injected")) } else { Ok(()) }
    }
}

impl Storage for Counted<Directory> {
    fn list(&self) -> io::Result<Vec<String>> {
        self.0.list()
    }

    fn create(&self, name: &str, reserve: u64) -> io::Result<Arc<dyn File>> {
        if self.1.is_full.load(SeqCst) {
            return self.0.create(name, 0).and(Err(io::ErrorKind::StorageFull.into()));
        }
        Ok(Arc::new(Counted(self.0.create(name, reserve)?, self.1.clone())))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(Counted(self.0.open(name)?, self.1.clone())))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.rename(from, to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.1.sync()
    }
}

impl File for Counted<Arc<dyn File>> {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_at(bytes, offset)
    }

    fn write_and_sync(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_at(bytes, offset).and_then(|()| self.1.sync())
    }

    fn start_writeback(&self, offset: u64, len: u64) -> io::Result<()> {
        self.1.writebacks.fetch_add(1, SeqCst);
        if self.1.is_full.load(SeqCst) {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            self.0.start_writeback(offset, len)
        }
    }
}

type Written = Vec<(Position, Vec<u8>)>;

fn open(dir: &Path) -> Result<(Wal, Arc<Controls>), Error> {
    let controls = Arc::<Controls>::default();
    let storage = Counted(Directory::open(dir, Backend::Sync).unwrap(), controls.clone());
    Ok((Options::default().segment_size(4096).open_in(Arc::new(storage))?, controls))
}

/// Six fit in a segment.
fn append(wal: &Wal, count: u8) -> Written {
    (1..=count).map(|byte| vec![byte; 600]).map(|entry| (wal.append(&entry).unwrap(), entry)).collect()
}

#[track_caller]
fn assert_holds(wal: &Wal, written: &Written) {
    let durable = &written[..written.partition_point(|(at, _)| *at < wal.durable_end())];
    assert_eq!(wal.entries(wal.start()).collect::<Result<Written, _>>().unwrap(), durable);
    let mut backwards = wal.backwards();
    written.iter().rev().for_each(|(at, entry)| assert_eq!(&backwards.read(*at).unwrap(), entry));
}

fn damaged_places(dir: &Path) -> usize {
    let mut count = 0;
    let visit = |found: Result<(Position, &[u8]), Error>| {
        count += usize::from(found.is_err());
        ControlFlow::Continue(())
    };
    undo_wal::inspect(&Directory::read_only(dir).unwrap(), visit).unwrap();
    count
}

#[test]
fn an_append_syncs_nothing_and_all_stays_readable() {
    let dir = tempfile::tempdir().unwrap();
    let ((wal, controls), mut written) = (open(dir.path()).unwrap(), Written::new());
    for round in 0..40 {
        let syncs = controls.syncs.load(SeqCst);
        written.extend(append(&wal, 1 + round % 2));
        assert_eq!(controls.syncs.load(SeqCst), syncs);
        assert_holds(&wal, &written);
        if round % 3 == 0 { wal.flush() } else { wal.write_out() }.unwrap();
    }
    drop(wal);
    assert_holds(&open(dir.path()).unwrap().0, &written);
}

#[test]
fn a_full_disk_refuses_only_the_entry() {
    let dir = tempfile::tempdir().unwrap();
    let (wal, controls) = open(dir.path()).unwrap();
    let mut written = append(&wal, 6);
    controls.is_full.store(true, SeqCst);
    wal.flush().unwrap();
    assert!(matches!(wal.append(&[1; 600]), Err(Error::Io { .. })));
    written.push((wal.append(b"fits").unwrap(), b"fits".into()));
    controls.is_full.store(false, SeqCst);
    written.extend(append(&wal, 1));
    wal.flush().unwrap();
    drop(wal);
    assert_holds(&open(dir.path()).unwrap().0, &written);
}

#[test]
fn a_rollover_that_stops_at_any_step_leaves_a_prefix() {
    // With 0 there is no flush at all.
    for (step, survivors) in [(0, 5), (1, 6), (2, 8)] {
        let dir = tempfile::tempdir().unwrap();
        let (wal, controls) = open(dir.path()).unwrap();
        let mut written = append(&wal, 5);
        wal.flush().unwrap();
        written.extend(append(&wal, 3));
        controls.failing_sync.store(controls.syncs.load(SeqCst) + step, SeqCst);
        assert!(step == 0 || wal.flush().is_err());
        assert_holds(&wal, &written);
        drop(wal);
        assert_eq!(damaged_places(dir.path()), 0);

        let (wal, _) = open(dir.path()).unwrap();
        written.truncate(survivors);
        written.extend(append(&wal, 14));
        assert_holds(&wal, &written);
    }
}

#[test]
fn an_entry_too_large_for_the_spare_gets_a_larger_one() {
    let dir = tempfile::tempdir().unwrap();
    let (wal, _) = open(dir.path()).unwrap();
    let mut written = append(&wal, 5);
    wal.flush().unwrap();
    written.push((wal.append(&[7; 9000]).unwrap(), vec![7; 9000]));
    wal.flush().unwrap();
    drop(wal);
    assert_holds(&open(dir.path()).unwrap().0, &written);
}

#[test]
fn a_process_that_logs_little_makes_no_spare() {
    let dir = tempfile::tempdir().unwrap();
    let (wal, _) = open(dir.path()).unwrap();
    append(&wal, 5);
    wal.flush().unwrap();
    assert_eq!(wal.size(), 2 * 4096);
    drop(wal);
    let (wal, _) = open(dir.path()).unwrap();
    wal.append(b"little").and_then(|at| wal.flush_to(at)).unwrap();
    assert_eq!(wal.size(), 4096);
}

#[test]
fn pruning_spares_a_segment_that_is_still_closing() {
    let dir = tempfile::tempdir().unwrap();
    let (wal, _) = open(dir.path()).unwrap();
    let written = append(&wal, 7);
    wal.prune(wal.end(), |_| false).unwrap();
    assert_holds(&wal, &written);
}

#[test]
fn a_full_buffer_starts_for_the_disk_ahead_of_its_flush_and_a_failure_there_stops_the_log() {
    let (dir, controls) = (tempfile::tempdir().unwrap(), Arc::<Controls>::default());
    let storage = Counted(Directory::open(&dir, Backend::Sync).unwrap(), controls.clone());
    let (wal, entry) = (Options::default().open_in(Arc::new(storage)).unwrap(), vec![1; 1 << 20]);
    wal.append(b"small").and_then(|_| wal.write_out()).unwrap();
    (0..3).for_each(|_| _ = wal.append(&entry).unwrap());
    assert_eq!(controls.writebacks.load(SeqCst), 2);

    controls.is_full.store(true, SeqCst);
    assert!(matches!(wal.append(&entry), Err(Error::Io { .. })));
    assert!(matches!(wal.flush(), Err(Error::Poisoned(_))));
}
