//! `run`: a command inside a transaction.
//!
//! `undo-exec` runs the command, and has each change logged before it happens. This module begins the transaction,
//! decides it by the command's exit status, and prints the summary. If this process dies first, its connection to the
//! store closes, which rolls the transaction back.

mod companion;
mod neighbours;
mod summary;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use undo_exec::Standby;
use undo_fs::Xid;
use undo_fs::external::{External, Failure, Request, Subject};
use undo_rpc::{Compared, ErrorKind, Supervised};

use crate::args::{Global, Leftovers, OnFailure, Outside, Run};
use crate::changes::Tally;
use crate::exit::{self, CANNOT_EXECUTE, NOT_FOUND, RUN_FAILED};
use crate::output::{self, Usage, note};
use crate::root::{OnDisk, Root, roll_back_quietly};
use crate::signals::{self, Phase, Program};
use crate::{hints, patterns};
use companion::Companion;
use neighbours::Neighbours;
use summary::{Aftermath, Ending, Fate, Summary};

/// The command's transaction. It tells the signal handler and the companion when the store, and not the command, is at
/// work.
struct Open {
    txn: Supervised,
    companion: Companion,
    requests: u64,
    recordings: Neighbours,
}

/// After so many requests, the changes of a commit are counted only once, for its entry.
const MANY: u64 = 4096;

impl Open {
    fn ask<T>(&mut self, request: impl FnOnce(&mut Supervised) -> T) -> T {
        // Time spent in the store does not count as the command's time to tidy up after a signal.
        signals::enter(Phase::Working);
        self.requests += 1;
        let outcome = self.companion.while_waiting(|| request(&mut self.txn));
        signals::enter(Phase::Command);
        outcome
    }
}

impl External for Open {
    fn root(&self) -> &Path {
        self.txn.root()
    }

    fn xid(&self) -> Xid {
        self.txn.xid()
    }

    fn request(&mut self, request: &Request) -> Result<(), Failure> {
        self.recordings.before(request);
        // This one stands for a removal and an announcement.
        self.requests += u64::from(matches!(request, Request::Vacate(_)));
        self.ask(|txn| txn.request(request))
    }

    fn save_ahead(&mut self, file: &Subject, range: Range<u64>) -> Result<u64, Failure> {
        self.ask(|txn| txn.save_ahead(file, range))
    }

    fn heartbeat(&mut self) -> io::Result<()> {
        self.recordings.refresh();
        self.txn.heartbeat()
    }

    fn connection(&self) -> Option<BorrowedFd<'_>> {
        self.txn.connection()
    }
}

pub(crate) fn run(global: &Global, flags: &Run) -> u8 {
    if flags.leftovers == Leftovers::Release && flags.hold.is_some() {
        let problem = "--leftovers release cannot go with --hold: the processes would write under a later rollback";
        return output::report(&Usage(problem.into()).into(), global.json);
    }
    let work = || {
        signals::catch(Program::Run, global.json)?;
        ensure!(
            !undo_recorder::is_inside(),
            "the command was not run: Linux allows a process one supervisor, and inside a recording that is the recorder; \
             run the command as it is, and `undo-bin undo` takes it back"
        );
        let (path, companion) = (crate::root::real_path(global)?, Companion::default());
        let standby = command(&path, flags, companion.clone())?.stand_by()?;
        let root = Root::open_on_trial(global, path)?;
        let txn = begin(&root, flags)?;
        Ok(companion.accompany(&root, txn.xid(), || {
            let txn = Open { txn, companion: companion.clone(), requests: 0, recordings: Neighbours::of(&root.path) };
            conclude(&root, txn, standby, flags)
        }))
    };
    work().unwrap_or_else(|error| failure(&error, global.json))
}

