//! Keeps what a long-lived program changes in a root's history, while the program does what it would do bare.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! undo_fs::Store::open("project")?.close()?; // The root needs a store, which need not stay open.
//! let mut shell = std::process::Command::new("bash");
//! shell.current_dir("project");
//! let status = undo_recorder::Recording::new("project", "a shell")?.run(shell)?;
//! undo_recorder::exit_as(status)
//! # }
//! ```
//!
//! A seccomp filter stops the calls that change files. The recorder has `undo-journal` save what each may displace, and
//! then lets the kernel make it. So no call is refused, and each is judged by the caller's own rights and sandbox.
//!
//! ```text
//! the caller, which stands in for the command ── fork ──▶ the recorder ── fork, filter, exec ──▶ the command
//! ```
//!
//! The recorder has a process group of its own, so it goes on while the command is suspended, and outlives a kill of the job.

mod captions;
mod descriptors;
mod filter;
mod front;
mod intent;
mod marks;
mod recorder;
mod recording;
mod serve;
mod sys;

pub use front::exit_as;
pub use marks::{is_inside, mark_all, mark_inside};
pub use recording::{Error, Recording, VARIABLE};
pub use sys::exec;
