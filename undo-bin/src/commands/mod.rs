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
mod forget;
mod init;
mod log;
mod ls;
mod man;
mod mark;
mod mount;
mod pin;
mod record;
mod recover;
mod rescued;
mod retention;
mod revert;
mod rollback;
mod run;
mod status;
mod stores;

use anyhow::Result;

use crate::args::{Command, Global};
use crate::root::{self, Root};
use crate::signals::{self, Program};

pub(crate) fn dispatch(global: &Global, command: Command) -> Result<u8> {
    let (existing, for_reading) = (|| Root::existing(global), || Root::for_reading(global));
    // `run`, `record` and the servers have their own exit statuses, so they catch signals themselves. A mark has nothing
    // to clean up.
    let is_marking = matches!(command, Command::Mark { .. } | Command::Hook);
    if !is_marking
        && !matches!(command, Command::Run(_) | Command::Record(_) | Command::Daemon(_) | Command::Mount { .. })
    {
        signals::catch(Program::Other, global.json)?;
    }
    match command {
        Command::Run(flags) => Ok(run::run(global, &flags)),
        Command::Record(flags) => Ok(record::record(global, flags)),
        Command::Mark { label, if_inside } => mark::mark(global, label.as_deref(), if_inside),
        Command::Hook => Ok(mark::hook(global)),
        Command::Init { program } => init::init(program),
        Command::Apply { plan, hold, keeping } => apply::apply(global, &plan, hold.as_deref(), &keeping),
        Command::Log { paths, limit } => log::log(global, &paths, limit),
        Command::Undo { since, revert } => revert::undo(&existing()?, since, &revert),
        Command::Redo(revert) => revert::redo(&existing()?, &revert),
        Command::Forget { all: true, .. } if forget::names_a_store(global)? => forget::forget_store(global),
        Command::Forget { entries, .. } => forget::forget(&existing()?, entries),
        Command::Pin { entries } => pin::pin(&existing()?, entries, true),
        Command::Unpin { entries } => pin::pin(&existing()?, entries, false),
        Command::Retention(limits) => retention::retention(&Root::open(global)?, &limits),
        Command::Diff { id, since, review } => diff::diff(for_reading()?, id, since, review),
        Command::Cat { path, state } => cat::cat(&for_reading()?, &path, &state),
        Command::Ls { path, state } => ls::ls(&for_reading()?, &path, &state),
        Command::Commit { id } => commit::commit(&existing()?, &id),
        Command::Rollback { id, dry_run: true, .. } => rollback::preview(&existing()?, &id),
        Command::Rollback { id, mtimes, .. } => rollback::rollback(&existing()?, &id, mtimes),
        Command::Status => status::status(&for_reading()?),
        Command::Stores => stores::stores(global.json),
        Command::Recover => recover::recover(global),
        Command::Abandon { xid } => abandon::abandon(&existing()?, xid),
        Command::Detach => detach::detach(&root::locate(global)?, global.json),
        Command::Dump => dump::dump(&root::with_store(global)?, global.json),
        Command::Daemon(flags) => daemon::serve(global, &flags),
        Command::Mount { dir, held, allow_other } => mount::mount(global, &dir, held.as_deref(), allow_other),
        Command::Rescued { action } => rescued::rescued(global, action),
        Command::Completions { shell } => completions::completions(shell),
        Command::Man => man::man(),
    }
}
