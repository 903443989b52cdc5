//! The built program, as its users run it.
#![allow(clippy::unwrap_used, reason = "tests")]

mod apply;
mod bank;
mod change_set;
mod commands;
mod context;
mod daemon;
mod embedded;
mod expiry;
mod git_apply;
mod history;
mod journals;
mod mount;
mod nginx;
mod patch;
mod reading;
mod repositories;
mod rescued;
mod review;
mod support;
