//! What the commands print. Users' text is escaped, so it cannot pass for the program's or steer a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use undo_rpc::ErrorKind;
use undo_rpc::reply::{Cause, Expiry, Transaction};
use undo_screen::{count, without_controls};

use crate::exit;

/// An error in how the program was called.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub(crate) String);

/// How much history there is, of how much there may be.
pub(crate) fn history_in_words(history: &undo_rpc::reply::Retention) -> String {
    let [used, limit] =
        [history.used_bytes, history.bytes].map(|bytes| humansize::format_size(bytes, humansize::BINARY));
    format!(
        "{} of {} entries, {used} of {limit}, each for {}",
        history.used_entries,
        history.entries,
        count(history.days, "day")
    )
}

/// A line for each cause, such as "@1 to @3, @7 early, by the limit on entries".
pub(crate) fn expiries_in_words(expired: &[Expiry]) -> impl Iterator<Item = String> {
    let causes = [
        (Cause::Entries, "by the limit on entries"),
        (Cause::Bytes, "by the limit on size"),
        (Cause::FullDisk, "for want of disk space"),
    ];
    causes.into_iter().filter_map(|(cause, why)| {
        let mut ids: Vec<u64> = expired.iter().filter(|it| it.cause == cause).map(|it| it.id).collect();
        ids.sort_unstable();
        let span = |ids: &[u64]| match ids {
            [first, _, .., last] => format!("@{first} to @{last}"),
            ids => ids.iter().map(|id| format!("@{id}")).collect::<Vec<_>>().join(", "),
        };
        let spans: Vec<String> = ids.chunk_by(|a, b| a + 1 == *b).map(span).collect();
        (!spans.is_empty()).then(|| format!("{} early, {why}", spans.join(", ")))
    })
}

/// Who began a transaction, and when, if that is known. Such as "`undo-bin run make`, pid 7, begun 2 minutes ago".
pub(crate) fn origin_of(txn: &Transaction) -> Option<String> {
    let (command, age) = (txn.command.as_ref()?, Duration::try_from_secs_f64(txn.age_seconds?).ok()?);
    Some(format!("`{}`, pid {}, begun {} ago", without_controls(command, &[]), txn.pid?, HumanDuration(age)))
}

/// One line on stderr. If that cannot be written there is nowhere left to say so.
pub(crate) fn note(text: impl Display) {
    let _unreportable = writeln!(io::stderr(), "undo-bin: {}", without_controls(&text.to_string(), &[]));
}

/// A note from another thread, which takes the place of any progress bar.
pub(crate) fn interject(text: &str) {
    if io::stderr().is_terminal() {
        let _unreportable = write!(io::stderr(), "\r\x1b[2K");
    }
    note(text);
}

/// Reports what has been done. It stays done if the report cannot be written, so the exit status does not change.
pub(crate) fn say(as_json: bool, value: Value, text: impl Display) {
    if let Err(error) = writeln!(io::stdout(), "{}", if as_json { &value as &dyn Display } else { &text }) {
        note(format_args!("{}, but standard output failed: {error}", text.to_string().trim_start()));
    }
}

/// Takes out the error that `undo-diff` has passed on, so that [`report`] knows its kind.
pub(crate) fn cause_of(error: undo_diff::Error) -> anyhow::Error {
    match error {
        undo_diff::Error::State(cause, _) => {
            cause.downcast::<undo_rpc::Error>().map_or_else(anyhow::Error::from_boxed, |cause| (*cause).into())
        }
        undo_diff::Error::Io(cause) => cause.into(),
        error => error.into(),
    }
}

/// Reports a failure, and returns its exit status.
pub(crate) fn report(error: &anyhow::Error, as_json: bool) -> u8 {
    // A broken pipe is no failure: the reader has all that it wants, as in `undo-bin dump | head`.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return exit::DONE;
    }
    let (mut message, refusal) = (format!("{error:#}"), error.downcast_ref::<undo_rpc::Error>());
    // What the protocol calls a prepared transaction, the command line calls a held one.
    if let Some(refusal) = refusal.filter(|it| matches!(it.kind, ErrorKind::UnknownGid | ErrorKind::DuplicateGid)) {
        message = message.replace(&refusal.message, &refusal.message.replacen("prepared", "held", 1));
    }
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Fsize).current
        && message.contains(&io::Error::from(rustix::io::Errno::FBIG).to_string())
    {
        message += &format!("; the file size limit (`ulimit -f`) is {limit} bytes");
    }
    note(&message);
    if as_json {
        let data = refusal.map_or(json!({ "kind": if error.is::<Usage>() { "invalid" } else { "io" } }), |refusal| {
            json!(refusal)["data"].take()
        });
        say(true, json!({ "error": { "message": message, "data": data } }), "failed");
    }
    let is_pending =
        error.downcast_ref::<undo_fs::Error>().is_some_and(|error| error.kind() == undo_fs::ErrorKind::RevertFailed);
    match refusal.map(|refusal| refusal.kind) {
        Some(ErrorKind::OutcomeUnknown) => exit::OUTCOME_UNKNOWN,
        Some(ErrorKind::RevertFailed) => exit::NEEDS_ATTENTION,
        _ if is_pending => exit::NEEDS_ATTENTION,
        _ if error.is::<Usage>() => exit::USAGE,
        _ => exit::FAILED,
    }
}

/// A progress bar that shows only on a terminal, and is erased when dropped.
pub(crate) fn progress_bar(doing: &'static str) -> ProgressBar {
    bar("{msg} {wide_bar} {human_pos}").with_message(doing)
}

/// Like [`progress_bar`], for work that is counted in bytes.
pub(crate) fn byte_progress_bar() -> ProgressBar {
    bar("{msg} {wide_bar} {bytes} of {total_bytes}")
}

fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}
