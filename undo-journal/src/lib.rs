//! History for changes that are only watched, and never rolled back.
//!
//! A *recording* is cut into *stretches*. Before each change, its [`Recorder`] saves what the change may displace, and
//! writes that down in the stretch's journal. It takes no lock of the store's, and waits for no flush. An ended stretch
//! lies in the [`Spool`] until whoever has the store open makes an entry of it.
//!
//! | step | when | in |
//! |---|---|---|
//! | Note what a name holds, link what may be removed, copy what may be overwritten | Before the change | `recorder/save.rs` |
//! | *Seal* the state that the change has left | Within a second, or at the cut | `recorder/seal.rs` |
//! | Make the manifest from the journal alone | When the store is next used | `entry.rs` |
//!
//! What has changed between a seal and the recording's next change is another program's work. It ends the stretch, and
//! so lies between two entries and in neither.
//!
//! ```
//! use undo_journal::{Change, Cut, Recorder, Spool, Target};
//!
//! # let root = tempfile::tempdir()?;
//! # std::fs::create_dir(root.path().join(".undo"))?;
//! # std::fs::write(root.path().join("notes"), "old")?;
//! let mut recorder = Recorder::start(Spool::make(root.path())?, Vec::new())?;
//! let notes = Target { path: "notes".into(), dir: None };
//! recorder.before(&Change::Remove(notes), 0).map_err(std::io::Error::other)?;
//! std::fs::remove_file(root.path().join("notes"))?;
//! recorder.cut(Cut { epilogue: Vec::new(), next_tag: None, is_open: &|_| false })?;
//! assert_eq!(recorder.spool().ended()?.len(), 1);
//! # Ok::<(), std::io::Error>(())
//! ```
#![forbid(unsafe_code)]

pub mod control;
mod entry;
mod finder;
mod image;
mod journal;
mod recorder;
mod spool;
mod stretch;

pub use entry::Intake;
pub use recorder::{Arrival, Change, Cut, Ended, Recorder, Target, Unsaved};
pub use spool::Spool;
