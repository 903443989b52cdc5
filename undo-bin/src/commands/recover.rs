//! `recover`: finishing the undo that a crash or a signal left pending.

use anyhow::Result;
use serde_json::json;
use undo_screen::count;

use crate::args::Global;
use crate::exit;
use crate::output::say;
use crate::root::{self, Root};

/// The undo that is still to be done.
struct Backlog {
    transactions: u64,
    records: u64,
}

impl Backlog {
    fn of(root: &Root) -> Result<Backlog> {
        let reverting = root.client()?.status()?.reverting;
        let records = reverting.iter().map(|txn| txn.records - txn.applied).sum();
        Ok(Backlog { transactions: reverting.len() as u64, records })
    }
}

pub(crate) fn recover(global: &Global) -> Result<u8> {
    let chosen = root::choose(global)?;
    // The crash may have come before the store was made, so a missing store is no error.
    if chosen.is_dir() && !undo_home::has_store(&chosen)? && undo_home::find_root(&chosen.canonicalize()?).is_none() {
        say(
            global.json,
            json!({ "transactions": 0, "records": 0 }),
            format_args!("{chosen:?} has no store: nothing to recover"),
        );
        return Ok(exit::DONE);
    }
    let root = Root::open(global)?;
    let before = Backlog::of(&root)?;
    let status = root.finish().status;
    let after = Backlog::of(&root)?;
    let transactions = before.transactions.saturating_sub(after.transactions);
    let records = before.records.saturating_sub(after.records);
    let text = format_args!("rolled back {} ({})", count(transactions, "transaction"), count(records, "record"));
    say(root.json, json!({ "transactions": transactions, "records": records }), text);
    Ok(status)
}
