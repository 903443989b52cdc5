//! `commit`: keeping a held transaction's changes.

use anyhow::Result;
use serde_json::json;

use crate::hints;
use crate::output::say;
use crate::root::Root;
use crate::signals::{self, Phase};

pub(crate) fn commit(root: &Root, id: &str) -> Result<u8> {
    let mut client = root.client()?;
    signals::try_enter(Phase::Deciding)?;
    let committed = client.commit_prepared(id).map(|()| {
        root.note_kept();
        say(root.json, json!({ "committed": id }), format_args!("committed {id:?}"));
    });
    let status = root.conclude(committed.map_err(Into::into))?;
    hints::name_expiries(root);
    Ok(status)
}
