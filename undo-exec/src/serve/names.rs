//! Linking, renaming and removing. The store does these with its own access, so the caller's is checked first.

use std::path::PathBuf;

use rustix::fs::{self, Access, AtFlags, CWD, FileType, RenameFlags};
use rustix::io::{Errno, Result};
use undo_fs::{Op, RenameFlag, external};

use super::arrive::open_entry;
use super::scope::Site;
use super::{DONE, Request, Served};
use crate::call::{At, Subject};
use crate::credentials::link_to;
use crate::resolve::{Entry, STICKY, Walk};
use crate::root::Place;
use crate::stat::{Object, Stat};

/// `path`, with the trailing slash that the caller gave, if any. The store treats that slash as the kernel does.
fn as_given(mut path: PathBuf, entry: &Entry) -> PathBuf {
    if entry.must_be_dir {
        path.as_mut_os_string().push("/");
    }
    path
}

/// Whether `occupant` is a mount point. The store would take it for another filesystem, but the kernel gives `EBUSY`.
fn is_mount_point(entry: &Entry, occupant: &Stat) -> bool {
    occupant.mount != entry.dir.stat.mount
}

/// The last component, with its trailing slash if it had one.
fn name_as_given(entry: &Entry) -> Vec<u8> {
    [&entry.name[..], if entry.must_be_dir { b"/" } else { b"" }].concat()
}

/// Renames between the directories that were resolved.
fn rename_entries(from: &Entry, to: &Entry, flag: Option<RenameFlag>) -> Result<()> {
    let flags = match flag {
        Some(RenameFlag::NoReplace) => RenameFlags::NOREPLACE,
        Some(RenameFlag::Exchange) => RenameFlags::EXCHANGE,
        _ => RenameFlags::empty(),
    };
    fs::renameat_with(&from.dir.fd, name_as_given(from), &to.dir.fd, name_as_given(to), flags)
}

