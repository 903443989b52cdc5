//! Linking or moving an object into the root from outside it.
//!
//! The store reaches nothing outside the root. So the supervisor first gives the object a passing name beside its
//! destination, and the store renames it from there, as it would any other.
//!
//! What the command itself has made is adopted, and a rollback deletes it. Anything older has a past: the transaction
//! saves it before changing it, and a rollback removes its name only if it has another, and otherwise rescues it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use undo_fs::{Op, RenameFlag, external};

use super::{DONE, Request, Served, Stop};
use crate::credentials::link_to;
use crate::resolve::{Entry, HANDLE};
use crate::stat::{Object, Stat};

pub(super) fn open_entry(dir: &Object, name: &[u8]) -> Result<Object> {
    Object::new(fs::openat(&dir.fd, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?)
}

pub(super) fn entry_in(dir: &Object, name: Vec<u8>) -> Result<Entry> {
    Ok(Entry { dir: Object::new(rustix::io::fcntl_dupfd_cloexec(&dir.fd, 0)?)?, name, must_be_dir: false })
}

impl Request<'_> {
    pub(super) fn link_in(&mut self, object: &Object, to: &Entry, path: PathBuf) -> Served {
        if object.stat.mount != to.dir.stat.mount || !self.scope.edge.may_enter(self.caller, object)? {
            return Err(Errno::XDEV.into());
        }
        let link =
            |via: &Entry| fs::linkat(CWD, link_to(&object.fd), &via.dir.fd, &via.name[..], AtFlags::SYMLINK_FOLLOW);
        let unlink = |via: &Entry| fs::unlinkat(&via.dir.fd, &via.name[..], AtFlags::empty());
        self.judge_link(object, to)?;
        self.before_changing(&[&to.name])?;
        let is_new = self.scope.edge.made.includes(&object.stat);
        self.arrive(Arrival { object, is_new, to, path, flag: RenameFlag::NoReplace }, link, unlink).map(|()| DONE)
    }

    /// `changes` are the names that get another meaning.
    pub(super) fn move_in(
        &mut self,
        from: &Entry,
        to: &Entry,
        path: PathBuf,
        flag: RenameFlag,
        changes: &[&[u8]],
    ) -> Served {
        let (object, replaced) = (open_entry(&from.dir, &from.name)?, self.occupant(to)?);
        let is_dir = object.stat.is_dir();
        match replaced {
            _ if flag == RenameFlag::Exchange => return Err(Errno::XDEV.into()),
            Some(_) if flag == RenameFlag::NoReplace => return Err(Errno::EXIST.into()),
            _ if !is_dir && (from.must_be_dir || to.must_be_dir) => return Err(Errno::NOTDIR.into()),
            _ => self.judge_rename((from, object.stat), (to, replaced), false)?,
        }
        match replaced {
            Some(replaced) if replaced.is(&object.stat) => return Ok(DONE),
            _ if self.root.lies_in(&object.stat) => return Err(Errno::BUSY.into()),
            _ => self.may_change(to, replaced.as_ref())?,
        }
        let is_new = self.scope.edge.made.settle(from, Some(&object.stat));
        self.scope.edge.admit(self.caller, &from.dir, Some(&from.name))?;
        if !self.scope.edge.may_enter(self.caller, &object)? {
            return Err(Errno::XDEV.into());
        }
        let rename = |from: &Entry, to: &Entry| {
            fs::renameat_with(&from.dir.fd, &from.name[..], &to.dir.fd, &to.name[..], RenameFlags::NOREPLACE)
        };
        self.before_changing(changes)?;
        let arrival = Arrival { object: &object, is_new, to, path: path.clone(), flag };
        self.arrive(arrival, |via| rename(from, via), |via| rename(via, from))?;
        let mut ancestry = self.root.ancestry.borrow_mut();
        replaced.inspect(|replaced| ancestry.removed(replaced));
        ancestry.doubt();
        ancestry.arrived(&to.dir.stat, &to.name, &object.stat);
        drop(ancestry);
        match (is_new, is_dir) {
            (true, true) => self.adopt_contents(&object, &path)?,
            (false, false) => self.scope.edge.note_moved_in(self.caller, from, &path, object.stat),
            _ => {}
        }
        Ok(DONE)
    }

    /// `enter` gives the object the passing name, and `leave` takes that back.
    fn arrive(
        &mut self,
        Arrival { object, is_new, to, path, flag }: Arrival,
        enter: impl FnOnce(&Entry) -> Result<()>,
        leave: impl FnOnce(&Entry) -> Result<()>,
    ) -> Served<()> {
        if !is_new {
            self.sync(object)?;
        }
        let via = entry_in(&to.dir, external::passing_name(self.txn.xid()).into())?;
        let via_path = path.with_file_name(OsStr::from_bytes(&via.name));
        self.must_be_free(&via, false)?;
        self.announce_existing(&via, &via_path)?;
        let entered = self.caller.act(|| enter(&via));
        // Another program may have replaced the source since it was looked at.
        let is_same = || Stat::at(&via.dir.fd, &via.name[..]).is_ok_and(|it| it.is_some_and(|it| it.is(&object.stat)));
        self.end_announcement(&via, &via_path, (entered.is_ok() && is_new && is_same()).then_some(object.stat))?;
        entered?;
        if self.saved(&object.stat).is_made {
            self.attend_arrival(&via.dir, &via.name, &object.stat);
        }
        // The request is made even if the caller has gone meanwhile, since the passing name must not stay.
        let renamed =
            self.txn.request(&external::Request::Apply(Op::Rename { from: via_path.clone(), to: path, flag }));
        let Err(failure) = renamed else { return Ok(()) };
        if is_new {
            self.saved.remove(&object.stat);
        }
        self.root.ancestry.borrow_mut().removed(&object.stat);
        leave(&via).map_err(Stop::fatal(&via_path))?;
        Err(failure.into())
    }

    /// Makes `object` durable. A commit syncs only what the transaction has written, and must not leave a name whose
    /// data is not yet on disk.
    pub(super) fn sync(&self, object: &Object) -> Served<()> {
        let open = |fd| fs::open(link_to(fd), OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        let synced = match object.stat.kind {
            FileType::RegularFile if let Ok(file) = open(&object.fd) => fs::fsync(file),
            FileType::RegularFile | FileType::Directory => fs::syncfs(open(&self.root.dir.fd)?),
            _ => Ok(()),
        };
        // A failed sync is fatal: the kernel reports a lost write only once, and it may be one that the commit has to
        // cover.
        synced.map_err(Stop::fatal(self.root.path()))
    }

    /// Adopts what the command has made beneath the new directory `top`, which is now at `path`.
    fn adopt_contents(&mut self, top: &Object, path: &Path) -> Served<()> {
        let (mut to_visit, mut is_all_adopted) = (vec![PathBuf::new()], true);
        while let Some(within) = to_visit.pop() {
            // The contents of a directory that cannot be listed are not adopted, so they count as older than the
            // command.
            let Ok((dir, names)) = list(top, &within) else {
                is_all_adopted = false;
                continue;
            };
            let mut entry = Entry { dir, name: Vec::new(), must_be_dir: false };
            for name in names {
                entry.name = name;
                let found = Stat::at(&entry.dir.fd, &entry.name[..]).ok().flatten();
                let Some(made) = found.filter(|found| self.scope.edge.made.settle(&entry, Some(found))) else {
                    is_all_adopted = false;
                    continue;
                };
                let within = within.join(OsStr::from_bytes(&entry.name));
                let path = path.join(&within);
                // In a directory that the transaction has made, the store takes the caller's word that a name was free.
                let name = external::Name { path: path.clone(), parent: entry.dir.stat.ino };
                self.txn.request(&external::Request::Announce { name, target: None }).map_err(Stop::fatal(&path))?;
                self.end_announcement(&entry, &path, Some(made))?;
                self.attend_arrival(&entry.dir, &entry.name, &made);
                to_visit.extend(made.is_dir().then_some(within));
            }
        }
        if is_all_adopted { Ok(()) } else { self.sync(top) }
    }
}

struct Arrival<'a> {
    object: &'a Object,
    /// Whether the command has made `object`.
    is_new: bool,
    to: &'a Entry,
    /// The path of `to`, from the root.
    path: PathBuf,
    flag: RenameFlag,
}

/// The directory `within` of `top`, and its names.
fn list(top: &Object, within: &Path) -> Result<(Object, Vec<Vec<u8>>)> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let dir = Object::new(fs::openat(&top.fd, Path::new(".").join(within), flags, Mode::empty())?)?;
    let names = fs::Dir::read_from(&dir.fd)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
    let names = names.filter(|name| !matches!(name.as_deref(), Ok(b"." | b".."))).collect::<Result<_>>()?;
    Ok((dir, names))
}
