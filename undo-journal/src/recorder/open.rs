//! A stretch that is being written: its directory, its journal, and what it has yet to find out.

use std::collections::VecDeque;
use std::io::Result;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use undo_disk::{Id, Obj, PlaceBuf, Syncer, Unsynced};
use undo_entry::Facts;
use undo_entry::observation::PAPERS;
use undo_state::{FileType, Timestamp};

use super::Arrival;
use super::seal::Written;
use super::strays::Stray;
use crate::Spool;
use crate::finder::if_visible;
use crate::image::{self, CLOCK_LAG};
use crate::journal::{Journal, Note};
use crate::stretch::Stretch;

/// Something that a call has touched, and that is to be sealed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Slot(PlaceBuf),
    Object(Id),
}

/// A name that a call is about to fill. The kernel makes the call, so only a later look shows with what.
pub(super) struct Awaited {
    pub(super) thread: u32,
    pub(super) dir: Obj,
    pub(super) name: Box<[u8]>,
    /// What the name held at the call.
    pub(super) was: Option<Id>,
    /// The tick of the call.
    pub(super) tick: u64,
    /// The time of a call that makes its object, and does not only move or link it.
    pub(super) made_after: Option<SystemTime>,
    pub(super) arrival: Option<Arrival>,
    pub(super) is_built: bool,
    pub(super) appends: bool,
}

pub(super) struct Open {
    pub(super) spool: Spool,
    pub(super) syncer: Arc<Syncer>,
    /// Its own directory, which is also its shelf.
    pub(super) dir: Obj,
    /// `None` for a stretch whose recording has died. Its notes are then only counted.
    pub(super) journal: Option<Journal>,
    pub(super) stretch: Stretch,
    pub(super) unsynced: Unsynced,
    pub(super) awaited: Vec<Awaited>,
    /// What it has found at the names that it has not changed. An entry has one object at each, before and after.
    pub(super) met: HashMap<PlaceBuf, Id>,
    /// The tick in which each unsealed key was last touched.
    pub(super) touched: HashMap<Key, u64>,
    /// The unsealed keys, each with the tick in which it was queued.
    pub(super) queue: VecDeque<(u64, Key)>,
    pub(super) ticks: u64,
    /// When it began, or was last told of a change.
    pub(super) last_call: SystemTime,
    /// The files that are known to have been open for writing. A handle finds one that another program has moved.
    pub(super) carried: HashMap<Id, Obj>,
    /// The files that may be open for writing, and that have left the tree and live on.
    pub(super) strays: Vec<Stray>,
    /// The older objects whose attributes a call may have set.
    pub(super) attributed: HashSet<Id>,
    began: SystemTime,
    pub(super) written: Written,
    pub(super) has_appenders: bool,
}

impl Open {
    pub(super) fn new(spool: &Spool, syncer: &Arc<Syncer>, dir: Obj, stretch: Stretch) -> Open {
        let (spool, syncer) = (spool.clone(), syncer.clone());
        let (journal, unsynced, awaited, touched, queue, ticks, carried, written, has_appenders) = Default::default();
        Open {
            spool,
            syncer,
            dir,
            journal,
            stretch,
            unsynced,
            awaited,
            met: HashMap::default(),
            touched,
            queue,
            ticks,
            last_call: SystemTime::now(),
            carried,
            strays: Vec::new(),
            attributed: HashSet::default(),
            began: SystemTime::now(),
            written,
            has_appenders,
        }
    }

    pub(super) fn create(spool: &Spool, syncer: &Arc<Syncer>, dir: Obj, tag: Vec<u8>) -> Result<Open> {
        let root = Obj { stat: spool.root.node.stat()?, ..spool.root.clone() };
        let facts = image::facts(&root)?;
        let mut open = Open::new(spool, syncer, dir, Stretch::default());
        spool.touch(syncer, &mut open.unsynced);
        syncer.touch(&mut open.unsynced, &open.dir);
        match Journal::create(&open.dir) {
            Err(error) => return open.delete().and(Err(error)),
            journal => open.journal = journal.ok(),
        }
        open.note(Note::Began(tag, spool.disk.boot()));
        open.note(Note::Found(Id::ROOT, Box::new(facts)));
        Ok(open)
    }

    pub(super) fn note(&mut self, note: Note) {
        self.stretch.apply(&note);
        self.journal.iter_mut().zip([note]).for_each(|(journal, note)| journal.push(note));
    }

    pub(super) fn write(&mut self) -> Result<()> {
        let Some(journal) = self.journal.as_mut().filter(|journal| !journal.is_written()) else { return Ok(()) };
        self.syncer.touch_written(&mut self.unsynced, &journal.file);
        journal.write()
    }

    pub(super) fn papers(&mut self) -> Result<Obj> {
        let papers = self.dir.own_dir(PAPERS.as_bytes())?;
        [&self.dir, &papers].into_iter().for_each(|dir| self.syncer.touch(&mut self.unsynced, dir));
        Ok(papers)
    }

    pub(super) fn delete(&mut self) -> Result<()> {
        crate::entry::clear(&self.dir, |_| Ok(false), &|_, _| {})?;
        self.spool.dir.node.remove_dir(&self.dir.trail.name)
    }

