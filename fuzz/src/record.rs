//! The record codec, and the keys and images of files within it.
#![no_main]

use undo_record::{Body, Record};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    undo_fuzz::within(1024 + 16 * input.len(), || {
        let Ok(record) = Record::decode(input.to_vec().into()) else { return };
        let mut again = Vec::new();
        record.encode(&mut again).unwrap();
        assert_eq!(Record::decode(again.into()).unwrap(), record);
        if let Body::Change(change) = record.body {
            assert!(!undo_format::describe(&change.key, &change.image).contains('\n'));
        }
    });
});
