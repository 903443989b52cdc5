//! Observing both states of what a transaction has changed, while it still owns the keys.
//!
//! The log says what each name and object was, and the disk what it is. An [`Observer`] goes down the transaction's
//! records and writes down both, by identity. It works in short holds of the latch; the transaction's locks keep what
//! it has changed as it is in between. What it has found goes in a file on the transaction's shelf.

use foldhash::HashSet;
use rustix::io::Errno;
use undo_disk::{Id, Obj, Place, PlaceBuf};
use undo_entry::observation::{Observation, Observed};
use undo_entry::{Listing, Outcome};
use undo_format::attributes::Touched;
use undo_format::image::{Image, MAX_HASHED, ObjectImage, SlotImage, State};
use undo_format::key::{self, Key, Role, decode_key, passing_name};
use undo_table::{Cursor, Scratch, Table};
use undo_tree::error::unless;
use undo_tree::namespace::dirty::Dirty;
use undo_tree::namespace::stash::Bin;
use undo_tree::namespace::tree::Tree;
use undo_tree::read::committed::Committed;
use undo_tree::undo::Edits;
use undo_txn::ChangeCursor;

use super::complete::{Completion, Progress};
use super::copy::{Copied, Copying};
use super::examine::{attributes, facts_of, with_attributes};
use super::hook::HasArchive;
use super::in_parallel::{Examined, HANDFUL, MAX_PLAIN};
use super::written::{Reason, Written};
use super::{Hashing, inspect};
use crate::{Error, FileType, Result};

/// The most tasks that are done in one hold of the latch. A hold ends sooner if another thread waits for the latch.
const BURST: usize = 1024;
/// A hold also ends when it has read this many bytes for the manifest.
const BURST_BYTES: usize = 1 << 20;

/// What a transaction is observed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Commit,
    Rollback,
    /// To list its changes while it is open or held. Nothing is hashed, copied or walked.
    Diff,
}

impl Purpose {
    pub(super) fn outcome(self) -> Outcome {
        if self == Purpose::Rollback { Outcome::RolledBack } else { Outcome::Committed }
    }
}

enum Task {
    /// Observe this object, which is likely to be at this place.
    Object(Id, Option<PlaceBuf>),
    /// Observe this object, which is likely to be in the transaction's stash.
    Stashed(Id),
    /// Observe this plain file, which the second thread could not read.
    Unread(Obj),
    /// Observe these names of a directory that has left or entered the tree whole.
    Walk(Id, Box<Listing>),
    Copy(Id, Box<(Observed, Copying)>),
    Complete(Id, Box<Completion>),
    /// Offer the version of this file that a rollback puts back to [`Written`].
    Offer(Id, PlaceBuf),
    /// Copy the version of this file that is left in the tree.
    KeepWritten(Id, PlaceBuf),
}

pub(super) struct Observer {
    purpose: Purpose,
    scratch: Scratch,
    records: ChangeCursor,
    /// The keys that have been taken up. Slots are entered only for a rollback, since nothing else meets one twice.
    seen: Table<Vec<u8>, ()>,
    walked: Table<Id, ()>,
    tasks: Vec<Task>,
    written: Written,
    /// How many objects it has met.
    pub(super) objects: usize,
    /// The files that are left to [another thread](super::in_parallel), while there is one.
    pub(super) plain: Option<Vec<Obj>>,
    pub(super) observations: Vec<Observation>,
    /// What must be synced with the observations: the copies, and for a rollback every observed object. A power cut
    /// must not take back what an entry says it holds.
    pub(super) dirty: Dirty,
}

impl Observer {
    pub(super) fn new(scratch: &Scratch, purpose: Purpose) -> Observer {
        let (records, tasks, written, objects, plain, observations, dirty) = Default::default();
        let (seen, walked, scratch) = (Table::new(scratch), Table::new(scratch), scratch.clone());
        Observer { purpose, scratch, records, seen, walked, tasks, written, objects, plain, observations, dirty }
    }

    pub(super) fn has_seen(&self, key: Key) -> Result<bool> {
        Ok(self.seen.get(&key.encode())?.is_some())
    }

    /// Observes a little more of a transaction that is not rolled back. Returns whether that was the last of it.
    /// After an error it can be called again.
    pub(super) fn advance_all(&mut self, tree: &Tree) -> Result<bool> {
        if self.is_idle() && self.take_up_next(tree)? && self.is_idle() {
            self.keep_written();
            if self.is_idle() {
                return Ok(true);
            }
        }
        self.work(tree).map(|()| false)
    }

