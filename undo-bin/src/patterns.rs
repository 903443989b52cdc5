//! Reading an `--exclude` that is a path, as completion and `$PWD` give it. As a pattern it would match nothing.

use std::path::Path;

/// `given` as a pattern from `root`, which is free of symlinks.
pub(crate) fn from_root(root: &Path, given: &str) -> String {
    let (sign, pattern) = given.split_at(usize::from(given.starts_with('!')));
    let is_path = match pattern.strip_prefix('/') {
        // A pattern can start with a slash too.
        Some(rest) => rest.split_once('/').is_some_and(|(top, _)| root.join(top).symlink_metadata().is_err()),
        None => pattern.starts_with("./") || pattern.starts_with("../"),
    };
    let rebased = |(slash, _)| {
        let (dir, rest) = pattern.split_at(slash);
        let is_plain = !rest.split('/').any(|name| matches!(name, "." | "..")) && rest != "/";
        let dir = Path::new(dir).canonicalize().ok().filter(|_| is_plain)?;
        let names = dir.strip_prefix(root).ok()?.iter().map(|name| Some(format!("/{}", escaped(name.to_str()?))));
        Some(format!("{sign}{}{rest}", names.collect::<Option<String>>()?))
    };
    is_path.then(|| pattern.match_indices('/').find_map(rebased)).flatten().unwrap_or_else(|| given.into())
}

fn escaped(name: &str) -> String {
    name.chars().flat_map(|c| r"\*?[]".contains(c).then_some('\\').into_iter().chain([c])).collect()
}
