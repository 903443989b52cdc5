//! The exit statuses. docs/commands.md lists them.

pub(crate) const DONE: u8 = 0;
/// The command failed, and changed nothing.
pub(crate) const FAILED: u8 = 1;
pub(crate) const USAGE: u8 = 2;
/// Undo is still pending, or something was rescued.
pub(crate) const NEEDS_ATTENTION: u8 = 3;
/// Only recovery can tell whether a commit took effect.
pub(crate) const OUTCOME_UNKNOWN: u8 = 4;

// `run` passes on the status of its command, so it reports its own failures with high numbers, as `env` does.

/// `run` itself failed, or its undo needs attention.
pub(crate) const RUN_FAILED: u8 = 125;
pub(crate) const CANNOT_EXECUTE: u8 = 126;
pub(crate) const NOT_FOUND: u8 = 127;