    pub(super) fn note_examined(&mut self, file: Examined) {
        match file {
            Ok(live) => {
                let id = Id::new(live.identity.ino, live.identity.born);
                let observed = Observed { live, logged: None, old_bytes: None, is_whole: false };
                self.observations.push(Observation::Object(id, Box::new(observed)));
            }
            Err(file) => self.tasks.push(Task::Unread(file)),
        }
    }

    fn keep_written(&mut self) {
        self.tasks.extend(self.written.admit().into_iter().map(|(id, place)| Task::KeepWritten(id, place)));
    }

    /// Offers `file` for a copy of the version that is left in the tree. `size` is that version's.
    fn offer(&mut self, tree: &Tree, file: &Obj, place: Place, size: u64, reason: Reason) -> Result<()> {
        if self.purpose == Purpose::Diff {
            return Ok(());
        }
        let is_index = || Ok::<_, Error>(read_left(tree, self.purpose, file, 4)?.is_some_and(|magic| magic == b"DIRC"));
        self.written.offer((file.id(), place.into(), file.stat.kind, size), reason, is_index)?;
        // A rollback is observed a few keys at a time, so each offer is admitted at once, without waiting for better
        // ones.
        if self.purpose == Purpose::Rollback {
            self.keep_written();
        }
        Ok(())
    }

    /// About how much memory the observations take.
    pub(super) fn weight(&self) -> usize {
        self.observations.iter().map(|it| if let Observation::Bytes(_, bytes) = it { bytes.len() } else { 256 }).sum()
    }

    /// Whether all that has been taken up is observed.
    pub(super) fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Takes up the next few of the transaction's records. Returns whether those were the last.
    pub(super) fn take_up_next(&mut self, tree: &Tree) -> Result<bool> {
        let mut records = self.records;
        let walked = tree.view.next_changes(&mut records, |key, image| {
            let key = decode_key(key)?;
            let is_own = || Ok::<_, Error>(self.purpose != Purpose::Rollback || tree.log.own_change(key)?.is_some());
            if matches!(key, Key::Slot(_) | Key::Object(_)) && is_own()? {
                self.take_up(tree, key, &image)
            } else {
                Ok(())
            }
        });
        self.records = records;
        walked.map(|()| records.is_finished())
    }

    /// Takes up a key that the transaction still owns, with its first image.
    pub(super) fn take_up(&mut self, tree: &Tree, key: Key, image: &[u8]) -> Result<()> {
        match key {
            Key::Slot(_) if self.purpose == Purpose::Rollback && self.has_seen(key)? => {}
            Key::Slot(place) => self.slot(tree, place, Image::decode(image)?)?,
            Key::Object(id) => match ObjectImage::decode(image)? {
                // A new file needs no task: if it still has a name, it is observed with that slot.
                ObjectImage { state: State::Made { is_dir: false }, .. } => {}
                _ if self.has_seen(key)? => {}
                ObjectImage { place, .. } => self.tasks.push(Task::Object(id, Some(place.into()))),
            },
            _ => {}
        }
        Ok(())
    }

    fn slot(&mut self, tree: &Tree, place: Place, image: SlotImage) -> Result<()> {
        let (SlotImage { occupant: logged, moves_to, .. }, is_rollback) = (image, self.purpose == Purpose::Rollback);
        let dir = tree.directory(place.dir)?;
        let live = dir.as_ref().map_or(Ok(None), |dir| tree.lookup_own(dir, place.name))?;
        if let Some(dir) = dir.filter(|_| is_rollback) {
            tree.files.touch(&mut self.dirty, [&dir]);
        }
        if let Some(live) = &live {
            self.object(tree, live)?;
        }
        // Only a commit needs this answer twice. For the other purposes `is_anothers` asks, if it has to.
        let arrived = live.as_ref().filter(|_| self.purpose == Purpose::Commit);
        let is_made = arrived.map_or(Ok(false), |live| tree.log.has_made(live.id()))?;
        let is_left = live.as_ref().filter(|_| !is_made).map_or(Ok(false), |live| tree.is_anothers(live, logged))?
            || is_rollback && (Edits { tree }).decide_to_leave_name(place, logged)?;
        let logged = if is_left { live.as_ref().map(Obj::id) } else { logged };
        match (self.purpose, live.as_ref().filter(|live| Some(live.id()) != logged), logged) {
            (Purpose::Commit, Some(live), _) => self.arrival(tree, live, is_made, logged.is_some())?,
            (Purpose::Rollback, Some(_), Some(old)) if !self.written.is_full() || place.name == b"index" => {
                self.tasks.push(Task::Offer(old, place.into()));
            }
            _ => {}
        }
        self.tasks.extend(logged.map(|id| match moves_to {
            None if self.purpose == Purpose::Commit => Task::Stashed(id),
            place => Task::Object(id, place.map(Into::into)),
        }));
        self.want_directory(place.dir)?;
        self.observations.push(Observation::Slot { place: place.into(), logged, live: live.map(|obj| obj.id()) });
        if is_rollback { Ok(self.seen.insert(&Key::Slot(place).encode(), &())?) } else { Ok(()) }
    }

