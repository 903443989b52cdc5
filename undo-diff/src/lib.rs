//! Shows how two states of a directory tree differ: as a list, as counts of lines, or as a patch that `git apply` takes.
//!
//! It reads both through [`undo_state::State`], and does not know where they come from. The changes come as a stream,
//! sorted by path, and none is kept in memory.
//!
//! ```
//! use undo_diff::{Comparison, Difference, Selection};
//! use undo_screen::Screen;
//!
//! # let root = tempfile::tempdir()?;
//! # std::fs::write(root.path().join("motd"), "hello\n")?;
//! # let store = undo_fs::Store::open(&root)?;
//! # let mut txn = store.begin();
//! # txn.put("motd", "goodbye\n")?;
//! # let (before, after) = (store.reader(), txn.reader());
//! // `before` and `after` are any two states. In these, `motd` differs.
//! let comparison = Comparison::new(&before, &after);
//! let differences = [Ok(Difference::modified(&comparison, "motd".as_ref())?)];
//!
//! let mut patch = Vec::new();
//! comparison.patch(differences, &Selection::default(), false, &mut Screen::plain(&mut patch))?;
//! assert!(patch.ends_with(b"@@ -1 +1 @@\n-hello\n+goodbye\n"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod compare;
mod comparison;
mod error;
mod follow;
mod lines;
mod list;
mod pair;
mod patch;
mod selection;
mod stat;
mod version;

pub use comparison::{Comparison, Difference, Format};
pub use error::{Error, Result};
pub use follow::{beneath, follow};
pub use list::{names, verb};
pub use selection::Selection;
pub use version::Version;
