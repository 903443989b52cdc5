//! Users' names and bytes as text that cannot pass for the program's own, or steer a terminal.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::Utf8Chunk;

/// `bytes` as text, if they are printable UTF-8 without a double quote or a backslash.
pub fn as_plain_text(bytes: &[u8]) -> Option<&str> {
    // `str::escape_debug`, unlike that of `char`, leaves the combining marks of many writing systems alone.
    let is_plain = |text: &&str| text.split('\'').all(|part| part.escape_debug().eq(part.chars()));
    str::from_utf8(bytes).ok().filter(is_plain)
}

/// A path as it is, or quoted if it holds anything unusual.
pub fn shown(path: &[u8]) -> String {
    as_plain_text(path).map_or_else(|| format!("{:?}", std::ffi::OsStr::from_bytes(path)), Into::into)
}

/// As [`shown`], for a path from the root. The root itself is shown as ".".
pub fn shown_path(path: &Path) -> String {
    if path == "" { ".".into() } else { shown(path.as_os_str().as_bytes()) }
}

/// A file's bytes for a terminal. What is not UTF-8 is escaped, as are control characters but for newline and tab.
pub fn terminal_safe(bytes: &[u8]) -> String {
    let escape =
        |chunk: Utf8Chunk| without_controls(chunk.valid(), &['\n', '\t']) + &chunk.invalid().escape_ascii().to_string();
    bytes.utf8_chunks().map(escape).collect()
}

/// `text` with each control character escaped, except those in `kept`.
pub fn without_controls(text: &str, kept: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && !kept.contains(&c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// Such as "1 record" or "2 records".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
