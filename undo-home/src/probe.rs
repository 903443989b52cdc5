//! Trying each call that undo depends on, before a store is made. A change can need fewer of them than its undo,
//! so a filesystem that lacks one would otherwise take changes that it cannot take back.

use std::io;

use rustix::io::Errno;
use undo_disk::{Node, Obj, RenameFlag};
use undo_state::Timestamp;

use crate::error::unless;
use crate::{Error, Result};

pub(super) const SCRATCH: &[u8] = b"probe";
/// What filesystems, kernels and seccomp filters say of a call that they do not offer.
const NOT_OFFERED: [Errno; 6] = [Errno::OPNOTSUPP, Errno::INVAL, Errno::NOSYS, Errno::PERM, Errno::ISDIR, Errno::MLINK];

/// Fails with the names of what is missing. It works in `home`, whose log must be locked, and leaves nothing.
pub(crate) fn probe(home: &Obj) -> Result<()> {
    remove_scratch(home)?;
    let mut missing = Missing::default();
    let tried = try_calls(&*home.own_dir(SCRATCH)?.node, &mut missing);
    let removed = remove_scratch(home);
    if missing.0.is_empty() {
        return tried.map_err(Error::from).and(removed);
    }
    let missing = missing.0.join(", ");
    Err(Error::Refused(format!("changes here could not be undone, as the filesystem or kernel lacks {missing}")))
}

fn remove_scratch(home: &Obj) -> Result<()> {
    let Some(scratch) = home.lookup(SCRATCH)? else { return Ok(()) };
    scratch.names()?.iter().try_for_each(|name| unless(Errno::NOENT, scratch.node.unlink(name)).map(drop))?;
    Ok(home.node.remove_dir(SCRATCH)?)
}

#[derive(Default)]
struct Missing(Vec<&'static str>);

impl Missing {
    /// Notes `feature` if `outcome` says that it is not offered. Any other error is the caller's.
    fn unless<T>(&mut self, feature: &'static str, outcome: io::Result<T>) -> io::Result<Option<T>> {
        match outcome {
            Err(error) if Errno::from_io_error(&error).is_some_and(|errno| NOT_OFFERED.contains(&errno)) => {
                self.0.push(feature);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

fn try_calls(dir: &dyn Node, missing: &mut Missing) -> io::Result<()> {
    let file = missing.unless("O_TMPFILE", dir.make_file(0o600))?;
    if let Some(file) = &file {
        missing.unless("hard links", dir.link(b"file", &**file))?;
        file.set_len(8192)?;
        missing.unless("hole punching", file.punch_hole(0..4096))?;
    }
    if missing.unless("symbolic links", dir.make_symlink(b"a", b"x"))?.is_none() {
        return Ok(());
    }
    let (link, stat) = dir.lookup(b"a")?;
    // `pin_identity` refuses an overlay whose inode numbers cannot be trusted.
    link.pin_identity()?;
    if stat.born == Timestamp::default() {
        missing.0.push("birth times");
    }
    missing.unless("utimensat with AT_EMPTY_PATH (Linux 5.8)", link.set_mtime(stat.mtime))?;
    match dir.lookup(b"A") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        found => found.map(|_| missing.0.push("names that differ by case"))?,
    }
    dir.make_symlink(b"b", b"y")?;
    missing.unless("RENAME_EXCHANGE", dir.rename(b"a", dir, b"b", RenameFlag::Exchange))?;
    missing.unless("RENAME_NOREPLACE", dir.rename(b"a", dir, b"c", RenameFlag::NoReplace))?;
    Ok(())
}
