//! The system calls that make a planned change. Only planning makes a step, and only a flush lets it run.

use std::io::{self, Read};

use rustix::io::Errno;
use undo_disk::{Id, Node, Obj, PlaceBuf, RenameFlag, Stat};
use undo_format::attributes::Attributes;
use undo_format::key::Key;
use undo_state::{FileType, Timestamp};

use crate::error::unless;
use crate::namespace::dirty::Dirty;
use crate::namespace::locations::Location;
use crate::namespace::tree::{Permissions, Tree};
use crate::namespace::walk::Target;
use crate::{Error, Result};

const SETGID: u32 = 0o2000;

#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    Mode(u32),
    Owner(Option<u32>, Option<u32>),
    Mtime(Timestamp),
    Xattr(&'a [u8], Option<&'a [u8]>),
}

/// A file that has no name yet.
#[derive(Debug)]
pub struct NewFile<'a> {
    pub dir: Obj,
    pub file: Obj,
    pub data: &'a [u8],
    pub mode: u32,
    pub inherited: Option<Attributes>,
    pub replaced: Option<Stat>,
}

#[derive(Debug)]
pub enum Step<'a> {
    Place(NewFile<'a>),
    MakeDir(Obj, Vec<u8>, u32),
    MakeSymlink(Obj, Vec<u8>, &'a [u8]),
    Link {
        dir: Obj,
        name: Vec<u8>,
        obj: Obj,
    },
    Rename {
        from: Target,
        to: Target,
        swaps: bool,
    },
    Remove {
        dir: Obj,
        obj: Obj,
    },
    /// A rename of a file that the transaction has made, over an older object that is no directory.
    Supplant {
        from: Target,
        to: Target,
    },
    /// A removal that keeps nothing.
    Delete {
        dir: Obj,
        obj: Obj,
    },
    /// A rename of a file that keeps nothing of the one that it replaces.
    Overwrite {
        from: Target,
        to: Target,
    },
    Alter(Obj, Change<'a>),
    Write(Obj, &'a [u8], u64),
    SetLen(Obj, u64),
    PunchHole(Obj, std::ops::Range<u64>),
    /// Changes nothing in the tree. This range of the file, which is open for reading, must be copied before planning
    /// can go on.
    Copy(Obj, std::ops::Range<u64>),
    /// The caller makes the change itself.
    Allow {
        obj: Obj,
        /// The name that the caller is about to fill, if `obj` is a directory.
        name: Option<Vec<u8>>,
    },
    /// The caller has filled this name of this directory itself, and may go on to change what it has made.
    Adopt(Obj, Vec<u8>),
}

/// How a step failed.
pub enum Failed {
    /// The step has changed nothing.
    Cleanly(Error),
    /// The step has left half a change, which only a rollback takes back.
    Halfway(Error),
}

impl<E: Into<Error>> From<E> for Failed {
    fn from(error: E) -> Failed {
        Failed::Cleanly(error.into())
    }
}

/// Gives a new object what the umask took from `mode`. A default ACL takes the place of the umask, and stands.
fn unmask(dir: &Obj, node: &dyn Node, has: u32, mode: u32) -> Result<()> {
    let has_default_acl =
        || dir.node.xattr_names().map(|names| names.iter().any(|name| name == b"system.posix_acl_default"));
    let wanted = if has & 0o777 != mode & 0o777 && has_default_acl()? { has & 0o777 | mode & 0o7000 } else { mode };
    Ok(if wanted == has { Ok(()) } else { node.chmod(wanted) }?)
}

struct Appender<'a>(&'a dyn Node, u64);

impl io::Write for Appender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_at(bytes, self.1)?;
        self.1 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Step<'_> {
    /// The name that the step fills with an object whose identity is not yet logged.
    pub fn announcement(&self) -> Option<PlaceBuf> {
        match self {
            Step::MakeDir(dir, name, _) | Step::MakeSymlink(dir, name, _) => Some(dir.slot(name).into()),
            _ => None,
        }
    }

    /// Fills a new file. Nobody can see it yet, so this needs neither the log nor the latch.
    pub fn fill(&mut self, source: Option<&mut dyn Read>) -> Result<()> {
        let Step::Place(NewFile { dir, file, data, mode, inherited, .. }) = self else { return Ok(()) };
        match source {
            Some(source) => {
                io::copy(&mut io::BufReader::with_capacity(1 << 20, source), &mut Appender(&*file.node, 0))?;
            }
            None => file.node.write_at(data, 0)?,
        }
        match inherited.take() {
            Some(old) => Attributes { mode: *mode, ..old }.impose(&*file.node, file.stat, false, || Ok(())).map(drop),
            None => unmask(dir, &*file.node, file.stat.mode, *mode),
        }
    }

    /// Makes the step's system calls. Returns the object that it made in place, if any.
    pub fn apply(self, tree: &Tree, dirty: &mut Dirty) -> Result<Option<Obj>, Failed> {
        let (files, xid) = (tree.files, tree.view.xid());
        let just_made = |dir: &Obj, name: &[u8]| -> Result<Obj> {
            Ok(dir.node.lookup(name).map(|(node, stat)| dir.entry(name, node, stat))?)
        };
        match self {
            Step::Place(NewFile { dir, file, replaced: None, .. }) => {
                files.touch_written(dirty, &file);
                files.touch_slot(dirty, &dir, &file.trail.name);
                tree.note_made(&file)?;
                dir.node.link(&file.trail.name, &*file.node)?;
            }
            Step::Place(NewFile { dir, file, replaced: Some(old), .. }) => {
                files.touch_written(dirty, &file);
                files.touch_slot(dirty, &dir, &file.trail.name);
                tree.note_made(&file)?;
                // A single will not do with a label or a command: history keeps a shelf whole, and a command's
                // descriptors are known by their paths on a shelf.
                let old = Id::of(&old);
                let needs_shelf = tree.view.owner(&Key::Tag(xid).encode())?.is_some() || tree.log.has_command()?;
                let (bin, name) = match (!needs_shelf).then(|| files.stash.claim_single(xid)).flatten() {
                    Some(name) => {
                        files.touch(dirty, [&files.stash.top]);
                        files.stash.top.node.link(&name, &*file.node)?;
                        (files.stash.top.clone(), name)
                    }
                    None => {
                        let bin = files.bin_for(xid, old, dirty)?;
                        let name = bin.add(old, |name| Ok(bin.0.node.link(name, &*file.node)?))?;
                        (bin.0, name)
                    }
                };
                // One exchange then puts the new file in its place, and the old one under its name in the stash.
                let exchanged = bin.node.rename(&name, &*dir.node, &file.trail.name, RenameFlag::Exchange);
                exchanged.map_err(|error| Failed::Halfway(error.into()))?;
            }
            Step::MakeDir(dir, name, mode) => {
                files.touch_slot(dirty, &dir, &name);
                dir.node.make_dir(&name, mode)?;
                let made = just_made(&dir, &name).map_err(Failed::Halfway)?;
                files.touch(dirty, [&made]);
                unmask(&dir, &*made.node, made.stat.mode, mode | made.stat.mode & SETGID).map_err(Failed::Halfway)?;
                return Ok(Some(made));
            }
            Step::MakeSymlink(dir, name, target) => {
                files.touch_slot(dirty, &dir, &name);
                dir.node.make_symlink(&name, target)?;
                let made = just_made(&dir, &name).map_err(Failed::Halfway)?;
                files.touch(dirty, [&made]);
                return Ok(Some(made));
            }
            Step::Link { dir, name, obj } => {
                files.touch(dirty, [&obj]);
                files.touch_slot(dirty, &dir, &name);
                dir.node.link(&name, &*obj.node)?;
            }
            Step::Rename { from, to, swaps } => {
                files.touch_slot(dirty, &from.dir, &from.name);
                files.touch_slot(dirty, &to.dir, &to.name);
                // A purge opens up the directories that history keeps, and does not sync their modes.
                if let Some(kept) = from.found.as_ref().filter(|obj| obj.is_dir() && !from.dir.trail.is_in_tree()) {
                    files.touch(dirty, [kept]);
                }
                let flag = if to.found.is_some() { RenameFlag::Exchange } else { RenameFlag::NoReplace };
                let rename = || -> Result<()> {
                    from.dir.node.rename(&from.name, &*to.dir.node, &to.name, flag)?;
                    for (left, entered) in [(&from, &to), (&to, &from)] {
                        let dir = left.found.as_ref().filter(|obj| obj.is_dir());
                        dir.inspect(|dir| files.locations.set(dir, Location::At(entered.place().into())));
                    }
                    Ok(())
                };
                let Some(old) = to.found.as_ref().filter(|_| !swaps) else { return Ok(rename().map(|()| None)?) };
                // Replacing is an exchange and then a move to the stash, so that the destination is never missing.
                tree.with_permissions_lifted(&[old][..usize::from(old.is_dir())], rename)?;
                tree.stash(
                    xid,
                    &from.dir,
                    &from.dir.entry(&from.name, old.node.clone(), old.stat),
                    Permissions::Checked,
                    dirty,
                )
                .map_err(Failed::Halfway)?;
            }
            // The new file goes by way of the stash, so that the older object is always either there or in its place.
            Step::Supplant { from, to } => {
                let old = to.existing()?.id();
                files.touch_slot(dirty, &from.dir, &from.name);
                files.touch_slot(dirty, &to.dir, &to.name);
                let (bin, source) = (files.bin_for(xid, old, dirty)?, &*from.dir.node);
                let name =
                    bin.add(old, |name| Ok(source.rename(&from.name, &*bin.0.node, name, RenameFlag::NoReplace)?))?;
                if let Err(error) = bin.0.node.rename(&name, &*to.dir.node, &to.name, RenameFlag::Exchange) {
                    let moved_back = bin.0.node.rename(&name, source, &from.name, RenameFlag::NoReplace);
                    return Err(moved_back.map_or_else(|error| Failed::Halfway(error.into()), |()| error.into()));
                }
            }
            Step::Remove { dir, obj } => tree.stash(xid, &dir, &obj, Permissions::Checked, dirty)?,
            Step::Delete { dir, obj } => {
                files.touch_slot(dirty, &dir, &obj.trail.name);
                dir.node.unlink(&obj.trail.name)?;
            }
            Step::Overwrite { from, to } => {
                files.touch_slot(dirty, &from.dir, &from.name);
                files.touch_slot(dirty, &to.dir, &to.name);
                from.dir.node.rename(&from.name, &*to.dir.node, &to.name, RenameFlag::Replace)?;
            }
            Step::Alter(obj, change) => {
                files.touch(dirty, [&obj]);
                match change {
                    Change::Mode(mode) => obj.node.chmod(mode),
                    Change::Owner(uid, gid) => obj.node.chown(uid, gid),
                    Change::Mtime(mtime) => tree.watch_write(&obj, || obj.node.set_mtime(mtime))?,
                    Change::Xattr(name, value) => obj.node.set_xattr(name, value),
                }?;
            }
            Step::Write(file, data, offset) => {
                files.touch_written(dirty, &file);
                tree.watch_write(&file, || file.node.write_at(data, offset))?
                    .map_err(|error| Failed::Halfway(error.into()))?;
            }
            Step::PunchHole(file, range) => {
                files.touch_written(dirty, &file);
                tree.watch_write(&file, || file.node.punch_hole(range))?
                    .map_err(|error| Failed::Halfway(error.into()))?;
            }
            Step::SetLen(file, length) => {
                files.touch_written(dirty, &file);
                tree.watch_write(&file, || file.node.set_len(length))??;
            }
            Step::Copy(..) => {}
            Step::Allow { obj, name: Some(name), .. } => files.touch_slot(dirty, &obj, &name),
            Step::Allow { obj, .. } => files.touch(dirty, [&obj]),
            Step::Adopt(dir, name) => {
                files.touch_slot(dirty, &dir, &name);
                if !dirty.is_everything() {
                    // The file is opened now: a descriptor that is opened later misses a write error which the
                    // command's own fsync has already reported.
                    let made = just_made(&dir, &name)?;
                    let open = (made.stat.kind == FileType::File)
                        .then(|| unless(Errno::ACCESS, made.node.open(false)))
                        .transpose()?;
                    files.touch(dirty, [&Obj { node: open.flatten().unwrap_or(made.node), ..made }]);
                }
            }
        }
        Ok(None)
    }
}
