//! Deciding prepared files by the fate of their PostgreSQL transaction.

use std::time::Duration;

use undo_rpc::{Client, ErrorKind};

use crate::backend;
use crate::error::{Error, Result};
use crate::name::{Name, Start};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Committed,
    Aborted,
    /// It is in progress, or waits for `COMMIT PREPARED`.
    Open,
    /// The cluster cannot tell, for this reason. Only a person can decide it.
    InDoubt(&'static str),
}

/// `None` if no PostgreSQL transaction has prepared `gid`. Call it within a transaction.
pub(crate) fn fate(gid: &str, starts: &[Start]) -> Option<Fate> {
    let name = Name::parse(gid)?;
    if let Some(reason) = name.doubt(backend::cluster_and_timeline(), starts) {
        return Some(Fate::InDoubt(reason));
    }
    Some(match backend::status_of(name.id).as_deref() {
        Some("committed") => Fate::Committed,
        Some("aborted") => Fate::Aborted,
        Some(_) => Fate::Open,
        None => Fate::InDoubt("the cluster has no status for its id"),
    })
}

/// Commits or rolls back `gid`, and returns once every reader sees that. Another process may be doing the same.
pub(crate) fn decide(client: &mut Client, gid: &str, commits: bool) -> Result<()> {
    loop {
        match if commits { client.commit_prepared(gid) } else { client.rollback_prepared(gid, false).map(drop) } {
            // The name stays on the list until the other process's decision is durable.
            Err(error) if error.kind == ErrorKind::UnknownGid && client.prepared()?.iter().any(|held| held == gid) => {
                if backend::is_interrupted() {
                    return Err(Error::new(pgrx::PgSqlErrorCode::ERRCODE_QUERY_CANCELED, "the wait was given up"));
                }
                std::thread::sleep(Duration::from_micros(100));
            }
            // A revert that fails is retried by the store, and reads are right meanwhile.
            Err(error) if matches!(error.kind, ErrorKind::UnknownGid | ErrorKind::RevertFailed) => return Ok(()),
            decided => return Ok(decided?),
        }
    }
}

/// P3: decides those of `gids` whose transactions have ended. Returns those that are in doubt, with the reasons.
pub(crate) fn settle(client: &mut Client, gids: &[String], starts: &[Start]) -> Result<Vec<(String, &'static str)>> {
    let mut in_doubt = Vec::new();
    for gid in gids {
        match fate(gid, starts) {
            Some(fate @ (Fate::Committed | Fate::Aborted)) => decide(client, gid, fate == Fate::Committed)?,
            Some(Fate::InDoubt(reason)) => in_doubt.push((gid.clone(), reason)),
            Some(Fate::Open) | None => {}
        }
    }
    Ok(in_doubt)
}
