//! `undo-bin run`, as a user meets it.
#![allow(clippy::unwrap_used, reason = "a test's helper fails its test")]

mod deep;
mod outcomes;
mod placement;
mod signals;
mod site;
mod store;
#[path = "../../../undo-exec/tests/common/tree.rs"]
#[allow(dead_code, reason = "it is shared")]
mod tree;
