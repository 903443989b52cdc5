//! Another program, which changes the tree directly, and the list of its work.
//!
//! Each piece of its work must end in the tree, in history, among the rescued files, or among the discarded ones that
//! have their day. Until there has been a crash, each edit must be in the tree or rescued.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use undo_disk::{Disk, Id};
use undo_fs::{FileType, RenameFlag};
use undo_home::STORE_DIR;

use crate::Machine;
use crate::disk::Birth;
use crate::object::join;
use crate::workload::one_of;

/// Every byte that a transaction writes and does not commit.
pub(crate) const UNCOMMITTED: u8 = 0xEE;
const TOKEN: u64 = 8;

#[derive(Clone, Copy, Debug)]
enum Work {
    /// Bytes that nothing else writes, put in this file.
    Token(u64, Birth),
    Object(Birth),
    Xattr(u64, Birth),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Outsider {
    work: Vec<Work>,
    /// What no transaction has made, so that an attribute set on it stays.
    lasting: BTreeSet<Birth>,
    /// Whether it moves, links and removes. Undo may then not find all that is its own.
    pub(crate) moves: bool,
    /// The shelves of transactions that have committed. A file there is as good as unlinked.
    pub(crate) purgeable: Vec<String>,
    /// The shelves of batches that have committed with one flush.
    pub(crate) promised: Vec<String>,
    count: u64,
}

/// What the outsider must know of the transactions.
pub(crate) trait Neighbours {
    /// Keeps transactions from writing over an edit of `file` themselves. Returns whether a seal covers its contents,
    /// which shows even an edit that keeps the mtime.
    fn before_edit(&mut self, file: Birth) -> bool;
}

fn token(number: u64) -> Vec<u8> {
    format!("<<{number:04}>>").into_bytes()
}

/// The directories of history, and those of the discarded files that no lack of space takes early.
pub(crate) fn kept_unnamed(machine: &Machine) -> Vec<String> {
    let suffix = if machine.uid() == 0 { ".root" } else { "" };
    let discarded = format!("{STORE_DIR}/discarded{suffix}");
    let lasting = machine.list(&discarded).into_iter().filter(|name| !name.ends_with(".own"));
    lasting.map(|name| format!("{discarded}/{name}")).chain([format!("{STORE_DIR}/history{suffix}")]).collect()
}

fn split(path: &str) -> (&str, &[u8]) {
    path.rsplit_once('/').map_or((".", path.as_bytes()), |(dir, name)| (dir, name.as_bytes()))
}

impl Outsider {
    /// Takes the tree as it is for its own work, and signs each file.
    pub(crate) fn adopt(&mut self, machine: &Machine) -> io::Result<()> {
        for (path, birth, object) in machine.objects(".") {
            if self.lasting.insert(birth) && object.kind == FileType::File {
                self.sign(machine, &path, birth, false)?;
            }
        }
        machine.sync_everything()
    }

    /// Each token has a place of its own near the start, unless it is appended.
    fn sign(&mut self, machine: &Machine, path: &str, birth: Birth, appends: bool) -> io::Result<()> {
        let file = machine.node(path)?;
        self.count += 1;
        let end = file.stat()?.size.next_multiple_of(TOKEN);
        file.write_at(&token(self.count), if appends && end > 4096 { end } else { self.count * TOKEN })?;
        self.work.push(Work::Token(self.count, birth));
        Ok(())
    }

    /// Does one thing, durably. What the kernel refuses is left undone.
    pub(crate) fn act(&mut self, machine: &Machine, rng: &mut Rng, others: &mut dyn Neighbours) {
        let acted = machine.uncaptured(|| self.try_act(machine, rng, others).and(machine.sync_everything()));
        machine.note(|| format!("  the outsider: {acted:?}"));
        machine.take_written();
    }

