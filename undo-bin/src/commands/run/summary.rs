//! What `run` says at its end, and its exit status.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde_json::{Value, json};
use undo_exec::{Outcome, OutsideChange, OutsideChanges, Process};
use undo_rpc::Bytes;
use undo_rpc::reply::Change;
use undo_screen::{count, shown};

use crate::args::Run;
use crate::changes::{Tally, VERBS, counted, print_changes};
use crate::exit::{self, RUN_FAILED};
use crate::output::{note, say};

/// How many paths outside the root the text names. The JSON has them all.
const MAX_NAMED: usize = 10;

/// How the command has ended.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Succeeded,
    Failed(ExitStatus),
    /// A call has waited too long for a lock, and the command has then ended with this status.
    TimedOut(ExitStatus),
    /// `undo-bin` got a signal.
    Stopped {
        signal: i32,
        status: ExitStatus,
    },
}

impl Ending {
    pub(super) fn of(outcome: &Outcome) -> Ending {
        match outcome.stopped_by {
            Some(signal) => Ending::Stopped { signal, status: outcome.verdict() },
            None if outcome.lock_timeout.is_some() => Ending::TimedOut(outcome.status),
            None if outcome.status.success() => Ending::Succeeded,
            None => Ending::Failed(outcome.status),
        }
    }

    pub(super) fn exit_status(self) -> u8 {
        match self {
            Ending::Succeeded => exit::DONE,
            Ending::TimedOut(status) if status.success() => RUN_FAILED,
            Ending::Failed(status) | Ending::TimedOut(status) | Ending::Stopped { status, .. } => {
                status.code().or(status.signal().map(|signal| 128 + signal)).map_or(RUN_FAILED, |code| code as u8)
            }
        }
    }

    /// What has gone wrong, if anything.
    fn cause(self) -> Option<String> {
        match self {
            Ending::Succeeded => None,
            Ending::Failed(status) => Some(format!("the command failed ({status})")),
            Ending::TimedOut(_) => Some("a wait for a lock timed out".into()),
            Ending::Stopped { signal, .. } => {
                Some(format!("stopped by {}", signal_hook::low_level::signal_name(signal).unwrap_or("a signal")))
            }
        }
    }
}

/// What became of the changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate<'a> {
    Committed,
    Held(&'a str),
    RolledBack,
}

/// What is left for the user to do once the transaction has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Aftermath {
    Clean,
    /// The command's changes are rolled back, but files were rescued or other work is stuck.
    NeedsAttention,
    /// The command's changes are aborted, and still on disk.
    UndoPending,
}

/// A command that ran to its end.
pub(super) struct Summary<'a> {
    pub(super) ending: Ending,
    /// The command's changes. `None` if they could not be listed.
    pub(super) changes: Option<Tally>,
    pub(super) fate: Fate<'a>,
    pub(super) outside: OutsideChanges,
    pub(super) released: Vec<Process>,
}

impl Summary<'_> {
    /// Whether history, if it is kept, may now have an entry for the run.
    pub(super) fn leaves_entry(&self) -> bool {
        !matches!(self.fate, Fate::Held(_)) && self.changes.as_ref().is_none_or(|all| all.counts != [0; 4])
    }

    pub(super) fn report(&mut self, as_json: bool, flags: &Run, aftermath: Aftermath, entry: Option<u64>) {
        let list =
            self.changes.as_mut().filter(|_| flags.dry_run).map(|all| std::mem::take(&mut all.list).into_items());
        let mut listed = None;
        let mut show =
            |list| if as_json { Result::from_iter(list).map(|all| listed = Some(all)) } else { print_changes(list) };
        if let Some(Err(error)) = list.map(|list| show(list?.map(|change| Ok(change?)))) {
            note(format_args!("cannot list the changes: {error:#}"));
        }
        if as_json {
            // The command's output may not end in a newline, and the JSON needs a line of its own.
            return say(false, Value::Null, format_args!("\n{}", self.as_json(flags, aftermath, entry, listed)));
        }
        let OutsideChanges { changed, refused, .. } = &self.outside;
        name_paths("refused outside the root", refused);
        if flags.dry_run && flags.outside.is_none() && !refused.is_empty() {
            note("a dry run could not undo such changes; `--outside allow` lets them through");
        }
        name_paths("changed outside the root, beyond undo", changed);
        if !self.released.is_empty() {
            note(format_args!("left running, outside any transaction: {}", Process::list(&self.released)));
        }
        let tally = |paths: &[OutsideChange], what| {
            if paths.is_empty() {
                String::new()
            } else {
                format!("; {} outside the root {what}", count(paths.len() as u64, "path"))
            }
        };
        let (changed, refused) = (tally(changed, "changed"), tally(refused, "refused"));
        note(format_args!("{}: {}{changed}{refused}", self.verdict(aftermath), self.counted()));
    }

    fn counted(&self) -> String {
        self.changes.as_ref().map_or("changes not counted".into(), |all| counted(all.counts))
    }

    fn verdict(&self, aftermath: Aftermath) -> String {
        let fate = match (self.fate, aftermath) {
            (_, Aftermath::UndoPending) => return "not yet undone, see above".into(),
            (_, Aftermath::NeedsAttention) => return "rolled back, but see above".into(),
            (Fate::Committed, _) => "committed".into(),
            (Fate::Held(id), _) => format!("holding as {id:?}"),
            (Fate::RolledBack, _) => "rolled back".into(),
        };
        match self.ending.cause() {
            Some(cause) => format!("{cause}, {fate}"),
            None if self.fate == Fate::RolledBack => format!("dry run, {fate}"),
            None => fate,
        }
    }

    fn as_json(&self, flags: &Run, aftermath: Aftermath, entry: Option<u64>, listed: Option<Vec<Change>>) -> Value {
        let outcome = match self.fate {
            Fate::Committed => "committed",
            Fate::Held(_) => "held",
            Fate::RolledBack if aftermath == Aftermath::Clean => "rolled_back",
            Fate::RolledBack => "needs_attention",
        };
        let mut value = json!({ "outcome": outcome, "status": self.ending.exit_status() });
        for (index, verb) in VERBS.into_iter().enumerate() {
            value[verb] = json!(self.changes.as_ref().map(|all| all.counts[index]));
        }
        if let Some(entry) = entry {
            value["entry"] = json!(entry);
        }
        if let Fate::Held(id) = self.fate {
            value["held"] = json!(id);
        } else if flags.dry_run {
            value["changes"] = json!(listed);
        }
        for (key, paths) in [("outside", &self.outside.changed), ("refused", &self.outside.refused)] {
            if !paths.is_empty() {
                value[key] = paths.iter().map(|it| json!(Bytes::from(&*it.path))).collect();
            }
        }
        if !self.released.is_empty() {
            value["released"] = self.released.iter().map(|it| json!({ "pid": it.pid, "name": it.name })).collect();
        }
        value
    }
}

fn name_paths(heading: &str, paths: &[OutsideChange]) {
    for OutsideChange { path, through, .. } in paths.iter().take(MAX_NAMED) {
        let through = through.as_ref().map(|link| format!(" (through {})", shown(link.as_os_str().as_bytes())));
        note(format_args!("{heading}: {}{}", shown(path.as_os_str().as_bytes()), through.unwrap_or_default()));
    }
    if paths.len() > MAX_NAMED {
        note(format_args!("{heading}: {} more, which --json lists", paths.len() - MAX_NAMED));
    }
}
