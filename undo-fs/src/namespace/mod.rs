//! Objects and their names: following a path, finding an object by identity, and the stash.
//!
//! The log names an object by its identity and never by a path, since paths change. This is the layer that turns
//! either into an open handle.

mod locate;
pub(crate) mod locations;
pub(crate) mod logged;
pub(crate) mod object;
mod permissions;
pub(crate) mod stash;
pub(crate) mod tree;
pub(crate) mod walk;
