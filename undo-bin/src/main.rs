//! The daemon and the command line.

mod apply;
mod cli;
mod commands;
mod daemon;
mod dump;
mod monitor;
mod output;
mod patch;
mod root;
mod run;
mod scrape;
mod signals;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::Level;

use cli::{Cli, Command, Global};
use root::Root;
use signals::Program;

/// The exit statuses.
mod status {
    pub(crate) const DONE: u8 = 0;
    pub(crate) const FAILED: u8 = 1;
    pub(crate) const USAGE: u8 = 2;
    pub(crate) const NEEDS_ATTENTION: u8 = 3;
    pub(crate) const OUTCOME_UNKNOWN: u8 = 4;
    /// The low statuses of `run` are its command's.
    pub(crate) const RUN_FAILED: u8 = 125;
}

fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    match command {
        Command::Daemon(_) => log.init(),
        _ => log.with_max_level(Level::WARN).without_time().init(),
    }
    ExitCode::from(dispatch(&global, command).unwrap_or_else(|error| output::report(&error, global.json)))
}

fn dispatch(global: &Global, command: Command) -> Result<u8> {
    let existing = || Root::existing(global);
    match command {
        Command::Run(_) | Command::Daemon(_) => {}
        _ => signals::catch(Program::Other, global.json)?,
    }
    match command {
        Command::Run(flags) => Ok(run::run(global, &flags)),
        Command::Apply { plan, hold } => apply::apply(global, &plan, hold.as_deref()),
        Command::Diff { id, patch } => commands::diff(&existing()?, &id, patch),
        Command::Commit { id } => commands::commit(&existing()?, &id),
        Command::Rollback { id } => commands::rollback(&existing()?, &id),
        Command::Status => commands::show_status(&existing()?),
        Command::Recover => commands::recover(global),
        Command::Abandon { xid } => commands::abandon(&existing()?, xid),
        Command::Dump => dump::dump(&root::with_store(global)?, global.json),
        Command::Daemon(flags) => {
            let limit = getrlimit(Resource::Nofile);
            setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
            daemon::serve(&root::choose(global)?, &flags)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "undo-bin", &mut script);
            Ok(io::stdout().write_all(&script).map(|()| status::DONE)?)
        }
        Command::Man => Ok(output::man_page(Cli::command()).map(|()| status::DONE)?),
    }
}
