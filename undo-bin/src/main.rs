//! The daemon and the command line.
//!
//! `args` parses the command line, and `commands` has a file for each command. The other modules serve the commands,
//! and import none of them.

mod args;
mod changes;
mod commands;
mod exit;
mod hints;
mod output;
mod paths;
mod patterns;
mod root;
mod signals;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use tracing::Level;

use args::{Cli, Command};

/// Grows the table of descriptors while the process has one thread. With more, each doubling waits some 10 ms for them
/// all to let go of the old table.
fn make_room_for_descriptors() {
    // Under a lower limit the table grows as it is needed.
    let _closed_at_once = rustix::io::fcntl_dupfd_cloexec(io::stderr(), 1023);
}

fn main() -> ExitCode {
    make_room_for_descriptors();
    let Cli { global, command } = Cli::parse();
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    match command {
        Command::Daemon(_) => log.init(),
        _ => log.with_max_level(Level::WARN).without_time().init(),
    }
    ExitCode::from(commands::dispatch(&global, command).unwrap_or_else(|error| output::report(&error, global.json)))
}
