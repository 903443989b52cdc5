//! The paths beneath a root that a transaction leaves alone, as patterns in the syntax of `.gitignore`.
//!
//! ```
//! let mut patterns = undo_ignore::Patterns::default();
//! patterns.add(b"*.log")?;
//! patterns.add(b"!keep.log")?;
//! assert!(patterns.exclude("var/app.log".as_ref(), false));
//! assert!(!patterns.exclude("keep.log".as_ref(), false));
//! # Ok::<(), String>(())
//! ```

#![forbid(unsafe_code)]

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gix_ignore::glob::Pattern;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::wildmatch::Mode;

/// The lines of a `.gitignore` in the root.
#[derive(Clone, Debug, Default)]
pub struct Patterns {
    parsed: Vec<Pattern>,
    lines: Vec<Vec<u8>>,
}

impl Patterns {
    /// Adds a line. A comment or an empty line adds nothing.
    ///
    /// To git, a pattern with `.` or `..` in its path matches nothing. Here that would undo what was meant to be left
    /// alone, so a leading `./` stands for the root, and any other is an error.
    pub fn add(&mut self, line: &[u8]) -> Result<(), String> {
        if line.is_empty() || line.starts_with(b"#") {
            return Ok(());
        }
        let (sign, pattern) = line.split_at(usize::from(line.starts_with(b"!")));
        let pattern = pattern.strip_prefix(b".").filter(|rest| rest.starts_with(b"/")).unwrap_or(pattern);
        if pattern == b"/" || pattern.split(|&byte| byte == b'/').any(|name| matches!(name, b"." | b"..")) {
            return Err(format!("the pattern {:?} can match nothing beneath the root", String::from_utf8_lossy(line)));
        }
        self.lines.push(line.into());
        self.parsed.extend(gix_ignore::parse(&[sign, pattern].concat(), false).map(|(pattern, ..)| pattern));
        Ok(())
    }

    /// Patterns from their [lines](Patterns::lines).
    pub fn from_lines(lines: &[Vec<u8>]) -> Result<Patterns, String> {
        let mut patterns = Patterns::default();
        lines.iter().try_for_each(|line| patterns.add(line)).map(|()| patterns)
    }

    /// The lines that were added, in order.
    pub fn lines(&self) -> &[Vec<u8>] {
        &self.lines
    }

    /// Whether there is no pattern.
    pub fn is_empty(&self) -> bool {
        self.parsed.is_empty()
    }

    /// Whether `path`, from the root, is excluded. The last pattern that matches it decides, and its ancestors do not count.
    pub fn exclude(&self, path: &Path, is_dir: bool) -> bool {
        let path = path.as_os_str().as_bytes();
        let name_at = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
        let matches = |pattern: &&Pattern| {
            let mode = Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(path.into(), name_at, Some(is_dir), Case::Sensitive, mode)
        };
        self.parsed.iter().rfind(matches).is_some_and(|pattern| !pattern.is_negative())
    }
}
