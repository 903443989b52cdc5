//! The tree as it is on the disk while the latch is held, and what the index says of it.

use std::cell::Cell;

use bytes::Bytes;
use rustix::io::Errno;
use undo_txn::{Holder, View, Xid};

use crate::Result;
use crate::disk::Stat;
use crate::files::Files;
use crate::image::{Attributes, Image, MendImage, ObjectImage, SlotImage, State};
use crate::key::{self, Id, Key, Place, Role};
use crate::object::Obj;

const SCAN_PAGE: usize = 256;

pub(crate) struct Tree<'a> {
    pub(crate) view: &'a View<'a, Files>,
    pub(crate) files: &'a Files,
    /// Whether a directory's trail may be that of an earlier time.
    pub(crate) uses_cache: Cell<bool>,
}

impl<'a> Tree<'a> {
    pub(crate) fn new(view: &'a View<'a, Files>) -> Self {
        Tree { view, files: view.resource(), uses_cache: Cell::new(true) }
    }

    pub(crate) fn root(&self) -> Result<Obj> {
        let root = &self.files.home.root;
        Ok(Obj { stat: root.node.stat()?, ..root.clone() })
    }

    /// The first thing that `visit` returns for the keys from `from` on that start with `prefix`.
    pub(crate) fn find_key<T>(
        &self,
        prefix: &[u8],
        from: &[u8],
        wanted: impl Fn(&Holder) -> bool,
        mut visit: impl FnMut(Key, &Holder) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut from = from.to_vec();
        loop {
            let page = self.view.scan(prefix, &from, SCAN_PAGE, &wanted)?;
            for (key, holder) in &page {
                if let Some(found) = visit(decode_key(key)?, holder)? {
                    return Ok(Some(found));
                }
            }
            match page.get(SCAN_PAGE - 1) {
                Some((last, _)) => from = [&last[..], &[0]].concat(),
                None => return Ok(None),
            }
        }
    }

    /// The first thing that `visit` returns for the places of the notes that start with `prefix`.
    pub(crate) fn find_note<T>(
        &self,
        prefix: &[u8],
        mut visit: impl FnMut(Place, &Holder) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let each = |key: Key, holder: &Holder| match key {
            Key::Note { place, .. } => visit(place, holder),
            _ => Ok(None),
        };
        self.find_key(prefix, prefix, |_| true, each)
    }

    pub(crate) fn has_role(&self, id: Id, xid: Xid, role: Role) -> Result<bool> {
        Ok(!self.view.scan(&key::notes_by(id, xid, role), &[], 1, |_| true)?.is_empty())
    }

    pub(crate) fn has_note(&self, id: Id, role: Role, place: Place) -> Result<bool> {
        Ok(self.view.holder(&Key::Note { id, xid: self.view.xid(), role, place }.encode())?.is_some())
    }

    /// This view's transaction's hold on `key`, if it has changed it and it is not yet restored.
    pub(crate) fn own_change(&self, key: Key) -> Result<Option<Holder>> {
        Ok(self.view.holder(&key.encode())?.filter(|holder| holder.xid == self.view.xid() && holder.has_changed_it()))
    }

    /// The oldest image of such a key.
    pub(crate) fn own_image(&self, key: Key) -> Result<Option<Bytes>> {
        self.own_change(key)?.map(|own| self.view.image(&own)).transpose()
    }

    /// It stays true once the revert has passed that record: the object may be in a slot that was logged earlier.
    pub(crate) fn has_made(&self, id: Id) -> Result<bool> {
        let holder = self.view.holder(&Key::Object(id).encode())?;
        let Some(own) = holder.filter(|holder| holder.xid == self.view.xid() && holder.has_image()) else {
            return Ok(false);
        };
        Ok(matches!(ObjectImage::decode(&self.view.image(&own)?)?.state, State::Made { .. }))
    }

