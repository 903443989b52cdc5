//! Announcing a name along with its removal, for a command that replaces files by removing and making them, as git does.
//!
//! That spares the store one request for each file. The guess is made once the command has refilled a name, and until it
//! is first wrong.

use std::path::{Path, PathBuf};

use undo_fs::external::{External, Failure, Identity, Name, Request};

#[derive(Debug, Default)]
pub(super) struct Refills {
    is_expected: bool,
    /// The file that the last change has removed: its directory, and its path.
    vacated: Option<(Identity, PathBuf)>,
}

impl Refills {
    /// The request that unlinks the older file at `path`. Call [`Refills::withdraw`] first.
    pub(super) fn removal(&self, path: PathBuf) -> Request {
        if self.is_expected { Request::Vacate(path) } else { Request::Apply(undo_fs::Op::Unlink { path }) }
    }

    /// Call it after that request.
    pub(super) fn note_vacated(&mut self, dir: Identity, path: PathBuf) {
        self.vacated = Some((dir, path));
    }

    /// Call it before making anything but a symlink. Returns whether its name is announced already.
    pub(super) fn claim(&mut self, dir: Identity, path: &Path) -> bool {
        let is_refill = self.vacated.take_if(|vacated| vacated.0 == dir && vacated.1 == path).is_some();
        is_refill && std::mem::replace(&mut self.is_expected, true)
    }

    /// Call it before any other change, and before a heartbeat.
    pub(super) fn withdraw(&mut self, txn: &mut dyn External) -> Result<(), Failure> {
        let Some((dir, path)) = self.vacated.take().filter(|_| std::mem::take(&mut self.is_expected)) else {
            return Ok(());
        };
        match txn.request(&Request::Retract(Name { path, parent: dir.ino })) {
            // The directory is out of reach. Undo would at worst discard an empty file there, and not rescue it.
            Err(Failure::Refused(_) | Failure::TimedOut(_)) => Ok(()),
            retracted => retracted,
        }
    }
}
