//! Holding the changes that the supervisor makes for a caller to the caller's own [Landlock rules](crate::landlock).
//!
//! Each check comes where the kernel has its own: once the names are looked up, and before permissions are tested.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::arrive::{entry_in, open_entry};
use super::{Request, Served};
use crate::call::Confine;
use crate::landlock::rules::{Domain, End, READ_FILE, Rights, TRUNCATE, WRITE_FILE, to_make, to_remove};
use crate::resolve::{Entry, HANDLE};
use crate::root::Place;
use crate::stat::{Object, Stat};
use crate::sys::Reply;

fn to_open(flags: OFlags) -> Rights {
    match flags & OFlags::ACCMODE {
        OFlags::RDONLY => READ_FILE,
        OFlags::WRONLY => WRITE_FILE,
        _ => READ_FILE | WRITE_FILE,
    }
}

fn require(is_allowed: bool) -> Result<()> {
    if is_allowed { Ok(()) } else { Err(Errno::ACCESS) }
}

/// `dir` and the directories above it, across mounts. It ends early at one that cannot be searched.
fn lineage(dir: &Object) -> Result<Vec<Stat>> {
    let (mut lineage, mut above) = (vec![dir.stat], None::<Object>);
    loop {
        let here = above.as_ref().unwrap_or(dir);
        let parent = match fs::openat(&here.fd, c"..", HANDLE, Mode::empty()) {
            Err(Errno::ACCESS | Errno::NOENT) => return Ok(lineage),
            parent => Object::new(parent?)?,
        };
        if parent.stat.is(&here.stat) && parent.stat.mount == here.stat.mount {
            return Ok(lineage);
        }
        lineage.push(parent.stat);
        above = Some(parent);
    }
}

