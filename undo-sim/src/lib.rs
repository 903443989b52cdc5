//! A deterministic simulator of crashes and disk faults, under the real log, index, engine, recovery and `undo-fs`.
//!
//! A seed decides a workload, where it crashes, what each crash keeps, and which calls fail. After each recovery the
//! tree is compared with a model that shares no code with the engine.
//!
//! ```
//! let report = undo_sim::run_seed(1)?;
//! assert!(report.recoveries > 0);
//! # Ok::<(), undo_sim::Failure>(())
//! ```
//!
//! [`Machine`] is the simulated disk by itself, for tests that follow a script.
#![forbid(unsafe_code)]

mod actions;
mod check;
mod covered;
mod disk;
mod kept;
mod life;
mod meddled;
mod model;
mod object;
mod outsider;
mod seed;
mod shapes;
mod watched;
mod workload;

pub use check::{check_disk, check_reads};
pub use disk::{Counts, Crash, Fault, Image, Machine};
pub use object::Snapshot;
pub use seed::{FIRST_BRIEF_SEED, Failure, Report, has_outsider, is_large, run_seed};
