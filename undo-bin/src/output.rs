//! What the commands print. Users' text is escaped, so it cannot pass for the program's or steer a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;

use humansize::{BINARY, format_size};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use undo_rpc::ErrorKind;
use undo_rpc::reply::Status;

use crate::root::Root;
use crate::status;

/// An error in how the program was called.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub(crate) String);

/// A path as it is, or quoted if it holds anything unusual.
pub(crate) fn shown(path: &[u8]) -> String {
    // Within a text this leaves combining marks alone, which many scripts need.
    let is_plain = |text: &&str| text.split('\'').all(|part| part.escape_debug().eq(part.chars()));
    let plain = str::from_utf8(path).ok().filter(is_plain);
    plain.map_or_else(|| format!("{:?}", std::ffi::OsStr::from_bytes(path)), Into::into)
}

pub(crate) fn without_controls(text: &str, kept: &[char]) -> String {
    let escape = |c: char| if c.is_control() && !kept.contains(&c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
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
        note(format_args!("{text}, but standard output failed: {error}"));
    }
}

/// Reports a failure, and returns its exit status.
pub(crate) fn report(error: &anyhow::Error, as_json: bool) -> u8 {
    // The reader has all that it wants, as in `undo-bin dump | head`.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return status::DONE;
    }
    let (message, refusal) = (format!("{error:#}"), error.downcast_ref::<undo_rpc::Error>());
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
        Some(ErrorKind::OutcomeUnknown) => status::OUTCOME_UNKNOWN,
        Some(ErrorKind::RevertFailed) => status::NEEDS_ATTENTION,
        _ if is_pending => status::NEEDS_ATTENTION,
        _ if error.is::<Usage>() => status::USAGE,
        _ => status::FAILED,
    }
}

/// It shows only on a terminal, and goes when dropped.
pub(crate) fn progress_bar(doing: &'static str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {human_pos}").unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}

pub(crate) fn status_text(root: &Root, status: &Status) -> String {
    let (size, Status { wal, recovery, .. }) = (|bytes| format_size(bytes, BINARY), status);
    let mut lines = vec![
        format!(
            "root      {} ({})",
            shown(root.path.as_os_str().as_bytes()),
            if root.store.is_some() { "no daemon" } else { "served by a daemon" }
        ),
        format!("space     {} of log ({}), {} of index", size(wal.bytes), wal.backend, size(wal.index_bytes)),
        format!(
            "recovery  rolled back {}, read {} in {:.1} ms",
            count(recovery.losers, "transaction"),
            count(recovery.records_replayed, "record"),
            recovery.seconds * 1e3
        ),
    ];
    let phases = [
        ("active", &status.active),
        ("held", &status.prepared),
        ("reverting", &status.reverting),
        ("cleaning", &status.cleaning),
    ];
    for (phase, txn) in phases.iter().flat_map(|(phase, all)| all.iter().map(move |txn| (*phase, txn))) {
        let name = txn.gid.as_ref().map(|gid| format!(" {gid:?}")).unwrap_or_default();
        let done = if phase == "reverting" { format!("{} of ", txn.applied) } else { String::new() };
        let waits = txn.waits_for.map(|xid| format!(", waits for {xid}")).unwrap_or_default();
        let (records, undo, held) = (count(txn.records, "record"), size(txn.undo_bytes), size(txn.held_bytes));
        lines.push(format!(
            "{phase:<10}transaction {}{name}: {done}{records} ({undo}), holds {held} of log{waits}",
            txn.xid
        ));
        lines.extend(txn.error.iter().map(|error| format!("          failing: {}", without_controls(error, &[]))));
    }
    if phases.iter().all(|(_, all)| all.is_empty()) {
        lines.push("idle      no transaction is open, held or waiting for undo".into());
    }
    lines.extend(status.rescued.iter().map(|path| format!("rescued   {}", shown(&path.0))));
    lines.join("\n")
}

/// One page, with a section for each command.
pub(crate) fn man_page(command: clap::Command) -> io::Result<()> {
    let (mut command, out) = (command.disable_help_subcommand(true), &mut io::stdout().lock());
    command.build();
    let page = clap_mangen::Man::new(command.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_options_section(out)?;
    writeln!(out, ".SH COMMANDS")?;
    for subcommand in command.get_subcommands_mut() {
        let help = subcommand.render_help().to_string().replace('\\', "\\e").replace('-', "\\-");
        writeln!(out, ".SS {}\n.nf\n{}.fi", subcommand.get_name(), help)?;
    }
    page.render_extra_section(out)
}
