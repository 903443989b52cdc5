//! `retention`: the limits on history.

use anyhow::Result;
use serde_json::json;
use undo_rpc::Limits;

use crate::args::Retention;
use crate::output::{history_in_words, say};
use crate::root::Root;

pub(crate) fn retention(root: &Root, flags: &Retention) -> Result<u8> {
    let mut limits = Limits::default();
    (limits.days, limits.entries, limits.bytes) = (flags.days, flags.entries, flags.bytes);
    let result = root.client()?.retention(limits);
    root.conclude(result.map(|set| say(root.json, json!(set), history_in_words(&set))).map_err(Into::into))
}