    /// Has `key` sealed once no call has touched it for a tick.
    pub(super) fn touch(&mut self, key: Key) {
        if let Key::Object(id) = key
            && self.stretch.objects.get(&id).is_some_and(|object| object.is_sealed)
        {
            self.note(Note::Unsealed(id));
        }
        if self.touched.insert(key.clone(), self.ticks).is_none() {
            self.queue.push_back((self.ticks, key));
        }
    }

    pub(super) fn prolong_if_made(&mut self, id: Id) -> bool {
        let is_free = self.stretch.objects.get(&id).is_some_and(|object| object.is_made() && !object.is_sealed);
        if is_free {
            self.last_call = SystemTime::now();
            self.touch(Key::Object(id));
        }
        is_free
    }

    /// When the stretch, which is sealed, last changed anything. A write through a descriptor shows only in the file's mtime.
    pub(super) fn last_change(&self) -> Timestamp {
        let written =
            self.stretch.objects.values().filter(|it| it.appends.is_some() && (it.is_made() || it.is_changed()));
        written.filter_map(|it| Some(it.left.as_ref()?.mtime)).fold(self.last_call.into(), Timestamp::max)
    }

    /// The old state of a file whose bytes are saved, if no call has set its attributes. Of a recording that has died, that
    /// is not known.
    pub(super) fn only_written(&self, id: Id) -> Option<&Facts> {
        let is_due = self.journal.is_some() && !self.attributed.contains(&id);
        self.stretch.objects.get(&id).filter(|it| is_due && it.saved.is_some())?.found.as_deref()
    }

    /// Takes the `present` attributes of such a file for its old ones, except for what a write does to them. A file can stay
    /// open for hours, and the entry would otherwise claim what another program sets, or an undo.
    pub(super) fn leave_out_others_attributes(&mut self, id: Id, present: &Facts) {
        let Some(found) = self.only_written(id) else { return };
        let (mode, mut xattrs) = (present.mode | found.mode & 0o6000, present.xattrs.clone());
        xattrs.extend(found.xattrs.get_key_value(&b"security.capability"[..]).map(|(k, v)| (k.clone(), v.clone())));
        let mtime = if present.mtime < (self.began - CLOCK_LAG).into() { present.mtime } else { found.mtime };
        let old = Facts { mode, uid: present.uid, gid: present.gid, xattrs, mtime, ..found.clone() };
        if old != *found {
            self.note(Note::Altering(id, Box::new(old)));
        }
    }

    pub(super) fn note_opening(&mut self, id: Id, appends: bool) {
        self.has_appenders |= appends;
        if self.stretch.objects.get(&id).and_then(|it| it.appends).is_none_or(|always| always && !appends) {
            self.note(Note::Opening(id, appends));
        }
    }

    /// Notes that `obj` has the name that it was looked up by.
    pub(super) fn note_name(&mut self, obj: &Obj) {
        let (id, place) = (obj.id(), obj.trail.place());
        let last = self.stretch.objects.get(&id).and_then(|object| object.places.last());
        if id != Id::ROOT && last.is_none_or(|last| last.as_place() != place) {
            self.note(Note::Named(id, place.into()));
        }
    }

    /// Notes an object that has come to a name in the stretch. It `is_own` if the command has made it. What a directory
    /// holds is known only if it `is_made_here`.
    pub(super) fn note_newcomer(&mut self, obj: &Obj, is_own: bool, is_made_here: bool) -> Result<()> {
        if !self.stretch.objects.contains_key(&obj.id()) {
            if is_made_here || is_own && !obj.is_dir() {
                self.note(Note::Made(obj.id()));
            } else {
                self.note(Note::Found(obj.id(), Box::new(image::facts(obj)?)));
                self.note(Note::Arrived(obj.id(), is_own));
            }
        }
        self.note_name(obj);
        self.touch(Key::Object(obj.id()));
        Ok(())
    }

    /// Looks at the names that calls were about to fill. It gives up on an unchanged one if its call `is_over`.
    pub(super) fn adopt(&mut self, is_over: impl Fn(&Awaited) -> bool) -> Result<()> {
        for awaited in std::mem::take(&mut self.awaited) {
            match if_visible(awaited.dir.lookup(&awaited.name))?.flatten().filter(|obj| Some(obj.id()) != awaited.was) {
                Some(obj) => self.adopt_one(&awaited, &obj)?,
                None if is_over(&awaited) => {}
                None => self.awaited.push(awaited),
            }
        }
        Ok(())
    }

    fn adopt_one(&mut self, awaited: &Awaited, obj: &Obj) -> Result<()> {
        let is_new = !self.stretch.objects.contains_key(&obj.id());
        let is_made_here = awaited.made_after.is_some_and(|time| obj.stat.born >= (time - CLOCK_LAG).into());
        let is_own = awaited.arrival.is_some_and(|it| it.is_own && Id::new(it.object.ino, it.object.born) == obj.id());
        self.note_newcomer(obj, is_own, is_made_here)?;
        if is_new && obj.stat.kind == FileType::File {
            self.note_opening(obj.id(), awaited.appends);
            if awaited.is_built {
                self.note(Note::Built(obj.id()));
            }
        }
        Ok(())
    }
}
