//! States that no held transaction has: with bytes that were not kept, and with parts of uneven lengths.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail};
use clap::Parser;
use serde_json::{from_value, json};
use undo_rpc::reply::{Change, Stat};
use undo_rpc::{Bytes, Detail};

use super::state::{Comparison, Part, State};
use super::{Changes, Source};
use crate::args::{Cli, Command};
use crate::screen::Screen;

/// A tree with one file, `f`.
struct OneFile {
    data: &'static [u8],
    /// How many bytes were kept, from the start.
    kept: usize,
    part_len: usize,
    mtime: i64,
}

impl State for OneFile {
    fn stat(&self, _: &Path) -> Result<Option<Stat>> {
        Ok(from_value(json!({
            "type": "file", "mode": "0644", "uid": 0, "gid": 0, "size": self.data.len(), "ino": "1", "nlink": 1,
            "mtime": { "sec": self.mtime }, "xattrs": [],
        }))?)
    }

    fn list(&self, dir: &Path) -> Result<Vec<OsString>> {
        bail!("{dir:?} has not changed, so it need not be listed")
    }

    fn read(&self, _: &Path, offset: u64) -> Result<Part> {
        let end = self.data.len().min(offset as usize + self.part_len);
        let (data, is_last) = (self.data[offset as usize..end].into(), end == self.data.len());
        Ok(if end > self.kept { Part::NotKept } else { Part::Bytes { data, is_last, file: None } })
    }
}

impl Source for Change {
    fn changes(&mut self, _: Detail, _: Vec<Bytes>) -> Changes<'_> {
        Box::new(std::iter::once(Ok(self.clone())))
    }
}

/// What `diff` prints with `flags` if `f` goes from `old`, of which `kept` bytes are kept, to `new`.
fn diff(old: &'static [u8], kept: usize, new: &'static [u8], flags: &[&str]) -> Result<String> {
    let before = OneFile { data: old, kept, part_len: 2, mtime: 1 };
    let after = OneFile { data: new, kept: new.len(), part_len: 3, mtime: 2 };
    let Cli { global, command } = Cli::try_parse_from(["undo-bin", "diff", "id"].iter().chain(flags))?;
    let Command::Diff { review, .. } = command else { bail!("it is not a diff") };
    let out = tempfile::NamedTempFile::new()?;
    let version = |state: &OneFile| anyhow::Ok(json!({ "path": "f", "stat": state.stat(Path::new("f"))? }));
    let change = json!({ "path": "f", "change": "modified", "before": version(&before)?, "after": version(&after)? });
    let (comparison, mut change) =
        (Comparison { before: Box::new(before), after: Box::new(after) }, from_value::<Change>(change)?);
    super::show(
        &comparison,
        &mut change,
        Path::new("/root"),
        &review,
        global.json,
        &mut Screen::to_file(out.reopen()?),
    )?;
    Ok(std::fs::read_to_string(&out)?)
}

#[test]
fn bytes_are_compared_across_parts_of_any_length() -> Result<()> {
    assert_eq!(diff(b"abcdefg", 7, b"abcdefg", &[])?, "touched  f\n");
    assert_eq!(diff(b"abcdefg", 7, b"abcdefh", &[])?, "modified f\n");
    Ok(())
}

#[test]
fn each_form_says_that_bytes_were_not_kept() -> Result<()> {
    let patch = "# f: these bytes were not kept\ndiff --git a/f b/f\nFiles a/f and b/f differ\n";
    assert_eq!(diff(b"abcdefg", 4, b"x", &["--patch"])?, patch);
    assert_eq!(diff(b"\0bcdefg", 4, b"x", &["--patch", "--binary"])?, patch);
    assert!(diff(b"abcdefg", 4, b"x", &["--stat"])?.starts_with(" f | bytes not kept\n"));
    assert_eq!(diff(b"abcdefg", 4, b"abcdefg", &[])?, "modified f\n");
    assert!(diff(b"abcdefg", 4, b"abcdefg", &["--json"])?.contains(r#""differs":["content_not_kept","mtime"]"#));
    Ok(())
}
