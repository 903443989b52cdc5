//! Paths as git writes them, and the paths that it refuses.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use undo_state::FileType;

use crate::version::Version;
use undo_screen::as_plain_text;

/// `prefix` and `path` as they are, or as a C string if the path holds anything but printable UTF-8.
pub(super) fn quoted(prefix: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    if let Some(plain) = as_plain_text(bytes) {
        return format!("{prefix}{plain}");
    }
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' | b'\t' | b'\n' | b'\r' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", bytes.iter().map(escape).collect::<String>())
}

/// Whether `git apply` would reject a whole patch for naming this path. It protects `.git`, under every spelling that
/// means the same on Windows, and does not let `.gitmodules` be a symlink.
pub(super) fn git_refuses(version: &Version) -> bool {
    version.path.as_os_str().as_bytes().split(|byte| b"/\\".contains(byte)).any(|name| {
        let mut name = name.split(|&byte| byte == b':').next().unwrap_or(name);
        while let [rest @ .., b' ' | b'.'] = name {
            name = rest;
        }
        let is = |reserved: &str| name.eq_ignore_ascii_case(reserved.as_bytes());
        is(".git") || is("git~1") || (version.stat.kind == FileType::Symlink && is(".gitmodules"))
    })
}