fn begin(root: &Root, flags: &Run) -> Result<Supervised> {
    // The command reads the directory directly, so it must not find aborted changes there.
    if let OnDisk::UndoPending(cause) = root.drain_before_reading()? {
        return Err(cause.context("the command was not run, because an earlier undo is still pending"));
    }
    let (mut client, attendance) = (root.client()?, root.client()?);
    if let Some(id) = &flags.hold {
        let is_taken = client.status()?.prepared.iter().any(|held| held.gid.as_ref() == Some(id));
        ensure!(!is_taken, "the command was not run, because a transaction is already held as {id:?}");
    }
    if keeps_failures(flags) {
        signals::keep_changes();
    } else {
        // Only a run that rolls back on failure may cancel a request, since that can cost the whole transaction.
        client.cancel_when(|| signals::caught().is_some())?;
    }
    let xid = crate::root::begin(&mut client, flags.keeping.label(&flags.command).as_deref(), flags.lock_timeout)?;
    let mut txn = Supervised::new(&root.path, xid, client, attendance).context("the command was not run")?;
    flags.max_undo_bytes.map_or(Ok(()), |bytes| txn.limit_undo_bytes(bytes))?;
    signals::try_enter(Phase::Command)?;
    Ok(txn)
}

/// Runs the command, decides its transaction, and returns the exit status.
fn conclude(root: &Root, mut txn: Open, standby: Standby, flags: &Run) -> u8 {
    let began = undo_fs::Timestamp::from(std::time::SystemTime::now()).sec;
    let outcome = transact(&mut txn, standby, flags).inspect_err(|_| roll_back_quietly(txn.txn.client()));
    let was_stopped =
        outcome.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(undo_exec::Error::Transaction(_))));
    let outcome = outcome.map_err(|error| failure(&error, root.json));
    if outcome.as_ref().is_ok_and(|summary| summary.fate == Fate::Committed && summary.leaves_entry()) {
        root.keep_store();
    }
    let xid = txn.xid().get();
    drop(txn);
    let finished = root.finish();
    let is_tidy = finished.status == exit::DONE;
    if was_stopped && is_tidy && !root.json {
        note("rolled back");
    }
    let label = flags.keeping.label(&flags.command).filter(|_| outcome.as_ref().map_or(true, Summary::leaves_entry));
    let entry = label
        .and_then(|label| hints::own_entry(root, 0, |entry| entry.time >= began && label.starts_with(&entry.label)));
    let status = match outcome {
        Ok(mut outcome) => {
            // Changes that are kept count as a success, even if their purge or another transaction's undo is stuck.
            let aftermath = match outcome.fate {
                Fate::RolledBack if !finished.has_undone(xid) => Aftermath::UndoPending,
                Fate::RolledBack if !is_tidy => Aftermath::NeedsAttention,
                _ => Aftermath::Clean,
            };
            outcome.changes = outcome.changes.or(entry.as_ref().map(Tally::of_entry));
            outcome.report(root.json, flags, aftermath, entry.as_ref().map(|entry| entry.id));
            if aftermath == Aftermath::Clean { outcome.ending.exit_status() } else { RUN_FAILED }
        }
        Err(status) if is_tidy => status,
        Err(_) => RUN_FAILED,
    };
    entry.filter(|_| !root.json).inspect(hints::tell);
    status
}

fn command(root: &Path, flags: &Run, companion: Companion) -> Result<undo_exec::Command> {
    let (program, args) = flags.command.split_first().context("no command was given")?;
    let leftovers = match flags.leftovers {
        Leftovers::Wait => undo_exec::Leftovers::Wait,
        Leftovers::Release if !flags.dry_run => undo_exec::Leftovers::Release,
        _ => undo_exec::Leftovers::Kill,
    };
    let outside = match flags.outside {
        Some(Outside::Refuse) => undo_exec::Outside::Refuse,
        None if flags.dry_run => undo_exec::Outside::AllowCaches,
        Some(Outside::Allow) | None => undo_exec::Outside::Allow,
    };
    let command = undo_exec::Command::new(program).args(args).leftovers(leftovers).outside(outside);
    let command = command.protect_temporary_files(flags.dry_run).keep_mtimes(flags.mtimes.keep_mtimes);
    let command = command.as_job(signals::keyboard()).on_notice(move |notice| companion.tell(notice));
    let excluded = flags.exclude.iter().map(|given| patterns::from_root(root, given));
    Ok(excluded.fold(command, undo_exec::Command::exclude).stop_on(signals::flag()))
}

