//! States that no held transaction has: with bytes that were not kept, and with parts of uneven lengths.

use std::ffi::OsStr;
use std::path::Path;

use undo_diff::{Comparison, Difference, Format, Result, Selection};
use undo_screen::Screen;
use undo_state::{FileType, Metadata, Page, Part, ReadError, State, Timestamp, Xattrs};

/// A tree with one file, `f`.
struct OneFile {
    data: &'static [u8],
    /// How many bytes were kept, from the start.
    kept: usize,
    part_len: usize,
    mtime: i64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum Refusal {
    #[error("not kept")]
    NotKept,
    #[error("no directory has changed, so none need be listed")]
    Listed,
}

impl ReadError for Refusal {
    fn errno(&self) -> Option<i32> {
        None
    }

    fn is_not_kept(&self) -> bool {
        *self == Refusal::NotKept
    }
}

impl State for OneFile {
    type Error = Refusal;

    fn metadata(&self, _: &Path) -> Result<Metadata, Refusal> {
        let (size, mtime, xattrs) = (self.data.len() as u64, Timestamp { sec: self.mtime, nsec: 0 }, Xattrs::new());
        Ok(Metadata {
            kind: FileType::File,
            mode: 0o644,
            uid: 0,
            gid: 0,
            size,
            ino: 1,
            nlink: 1,
            mtime,
            target: None,
            xattrs,
        })
    }

    fn names(&self, _: &Path, _: Option<&OsStr>, _: usize) -> Result<Page, Refusal> {
        Err(Refusal::Listed)
    }

    fn part(&self, _: &Path, offset: u64, _: usize, _: Option<&str>) -> Result<Part, Refusal> {
        let end = self.data.len().min(offset as usize + self.part_len);
        let (data, is_last) = (self.data[offset as usize..end].into(), end == self.data.len());
        if end > self.kept { Err(Refusal::NotKept) } else { Ok(Part { data, is_last, version: None }) }
    }
}

enum Form {
    List(Format),
    Stat,
    Patch { with_binaries: bool },
}

/// What is printed if `f` goes from `old`, of which `kept` bytes are kept, to `new`.
fn diff(old: &'static [u8], kept: usize, new: &'static [u8], form: Form) -> Result<String> {
    let before = OneFile { data: old, kept, part_len: 2, mtime: 1 };
    let after = OneFile { data: new, kept: new.len(), part_len: 3, mtime: 2 };
    let (comparison, all, mut out) = (Comparison::new(&before, &after), Selection::default(), Vec::new());
    let (differences, mut screen) = ([Difference::modified(&comparison, "f".as_ref())], Screen::plain(&mut out));
    match form {
        Form::List(format) => comparison.list(differences, &all, format, &mut screen)?,
        Form::Stat => _ = comparison.stat(differences, &all, Format::Text, &mut screen)?,
        Form::Patch { with_binaries } => comparison.patch(differences, &all, with_binaries, &mut screen)?,
    }
    drop(screen);
    Ok(String::from_utf8_lossy(&out).into())
}

#[test]
fn bytes_are_compared_across_parts_of_any_length() -> Result<()> {
    assert_eq!(diff(b"abcdefg", 7, b"abcdefg", Form::List(Format::Text))?, "touched  f\n");
    assert_eq!(diff(b"abcdefg", 7, b"abcdefh", Form::List(Format::Text))?, "modified f\n");
    Ok(())
}

#[test]
fn each_form_says_that_bytes_were_not_kept() -> Result<()> {
    let patch = "# f: these bytes were not kept\ndiff --git a/f b/f\nFiles a/f and b/f differ\n";
    assert_eq!(diff(b"abcdefg", 4, b"x", Form::Patch { with_binaries: false })?, patch);
    assert_eq!(diff(b"\0bcdefg", 4, b"x", Form::Patch { with_binaries: true })?, patch);
    assert!(diff(b"abcdefg", 4, b"x", Form::Stat)?.starts_with(" f | bytes not kept\n"));
    assert_eq!(diff(b"abcdefg", 4, b"abcdefg", Form::List(Format::Text))?, "modified f\n");
    let json = diff(b"abcdefg", 4, b"abcdefg", Form::List(Format::Json))?;
    assert!(json.contains(r#""differs":["content_not_kept","mtime"]"#));
    Ok(())
}
