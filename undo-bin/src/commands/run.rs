//! `run`: a command inside a transaction.
//!
//! `undo-exec` runs the command, and has each change logged before it happens. This module begins the transaction,
//! decides it by the command's exit status, and prints the summary. If this process dies first, its connection to the
//! store closes, which rolls the transaction back.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use undo_fs::Xid;
use undo_fs::external::{External, Failure, Request};
use undo_rpc::reply::{Change, ChangeKind};
use undo_rpc::{ErrorKind, Supervised};

use crate::args::{Global, Run};
use crate::changes::{changes, counted, print_changes};
use crate::exit::{self, CANNOT_EXECUTE, NOT_FOUND, RUN_FAILED};
use crate::hints;
use crate::output::{self, note, say};
use crate::root::{OnDisk, Root, roll_back_quietly};
use crate::signals::{self, Phase, Program};

/// The command's transaction. It tells the signal handler when the store, and not the command, is at work.
struct Open(Supervised);

impl External for Open {
    fn root(&self) -> &Path {
        self.0.root()
    }

    fn xid(&self) -> Xid {
        self.0.xid()
    }

    fn request(&mut self, request: &Request) -> Result<(), Failure> {
        // The time that the store takes is not the command's to tidy up in.
        signals::enter(Phase::Working);
        let outcome = self.0.request(request);
        signals::enter(Phase::Command);
        outcome
    }

    fn heartbeat(&mut self) -> io::Result<()> {
        self.0.heartbeat()
    }

    fn connection(&self) -> Option<BorrowedFd<'_>> {
        self.0.connection()
    }
}

/// What became of the changes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate<'a> {
    Committed,
    Held(&'a str),
    RolledBack,
}

/// What is left for the user to do once the transaction has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Aftermath {
    Clean,
    /// The command's changes are rolled back, but files were rescued or other work is stuck.
    NeedsAttention,
    /// The command's changes are aborted, and still on disk.
    UndoPending,
}

/// A command that ran to its end.
struct Outcome<'a> {
    status: ExitStatus,
    /// `None` if they could not be listed.
    changes: Option<Vec<Change>>,
    fate: Fate<'a>,
}

pub(crate) fn run(global: &Global, flags: &Run) -> u8 {
    let work = || {
        signals::catch(Program::Run, global.json)?;
        let root = Root::open(global)?;
        Ok(conclude(&root, begin(&root, flags)?, flags))
    };
    work().unwrap_or_else(|error| failure(&error, global.json))
}

fn begin(root: &Root, flags: &Run) -> Result<Open> {
    // The command reads the directory directly, so it must not find aborted changes there.
    if let OnDisk::UndoPending(cause) = root.drain_before_reading()? {
        return Err(cause.context("the command was not run, because an earlier undo is still pending"));
    }
    let (mut client, attendance) = (root.client()?, root.client()?);
    if let Some(id) = &flags.hold {
        let is_taken = client.status()?.prepared.iter().any(|held| held.gid.as_ref() == Some(id));
        ensure!(!is_taken, "the command was not run, because a transaction is already held as {id:?}");
    }
    client.cancel_when(|| signals::caught().is_some())?;
    // A threshold of 0 makes any rollback return at once. `finish` then does the undo, and shows its progress.
    let xid = client.begin_labelled(flags.keeping.label(&flags.command).as_deref(), Some(0), None)?;
    let txn = Supervised::new(&root.path, xid, client, attendance).context("the command was not run")?;
    signals::try_enter(Phase::Command)?;
    Ok(Open(txn))
}

/// Runs the command, decides its transaction, and returns the exit status.
fn conclude(root: &Root, mut txn: Open, flags: &Run) -> u8 {
    let began = undo_fs::Timestamp::from(std::time::SystemTime::now()).sec;
    let outcome = transact(&mut txn, flags).inspect_err(|_| roll_back_quietly(txn.0.client()));
    let outcome = outcome.map_err(|error| failure(&error, root.json));
    let xid = txn.xid().get();
    drop(txn);
    let finished = root.finish();
    let is_tidy = finished.status == exit::DONE;
    let has_changes =
        outcome.as_ref().map_or(true, |outcome| outcome.changes.as_ref().is_none_or(|all| !all.is_empty()));
    let label = flags
        .keeping
        .label(&flags.command)
        .filter(|_| has_changes && !matches!(outcome, Ok(Outcome { fate: Fate::Held(_), .. })));
    let entry = label
        .and_then(|label| hints::own_entry(root, 0, |entry| entry.time >= began && label.starts_with(&entry.label)));
    let status = match outcome {
        Ok(outcome) => {
            // Changes that are kept count as a success, even if their purge or another transaction's undo is stuck.
            let aftermath = match outcome.fate {
                Fate::RolledBack if !finished.has_undone(xid) => Aftermath::UndoPending,
                Fate::RolledBack if !is_tidy => Aftermath::NeedsAttention,
                _ => Aftermath::Clean,
            };
            outcome.report(root.json, flags, aftermath, entry.as_ref().map(|entry| entry.id));
            if aftermath == Aftermath::Clean { exit_status(outcome.status) } else { RUN_FAILED }
        }
        Err(status) if is_tidy => status,
        Err(_) => RUN_FAILED,
    };
    entry.filter(|_| !root.json).inspect(hints::tell);
    status
}

