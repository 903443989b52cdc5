//! The built program, as its users run it.
#![allow(clippy::unwrap_used, reason = "tests")]

mod apply;
mod bank;
mod commands;
mod daemon;
mod patch;
mod support;
