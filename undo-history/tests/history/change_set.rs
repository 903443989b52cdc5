//! Random work has the same changes while it is open, held and ended, in pages of any size.

use std::fmt::Debug;
use std::path::Path;

use fastrand::Rng;
use undo_fs::{FileType, Options, Page};
use undo_history::{Difference, Scope, Version};
use undo_txn::Config;

use crate::model::work;
use crate::support::Site;

/// The plain list and the expanded one, a line for each difference, with all that a diff shows of its versions.
///
/// An entry knows more of a directory that is gone than an open transaction does, so the plain list is taken without
/// what lay beneath one.
fn lists<E: Debug>(
    limit: usize,
    mut page: impl FnMut(&Scope, Option<&Path>, usize) -> Result<Page<Difference>, E>,
) -> [Vec<String>; 2] {
    let version = |version: &Option<Version>| {
        let Version { path, facts, .. } = version.as_ref()?;
        let file = (facts.kind == FileType::File).then_some((facts.size, facts.mtime));
        Some(format!("{path:?} {:?} {:o} {file:?} {:?} {:?}", facts.kind, facts.mode, facts.target, facts.xattrs))
    };
    [false, true].map(|expands| {
        let (mut scope, mut all, mut more) = (Scope::default(), Vec::<Difference>::new(), true);
        scope.expands = expands;
        while more {
            let next = page(&scope, all.last().map(|last| &*last.change.path), limit).unwrap();
            more = next.more;
            all.extend(next.items);
        }
        let gone = |it: &Difference| {
            let old = it.before.as_ref().filter(|old| old.facts.kind == FileType::Dir && !expands)?;
            it.after.as_ref().is_none_or(|new| new.facts.identity != old.facts.identity).then(|| old.path.clone())
        };
        let gone = Vec::from_iter(all.iter().filter_map(gone));
        all.retain(|it| !it.change.path.ancestors().skip(1).any(|dir| gone.iter().any(|gone| gone == dir)));
        all.iter().map(|it| format!("{:?}: {:?} {:?}", it.change, version(&it.before), version(&it.after))).collect()
    })
}

#[track_caller]
fn assert_same(got: &[Vec<String>; 2], want: &[Vec<String>; 2], when: &str) {
    for (got, want) in got.iter().zip(want) {
        let only = |a: &[String], b: &[String]| Vec::from_iter(a.iter().filter(|line| !b.contains(line)).cloned());
        assert!(got == want, "{when}: extra {:?}, missing {:?}", only(got, want), only(want, got));
    }
}

#[test]
fn open_held_and_ended_transactions_have_one_change_set() {
    for seed in 0..24 {
        let (mut rng, mut config) = (Rng::with_seed(seed), Config::default());
        // Small slices make the tables spill.
        config.revert_slice = if rng.bool() { 1 } else { config.revert_slice };
        let site = Site::open_with(tempfile::tempdir().unwrap(), Options::default().config(config));
        let mut txn = site.store.begin();
        (0..3).for_each(|_| work(&mut txn, &mut rng));
        txn.commit().unwrap();

        let mut txn = site.history.begin("work").unwrap();
        work(&mut txn, &mut rng);
        let mut check = |when: &str, want: &_, page: &mut dyn FnMut(&Scope, Option<&Path>, usize) -> _| {
            assert_same(&lists::<String>(rng.usize(1..4), page), want, &format!("seed {seed}, {when}"));
        };
        let want = lists(usize::MAX, |scope, after, limit| txn.reader().differences(scope, after, limit));
        check("open", &want, &mut |scope, after, limit| Ok(txn.reader().differences(scope, after, limit).unwrap()));
        txn.prepare("held").unwrap();
        let held = site.store.prepared_reader("held");
        check("held", &want, &mut |scope, after, limit| Ok(held.differences(scope, after, limit).unwrap()));
        match seed % 2 {
            0 => site.store.commit_prepared("held").unwrap(),
            _ => _ = site.store.rollback_prepared_with_mtimes("held", false, true).unwrap(),
        }
        assert_eq!(site.ids().is_empty(), want[0].is_empty(), "seed {seed}");
        for id in site.ids() {
            // A diff that is opened anew for each page has to find its place again.
            let diff = || site.history.diff(id).unwrap();
            let mut kept = diff();
            check("ended", &want, &mut |scope, after, limit| Ok(kept.page(scope, after, limit).unwrap()));
            check("reopened", &want, &mut |scope, after, limit| Ok(diff().page(scope, after, limit).unwrap()));
        }
    }
}
