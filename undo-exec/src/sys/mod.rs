//! All of the crate's `unsafe`.
#![allow(unsafe_code)]

mod keeper;
mod spawn;

pub(crate) use spawn::{Keeper, Spawned, further_outputs, open_files, spawn};
pub(crate) use undo_trap::sys::*;