    /// Observes the arrival of an object that a committing transaction has put at a name.
    fn arrival(&mut self, tree: &Tree, obj: &Obj, is_made: bool, replaces: bool) -> Result<()> {
        let xid = tree.view.xid();
        let is_passing = |place: Place, _: &_| Ok((place.name == passing_name(xid).as_bytes()).then_some(()));
        if !is_made && tree.log.find_location(&key::intentions_by(obj.id(), xid, Role::Moved), is_passing)?.is_some() {
            self.observations.push(Observation::FromOutside(obj.id()));
        }
        let reason = if replaces { Some(Reason::Modified) } else { is_made.then_some(Reason::Added) };
        reason.map_or(Ok(()), |reason| self.offer(tree, obj, obj.trail.place(), obj.stat.size, reason))
    }

    fn want_directory(&mut self, id: Id) -> Result<()> {
        let is_wanted = |task: &Task| matches!(task, Task::Object(wanted, _) if *wanted == id);
        if !self.tasks.iter().rev().take(4).any(is_wanted) && !self.has_seen(Key::Object(id))? {
            self.tasks.push(Task::Object(id, None));
        }
        Ok(())
    }

    /// Works on what has been taken up, for one hold of the latch. After an error it can be called again.
    pub(super) fn work(&mut self, tree: &Tree) -> Result<()> {
        let mut bytes = 0;
        for _ in 0..BURST {
            let Some(mut task) = self.tasks.pop() else { break };
            let below = self.tasks.len();
            let is_finished = self.advance(tree, &mut task);
            if !matches!(is_finished, Ok(true)) {
                self.tasks.insert(below, task);
            } else if let Task::Copy(id, copy) = task {
                self.observations.push(Observation::Object(id, Box::new(copy.0)));
            }
            is_finished?;
            if let Some(Observation::Bytes(_, kept)) = self.observations.last() {
                bytes += kept.len();
            }
            let has_handful = self.plain.as_ref().is_some_and(|files| files.len() == HANDFUL);
            if bytes > BURST_BYTES
                || has_handful
                || tree.view.is_contended()
                || self.dirty.is_crowded(&*tree.files.disk)
            {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether the task is finished.
    fn advance(&mut self, tree: &Tree, task: &mut Task) -> Result<bool> {
        match task {
            Task::Object(id, _) | Task::Stashed(id) if self.has_seen(Key::Object(*id))? => {}
            Task::Stashed(id) => match tree.files.stash.fetch(tree.view.xid(), *id, Bin::find)? {
                Some((_, file)) if !file.is_dir() => self.object(tree, &file)?,
                _ => self.tasks.push(Task::Object(*id, None)),
            },
            Task::Unread(file) => {
                let file = Obj { stat: file.node.stat()?, ..file.clone() };
                self.note_examined(Ok(facts_of(tree, &file, Hashing::Read)?));
            }
            Task::Object(id, hint) => match tree.locate_along(*id, hint.as_ref().map(PlaceBuf::as_place).as_slice())? {
                Some(obj) => self.object(tree, &obj)?,
                None => self.seen.insert(&Key::Object(*id).encode(), &())?,
            },
            Task::Walk(id, walk) => {
                let (names, cursor) = &mut **walk;
                let (Some(dir), Some((name, ()))) = (tree.directory(*id)?, cursor.peek(names)?) else {
                    return Ok(true);
                };
                if let Some(child) = unless(Errno::ACCESS, inspect::child(tree, &dir, name))?.flatten() {
                    self.object(tree, &child)?;
                    self.walk(tree, &child)?;
                    self.observations.push(Observation::Name(child.id(), dir.slot(name).into()));
                }
                cursor.next(names)?;
                return Ok(cursor.peek(names)?.is_none());
            }
            Task::Copy(id, copy) => {
                let (observed, copying) = &mut **copy;
                if !copying.advance(tree, &mut self.dirty)? {
                    return Ok(false);
                } else if let Some(copied) = copying.finish(tree, &mut self.dirty)? {
                    self.copied(tree, *id, observed, copied)?;
                }
            }
            Task::Complete(id, completion) => match completion.advance(tree, &mut self.dirty)? {
                Progress::UnderWay => return Ok(false),
                Progress::Done(whole) => self.observations.push(Observation::WholeBytes(*id, whole)),
                Progress::GivenUp => {}
            },
            Task::Offer(id, place) => {
                if let Some(file) = tree.locate(*id)? {
                    let old = Committed { tree: &tree.without_own_changes() }.committed(&file)?;
                    self.offer(
                        tree,
                        &file,
                        place.as_place(),
                        old.map_or(file.stat.size, |old| old.size),
                        Reason::Modified,
                    )?;
                }
            }
            Task::KeepWritten(id, place) => {
                let file = tree.locate_along(*id, &[place.as_place()])?;
                let bytes = file.map_or(Ok(None), |file| read_left(tree, self.purpose, &file, usize::MAX))?;
                let observation = |bytes: Vec<u8>| Observation::Bytes(twox_hash::XxHash3_128::oneshot(&bytes), bytes);
                self.observations.extend(bytes.map(observation));
            }
        }
        Ok(true)
    }

    fn copied(&mut self, tree: &Tree, id: Id, observed: &mut Observed, copied: Copied) -> Result<()> {
        let Copied { old_bytes, inline, files } = copied;
        if let Some((files, old)) = files.zip(observed.logged.as_ref()).filter(|_| self.purpose == Purpose::Commit) {
            let completion = Completion::new(tree, files, &old_bytes, old)?;
            self.tasks.extend(completion.map(|completion| Task::Complete(id, Box::new(completion))));
        }
        self.observations.extend(old_bytes.digest.zip(inline).map(|(digest, bytes)| Observation::Bytes(digest, bytes)));
        observed.old_bytes = Some(old_bytes);
        Ok(())
    }

    fn walk(&mut self, tree: &Tree, obj: &Obj) -> Result<()> {
        if obj.is_dir() && self.walked.get(&obj.id())?.is_none() {
            let names = unless(Errno::ACCESS, inspect::candidate_names(tree, &self.scratch, obj))?;
            tree.handles.put(obj);
            tree.files.locations.set(obj, undo_tree::namespace::locations::Location::At(obj.trail.place().into()));
            self.tasks.extend(names.map(|names| Task::Walk(obj.id(), Box::new((names, Cursor::new(&()))))));
            self.walked.insert(&obj.id(), &())?;
        }
        Ok(())
    }

    fn object(&mut self, tree: &Tree, obj: &Obj) -> Result<()> {
        let (id, xid, is_rollback) = (obj.id(), tree.view.xid(), self.purpose == Purpose::Rollback);
        if self.has_seen(Key::Object(id))? {
            return Ok(());
        }
        let (image, has) = (tree.log.own_image(Key::Object(id))?, |role| tree.log.has_role(id, xid, role));
        // A rollback displaces nothing of a file that it leaves as it is.
        let is_left = image.is_some() && is_rollback && (Edits { tree }).decide_to_leave(id)?;
        let image = image.as_deref().filter(|_| !is_left).map(ObjectImage::decode).transpose()?;
        let change = image.as_ref().and_then(|image| match &image.state {
            State::Was(was, touched) => Some((image.place, was, *touched)),
            State::Made { .. } => None,
        });
        self.objects += 1;
        let is_plain = change.is_none() && obj.stat.kind == FileType::File && obj.stat.size <= MAX_PLAIN;
        let has_room = |files: &&mut Vec<Obj>| files.len() < HANDFUL && !tree.files.disk.is_short_of_handles();
        if let Some(files) = self.plain.as_mut().filter(|files| is_plain && has_room(files)) {
            self.seen.insert(&Key::Object(id).encode(), &())?;
            files.push(obj.clone());
            return Ok(());
        }
        let changed_at = change.map(|(place, ..)| place);
        let may_be_written = |(_, _, touched): (_, _, Option<Touched>)| {
            Ok::<_, Error>(touched.is_none_or(Touched::has_contents) || tree.log.has_later_attributes(xid)?)
        };
        let is_written =
            obj.stat.kind == FileType::File && change.map_or(Ok(false), may_be_written)? && has(Role::Written)?;
        if is_rollback {
            // The entry gets the bytes that the file has now, so undo must notice any later change.
            if is_written { Edits { tree }.remember(obj).map(drop) } else { Edits { tree }.before_touching(obj) }?;
            tree.files.touch(&mut self.dirty, [obj]);
        }
        // A rollback that puts back only attributes would take twice as long if it read each file.
        let has_only_attributes = is_rollback && !is_written && changed_at == Some(obj.trail.place());
        let hashing = if self.purpose == Purpose::Diff || has_only_attributes { Hashing::Skip } else { Hashing::Read };
        let live = facts_of(tree, obj, hashing)?;
        if self.purpose == Purpose::Commit && live.size > MAX_HASHED && !tree.log.has_made(id)? {
            tree.files.archive().ctimes.note(obj, live.size)?;
        }
        let logged = match change {
            Some(_) if is_written => Some(facts_of(&tree.without_own_changes(), obj, hashing)?),
            Some((_, was, touched)) => {
                Some(with_attributes(&live, tree.log.undone(xid, id, was, touched, attributes(&live))?))
            }
            None => None,
        };
        let is_removed_whole = obj.is_dir() && tree.log.has_taken_whole(id)?;
        let is_whole = is_removed_whole || obj.is_dir() && !has(Role::Emptied)? && !tree.log.has_made(id)?;
        let copying =
            logged.as_ref().filter(|_| is_written).map(|logged| Copying::new(tree, obj, [logged, &live], self.purpose));
        let copying = copying.transpose()?;
        let names = match changed_at {
            // Any other name that a file with one link has had is among the slots, unless a command has linked it.
            Some(place) if !obj.is_dir() && obj.stat.nlink == 1 && !has(Role::Moved)? => vec![place.into()],
            _ if obj.is_dir() || changed_at.is_some() => logged_names(tree, id, changed_at)?,
            _ => Vec::new(),
        };
        // Only a commit walks a removed directory. In a rollback, a writer that needs one key would wait for the whole
        // walk.
        if is_removed_whole && self.purpose == Purpose::Commit {
            self.walk(tree, obj)?;
        }
        if let Some((place, old)) = changed_at.zip(logged.as_ref()).filter(|_| is_written) {
            self.offer(tree, obj, place, if is_rollback { old.size } else { live.size }, Reason::Modified)?;
        }
        for place in names {
            self.want_directory(place.dir)?;
            self.observations.push(Observation::Name(id, place));
        }
        let observed = Observed { live, logged, old_bytes: None, is_whole };
        match copying {
            Some(copying) => self.tasks.push(Task::Copy(id, Box::new((observed, copying)))),
            None => self.observations.push(Observation::Object(id, Box::new(observed))),
        }
        Ok(self.seen.insert(&Key::Object(id).encode(), &())?)
    }
}

/// Up to `len` bytes of the version of a file that is left in the tree. `None` if the file's mode forbids reading,
/// since this optional copy is not worth lifting a permission.
fn read_left(tree: &Tree, purpose: Purpose, file: &Obj, len: usize) -> Result<Option<Vec<u8>>> {
    if file.stat.mode & 0o400 == 0 && tree.files.disk.uid() != 0 {
        return Ok(None);
    }
    let original = tree.without_own_changes();
    let reader = Committed { tree: if purpose == Purpose::Rollback { &original } else { tree } };
    Ok(unless(Errno::ACCESS, reader.read_file(file, 0, len.min(super::written::MAX_GIT_INDEX as usize)))?
        .map(|(bytes, _)| bytes))
}

/// The names under which the transaction has met an object.
fn logged_names(tree: &Tree, id: Id, changed_at: Option<Place>) -> Result<Vec<PlaceBuf>> {
    let mut names: HashSet<PlaceBuf> = changed_at.map(Into::into).into_iter().collect();
    let prefix = key::intentions_from(id, tree.view.xid());
    tree.log.find_key(
        &prefix,
        &prefix,
        |_| true,
        |key, _| {
            if let Key::Intention { place, .. } = key {
                names.insert(place.into());
            }
            Ok(None::<()>)
        },
    )?;
    let mut names: Vec<PlaceBuf> = names.into_iter().filter(|_| id != Id::ROOT).collect();
    names.sort_unstable();
    Ok(names)
}
