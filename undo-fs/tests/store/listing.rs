//! Paging through a directory that is too large to read for each page.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};

use undo_fs::{Op, RenameFlag};

use crate::support::Fixture;

fn large() -> (Fixture, BTreeSet<OsString>) {
    let names: Vec<String> = (0..7000).map(|number| format!("{number:04}")).collect();
    (Fixture::new(&names.iter().map(String::as_str).collect::<Vec<_>>()), names.iter().map(Into::into).collect())
}

#[test]
fn each_page_shows_what_is_committed_when_it_is_asked_for() {
    let ((fixture, mut names), mut rng) = (large(), fastrand::Rng::with_seed(1));
    let (mut after, mut more) = (None::<OsString>, true);
    while more {
        let page = fixture.store.reader().list_page(".", after.as_deref(), 300).unwrap();
        let rest = names.iter().filter(|name| Some(*name) > after.as_ref());
        assert_eq!(page.items, rest.take(300).cloned().collect::<Vec<_>>());
        (after, more) = (page.items.last().cloned(), page.more);
        let from = rng.choice(&names).unwrap().clone();
        let (to, mut txn) = (OsString::from(format!("{:04}-{}", rng.u32(..7000), rng.u32(..))), fixture.store.begin());
        txn.rename(&from, &to).unwrap();
        match rng.u8(..3) {
            0 => txn.rollback().map(drop),
            1 => txn.rollback_and_wait().map(drop),
            _ => txn.commit().map(|()| assert!(names.remove(&from) && names.insert(to))),
        }
        .unwrap();
    }
}

#[test]
fn a_listing_never_shows_half_of_a_commit() {
    let ((fixture, names), is_done) = (large(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for [from, to] in
                [["0000", "zzzz"], ["zzzz", "0000"]].into_iter().cycle().take_while(|_| !is_done.load(Ordering::SeqCst))
            {
                fixture.commit(|txn| {
                    txn.apply(&[Op::Rename { from: from.into(), to: to.into(), flag: RenameFlag::NoReplace }])
                });
            }
        });
        let counts: Vec<_> = (0..30).map(|_| fixture.store.reader().list(".").map(|names| names.len()).ok()).collect();
        is_done.store(true, Ordering::SeqCst);
        assert_eq!(counts, [Some(names.len()); 30]);
    });
}
