//! Programs built on the undo crates.

pub mod ordered;
pub mod records;

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
struct Embedding;

#[cfg(doctest)]
#[doc = include_str!("../../docs/resource-manager.md")]
struct ResourceManager;

#[cfg(doctest)]
#[doc = include_str!("../../docs/history.md")]
struct History;
