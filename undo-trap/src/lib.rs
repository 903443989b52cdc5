//! Stopping a process's calls that change files, and finding out what they refer to.
//!
//! A seccomp filter ([`bpf`], [`table`]) hands each such call to a listener ([`sys`]). Its arguments are read from the
//! caller ([`caller`], [`call`]), and its paths are resolved as the caller would ([`resolve`]). [`root`] then says
//! whether the object lies beneath a root.
//!
//! ```
//! use undo_trap::table::Syscall;
//!
//! assert_eq!(Syscall::from_number(libc::SYS_unlinkat as u32), Some(Syscall::Unlinkat));
//! assert_eq!(Syscall::from_number(libc::SYS_read as u32), None);
//! ```
//!
//! It is what `undo-exec` and `undo-recorder` share, and its names change with their needs. Use one of those.
#![allow(missing_docs, reason = "most items are named after the kernel's")]

pub mod access;
pub mod ancestry;
pub mod bpf;
pub mod builds;
pub mod call;
pub mod caller;
pub mod credentials;
pub mod exclusions;
pub mod in_flight;
mod ioctls;
pub mod mounts;
pub mod moves;
pub mod processes;
pub mod resolve;
pub mod root;
pub mod stamp;
pub mod stat;
pub mod sys;
pub mod table;
pub mod zones;
