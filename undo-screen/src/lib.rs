//! Text for a terminal. A file's name or bytes are escaped, so that they cannot steer it, and long text gets colour and
//! a pager.
//!
//! ```
//! use undo_screen::{ADDED, Screen, shown};
//!
//! assert_eq!(shown(b"notes.txt"), "notes.txt");
//! assert_eq!(shown(b"clear\x1b[2J"), r#""clear\u{1b}[2J""#);
//!
//! let mut screen = Screen::stdout(None);
//! screen.line(ADDED, shown(b"notes.txt"))?;
//! screen.flush()?;
//! # Ok::<(), std::io::Error>(())
//! ```
#![forbid(unsafe_code)]

mod pager;
mod screen;
mod spool;
mod text;

pub use anstyle::Style;
pub use pager::Pager;
pub use screen::{ADDED, HEADING, MODIFIED, PLAIN, POSITION, REMARK, REMOVED, Screen};
pub use spool::Spool;
pub use text::{as_plain_text, count, shown, shown_path, terminal_safe, without_controls};
