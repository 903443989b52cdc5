//! Undo gets the space that it needs, holds up nobody while it works, and loses no error.

mod common;

use std::cell::Cell;
use std::io::{self, Read};
use std::time::Duration;

use common::{Outcome, options, small_tree, survives_as};
use undo_fs::external::{Extent, External, Request, Subject};
use undo_fs::{Op, Options, Phase};
use undo_sim::{Fault, Machine, check_disk};

#[test]
fn a_revert_on_a_full_disk_frees_its_own_output_first() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.create("big", vec![1; 40 << 10]).and_then(|()| txn.commit())?;
    let (old, mut txn) = (machine.snapshot(), store.begin());
    // Undo goes backwards, so it would come to these last.
    txn.create("new", vec![2; 24 << 10]).and_then(|()| txn.append("other", vec![3; 24 << 10]))?;
    txn.truncate("big", 0)?;
    machine.fill_up();
    txn.rollback_and_wait()?;
    Ok(check_disk(&machine, &old)?)
}

#[test]
fn a_stuck_revert_delays_only_the_purges_that_it_may_need() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut stuck = store.begin();
    stuck.chmod("dir/inner", 0o600)?;
    machine.freeze(&["dir/inner"]);
    assert!(stuck.rollback_and_wait().is_err());
    for round in 0..20 {
        let (names, mut aborted, mut txn) = (["other", "moved"], store.begin(), store.begin());
        aborted.append(names[round % 2], "!").and_then(|()| aborted.rollback())?;
        txn.rename(names[round % 2], names[1 - round % 2]).and_then(|()| txn.commit())?;
    }
    let mut txn = store.begin();
    txn.rename("dir", "elsewhere").and_then(|()| txn.commit())?;
    assert!(store.drain().is_err());
    let phases: Vec<Phase> = store.status().transactions.iter().map(|txn| txn.phase).collect();
    assert_eq!(phases, [Phase::Aborted, Phase::Committed]);
    Ok(())
}

#[test]
fn a_rescue_copy_is_made_once_and_outside_the_latch() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&Options::default().instant_abort_threshold(0))?;
    let mut txn = store.begin();
    txn.create("big", vec![1; 9 << 20]).and_then(|()| txn.create("probe", "")).and_then(|()| txn.commit())?;
    store.drain()?;
    store.begin().write_at("big", vec![2; 400 << 10], 0)?;
    machine.wait(Duration::from_secs(60));
    machine.node("big")?.write_at(b"edit", 0)?;
    let (before, reads) = (machine.counts(), Cell::new(0));
    store.work(0, &|| {
        // Under the latch this read would wait for ever.
        if machine.list(".undo/rescued").len() == 1 && machine.list(".undo/rescued/2").is_empty() {
            reads.set(reads.get() + u32::from(store.read("probe").is_ok()));
        }
        true
    });
    assert!(reads.get() > 0 && machine.counts().flushes - before.flushes < 30, "{:?}", machine.counts());
    assert_eq!(store.rescued()?.len(), 1);
    Ok(())
}

#[test]
fn paging_a_listing_or_a_diff_costs_one_pass() -> Outcome {
    let machine = Machine::new(0);
    let store = machine.open(&Options::default())?;
    let (mut txn, create) =
        (store.begin(), |n: u32| Op::Create { path: n.to_string().into(), data: Vec::new(), mode: None });
    txn.apply(&(0..3000).map(create).collect::<Vec<_>>())?;
    let (mut names, mut changes) = (txn.reader().list_page(".", None, 100)?, txn.reader().diff(None, 100)?);
    let (before, mut pages) = (machine.counts(), 1);
    while names.more && changes.more {
        names = txn.reader().list_page(".", names.items.last().map(|name| &**name), 100)?;
        changes = txn.reader().diff(changes.items.last().map(|change| &*change.path), 100)?;
        pages += 1;
    }
    assert_eq!((pages, machine.counts().names_read), (30, before.names_read));
    assert!(machine.counts().calls - before.calls < 300, "{:?}", machine.counts());
    Ok(())
}

/// Has another transaction's sync fail, between two parts of a file.
struct Interrupted<'a>(&'a Machine, Option<undo_fs::Transaction>, u8);

impl Read for Interrupted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(other) = self.1.take_if(|_| self.2 == 0) {
            self.0.fail(Some(Fault { after: 0, times: 1, is_full: false }));
            assert!(other.commit().is_err());
        }
        let len = usize::from(self.2 > 0);
        (buffer[0], self.2) = (1, self.2.saturating_sub(1));
        Ok(len)
    }
}

#[test]
fn a_write_that_is_lost_before_its_file_has_a_name_fails_the_commit() -> Outcome {
    let (machine, store) = small_tree()?;
    let (old, mut writer, mut linker) = (machine.snapshot(), store.begin(), store.begin());
    linker.symlink("target", "link")?;
    writer.put_from("new", Interrupted(&machine, Some(linker), 20))?;
    assert!(writer.commit().is_err());
    survives_as(&machine, &old)
}

#[test]
fn a_lost_write_fails_the_commit_where_syncfs_would_not_tell() -> Outcome {
    for is_exposed in [false, true] {
        let (machine, store) = small_tree()?;
        machine.hide_sync_errors();
        let (old, mut txn) = (machine.snapshot(), store.begin());
        txn.symlink("target", "link")?;
        if is_exposed {
            txn.request(&Request::Expose(Subject::Path("other".into()), Extent::Content))?;
        }
        for offset in 0..20 {
            if is_exposed {
                machine.node("other")?.write_at(b"!", offset)?
            } else {
                txn.write_at("other", "!", offset)?
            }
        }
        machine.fail(Some(Fault { after: 0, times: 1, is_full: false }));
        undo_disk::Disk::sync_everything(&machine)?;
        assert!(txn.commit().is_err());
        drop(store);
        machine.open(&options())?.drain()?;
        survives_as(&machine, &old)?;
    }
    Ok(())
}

#[test]
fn a_purge_waits_for_a_revert_whose_file_an_earlier_commit_has_moved_into_its_directory() -> Outcome {
    let (machine, store) = small_tree()?;
    let mut txn = store.begin();
    txn.mkdir("holder").and_then(|()| txn.commit())?;
    let mut stuck = store.begin();
    stuck.chmod("dir/inner", 0o600)?;
    machine.freeze(&["dir/inner"]);
    assert!(stuck.rollback_and_wait().is_err());
    for (from, to) in [("dir", "holder/dir"), ("holder", "elsewhere")] {
        let mut txn = store.begin();
        txn.rename(from, to).and_then(|()| txn.commit())?;
    }
    assert!(store.drain().is_err());
    let phases: Vec<Phase> = store.status().transactions.iter().map(|txn| txn.phase).collect();
    assert_eq!(phases, [Phase::Aborted, Phase::Committed, Phase::Committed]);
    Ok(())
}