    /// What the slot held before this view's transaction changed it, if it has.
    pub(crate) fn first_occupant(&self, place: Place) -> Result<Option<Option<Id>>> {
        self.own_image(Key::Slot(place))?.map(|image| Ok(SlotImage::decode(&image)?.occupant)).transpose()
    }

    /// `was`, less the size and mtime if transaction `xid` has not changed them: then they are another program's.
    pub(crate) fn changed_by(&self, xid: Xid, obj: &Obj, mut was: Attributes) -> Result<Attributes> {
        let differs = (was.size, was.mtime) != (obj.stat.size, obj.stat.mtime);
        if differs && !self.has_role(obj.id(), xid, Role::Written)? {
            was.size = obj.stat.size;
            if !self.has_role(obj.id(), xid, Role::Dated)? {
                was.mtime = obj.stat.mtime;
            }
        }
        Ok(was)
    }

    pub(crate) fn attributes(&self, obj: &Obj) -> Result<Attributes> {
        Ok(Attributes::new(&obj.stat, self.insist(&[obj], || Ok(obj.node.xattrs()?))?))
    }

    /// What the disk has under `name`, whatever the directory's mode.
    pub(crate) fn lookup(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        self.insist(&[dir], || dir.lookup(name))
    }

    /// Runs `call`. If it is denied, gives the owner all permissions on those of `objs` that the process owns, for
    /// the time of a second try. Nobody sees that, even after a crash.
    pub(crate) fn insist<T>(&self, objs: &[&Obj], mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let denied = match call() {
            Err(error) if error.is(Errno::ACCESS) => error,
            result => return result,
        };
        let mut first_mark = None;
        let mut lift = |obj: &&Obj| -> Result<()> {
            let (stat, needed) = (obj.node.stat()?, if obj.is_dir() { 0o700 } else { 0o600 });
            if stat.uid == self.files.disk.uid() && stat.mode & needed != needed {
                first_mark.get_or_insert(self.protect(obj, stat.mode, None)?);
                obj.node.chmod(stat.mode | needed)?;
            }
            Ok(())
        };
        let lifted = objs.iter().try_for_each(&mut lift);
        let Some(mark) = first_mark else { return lifted.and(Err(denied)) };
        let result = lifted.and_then(|()| call());
        self.view.mend_to(mark).and(result)
    }

    pub(crate) fn protect(&self, obj: &Obj, mode: u32, rest: Option<Attributes>) -> Result<usize> {
        let trail = obj.trail.ancestry().map(|trail| trail.place()).collect();
        self.remember(obj);
        self.view.protect(&MendImage { id: obj.id(), mode, rest, trail }.encode())
    }

    pub(crate) fn mend(&self, image: &[u8]) -> Result<()> {
        let MendImage { id, mode, rest, trail } = Image::decode(image)?;
        let Some(obj) = self.locate_along(id, &trail)? else { return Ok(()) };
        match rest {
            Some(attributes) => self.put_back(&obj, obj.node.stat()?, &attributes)?,
            None if obj.node.stat()?.mode != mode => obj.node.chmod(mode)?,
            None => {}
        }
        self.files.sync_now([&obj])
    }

    /// Gives `obj`, which is now as `stat` says, all of `attributes` but the size.
    pub(crate) fn put_back(&self, obj: &Obj, stat: Stat, attributes: &Attributes) -> Result<()> {
        let stat = attributes.impose(&*obj.node, stat)?;
        if stat.mtime != attributes.mtime {
            match obj.node.set_mtime(attributes.mtime).map_err(crate::Error::from) {
                // Only its owner may set a file's mtime, though others may write to it.
                Err(error) if error.is(Errno::PERM) && ![0, stat.uid].contains(&self.files.disk.uid()) => {
                    tracing::warn!(path = ?obj.trail.path(), "the mtime of another user's file cannot be restored");
                }
                set => set?,
            }
        }
        Ok(())
    }
}

pub(crate) fn decode_key(key: &[u8]) -> Result<Key<'_>> {
    Ok(Key::decode(key).ok_or_else(|| undo_txn::Error::Damaged("a key".into()))?)
}
