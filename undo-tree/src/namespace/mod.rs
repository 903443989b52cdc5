//! Objects and their names: following a path, finding an object by identity, and the stash.
//!
//! The log names an object by its identity and never by a path, since paths change. This is the layer that turns
//! either into an open handle.

pub mod built;
pub mod dirty;
pub mod files;
pub mod history;
mod locate;
pub mod locations;
pub mod logged;
mod permissions;
pub mod stash;
pub mod tree;
pub mod walk;
