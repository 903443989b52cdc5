//! A held transaction's changes as a unified diff.

use std::collections::HashSet;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use similar::TextDiff;
use undo_rpc::reply::{Change, ChangeKind, FileType, Stat};
use undo_rpc::{Bytes, Client};

use crate::output::{shown, without_controls};

/// One side of a change: a path, in the committed tree or in the held one.
struct Side<'a> {
    path: PathBuf,
    held: Option<&'a str>,
    stat: Stat,
}

struct Printer<'a> {
    client: &'a mut Client,
    out: BufWriter<io::StdoutLock<'static>>,
    /// Old paths that are renamed, or already shown as deleted.
    accounted_for: HashSet<PathBuf>,
    /// Committed directories that are reached without a symlink.
    old_dirs: HashSet<PathBuf>,
}

pub(crate) fn print(client: &mut Client, id: &str, changes: Vec<Change>) -> Result<()> {
    let accounted_for = changes.iter().filter_map(|change| Some(change.from.clone()?.into())).collect();
    let (out, old_dirs) = (BufWriter::new(io::stdout().lock()), [PathBuf::new()].into());
    let mut printer = Printer { client, out, accounted_for, old_dirs };
    // A change beneath a renamed directory has its old version under the old name.
    let renames: std::collections::HashMap<PathBuf, PathBuf> =
        changes.iter().filter_map(|change| Some((change.path.clone().into(), change.from.clone()?.into()))).collect();
    let lengths: HashSet<usize> = renames.keys().map(|path| path.as_os_str().len()).collect();
    let old_path = |path: &Path| {
        let renamed = path
            .ancestors()
            // Hashing each ancestor of a deep path would take the square of its length.
            .filter(|dir| lengths.contains(&dir.as_os_str().len()))
            .find_map(|dir| Some(renames.get(dir)?.iter().chain(path.strip_prefix(dir).ok()?).collect()));
        renamed.unwrap_or_else(|| path.to_path_buf())
    };
    for Change { path, change, .. } in changes {
        let path = PathBuf::from(path);
        if change == ChangeKind::Renamed {
            let replaced = printer.side(path.clone(), None)?;
            printer.pair(replaced, None)?;
        }
        let old = match change {
            ChangeKind::Added => None,
            ChangeKind::Modified if printer.accounted_for.contains(&old_path(&path)) => None,
            ChangeKind::Removed => printer.side(path.clone(), None)?,
            ChangeKind::Modified | ChangeKind::Renamed => printer.side(old_path(&path), None)?,
        };
        let new = if change == ChangeKind::Removed { None } else { printer.side(path, Some(id))? };
        printer.pair(old, new)?;
    }
    Ok(printer.out.flush()?)
}

fn label(prefix: &str, side: &Side) -> String {
    shown(Path::new(prefix).join(&side.path).as_os_str().as_encoded_bytes())
}

fn is_dir(side: &Side) -> bool {
    side.stat.kind == FileType::Dir
}

fn git_mode(side: &Side) -> u32 {
    match side.stat.kind {
        FileType::Symlink => 0o120_000,
        FileType::Dir => 0o040_000 | side.stat.mode.0,
        FileType::File | FileType::Other => 0o100_000 | side.stat.mode.0,
    }
}