fn keeps_failures(flags: &Run) -> bool {
    flags.on_failure != OnFailure::Rollback
}

/// What the flags ask for, now that the command has come to this `ending`.
fn wanted_fate(flags: &Run, ending: Ending) -> Fate<'_> {
    let held = flags.hold.as_deref().map(Fate::Held);
    match (ending, flags.on_failure) {
        _ if flags.dry_run => Fate::RolledBack,
        (Ending::Succeeded, _) => held.unwrap_or(Fate::Committed),
        (_, OnFailure::Rollback) => Fate::RolledBack,
        (_, OnFailure::Hold) => held.unwrap_or(Fate::RolledBack),
        (_, OnFailure::Commit) => Fate::Committed,
    }
}

fn transact<'a>(txn: &mut Open, standby: Standby, flags: &'a Run) -> Result<Summary<'a>> {
    let mut outcome = signals::lend_keyboard(|| standby.run(txn))?;
    let client = txn.txn.client();
    signals::enter(Phase::Working);
    let is_kept =
        wanted_fate(flags, Ending::of(&outcome)) == Fate::Committed && flags.keeping.label(&flags.command).is_some();
    let is_counted_later =
        txn.requests > MANY && is_kept && client.retention(Default::default()).is_ok_and(|it| it.days > 0);
    let changes = match (!is_counted_later).then(|| Tally::take(client, Compared::Open, flags.dry_run)).transpose() {
        // The signal may have cancelled the transaction.
        Err(_) if signals::caught().is_some() => None,
        // Failing here would roll back the command's work for the sake of a summary.
        Err(error) if !flags.dry_run => {
            note(format_args!("cannot count the changes: {error:#}"));
            None
        }
        changes => changes?,
    };
    let wants_to_keep = wanted_fate(flags, Ending::of(&outcome)) != Fate::RolledBack;
    if keeps_failures(flags) {
        signals::enter(Phase::Deciding);
    } else if !wants_to_keep || signals::try_enter(Phase::Deciding).is_err() {
        outcome.stopped_by = outcome.stopped_by.or(signals::caught());
    }
    let ending = Ending::of(&outcome);
    let fate = wanted_fate(flags, ending);
    let outside = outcome.outside();
    let mut epilogue = undo_rpc::Epilogue::default();
    epilogue.status = Some(ending.exit_status().into());
    epilogue.outside = outside.changed.iter().map(|change| (&*change.path).into()).collect();
    match client.epilogue(epilogue) {
        // A transaction that is cancelled, or has filled the disk, is rolled back all the same.
        Err(error) if fate == Fate::RolledBack => tracing::debug!(%error, "the entry lacks its epilogue"),
        noted => noted?,
    }
    match fate {
        Fate::Held(id) => client.prepare(id)?,
        Fate::Committed => client.commit()?,
        Fate::RolledBack => {
            outcome.return_moved_files();
            match client.rollback(false) {
                // Cancelling has closed the connection, which rolls back too.
                Err(error) if error.kind != ErrorKind::Cancelled => return Err(error.into()),
                _ => {}
            }
        }
    }
    if fate != Fate::RolledBack {
        signals::enter_kept(ending.exit_status());
    }
    // The changes are decided already, so a failure to release processes does not fail the run.
    let released = outcome.release_leftovers().unwrap_or_else(|error| {
        note(format_args!("the processes that the command left could not be released, and are killed: {error}"));
        Vec::new()
    });
    Ok(Summary { ending, changes, fate, outside: outcome.outside(), released })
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
