//! What files put in the log: their keys, and each key's before-image. docs/format.md gives the bytes.

pub(crate) mod attributes;
pub(crate) mod describe;
pub(crate) mod image;
pub(crate) mod key;
