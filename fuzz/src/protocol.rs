//! The server, on a real store, and the plan reader.
#![no_main]

use undo_fs::{Backend, Options};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let options = Options::default().workers(0).backend(Backend::Sync).lock_timeout(std::time::Duration::ZERO);
    let store = options.open(&root).unwrap();
    // A request may ask to wait, and nothing here would end the wait.
    if input.windows(15).any(|window| window == b"lock_timeout_ms") {
        return;
    }
    // The answer to one read may hold 16 MiB, at six bytes for each when escaped, in a buffer that doubles.
    let limit = if input.windows(4).any(|window| window == b"read") { 256 << 20 } else { 2 << 20 };
    undo_fuzz::within(limit + 64 * input.len(), || {
        let _accepted = undo_rpc::Plan::new(input).check();
        undo_rpc::serve(store.clone(), input, std::io::sink()).unwrap();
    });
    store.drain().unwrap();
    assert_eq!(store.rescued().unwrap().len(), 0);
});