fn transact<'a>(txn: &mut Open, flags: &'a Run) -> Result<Outcome<'a>> {
    let (program, args) = flags.command.split_first().context("no command was given")?;
    let command = undo_exec::Command::new(program).args(args).kill_leftovers(flags.kill_leftovers);
    let (mut status, client) = (command.stop_on(signals::flag()).status(txn)?, txn.0.client());
    signals::enter(Phase::Working);
    let changes = match changes(client, None) {
        // The signal may have cancelled the transaction.
        Err(_) if signals::caught().is_some() => None,
        // Failing here would roll back the command's work for the sake of a summary.
        Err(error) if !flags.dry_run => {
            note(format_args!("cannot count the changes: {error:#}"));
            None
        }
        changes => Some(changes?),
    };
    let is_kept = !flags.dry_run && status.success() && signals::try_enter(Phase::Deciding).is_ok();
    let fate = match &flags.hold {
        Some(id) if is_kept => client.prepare(id).map(|()| Fate::Held(id))?,
        None if is_kept => client.commit().map(|()| Fate::Committed)?,
        _ => match client.rollback(false) {
            // Cancelling has closed the connection, which rolls back too.
            Err(error) if error.kind != ErrorKind::Cancelled => return Err(error.into()),
            _ => Fate::RolledBack,
        },
    };
    if is_kept {
        signals::enter(Phase::Kept);
    } else if let Some(signal) = signals::caught().filter(|_| status.success()) {
        status = ExitStatus::from_raw(signal);
    }
    Ok(Outcome { status, changes, fate })
}

/// Reports a failure, and returns its exit status.
fn failure(error: &anyhow::Error, as_json: bool) -> u8 {
    output::report(error, as_json);
    match error.downcast_ref() {
        Some(undo_exec::Error::Exec { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => NOT_FOUND,
        Some(undo_exec::Error::Exec { .. }) => CANNOT_EXECUTE,
        _ => RUN_FAILED,
    }
}

fn exit_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(RUN_FAILED, |code| code as u8)
}

impl Outcome<'_> {
    fn report(&self, as_json: bool, flags: &Run, aftermath: Aftermath, entry: Option<u64>) {
        let kinds = [ChangeKind::Added, ChangeKind::Modified, ChangeKind::Renamed, ChangeKind::Removed];
        let count = |kind| Some(self.changes.as_ref()?.iter().filter(|change| change.change == kind).count());
        let [added, modified, renamed, removed] = kinds.map(count);
        let counts = match self.changes {
            None => "changes not counted".into(),
            Some(_) => counted([added, modified, renamed, removed].map(|count| count.unwrap_or(0) as u64)),
        };
        let (outcome, text) = match self.fate {
            Fate::Committed => ("committed", "committed".into()),
            Fate::Held(id) => ("held", format!("holding as {id:?}")),
            Fate::RolledBack if aftermath == Aftermath::UndoPending => {
                ("needs_attention", "not yet undone, see above".into())
            }
            Fate::RolledBack if aftermath == Aftermath::NeedsAttention => {
                ("needs_attention", "rolled back, but see above".into())
            }
            Fate::RolledBack if self.status.success() => ("rolled_back", "dry run, rolled back".into()),
            Fate::RolledBack => ("rolled_back", format!("the command failed ({}), rolled back", self.status)),
        };
        if as_json {
            let mut value = json!({
                "outcome": outcome, "status": exit_status(self.status),
                "added": added, "modified": modified, "renamed": renamed, "removed": removed,
            });
            if let Some(entry) = entry {
                value["entry"] = json!(entry);
            }
            if let Fate::Held(id) = self.fate {
                value["held"] = json!(id);
            } else if flags.dry_run {
                value["changes"] = json!(self.changes);
            }
            // The command's output may not end in a newline, and the JSON needs a line of its own.
            return say(false, Value::Null, format_args!("\n{value}"));
        }
        if flags.dry_run
            && let Err(error) = print_changes(self.changes.as_deref().unwrap_or_default())
        {
            note(format_args!("cannot list the changes: {error}"));
        }
        note(format_args!("{text}: {counts}"));
    }
}
