//! `undo-bin run` and `undo-bin record`, as a user meets them.
#![allow(clippy::unwrap_used, reason = "a test's helper fails its test")]

mod deep;
mod edge;
mod exclusions;
mod kernels;
mod links;
mod mtimes;
mod outcomes;
mod placement;
mod recipes;
mod recording;
mod roots;
mod secrets;
mod signals;
mod site;
mod store;
mod stores;
mod terminal;
#[path = "../../../undo-exec/tests/common/tree.rs"]
#[allow(dead_code, reason = "it is shared")]
mod tree;
mod waiting;
mod watched;
