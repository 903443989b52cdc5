//! Plain system calls on a mount. The model test, in `undo-fs`, goes through the mount too.
#![allow(clippy::unwrap_used, reason = "tests")]

mod commits;
mod objects;
mod outsiders;
mod support;
