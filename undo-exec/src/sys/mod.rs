//! All of the crate's `unsafe`.
#![allow(unsafe_code)]

mod keeper;
mod keeper_handle;
mod spawn;

pub(crate) use keeper_handle::Keeper;
pub(crate) use spawn::{Forked, Spawned};
pub(crate) use undo_trap::sys::*;