impl Printer<'_> {
    fn side<'a>(&mut self, path: PathBuf, held: Option<&'a str>) -> Result<Option<Side<'a>>> {
        // What a committed symlink leads to was never at this path.
        let unchecked = path.ancestors().skip(1).take_while(|dir| held.is_none() && !self.old_dirs.contains(*dir));
        for dir in unchecked.collect::<Vec<_>>().into_iter().rev() {
            match self.look_up(dir.into(), None)? {
                Some(dir) if dir.stat.kind == FileType::Dir => _ = self.old_dirs.insert(dir.path),
                _ => return Ok(None),
            }
        }
        self.look_up(path, held)
    }

    fn look_up<'a>(&mut self, path: PathBuf, held: Option<&'a str>) -> Result<Option<Side<'a>>> {
        let is_absent = |errno| {
            matches!(io::Error::from_raw_os_error(errno).kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
        };
        match self.client.stat(&path, held) {
            Err(error) if error.errno.is_some_and(is_absent) => Ok(None),
            stat => Ok(Some(Side { stat: stat?, path, held })),
        }
    }

    /// `None` if it is not text, or is too large to read at once.
    fn text(&mut self, side: &Option<Side>) -> Result<Option<String>> {
        let bytes = match side {
            Some(Side { path, held, stat }) if stat.kind == FileType::File => {
                Some(self.client.read(path, 0, *held)?).filter(|read| read.eof).map(|read| read.data.0)
            }
            side => Some(side.as_ref().and_then(|side| side.stat.target.clone()).unwrap_or_default().0),
        };
        Ok(bytes.filter(|bytes| !bytes.contains(&0)).and_then(|bytes| String::from_utf8(bytes).ok()))
    }

    fn have_same_bytes(&mut self, a: &Side, b: &Side) -> Result<bool> {
        if a.stat.size != b.stat.size {
            return Ok(false);
        }
        let mut offset = 0;
        loop {
            let part = self.client.read(&a.path, offset, a.held)?;
            if part != self.client.read(&b.path, offset, b.held)? {
                return Ok(false);
            } else if part.eof {
                return Ok(true);
            }
            offset += part.data.0.len() as u64;
        }
    }

    /// For what a unified diff cannot say. `patch` and `git apply` skip such a line.
    fn remark(&mut self, side: &Side, what: impl std::fmt::Display) -> Result<()> {
        Ok(writeln!(self.out, "# {}: {what}", label("", side))?)
    }

    fn old_names(&mut self, dir: &Path) -> Result<Vec<Bytes>> {
        let mut names: Vec<Bytes> = Vec::new();
        loop {
            let page = self.client.list(dir, names.last().cloned(), None)?;
            names.extend(page.names);
            if !page.more {
                return Ok(names);
            }
        }
    }

    /// Shows `top` as deleted, after all that it held.
    fn removed(&mut self, top: Side) -> Result<()> {
        // The directories on the way to the next entry, each with the names that it has left.
        let (mut next, mut dirs) = (Some(top), Vec::new());
        loop {
            match next.take().filter(|gone| self.accounted_for.insert(gone.path.clone())) {
                Some(dir) if is_dir(&dir) => dirs.push((self.old_names(&dir.path)?.into_iter(), dir)),
                gone => self.compare(gone, None)?,
            }
            let Some((mut names, dir)) = dirs.pop() else { return Ok(()) };
            if let Some(name) = names.next() {
                next = self.look_up(dir.path.join(PathBuf::from(name)), None)?;
                dirs.push((names, dir));
            } else {
                self.remark(&dir, "directory removed")?;
            }
        }
    }

    fn pair(&mut self, old: Option<Side>, new: Option<Side>) -> Result<()> {
        let is_same = |a: &Side, b: &Side| a.stat.kind == b.stat.kind && (!is_dir(a) || a.stat.ino == b.stat.ino);
        match old {
            Some(gone) if !new.as_ref().is_some_and(|new| is_same(&gone, new)) => {
                self.removed(gone).and_then(|()| self.compare(None, new))
            }
            old => self.compare(old, new),
        }
    }

    /// Shows two versions of one object, or one that is new, or a deleted one that is no directory.
    fn compare(&mut self, old: Option<Side>, new: Option<Side>) -> Result<()> {
        let (first, last) = match (&old, &new) {
            (None, Some(dir)) if is_dir(dir) => {
                return self.remark(dir, format_args!("new directory, mode {:04o}", dir.stat.mode.0));
            }
            (Some(a), Some(b)) => (a, b),
            (Some(only), None) | (None, Some(only)) => (only, only),
            (None, None) => return Ok(()),
        };
        let (a, b) = (label("a", first), label("b", last));
        let mut header = match (&old, &new) {
            (None, _) => format!("new file mode {:06o}\n", git_mode(last)),
            (_, None) => format!("deleted file mode {:06o}\n", git_mode(first)),
            _ if git_mode(first) != git_mode(last) => {
                format!("old mode {:06o}\nnew mode {:06o}\n", git_mode(first), git_mode(last))
            }
            _ => String::new(),
        };
        if first.path != last.path {
            header += &format!("rename from {}\nrename to {}\n", label("", first), label("", last));
        }
        let name =
            |side: &Option<Side>, label: &str| if side.is_some() { label.to_owned() } else { "/dev/null".into() };
        let body = match (self.text(&old)?, self.text(&new)?) {
            (Some(before), Some(after)) => {
                // Only a line feed ends a line, and a tab ends a name that holds a space.
                let [before, after] = [&before, &after].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
                let [a, b] =
                    [name(&old, &a), name(&new, &b)].map(|name| if name.contains(' ') { name + "\t" } else { name });
                let mut config = TextDiff::configure();
                config.timeout(std::time::Duration::from_secs(5)).newline_terminated(true);
                config.diff_slices(&before, &after).unified_diff().header(&a, &b).to_string()
            }
            _ if old.is_some()
                && new.is_some()
                && (last.stat.kind != FileType::File || self.have_same_bytes(first, last)?) =>
            {
                String::new()
            }
            _ => format!("Binary files {} and {} differ\n", name(&old, &a), name(&new, &b)),
        };
        let body = if io::stdout().is_terminal() { without_controls(&body, &['\n', '\t']) } else { body };
        let [old_owner, new_owner] = [first, last].map(|side| format!("{}:{}", side.stat.uid, side.stat.gid));
        if old_owner != new_owner {
            self.remark(last, format_args!("owner {old_owner} -> {new_owner}"))?;
        }
        if first.stat.xattrs != last.stat.xattrs {
            self.remark(last, "extended attributes changed")?;
        }
        if !header.is_empty() || !body.is_empty() {
            write!(self.out, "diff --git {a} {b}\n{header}{body}")?;
        } else if first.stat.mtime != last.stat.mtime && !is_dir(last) {
            self.remark(last, "mtime changed")?;
        }
        Ok(())
    }
}
