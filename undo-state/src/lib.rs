//! What a read of a directory tree gives.

mod metadata;

pub use metadata::{Change, ChangeKind, FileType, Metadata, Page, Part, Timestamp, Xattrs};