impl Request<'_> {
    pub(super) fn remove(&mut self, at: &At, is_rmdir: bool) -> Served {
        let entry = Walk::new(self.caller, at).entry()?;
        let make = |this: &mut Self| {
            let flags = if is_rmdir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            // The kernel refuses `/` and `/.` with different errors, so a path of only slashes is passed on as it is.
            let name = if at.path.iter().all(|&byte| byte == b'/') { at.path.clone() } else { name_as_given(&entry) };
            Ok(this.caller.act(|| fs::unlinkat(&entry.dir.fd, name, flags)).map(|()| DONE)?)
        };
        if entry.is_dots() {
            // Removing `.` or `..` always fails, so the call is made to get the kernel's own error.
            return make(self);
        }
        let site = self.site_of(&entry, is_rmdir)?;
        let Site::Covered(path) = site else {
            // `rm -f` of what is not there changes nothing, and must not be refused.
            if let Ok(Some(victim)) = self.occupant(&entry) {
                // No undo could bring the root back. A directory above it is never empty, so the kernel keeps those.
                if is_rmdir && victim.is(&self.root.dir.stat) {
                    return Err(Errno::BUSY.into());
                }
                self.leave_root(&entry, &site, Some(&victim))?;
                if !is_rmdir && !victim.is_dir() && victim.links == 1 {
                    self.scope.edge.made.forget(&entry, &victim);
                }
                self.root.ancestry.borrow_mut().removed(&victim);
            }
            return self.pass(&entry.dir, &[&entry.name], make);
        };
        self.before_changing(&[&entry.name])?;
        let victim = self.occupant(&entry)?.ok_or(Errno::NOENT)?;
        if is_rmdir || !entry.must_be_dir {
            self.judge_removal(&entry, is_rmdir)?;
            self.may_change(&entry, Some(&victim))?;
        }
        if is_mount_point(&entry, &victim) && is_rmdir == victim.is_dir() {
            return Err(Errno::BUSY.into());
        }
        let op = if is_rmdir { Op::Rmdir { path } } else { Op::Unlink { path: as_given(path, &entry) } };
        self.displace(op, &entry, Some(&victim))?;
        self.root.ancestry.borrow_mut().removed(&victim);
        Ok(DONE)
    }

    /// btrfs removes a subvolume with all that it holds.
    pub(super) fn remove_subvolume(&mut self, at: &At) -> Served {
        let entry = Walk::new(self.caller, at).entry()?;
        let victim = self.occupant(&entry)?.ok_or(Errno::NOENT)?;
        match self.site_of(&entry, true)? {
            Site::Covered(_) => Err(Errno::OPNOTSUPP.into()),
            _ if self.root.lies_in(&victim) => Err(Errno::BUSY.into()),
            site => self.leave_root(&entry, &site, Some(&victim)).and_then(|()| self.let_continue(&[&entry.name])),
        }
    }

    pub(super) fn rename(&mut self, from: &At, to: &At, flag: Option<RenameFlag>) -> Served {
        let look = |at| Walk::new(self.caller, at).entry().and_then(|entry| Ok((self.occupant(&entry)?, entry)));
        let ((moved, from), (replaced, to)) = (look(from)?, look(to)?);
        let make = |this: &mut Self| Ok(this.caller.act(|| rename_entries(&from, &to, flag)).map(|()| DONE)?);
        if from.is_dots() || to.is_dots() {
            // Renaming `.` or `..` always fails, so the call is made to get the kernel's own error.
            return make(self);
        } else if from.dir.stat.mount != to.dir.stat.mount {
            return Err(Errno::XDEV.into());
        }
        // An exchange passes through only if each name is excluded for both objects. A pattern that matches a file's
        // name matches a directory's too.
        let are_dirs = [moved, replaced].iter().flatten().all(Stat::is_dir);
        let sites = (self.site_of(&from, are_dirs)?, self.site_of(&to, are_dirs)?);
        let moved = moved.ok_or(Errno::NOENT)?;
        let swapped = replaced.filter(|_| flag == Some(RenameFlag::Exchange));
        // A directory that moves gives `..` another meaning.
        let moves_dir = moved.is_dir() || swapped.is_some_and(|swapped| swapped.is_dir());
        let changes = &[&from.name[..], &to.name, b".."][..if moves_dir { 3 } else { 2 }];
        let mut passes_contents = |site: &Site| match site {
            Site::Covered(path) => moves_dir && self.scope.exclusions.cover_contents(path),
            Site::Excluded(_) | Site::Outside => true,
        };
        let unlogged = match (passes_contents(&sites.0), passes_contents(&sites.1)) {
            (true, false) => Some(&from),
            (false, true) => swapped.and(Some(&to)),
            _ => None,
        };
        let (from_path, to_path) = match sites {
            (Site::Covered(from), Site::Covered(to) | Site::Excluded(to))
            | (Site::Excluded(from), Site::Covered(to)) => (from, to),
            (Site::Covered(_), Site::Outside) => return Err(Errno::XDEV.into()),
            (Site::Outside, Site::Covered(path)) => {
                return self.move_in(&from, &to, path, flag.ok_or(Errno::INVAL)?, changes);
            }
            // `mv` tries `RENAME_NOREPLACE` first, also for a move into a directory. That changes nothing, so it must
            // get `EEXIST` and not a refusal.
            _ if flag == Some(RenameFlag::NoReplace) && replaced.is_some() => return Err(Errno::EXIST.into()),
            // The root, the store and the directories above them must not move, since recovery looks for the store
            // where it was.
            _ if [moved].iter().chain(&swapped).any(|dir| self.root.lies_in(dir)) => return Err(Errno::BUSY.into()),
            _ if replaced.is_some_and(|it| it.is(&self.root.dir.stat)) => {
                return Err(Errno::BUSY.into());
            }
            (from_site, to_site) => {
                self.leave_root(&from, &from_site, Some(&moved))?;
                self.leave_root(&to, &to_site, replaced.as_ref())?;
                [Some(moved), replaced].iter().flatten().for_each(|it| self.root.ancestry.borrow_mut().removed(it));
                return if flag.is_none() { self.let_continue(changes) } else { self.pass(&from.dir, changes, make) };
            }
        };
        let flag = flag.ok_or(Errno::INVAL)?;
        let changes_nothing = match replaced {
            Some(replaced) => flag == RenameFlag::NoReplace || replaced.is(&moved),
            None => flag == RenameFlag::Exchange,
        };
        // The store refuses a misshapen rename. The kernel does so before it checks permissions, so those checks are
        // skipped.
        let is_misshapen = from_path != to_path && (to_path.starts_with(&from_path) || from_path.starts_with(&to_path))
            || from.must_be_dir && !moved.is_dir()
            || to.must_be_dir && !swapped.unwrap_or(moved).is_dir();
        let fails_at_lookup = flag == if replaced.is_some() { RenameFlag::NoReplace } else { RenameFlag::Exchange };
        if !fails_at_lookup && !is_misshapen {
            self.judge_rename((&from, moved), (&to, replaced), swapped.is_some())?;
        }
        if !changes_nothing && !is_misshapen {
            self.may_change(&from, Some(&moved))?;
            self.may_change(&to, replaced.as_ref())?;
            let is_wrong_kind = swapped.is_none() && replaced.is_some_and(|replaced| !replaced.is_dir());
            let changes_parent = !from.dir.stat.is(&to.dir.stat);
            // A directory that changes its parent has its `..` rewritten.
            for (entry, stat) in [(&from, Some(moved)), (&to, swapped)] {
                if stat.is_some_and(|stat| stat.is_dir()) && changes_parent && !is_wrong_kind {
                    self.may_access(&entry.dir, &entry.name, Access::WRITE_OK)?;
                }
            }
            if is_mount_point(&from, &moved) || replaced.is_some_and(|replaced| is_mount_point(&to, &replaced)) {
                return Err(Errno::BUSY.into());
            }
        }
        unlogged.map_or(Ok(()), |entry| self.sync(&open_entry(&entry.dir, &entry.name)?))?;
        self.before_changing(changes)?;
        let op = Op::Rename { from: as_given(from_path.clone(), &from), to: as_given(to_path.clone(), &to), flag };
        self.displace(op, &to, replaced.as_ref().filter(|_| swapped.is_none() && !changes_nothing))?;
        if !changes_nothing {
            self.scope.disposal.note_rename(&from, &to, swapped.is_some());
        }
        let moves = [(&*from_path, &*to_path), (&*to_path, &*from_path)];
        let moves = &moves[..if swapped.is_some() { 2 } else { 1 }];
        self.scope.exclusions.note_moves(moves);
        self.scope.edge.note_moves(moves);
        let mut ancestry = self.root.ancestry.borrow_mut();
        match (swapped, replaced) {
            (Some(swapped), _) => ancestry.arrived(&from.dir.stat, &from.name, &swapped),
            (None, Some(replaced)) => ancestry.removed(&replaced),
            (None, None) => {}
        }
        ancestry.arrived(&to.dir.stat, &to.name, &moved);
        Ok(DONE)
    }

    pub(super) fn link(&mut self, from: &Subject, to: &At) -> Served {
        let (object, entry) = (self.find(from)?, Walk::new(self.caller, to).entry()?);
        self.must_be_free(&entry, false)?;
        let (place, site) = (self.place_of(&object)?, self.site_of(&entry, false)?);
        let (is_unnamed, is_made) = (object.stat.links == 0, self.saved(&object.stat).is_made);
        let is_covered = is_made
            || matches!(&place, Place::Inside(path) if !self.scope.exclusions.cover(path, object.stat.is_dir()));
        if let (Place::Outside, Some(source)) = (&place, &object.found_at) {
            self.scope.edge.made.settle(source, Some(&object.stat));
        }
        let link = || fs::linkat(CWD, link_to(&object.fd), &entry.dir.fd, &entry.name[..], AtFlags::SYMLINK_FOLLOW);
        let (from, to) = match (place, site) {
            (Place::Home, _) => return Err(Errno::PERM.into()),
            (Place::Removed, _) => return Err(Errno::NOENT.into()),
            (place, site @ (Site::Outside | Site::Excluded(_))) if !is_covered || is_unnamed => {
                self.leave_root(&entry, &site, None)?;
                // A protected file gets no new link, since it could be changed through the new name.
                let is_lasting =
                    place == Place::Outside && !is_unnamed && !self.root.is_private(self.caller.proc, &object)?;
                if is_lasting && self.scope.edge.protects(self.caller, &object)? {
                    return Err(Errno::XDEV.into());
                }
                if is_unnamed && site == Site::Outside {
                    self.scope.edge.made.expect(&entry);
                }
                return self.pass(&entry.dir, &[&entry.name], |this| Ok(this.caller.act(link).map(|()| DONE)?));
            }
            (_, Site::Outside) => return Err(Errno::XDEV.into()),
            (Place::Inside(from), Site::Covered(to) | Site::Excluded(to)) if self.root.holds(&from, &object.stat) => {
                (from, to)
            }
            // An `O_TMPFILE` has no past to keep, and its descriptor shows no path even once it has one.
            (_, Site::Covered(to) | Site::Excluded(to)) if is_unnamed || is_made => {
                self.judge_link(&object, &entry)?;
                self.announce_existing(&entry, &to)?;
                let linked = self.caller.act(link);
                self.end_announcement(&entry, &to, linked.is_ok().then_some(object.stat))?;
                linked?;
                if object.stat.kind == FileType::RegularFile {
                    self.attend(&object.fd, Some(&entry.dir), is_unnamed.into())?;
                }
                return Ok(DONE);
            }
            (Place::Outside, Site::Covered(to)) => return self.link_in(&object, &entry, to),
            _ => return Err(Errno::XDEV.into()),
        };
        self.may_link(&object)?;
        self.judge_link(&object, &entry)?;
        self.may_change(&entry, None)?;
        if !is_covered {
            self.sync(&object)?;
        }
        self.apply(Op::Link { from: from.clone(), to: to.clone() })?;
        self.scope.exclusions.note_link(&from, &to);
        // The other links of an excluded file may go unseen, so undo could need this one to find the file.
        if is_covered && !is_made {
            self.scope.disposal.note_link(&entry, &object.stat);
        }
        Ok(DONE)
    }

    /// Applies `op`, which takes `entry` from `victim`. What the command itself has made goes for good.
    fn displace(&mut self, op: Op, entry: &Entry, victim: Option<&Stat>) -> Served<()> {
        let Some(victim) = victim.filter(|victim| !victim.is_dir()) else { return self.apply(op) };
        let is_disposable = if self.saved(victim).is_made {
            self.scope.disposal.hold_if_young(victim, || open_entry(&entry.dir, &entry.name))?
        } else {
            self.scope.disposal.is_further_link(entry, victim)
        };
        match op {
            _ if is_disposable => self.ask(external::Request::Discard(op, victim.identity()))?,
            Op::Unlink { path } if !self.saved(&entry.dir.stat).is_made => {
                self.scope.refills.withdraw(self.txn)?;
                let removed = self.ask(self.scope.refills.removal(path.clone()));
                self.scope.refills.note_vacated(entry.dir.stat.identity(), path);
                if let Err(super::Stop::Fail(_) | super::Stop::TimedOut(_)) = removed {
                    // The name may be announced though the removal is refused.
                    self.scope.refills.withdraw(self.txn)?;
                }
                removed?;
            }
            _ => self.apply(op)?,
        }
        self.scope.disposal.note_removal(entry);
        if is_disposable {
            self.scope.disposal.note_deletion(victim);
        }
        Ok(())
    }

    fn may_access(&self, dir: &Object, name: &[u8], access: Access) -> Result<()> {
        self.caller.act(|| fs::accessat(&dir.fd, name, access, AtFlags::EACCESS))
    }

    /// The kernel's `may_create` and `may_delete`.
    pub(super) fn may_change(&self, entry: &Entry, victim: Option<&Stat>) -> Result<()> {
        self.may_access(&entry.dir, b".", Access::WRITE_OK | Access::EXEC_OK)?;
        let (who, dir) = (self.caller.credentials()?, &entry.dir.stat);
        let is_guarded = |victim| dir.mode & STICKY != 0 && who.uid != dir.uid && !who.owns(victim);
        if victim.is_some_and(is_guarded) { Err(Errno::PERM) } else { Ok(()) }
    }

    /// The kernel's `may_linkat`.
    fn may_link(&self, object: &Object) -> Result<()> {
        const SETUID: u32 = 0o4000;
        const RUNS_SETGID: u32 = 0o2010;
        let Stat { kind, mode, .. } = object.stat;
        let access = || fs::accessat(CWD, link_to(&object.fd), Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS);
        let is_plain = kind == FileType::RegularFile && mode & SETUID == 0 && mode & RUNS_SETGID != RUNS_SETGID;
        let is_allowed = self.caller.credentials()?.owns(&object.stat)
            || is_plain && self.caller.act(access).is_ok()
            // If the setting cannot be read, the store is too little privileged to get past the kernel's own check.
            || !std::fs::read("/proc/sys/fs/protected_hardlinks").is_ok_and(|setting| setting.starts_with(b"1"));
        if is_allowed { Ok(()) } else { Err(Errno::PERM) }
    }
}