impl Request<'_> {
    pub(super) fn confine(&mut self, call: &Confine) -> Served {
        let (landlock, caller) = (&mut self.scope.landlock, self.caller);
        match *call {
            Confine::Create(ref attributes) => {
                let ruleset = landlock.create_ruleset(attributes)?;
                return self.hand_over(ruleset, None, true);
            }
            Confine::Allow { ruleset, beneath, rights } => landlock.add_rule(caller, ruleset, beneath, rights)?,
            Confine::Restrict { ruleset, flags } => landlock.restrict(caller, ruleset, flags)?,
            Confine::LimitLocks if landlock.of_process(caller.proc, caller.thread)?.is_empty() => {}
            Confine::LimitLocks => return Err(Errno::PERM.into()),
        }
        Ok(Reply::Continue)
    }

    /// `None` if the caller has no rules.
    fn domain(&self) -> Result<Option<Domain>> {
        Ok(Some(self.scope.landlock.of_thread(self.caller.proc, self.caller.thread)?).filter(|it| !it.is_empty()))
    }

    /// The directories above `object`. It has none if it was reached by a descriptor, and cannot be traced.
    fn lineage_above(&self, object: &Object) -> Result<Vec<Stat>> {
        if let Some(entry) = &object.found_at {
            return lineage(&entry.dir);
        }
        let path = self.caller.proc.path_of(&object.fd)?;
        let Some(dir) = Path::new(OsStr::from_bytes(&path)).parent() else { return Ok(Vec::new()) };
        match fs::openat(CWD, dir, HANDLE, Mode::empty()).and_then(Object::new) {
            Ok(dir) if dir.stat.device == object.stat.device => lineage(&dir),
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => Ok(Vec::new()),
            Err(errno) => Err(errno),
        }
    }

    /// The caller's rules and the lineage of `file`, unless the kernel is going to judge the call.
    fn rules_for(&self, file: &Object) -> Served<Option<(Domain, Vec<Stat>)>> {
        let Some(domain) = self.domain()? else { return Ok(None) };
        if self.place_of(file)? == Place::Outside && !self.saved(&file.stat).is_made {
            return Ok(None);
        }
        Ok(Some((domain, [vec![file.stat], self.lineage_above(file)?].concat())))
    }

    pub(super) fn judge_open(&mut self, file: &Object, flags: OFlags) -> Served<()> {
        let Some((domain, lineage)) = self.rules_for(file)? else { return Ok(()) };
        require(domain.allows(&lineage, to_open(flags) | if flags.contains(OFlags::TRUNC) { TRUNCATE } else { 0 }))?;
        if !domain.allows(&lineage, TRUNCATE) {
            self.scope.untruncatable.insert(file.stat.identity());
        }
        Ok(())
    }

    /// Judges the opening of a file that was just made. The kernel too makes the file first, and leaves it there if it
    /// may not be opened.
    pub(super) fn judge_open_of_new(&mut self, entry: &Entry, flags: OFlags) -> Served<()> {
        if !self.scope.landlock.is_in_use() {
            return Ok(());
        }
        let found_at = entry_in(&entry.dir, entry.name.clone())?;
        self.judge_open(&open_entry(&entry.dir, &entry.name)?.found_at(found_at), flags - OFlags::TRUNC)
    }

    pub(super) fn judge_truncation(&self, file: &Object) -> Served<()> {
        Ok(require(self.rules_for(file)?.is_none_or(|(domain, lineage)| domain.allows(&lineage, TRUNCATE)))?)
    }

    /// Applies the caller's rules to an `ftruncate`. The kernel cannot: a descriptor has the rights of whoever opened
    /// it, and the supervisor may truncate any file.
    pub(super) fn judge_ftruncate(&self, fd: i32) -> Served<()> {
        let file = match (fd >= 0).then(|| self.caller.descriptor(fd)) {
            // A process that hides its memory has had no file opened for it since.
            None | Some(Err(Errno::BADF | Errno::ACCESS | Errno::PERM)) => return Ok(()),
            Some(file) => Object::new(file?)?,
        };
        let is_guarded = self.scope.untruncatable.contains(&file.stat.identity())
            && self.caller.flags(fd)?.intersects(OFlags::WRONLY | OFlags::RDWR);
        if is_guarded { self.judge_truncation(&file) } else { Ok(()) }
    }

    fn judge_entry(&self, entry: &Entry, needs: Rights) -> Result<()> {
        self.domain()?.map_or(Ok(()), |domain| require(domain.allows(&lineage(&entry.dir)?, needs)))
    }

    pub(super) fn judge_making(&self, entry: &Entry, kind: FileType) -> Result<()> {
        self.judge_entry(entry, to_make(kind))
    }

    pub(super) fn judge_removal(&self, entry: &Entry, is_rmdir: bool) -> Result<()> {
        self.judge_entry(entry, to_remove(is_rmdir))
    }

    pub(super) fn judge_link(&self, object: &Object, to: &Entry) -> Result<()> {
        let Some(domain) = self.domain()? else { return Ok(()) };
        let from = End { lineage: self.lineage_above(object)?, needs: 0, leaving: Some(object.stat) };
        domain.judge_move(&from, &End { lineage: lineage(&to.dir)?, needs: to_make(object.stat.kind), leaving: None })
    }

    /// Judges a rename. Each entry comes with the object that it holds.
    pub(super) fn judge_rename(
        &self,
        (from, moved): (&Entry, Stat),
        (to, replaced): (&Entry, Option<Stat>),
        swaps: bool,
    ) -> Result<()> {
        let Some(domain) = self.domain()? else { return Ok(()) };
        let swapped = replaced.filter(|_| swaps);
        let end = |entry: &Entry, holds: Option<Stat>, gets: Option<Stat>, leaving| {
            let needs = holds.map_or(0, |it| to_remove(it.is_dir())) | gets.map_or(0, |it| to_make(it.kind));
            lineage(&entry.dir).map(|lineage| End { lineage, needs, leaving })
        };
        domain.judge_move(&end(from, Some(moved), swapped, Some(moved))?, &end(to, replaced, Some(moved), swapped)?)
    }
}
