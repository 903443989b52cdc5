//! The extension in a real cluster. Install it first: `cargo xtask pg-install --debug`.
#![allow(clippy::unwrap_used, reason = "tests")]

mod functions;
mod history;
mod rights;
mod site;
mod transactions;
mod waits;
