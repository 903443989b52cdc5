//! `completions`: a shell's completion script.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Cli;
use crate::exit;

pub(crate) fn completions(shell: Shell) -> Result<u8> {
    // `generate` panics if its output fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "undo-bin", &mut script);
    io::stdout().write_all(&script)?;
    Ok(exit::DONE)
}
