//! All of the crate's `unsafe`.
#![allow(unsafe_code)]

mod keeper;
mod spawn;

pub(crate) use spawn::{Forked, Keeper, Spawned};
pub(crate) use undo_trap::sys::*;
