//! The store on a real filesystem.
#![allow(clippy::unwrap_used, reason = "tests")]

mod bounds;
mod closing;
mod concurrency;
mod damage;
mod descriptors;
mod diff;
mod erasure;
mod formats;
mod library;
mod listing;
mod model;
mod mtimes;
mod operations;
mod others_work;
mod outsiders;
mod seals;
mod shapes;
mod support;
mod twin;
mod versions;
