//! Standard output for long text that a person reads: with colour and a pager on a terminal, and plain otherwise.
//!
//! Text for a pager is first written to an unnamed temporary file. The command then closes the store and replaces
//! itself with the pager. So someone who is reading never keeps another command waiting for the store, and Ctrl-C
//! belongs to the pager alone.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use clap::ColorChoice;
use clap::builder::styling::{AnsiColor, Style};

use crate::args::Presentation;
use crate::exit;
use crate::output::{note, terminal_safe};

pub(crate) const PLAIN: Style = Style::new();
pub(crate) const HEADING: Style = Style::new().bold();
pub(crate) const REMARK: Style = Style::new().dimmed();
pub(crate) const ADDED: Style = AnsiColor::Green.on_default();
pub(crate) const REMOVED: Style = AnsiColor::Red.on_default();
pub(crate) const MODIFIED: Style = AnsiColor::Yellow.on_default();
pub(crate) const POSITION: Style = AnsiColor::Cyan.on_default();

pub(crate) struct Screen {
    out: BufWriter<Box<dyn Write>>,
    pager: Option<Pager>,
    has_colour: bool,
    is_terminal: bool,
}

struct Pager {
    /// A shell command.
    command: String,
    /// The text so far.
    spool: File,
}

impl Screen {
    /// JSON is never paged.
    pub(crate) fn open(choice: &Presentation, as_json: bool) -> Result<Screen> {
        let is_terminal = io::stdout().is_terminal();
        let is_capable = is_terminal && env::var_os("TERM").is_none_or(|term| term != "dumb");
        let has_colour = match choice.color {
            ColorChoice::Auto => is_capable && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
            ColorChoice::Always => true,
            ColorChoice::Never => false,
        };
        let pager = if is_capable && !choice.no_pager && !as_json { Pager::choose() } else { None };
        let out: Box<dyn Write> = match &pager {
            Some(pager) => Box::new(pager.spool.try_clone()?),
            None => Box::new(io::stdout()),
        };
        Ok(Screen { out: BufWriter::new(out), pager, has_colour, is_terminal })
    }

    #[cfg(test)]
    pub(crate) fn to_file(file: File) -> Screen {
        Screen { out: BufWriter::new(Box::new(file)), pager: None, has_colour: false, is_terminal: false }
    }

    /// Writes a part of a line. On a terminal its control characters are escaped.
    pub(crate) fn write(&mut self, style: Style, text: impl AsRef<[u8]>) -> io::Result<()> {
        let (style, text) = (if self.has_colour { style } else { PLAIN }, text.as_ref());
        style.write_to(&mut self.out)?;
        if self.is_terminal {
            self.out.write_all(terminal_safe(text).as_bytes())?;
        } else {
            self.out.write_all(text)?;
        }
        style.write_reset_to(&mut self.out)
    }

    /// Writes `text`, and ends the line.
    pub(crate) fn line(&mut self, style: Style, text: impl AsRef<[u8]>) -> io::Result<()> {
        self.write(style, text)?;
        self.out.write_all(b"\n")
    }

    /// Writes `value` as one line of JSON.
    /// Prints one JSON object: the list `name`, whose `items` are not kept in memory, and then the fields of `rest`.
    pub(crate) fn json_list(
        &mut self,
        name: &str,
        mut items: impl Iterator<Item = anyhow::Result<serde_json::Value>>,
        rest: &serde_json::Value,
    ) -> anyhow::Result<()> {
        // Most errors come with the first item, and must not follow half an object.
        let first = items.next().transpose()?;
        write!(self.out, "{{{name:?}:[{}", first.map(|item| item.to_string()).unwrap_or_default())?;
        items.try_for_each(|item| anyhow::Ok(write!(self.out, ",{}", item?)?))?;
        write!(self.out, "]")?;
        rest.as_object().into_iter().flatten().try_for_each(|(name, value)| write!(self.out, ",{name:?}:{value}"))?;
        Ok(writeln!(self.out, "}}")?)
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    /// Shows the text that waits for the pager, if any, and then does not return. Close the store first.
    ///
    /// If the command's `status` is a failure, the text is printed instead, so that the status is not lost.
    pub(crate) fn page(self, status: u8) -> Result<u8> {
        let Some(Pager { command, mut spool }) = self.pager else { return Ok(status) };
        let is_empty = spool.stream_position()? == 0;
        spool.rewind()?;
        if status == exit::DONE && !is_empty {
            // These options make `less` pass colours on, and leave a short text on the screen without waiting.
            let options = env::var_os("LESS").unwrap_or_else(|| OsString::from("FRX"));
            let error = program(&command).env("LESS", options).stdin(spool.try_clone()?).exec();
            if error.kind() != io::ErrorKind::NotFound || env::var_os("PAGER").is_some() {
                note(format_args!("cannot start the pager {command:?}: {error}"));
            }
        }
        io::copy(&mut spool, &mut io::stdout())?;
        Ok(status)
    }
}

impl Pager {
    fn choose() -> Option<Pager> {
        let command = env::var("PAGER").unwrap_or_else(|_| "less".into());
        if matches!(command.trim(), "" | "cat") {
            return None;
        }
        let spool = tempfile::tempfile().inspect_err(|error| note(format_args!("cannot use a pager: {error}")));
        Some(Pager { command, spool: spool.ok()? })
    }
}

/// A plain command is started without a shell, so that a missing program is noticed while the text can still be shown.
fn program(command: &str) -> Command {
    let is_plain = command.chars().all(|c| c.is_alphanumeric() || " /._+-".contains(c));
    let words: Vec<&str> = if is_plain { command.split_whitespace().collect() } else { vec!["sh", "-c", command] };
    let mut program = Command::new(words[0]);
    program.args(&words[1..]);
    program
}
