//! The segment reader, on a real log that the input damages. Random bytes would never get past the checksums.
#![no_main]

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use undo_wal::storage::{Backend, Directory};

fn entry(number: usize) -> Vec<u8> {
    vec![number as u8; number * 37 % 300]
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let options = undo_wal::Options::default().segment_size(4096).backend(Backend::Sync);
    let wal = options.open(&dir).unwrap();
    (0..60).for_each(|number| wal.flush_to(wal.append(&entry(number)).unwrap()).unwrap());
    drop(wal);
    for &[segment, action, low, high, value] in input.as_chunks().0.iter().take(16) {
        let path = dir.path().join(format!("{:010}.seg", 1 + segment % 3));
        let Ok(file) = fs::OpenOptions::new().write(true).open(&path) else { continue };
        let offset = u64::from(u16::from_le_bytes([low, high]) % 5000);
        match action {
            0 => fs::remove_file(path),
            1..8 => file.set_len(offset),
            _ => file.write_all_at(&vec![value; usize::from(action / 8)], offset),
        }
        .unwrap();
    }
    undo_fuzz::within(2 << 20, || {
        undo_wal::inspect(&Directory::read_only(&dir).unwrap(), |_| ControlFlow::Continue(())).unwrap();
        let Ok(wal) = options.open(&dir) else { return };
        // Whatever reads back is an unbroken run of what was written.
        let read: Vec<_> = wal.entries(wal.start()).map_while(Result::ok).map(|(_, entry)| entry).collect();
        assert!((0..60).any(|first| read.iter().zip(first..).all(|(found, number)| *found == entry(number))));
    });
});
