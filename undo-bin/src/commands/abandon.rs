//! `abandon`: giving up on a revert that keeps failing.

use anyhow::Result;
use serde_json::json;

use crate::output::say;
use crate::root::Root;
use crate::signals::{self, Phase};

pub(crate) fn abandon(root: &Root, xid: u64) -> Result<u8> {
    let report = |()| say(root.json, json!({ "abandoned": xid }), format_args!("transaction {xid} is finished"));
    signals::enter(Phase::Undoing);
    root.conclude(root.client()?.abandon(xid).map(report).map_err(Into::into))
}