    fn try_act(&mut self, machine: &Machine, rng: &mut Rng, others: &mut dyn Neighbours) -> io::Result<()> {
        let mut objects = machine.objects(".");
        let in_tree = objects.len();
        // It can still have a descriptor of what is in the stash.
        let stashed = machine
            .objects(&format!("{STORE_DIR}/stash"))
            .into_iter()
            .filter(|(path, ..)| (path.contains('-') || path.ends_with(".file")) && !path.contains("papers"));
        let is_unlinked = |path: &str| self.purgeable.iter().any(|shelf| path.starts_with(shelf));
        // An interrupted redo leaves its new file there, under the old one's name. Nobody can have opened that.
        let was_never_named = |path: &str, born: &Birth| {
            let has_own_name = path.contains(&format!("-{}{:09}", born.sec, born.nsec));
            !has_own_name && self.promised.iter().any(|shelf| path.starts_with(shelf))
        };
        objects.extend(stashed.filter(|(path, born, object)| {
            rng.bool() && (object.is_dir() || !is_unlinked(path) && !was_never_named(path, born))
        }));
        let of_kind = |kind| objects.iter().filter(move |(.., object)| object.kind == kind).collect::<Vec<_>>();
        let (dir, ..) = rng.choice(of_kind(FileType::Dir)).ok_or(io::ErrorKind::NotFound)?;
        let (name, (path, birth, object)) = (one_of(rng, &["a", "b", "c", "d"]), &objects[rng.usize(..in_tree)]);
        let (new, parent) = (join(dir, name), machine.node(dir)?);
        let kind = rng.u8(..if self.moves { 12 } else { 8 });
        machine.note(|| format!("the outsider does {kind} with {path} and {new}"));
        match kind {
            0..=3 => {
                let is_dir = kind == 0;
                if is_dir {
                    parent.make_dir(name.as_bytes(), 0o755)
                } else {
                    parent.link(name.as_bytes(), &*parent.make_file(0o644)?)
                }?;
                let birth = machine.node(&new)?.stat()?.born;
                self.lasting.insert(birth);
                self.work.push(Work::Object(birth));
                if kind > 1 { self.sign(machine, &new, birth, false) } else { Ok(()) }
            }
            4..=6 => {
                let (path, birth, object) = rng.choice(of_kind(FileType::File)).ok_or(io::ErrorKind::NotFound)?;
                machine.note(|| format!("  it edits {path}"));
                let may_hide = others.before_edit(*birth) && !path.starts_with(STORE_DIR);
                self.sign(machine, path, *birth, rng.bool())?;
                if may_hide && rng.bool() { machine.node(path)?.set_mtime(object.mtime) } else { Ok(()) }
            }
            7 if self.lasting.contains(birth) && path != "." => {
                self.count += 1;
                machine.node(path)?.set_xattr(format!("user.{}", self.count).as_bytes(), Some(b""))?;
                self.work.push(Work::Xattr(self.count, *birth));
                Ok(())
            }
            _ if path == "." || new.starts_with(STORE_DIR) => Ok(()),
            8 | 9 => {
                let (from, old_name) = split(path);
                machine.node(from)?.rename(old_name, &*parent, name.as_bytes(), RenameFlag::NoReplace)
            }
            10 => parent.link(name.as_bytes(), &*machine.node(path)?),
            11 => {
                let (from, old_name) = split(path);
                if object.is_dir() {
                    machine.node(from)?.remove_dir(old_name)
                } else {
                    machine.node(from)?.unlink(old_name)
                }?;
                self.lasting.remove(birth);
                self.work.retain(|(Work::Token(_, it) | Work::Object(it) | Work::Xattr(_, it))| it != birth);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Checks the disk once all undo is finished. `reported` is what the store says that it has rescued.
    pub(crate) fn check(&self, machine: &Machine, reported: &[PathBuf], has_crashed: bool) -> Result<(), String> {
        let mut objects = machine.objects(".");
        let is_uncommitted = |bytes: Vec<u8>| bytes.contains(&UNCOMMITTED);
        // If it has touched, long after a power cut, something of which only a cover knows, that stays and is named.
        let is_named = |id: Id| {
            let mut names = reported.iter().map(|path| path.to_string_lossy());
            names.any(|name| name.contains(&format!("~{id}.left.")) && !name.ends_with("new-content"))
        };
        let may_stay = |path: &str| {
            let mut holders = objects.iter().filter(|(above, ..)| Path::new(path).starts_with(above));
            self.moves || holders.any(|(_, born, object)| is_named(Id::new(object.ino, *born)))
        };
        if let Some((path, ..)) =
            objects.iter().find(|(path, _, it)| is_uncommitted(it.content.bytes()) && !may_stay(path))
        {
            return Err(format!("{path} holds bytes that were never committed"));
        }
        objects.extend(reported.iter().flat_map(|path| machine.objects(&path.to_string_lossy())));
        // A file that it has moved to a name of a transaction's can pass for that one's further link.
        if has_crashed || self.moves {
            objects.extend(kept_unnamed(machine).iter().flat_map(|path| machine.objects(path)));
        }
        let contents: Vec<_> = objects.iter().map(|(.., object)| object.content.bytes()).collect();
        let find = |birth| objects.iter().find(|(_, born, _)| *born == birth).map(|(.., object)| object);
        let is_kept = |work: &&Work| match **work {
            Work::Token(number, _) => {
                let token = token(number);
                contents.iter().any(|bytes| bytes.chunks(TOKEN as usize).any(|chunk| chunk == token))
            }
            Work::Object(birth) => find(birth).is_some(),
            Work::Xattr(number, birth) => {
                find(birth).is_some_and(|it| it.xattrs.contains_key(format!("user.{number}").as_bytes()))
            }
        };
        self.work
            .iter()
            .find(|work| !is_kept(work))
            .map_or(Ok(()), |lost| Err(format!("the outsider's {lost:?} is lost")))
    }
}
