//! The commands, one to a file. Each returns its exit status.

mod abandon;
mod apply;
mod cat;
mod commit;
mod completions;
mod daemon;
mod detach;
mod diff;
mod dump;
mod ls;
mod man;
mod recover;
mod rollback;
mod run;
mod status;

use anyhow::Result;

use crate::args::{Command, Global};
use crate::root::{self, Root};
use crate::signals::{self, Program};

pub(crate) fn dispatch(global: &Global, command: Command) -> Result<u8> {
    let existing = || Root::existing(global);
    // `run` and the daemon have their own exit statuses, so they catch signals themselves.
    if !matches!(command, Command::Run(_) | Command::Daemon(_)) {
        signals::catch(Program::Other, global.json)?;
    }
    match command {
        Command::Run(flags) => Ok(run::run(global, &flags)),
        Command::Apply { plan, hold } => apply::apply(global, &plan, hold.as_deref()),
        Command::Diff { id, review } => diff::diff(existing()?, &id, &review),
        Command::Cat { path, state } => cat::cat(&existing()?, &path, &state),
        Command::Ls { path, state } => ls::ls(&existing()?, &path, &state),
        Command::Commit { id } => commit::commit(&existing()?, &id),
        Command::Rollback { id } => rollback::rollback(&existing()?, &id),
        Command::Status => status::status(&existing()?),
        Command::Recover => recover::recover(global),
        Command::Abandon { xid } => abandon::abandon(&existing()?, xid),
        Command::Detach => detach::detach(&root::locate(global)?, global.json),
        Command::Dump => dump::dump(&root::with_store(global)?, global.json),
        Command::Daemon(flags) => daemon::serve(global, &flags),
        Command::Completions { shell } => completions::completions(shell),
        Command::Man => man::man(),
    }
}
