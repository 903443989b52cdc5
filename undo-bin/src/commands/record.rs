//! `record`: a command that runs as it would bare, while `undo-recorder` keeps its changes in history.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail};
use undo_fs::{ErrorKind, Options};
use undo_home::Claim;
use undo_journal::Spool;
use undo_recorder::{Error, Recording};

use crate::args::{self, Global, Record};
use crate::exit::{CANNOT_EXECUTE, DONE, NOT_FOUND, RUN_FAILED};
use crate::output::{self, note};
use crate::patterns;
use crate::root::{self, Root};

const MAX_OPENINGS: usize = 10;

pub(crate) fn record(global: &Global, mut flags: Record) -> u8 {
    if let Some(root) = global.root.as_ref().filter(|_| flags.upkeep) {
        keep_up(root);
        return DONE;
    } else if flags.command.is_empty() {
        flags.command.push(std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("sh".into()));
    }
    let label = flags.label.take().unwrap_or_else(|| args::command_line(&flags.command));
    let mut command = Command::new(&flags.command[0]);
    command.args(&flags.command[1..]);
    let error = match if undo_recorder::is_inside() {
        execute(global, command, &label)
    } else {
        run(global, command, &label, &flags.exclude)
    } {
        Ok(status) => undo_recorder::exit_as(status),
        Err(error) => error,
    };
    output::report(&error, global.json);
    match error.downcast_ref() {
        Some(Error::Exec { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => NOT_FOUND,
        Some(Error::Exec { .. }) => CANNOT_EXECUTE,
        _ => RUN_FAILED,
    }
}

/// Inside a recording there can be no second one, so the command becomes an entry of the first.
fn execute(global: &Global, mut command: Command, label: &str) -> Result<ExitStatus> {
    let (wanted, recorded) = (root::locate(global)?.canonicalize()?, std::env::var_os(undo_recorder::VARIABLE));
    if let Some(recorded) = recorded.filter(|recorded| wanted != *recorded) {
        note(format_args!("this is inside a recording of {recorded:?}, and only what lies beneath that is recorded"));
    }
    if let Err(error) = undo_recorder::mark_inside(Some(label)) {
        note(format_args!("cannot end the present entry: {error}"));
    }
    Err(Error::Exec { cause: undo_recorder::exec(&mut command), program: command.get_program().into() }.into())
}

fn run(global: &Global, command: Command, label: &str, excluded: &[String]) -> Result<ExitStatus> {
    let root = root::real_path(global)?;
    let is_new = !undo_home::has_store(&root).with_context(|| format!("{root:?}"))?;
    let claim = claim_store(global, &root)?;
    undo_home::hide_links_in_empty_root(&root)?;
    let recording =
        excluded.iter().fold(Recording::new(&root, label)?, |it, given| it.exclude(patterns::from_root(&root, given)));
    if recording.is_first() && io::stderr().is_terminal() {
        note(format_args!(
            "recording {root:?}; `undo-bin log` lists what has changed, and `undo-bin undo` takes it back"
        ));
        note("inside, setuid programs such as sudo gain no rights, and io_uring and `undo-bin run` are not available");
    }
    // Upkeep has a process of its own, so that the recorder neither grows by it nor dies of it.
    let tended = root.clone();
    let upkeep = move || {
        let status = Command::new("/proc/self/exe").args(["record", "--upkeep", "--root"]).arg(&tended).status();
        // The recorder's main thread may reap the process first.
        tracing::debug!(?status, "upkeep has ended");
    };
    let status = recording.with_upkeep(upkeep).run(command);
    // A directory in which nothing was recorded does not stay a root.
    if is_new
        && global.store.is_none()
        && let Err(error) = remove_if_unused(&root, claim)
    {
        note(format_args!("cannot tell whether the new store holds anything: {error}"));
    }
    Ok(status?)
}

/// Claims the root's store, which it makes if need be.
fn claim_store(global: &Global, root: &Path) -> Result<Claim> {
    // Another command can remove a new store again before it is claimed.
    for _ in 0..MAX_OPENINGS {
        if let Some(claim) = Claim::of(root).with_context(|| format!("{root:?}"))? {
            return Ok(claim);
        }
        Root::open(global)?;
    }
    bail!("the store of {root:?} is another user's, or keeps being removed")
}

fn remove_if_unused(root: &Path, claim: Claim) -> Result<()> {
    let Some(sole) = claim.into_sole()? else { return Ok(()) };
    Spool::find(root)?.map_or(Ok(()), Spool::remove_if_empty)?;
    drop(sole);
    Ok(undo_home::remove_unused_store(root).map(drop)?)
}

/// Makes entries of what has been recorded, and lets old ones expire. Whoever has the store open does that too.
fn keep_up(root: &Path) {
    let expire = || match Options::default().workers(0).drain_on_close(false).open(root) {
        Err(error) if error.kind() == ErrorKind::Busy => Ok(()),
        store => undo_history::History::new(&store?).expire().map(drop),
    };
    if undo_home::has_store(root).unwrap_or(false)
        && let Err(error) = expire()
    {
        tracing::debug!(%error, "history is not tended; the next command that opens the store reports why");
    }
}
