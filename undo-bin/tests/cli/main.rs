//! The built program, as its users run it.
#![allow(clippy::unwrap_used, reason = "tests")]

mod apply;
mod bank;
mod commands;
mod daemon;
mod git_apply;
mod history;
mod mount;
mod nginx;
mod patch;
mod reading;
mod rescued;
mod review;
mod support;
