//! Keeping the [witness](crate::watched) informed of the command's writes, and passing its reports to the store.

use std::os::fd::AsFd;

use rustix::fs::{FileType, Mode, OFlags};
use undo_fs::Timestamp;
use undo_fs::external::{self, External, Failure, Identity, has_writer};

use super::saved::SavedObjects;
use super::{Request, Served, Server};
use crate::Error;
use crate::stat::{Object, Stat};

fn pass_on(reports: Vec<external::Request>, txn: &mut dyn External, saved: &mut SavedObjects) -> Result<(), Failure> {
    reports.iter().try_for_each(|report| {
        if let external::Request::Vouch(files, _) = report {
            files.iter().for_each(|&file| saved.note_vouched(file));
        }
        txn.request(report)
    })
}

impl Request<'_> {
    /// Call it before the command opens a file for writing, or changes its length or mtime.
    pub(super) fn resume(&mut self, file: &Object) -> Served<()> {
        if self.saved(&file.stat).is_vouched {
            self.saved.get_mut(&file.stat).is_vouched = false;
            self.watchlist.witness.attend(&file.fd, file.stat.identity(), file.dir(), 0);
            let stat = rustix::fs::fstat(&file.fd)?;
            let mtime = Timestamp { sec: stat.st_mtime, nsec: stat.st_mtime_nsec as u32 };
            self.txn.request(&external::Request::Resume(file.stat.identity(), mtime))?;
        }
        Ok(())
    }

    /// Call it when the command is to change the bytes or the mtime of a file of the transaction's. `opens` is how many
    /// descriptors for writing that takes.
    pub(super) fn attend(&mut self, file: impl AsFd, dir: Option<&Object>, opens: u64) -> Served<()> {
        // An overlay has given the file a new identity, if it was just opened for writing.
        let identity = Stat::of(&file)?.identity();
        self.watchlist.witness.attend(file, identity, dir, opens);
        (0..opens).for_each(|_| self.watchlist.closes.note_open(identity));
        if self.watchlist.witness.is_due() {
            pass_on(self.watchlist.witness.report()?, self.txn, self.saved)?;
        }
        Ok(())
    }

    /// Call it for a file that the command has made outside the root, and has just brought in as `name`.
    pub(super) fn attend_arrival(&mut self, dir: &Object, name: &[u8], file: &Stat) {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open =
            (file.kind == FileType::RegularFile).then(|| rustix::fs::openat(&dir.fd, name, flags, Mode::empty()));
        match open {
            Some(Ok(open)) if matches!(has_writer(open.as_fd()), Ok(Some(false))) => {
                self.watchlist.witness.attend(open, file.identity(), Some(dir), 0)
            }
            Some(_) => self.watchlist.witness.disregard(file.identity()),
            None => {}
        }
    }

    /// Reports other programs' closes so far. Call it before `file` is saved: changes that they made before its first
    /// save become part of what is saved.
    pub(super) fn report_earlier_writers(&mut self, file: Identity) -> Served<()> {
        let reports = self.watchlist.witness.catch_up()?;
        if self.watchlist.files.get(&file).is_some_and(|watched| watched.saved.is_empty()) {
            self.watchlist.witness.note_still_open(file);
        }
        Ok(pass_on(reports, self.txn, self.saved)?)
    }
}

impl Server<'_> {
    /// Tells the store which files another program has had open for writing, and which none has.
    pub(super) fn report_writers(&mut self) -> Result<(), Error> {
        let shared = self.watchlist.closes.newly_shared(&self.proc).map_err(Error::supervisor)?;
        let mut reports = self.watchlist.witness.report().map_err(Error::supervisor)?;
        reports.extend(shared.into_iter().map(external::Request::Share));
        pass_on(reports, self.txn, &mut self.saved).map_err(|cause| Error::Transaction(cause.into()))
    }

    /// Call it once the command has ended. `may_write` says whether any of its processes is left.
    pub(crate) fn report_last_writers(&mut self, may_write: bool) -> Result<(), Error> {
        let reports = self.watchlist.witness.conclude(may_write).map_err(Error::supervisor)?;
        pass_on(reports, self.txn, &mut self.saved).map_err(|cause| Error::Transaction(cause.into()))
    }
}
