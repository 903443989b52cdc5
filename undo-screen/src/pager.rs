//! Showing long text in the user's pager.
//!
//! The text is first written to an unnamed temporary file. The program then closes what it has open, and replaces itself
//! with the pager. So someone who is reading never keeps another program waiting, and Ctrl-C belongs to the pager alone.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Text that waits for `$PAGER`, or for `less`. [`crate::Screen::paged`] writes it.
#[derive(Debug)]
pub struct Pager {
    /// A shell command.
    command: String,
    pub(crate) text: File,
}

impl Pager {
    /// `None` if standard output is no terminal, or the user wants no pager.
    pub fn choose() -> io::Result<Option<Pager>> {
        let command = env::var("PAGER").unwrap_or_else(|_| "less".into());
        let is_wanted = crate::screen::is_capable_terminal() && !matches!(command.trim(), "" | "cat");
        is_wanted.then(|| Ok(Pager { command, text: tempfile::tempfile()? })).transpose()
    }

    /// Replaces this process with the pager. It returns if there is no text, or if the default pager is not installed,
    /// and fails if the user's cannot be started. Call [`Pager::print`] then.
    pub fn exec(&mut self) -> io::Result<()> {
        if self.text.metadata()?.len() == 0 {
            return Ok(());
        }
        self.text.rewind()?;
        // These options make `less` pass colours on, and leave a short text on the screen without waiting.
        let options = env::var_os("LESS").unwrap_or_else(|| OsString::from("FRX"));
        let error = program(&self.command).env("LESS", options).stdin(self.text.try_clone()?).exec();
        if error.kind() == io::ErrorKind::NotFound && env::var_os("PAGER").is_none() {
            return Ok(());
        }
        Err(io::Error::new(error.kind(), format!("cannot start the pager {:?}: {error}", self.command)))
    }

    /// Writes the text to standard output.
    pub fn print(mut self) -> io::Result<()> {
        self.text.rewind()?;
        io::copy(&mut self.text, &mut io::stdout()).map(drop)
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
