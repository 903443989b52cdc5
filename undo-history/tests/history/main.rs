//! History through the library, on a real filesystem.
#![allow(clippy::unwrap_used, reason = "a test's helper fails its test")]

mod change_set;
mod conflicts;
mod damage;
mod large_files;
mod links;
mod model;
mod releases;
mod retention;
mod shapes;
mod support;
mod written;
