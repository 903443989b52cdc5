//! The lines of a `.gitignore` in the root.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gix_ignore::glob::Pattern;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::wildmatch::Mode;

#[derive(Debug, Default)]
pub(crate) struct Patterns(Vec<Pattern>);

impl Patterns {
    /// To git, a pattern with `.` or `..` in its path matches nothing. Here that would undo what was meant to be left
    /// alone, so a leading `./` stands for the root, and any other is an error.
    pub(crate) fn add(&mut self, line: &[u8]) -> Result<(), String> {
        if line.starts_with(b"#") {
            return Ok(());
        }
        let (sign, pattern) = line.split_at(usize::from(line.starts_with(b"!")));
        let pattern = pattern.strip_prefix(b".").filter(|rest| rest.starts_with(b"/")).unwrap_or(pattern);
        if pattern == b"/" || pattern.split(|&byte| byte == b'/').any(|name| matches!(name, b"." | b"..")) {
            return Err(format!("the pattern {:?} can match nothing beneath the root", String::from_utf8_lossy(line)));
        }
        self.0.extend(gix_ignore::parse(&[sign, pattern].concat(), false).map(|(pattern, ..)| pattern));
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The last pattern that matches `path` itself decides.
    pub(crate) fn exclude(&self, path: &Path, is_dir: bool) -> bool {
        let path = path.as_os_str().as_bytes();
        let name_at = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
        let matches = |pattern: &&Pattern| {
            let mode = Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(path.into(), name_at, Some(is_dir), Case::Sensitive, mode)
        };
        self.0.iter().rfind(matches).is_some_and(|pattern| !pattern.is_negative())
    }
}
