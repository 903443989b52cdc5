//! Writing lines in styles: with colour and escapes on a terminal, and as they are otherwise.

use std::env;
use std::io::{self, BufWriter, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use serde_json::Value;

use crate::{Pager, terminal_safe};

/// Ordinary text.
pub const PLAIN: Style = Style::new();
/// What introduces the lines that follow.
pub const HEADING: Style = Style::new().bold();
/// What matters less.
pub const REMARK: Style = Style::new().dimmed();
/// What is new.
pub const ADDED: Style = AnsiColor::Green.on_default();
/// What is gone.
pub const REMOVED: Style = AnsiColor::Red.on_default();
/// What has changed.
pub const MODIFIED: Style = AnsiColor::Yellow.on_default();
/// Where something is, or has moved.
pub const POSITION: Style = AnsiColor::Cyan.on_default();

/// Where lines go. Call [`Screen::flush`] after the last.
pub struct Screen<'a> {
    out: BufWriter<Box<dyn Write + 'a>>,
    has_colour: bool,
    is_terminal: bool,
}

pub(crate) fn is_capable_terminal() -> bool {
    io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|term| term != "dumb")
}

impl<'a> Screen<'a> {
    /// Writes to `out`, without colour or escapes.
    pub fn plain(out: impl Write + 'a) -> Screen<'a> {
        Screen { out: BufWriter::new(Box::new(out)), has_colour: false, is_terminal: false }
    }

    /// Writes to standard output. Without a choice of `colour`, a terminal has it unless `NO_COLOR` is set.
    pub fn stdout(colour: Option<bool>) -> Screen<'a> {
        Screen::bound_for_stdout(io::stdout(), colour)
    }

    /// Like [`Screen::stdout`], but the text waits in `pager`.
    pub fn paged(pager: &'a Pager, colour: Option<bool>) -> Screen<'a> {
        Screen::bound_for_stdout(&pager.text, colour)
    }

    fn bound_for_stdout(out: impl Write + 'a, colour: Option<bool>) -> Screen<'a> {
        let is_welcome = || is_capable_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Screen {
            has_colour: colour.unwrap_or_else(is_welcome),
            is_terminal: io::stdout().is_terminal(),
            ..Screen::plain(out)
        }
    }

    /// Writes a part of a line. On a terminal its control characters are escaped.
    pub fn write(&mut self, style: Style, text: impl AsRef<[u8]>) -> io::Result<()> {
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
    pub fn line(&mut self, style: Style, text: impl AsRef<[u8]>) -> io::Result<()> {
        self.write(style, text)?;
        self.out.write_all(b"\n")
    }

    /// Prints one JSON object: the list `name`, whose `items` are not kept in memory, and then the fields of `rest`.
    pub fn json_list<E: From<io::Error>>(
        &mut self,
        name: &str,
        mut items: impl Iterator<Item = Result<Value, E>>,
        rest: &Value,
    ) -> Result<(), E> {
        // Most errors come with the first item, and must not follow half an object.
        let first = items.next().transpose()?;
        write!(self.out, "{{{name:?}:[{}", first.map(|item| item.to_string()).unwrap_or_default())?;
        for item in items {
            write!(self.out, ",{}", item?)?;
        }
        write!(self.out, "]")?;
        rest.as_object().into_iter().flatten().try_for_each(|(name, value)| write!(self.out, ",{name:?}:{value}"))?;
        Ok(writeln!(self.out, "}}")?)
    }

    /// Writes what is still buffered.
    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
