//! Every record survives the codec, and no input breaks it.
use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use undo_record::{Body, Change, Error, Lsn, MAX_IMAGE, MAX_KEY, Record, Xid};

fn body() -> impl Strategy<Value = Body> {
    let bytes = || prop::collection::vec(any::<u8>(), 0..80).prop_map(Bytes::from);
    let link = || prop_oneof![Just(0), any::<u64>()].prop_map(Lsn::new);
    let change = (link(), bytes(), bytes(), any::<[bool; 4]>()).prop_map(|(prev, key, image, flags)| {
        let mut change = Change::new(prev, key, image);
        [change.first, change.bare, change.litters, change.lingers] = flags;
        Body::Change(change)
    });
    prop_oneof![
        change,
        (link(), link()).prop_map(|(prev, to)| Body::Rewound { prev, to }),
        (link(), any::<u64>()).prop_map(|(next, applied)| Body::Progress { next, applied }),
        any::<u64>().prop_map(Body::Clock),
        any::<u64>().prop_map(Body::UndoBegan),
        any::<u32>().prop_map(Body::Mended),
        bytes().prop_map(Body::Prepare),
        bytes().prop_map(Body::Release),
        bytes().prop_map(Body::Protect),
        bytes().prop_map(Body::Mark),
        any::<u64>().prop_map(|xid| Body::After(Xid::new(xid))),
        any::<u64>().prop_map(Body::Kept),
        prop::sample::select(vec![
            Body::Commit,
            Body::Promise,
            Body::Abort,
            Body::Forget,
            Body::ForgetSparing,
            Body::Erased
        ]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn a_record_comes_back(xid: u64, body in body()) {
        let (record, mut bytes) = (Record::new(Xid::new(xid), body), Vec::new());
        record.encode(&mut bytes)?;
        if let Body::Change(change) = &record.body {
            prop_assert_eq!(change.encoded_len(), bytes.len());
        }
        prop_assert_eq!(Record::decode(bytes.into())?, record);
    }

    #[test]
    fn what_decodes_has_one_encoding(kind in 0..18u8, rest in prop::collection::vec(0..4u8, 0..30)) {
        let (bytes, mut again) = ([&[kind][..], &rest].concat(), Vec::new());
        if let Ok(record) = Record::decode(bytes.clone().into()) {
            record.encode(&mut again)?;
            prop_assert_eq!(again, bytes);
        }
    }
}

#[test]
fn oversized_parts_are_refused_with_nothing_written() {
    for (key, image, error) in
        [(MAX_KEY + 1, 0, Error::KeyTooLong(MAX_KEY + 1)), (1, MAX_IMAGE + 1, Error::ImageTooLarge(MAX_IMAGE + 1))]
    {
        let change = Change::new(None, vec![0; key].into(), vec![0; image].into());
        let mut out = Vec::new();
        assert_eq!(Record::new(Xid::new(1), Body::Change(change)).encode(&mut out), Err(error));
        assert!(out.is_empty());
    }
}
