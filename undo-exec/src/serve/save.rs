//! Having a file's bytes saved, without holding up the command's other calls.
//!
//! The store copies a large range on a thread of its own. The call that needs the range is put off meanwhile, and is
//! served again from the start every few milliseconds, until the store says that it is done.

use std::ops::Range;

use rustix::io::Errno;
use undo_fs::external::{self, Extent, Identity, Subject};

use super::{Request, Served, Stop};
use crate::Notice;
use crate::root::Place;
use crate::stat::{Object, Stat};

/// Up to this much is saved while every call waits.
const QUICK: u64 = 1 << 20;

impl Request<'_> {
    /// What the store calls `object`. `None` if it is none of the transaction's business.
    pub(super) fn subject_of(&mut self, object: &Object) -> Served<Option<Subject>> {
        if object.stat.links == 0 {
            return Ok(None);
        }
        match self.place_to_change(object)? {
            Place::Outside => Ok(None),
            Place::Inside(path) => Ok(Some(Subject::Path(path))),
            Place::Removed => Ok(Some(Subject::Removed(object.stat.identity()))),
            Place::Home => Err(Errno::PERM.into()),
        }
    }

    /// Has `extent` of an object saved. Returns the object as it is then: an overlay has copied it up, which gives it a
    /// new birth time.
    pub(super) fn save(&mut self, subject: &Subject, object: &Stat, extent: Extent) -> Served<Stat> {
        let is_write = matches!(extent, Extent::Content | Extent::Bytes(_));
        if is_write {
            self.report_earlier_writers(object.identity())?;
            self.note_writer(object)?;
        }
        let ahead = match &extent {
            Extent::Content => self.save_ahead(subject, object, 0..u64::MAX),
            Extent::Bytes(range) => self.save_ahead(subject, object, range.clone()),
            _ => Ok(()),
        };
        let saved = match (ahead.and_then(|()| self.ask(external::Request::Expose(subject.clone(), extent))), subject) {
            (Ok(()), Subject::Path(path)) => self.root.find(path, object).ok_or(Stop::Again),
            (Err(Stop::Fail(Errno::NOENT)), Subject::Path(_)) => Err(Stop::Again),
            (Err(Stop::Fail(Errno::FBIG)), Subject::Path(path)) => {
                if self.scope.too_large.insert(object.identity()) {
                    self.audience.tell(Notice::TooLarge(path.clone()));
                }
                Err(Errno::FBIG.into())
            }
            (saved, _) => saved.map(|()| *object),
        }?;
        // The wait for a lock may have outlasted the caller, whose `O_TRUNC` would then only empty the file.
        self.listener.confirm(self.notification)?;
        if is_write && saved.identity() != object.identity() {
            self.note_writer(&saved)?;
        }
        Ok(saved)
    }

    fn save_ahead(&mut self, subject: &Subject, file: &Stat, range: Range<u64>) -> Served<()> {
        let total = range.end.min(file.size).saturating_sub(range.start);
        if total <= QUICK {
            return Ok(());
        }
        let ahead = self.watchlist.ahead.entry(file.identity()).or_default();
        let Some(start) = ahead.gaps(&range).next().map(|gap| gap.start) else { return Ok(()) };
        self.listener.confirm(self.notification)?;
        let reached = self.txn.save_ahead(subject, start..range.end)?;
        ahead.extend(Some(start..reached).filter(|saved| !saved.is_empty()));
        if let Subject::Path(path) = subject {
            self.audience.tell(Notice::Saving { path: path.clone(), done: total.min(reached - range.start), total });
        }
        if reached < range.end { Err(Stop::Later) } else { Ok(()) }
    }

    fn watched(&self, file: Identity) -> Served<Option<Object>> {
        let handle = self.watchlist.files.get(&file).map(|file| rustix::io::fcntl_dupfd_cloexec(&file.handle, 0));
        Ok(handle.map(|handle| Object::new(handle?)).transpose()?)
    }

    /// Lets all of a watched file be written.
    pub(super) fn save_whole(&mut self, file: Identity) -> Served<()> {
        if let Some(object) = self.watched(file)?
            && let Some(subject) = self.subject_of(&object)?
        {
            self.save_and_note(&subject, &object.stat, Extent::Content)?;
        }
        self.watchlist.forget(file);
        Ok(())
    }

    /// Lets `range` of a watched file be written, and all from its end on.
    pub(super) fn save_range(&mut self, file: Identity, range: Range<u64>) -> Served<()> {
        let is_large = match self.watchlist.files.get(&file) {
            Some(watched) if !watched.covers(&range) => watched.is_large,
            _ => return Ok(()),
        };
        let Some(object) = self.watched(file)? else { return Ok(()) };
        let Some(subject) = self.subject_of(&object)?.filter(|_| is_large && range != (0..u64::MAX)) else {
            return self.save_whole(file);
        };
        self.watchlist.closes.note_write(self.caller.proc, file)?;
        while let Some(watched) = self.watchlist.files.get(&file) {
            let window =
                if watched.saved.is_empty() { Some(object.stat.size..u64::MAX) } else { watched.window(&range) };
            let Some(window) = window else {
                return if watched.covers(&(0..u64::MAX)) { self.save_whole(file) } else { Ok(()) };
            };
            self.save(&subject, &object.stat, Extent::Bytes(window.clone()))?;
            self.watchlist.files.entry(file).and_modify(|watched| watched.saved.insert(window.clone()));
            // A long run of writes is likely to go on, and the store can copy the next part meanwhile.
            let beyond = window.end.saturating_sub(range.end);
            if beyond > QUICK && window.end < object.stat.size {
                self.txn.save_ahead(&subject, window.end..window.end + beyond)?;
            }
        }
        Ok(())
    }
}
