//! The tree as it is on the disk while the latch is held, and what the index says of it.

use std::cell::RefCell;
use std::path::PathBuf;

use bytes::Bytes;
use foldhash::HashSet;
use rustix::io::Errno;
use undo_txn::{Owner, View, Xid};

use crate::Result;
use crate::attributes::{Attributes, Touched};
use crate::disk::Stat;
use crate::error::unless;
use crate::files::Files;
use crate::image::{Image, MendImage, ObjectImage, SlotImage, State};
use crate::key::{self, Id, Key, Place, PlaceBuf, Role};
use crate::locations::Handles;
use crate::object::{Obj, path_of};
use crate::undo::GRACE;

const SCAN_PAGE: usize = 256;
/// Reading this many keys costs about as much as a new seek in the index.
const SKIP_PAGE: usize = 8;
/// A path that is made up for a message or a rescued file keeps about this many bytes of its end.
const MAX_LOGGED_PATH: usize = 4096;

pub(crate) struct Tree<'a> {
    pub(crate) view: &'a View<'a, Files>,
    pub(crate) files: &'a Files,
    /// The store's own, unless the caller needs trails that are up to date.
    pub(crate) handles: &'a Handles,
    /// Objects that a search has failed to find.
    pub(crate) missing: RefCell<HashSet<Id>>,
}

impl<'a> Tree<'a> {
    pub(crate) fn new(view: &'a View<'a, Files>) -> Self {
        Tree::with_handles(view, &view.resource().handles)
    }

    pub(crate) fn with_handles(view: &'a View<'a, Files>, handles: &'a Handles) -> Self {
        Tree { view, files: view.resource(), handles, missing: RefCell::default() }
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
        wanted: impl Fn(&Owner) -> bool,
        mut visit: impl FnMut(Key, &Owner) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut from = from.to_vec();
        loop {
            let page = self.view.scan(prefix, &from, SCAN_PAGE, &wanted)?;
            for (key, owner) in &page {
                if let Some(found) = visit(decode_key(key)?, owner)? {
                    return Ok(Some(found));
                }
            }
            match page.get(SCAN_PAGE - 1) {
                Some((last, _)) => from = key::after(last),
                None => return Ok(None),
            }
        }
    }

    /// The first thing that `visit` returns for the places of the notes that start with `prefix`.
    pub(crate) fn find_note<T>(
        &self,
        prefix: &[u8],
        mut visit: impl FnMut(Place, &Owner) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.find_key(
            prefix,
            prefix,
            |_| true,
            |key, owner| key.noted_place().map_or(Ok(None), |place| visit(place, owner)),
        )
    }

    /// The place of the first note that starts with `prefix`.
    pub(crate) fn first_note(&self, prefix: &[u8]) -> Result<Option<PlaceBuf>> {
        let Some((key, _)) = self.view.scan(prefix, &[], 1, |_| true)?.pop() else { return Ok(None) };
        Ok(decode_key(&key)?.noted_place().map(Into::into))
    }

    /// The transactions that have a note on an object, oldest first. It skips over the further notes of each.
    pub(crate) fn noters(&self, id: Id) -> Result<Vec<Owner>> {
        let (prefix, mut from, mut noters) = (key::notes_of(id), Vec::new(), Vec::new());
        loop {
            let page = self.view.scan_all(&prefix, &from, SKIP_PAGE)?;
            noters.extend(page.iter().filter_map(|(_, owner)| *owner));
            match page.get(SKIP_PAGE - 1).map(|(last, _)| decode_key(last)).transpose()? {
                Some(Key::Note { xid, .. } | Key::Arrival { xid, .. } | Key::Sought { xid, .. }) => {
                    from = key::notes_from(id, Xid::new(xid.get() + 1));
                }
                _ => break,
            }
        }
        noters.dedup_by_key(|noter| noter.xid);
        Ok(noters)
    }

    /// A path that this view's transaction knew an object by. It reads only the index, so it is for messages and
    /// names, and may mix the places of different times.
    pub(crate) fn logged_path(&self, mut id: Id) -> Result<PathBuf> {
        let (mut names, mut len) = (Vec::new(), 0);
        while id != Id::ROOT && len < MAX_LOGGED_PATH {
            let place =
                match (self.first_note(&key::notes_from(id, self.view.xid()))?, self.logged_image(Key::Object(id))?) {
                    (Some(place), _) => place,
                    (None, Some(image)) => ObjectImage::decode(&image)?.place.into(),
                    (None, None) => Place { dir: Id::ROOT, name: format!("inode-{id}").as_bytes() }.into(),
                };
            (id, len) = (place.dir, len + place.name.len() + 1);
            names.push(place.name);
        }
        Ok(names.iter().rev().map(|name| path_of(name)).collect())
    }

    pub(crate) fn has_role(&self, id: Id, xid: Xid, role: Role) -> Result<bool> {
        Ok(!self.view.scan(&key::notes_by(id, xid, role), &[], 1, |_| true)?.is_empty())
    }

    /// This view's transaction's hold on `key`, if it has changed it and it is not yet restored.
    pub(crate) fn own_change(&self, key: Key) -> Result<Option<Owner>> {
        Ok(self.view.owner(&key.encode())?.filter(|owner| owner.xid == self.view.xid() && owner.has_changed_it()))
    }

    /// The oldest image of such a key.
    pub(crate) fn own_image(&self, key: Key) -> Result<Option<Bytes>> {
        self.own_change(key)?.map(|own| self.view.image(&own)).transpose()
    }

    /// The oldest image of a key that this view's transaction has changed, also once the revert has passed it.
    pub(crate) fn logged_image(&self, key: Key) -> Result<Option<Bytes>> {
        let own = self.view.owner(&key.encode())?.filter(|owner| owner.xid == self.view.xid() && owner.has_image());
        own.map(|own| self.view.image(&own)).transpose()
    }

    /// It stays true once the revert has passed that record: the object may be in a slot that was logged earlier.
    pub(crate) fn has_made(&self, id: Id) -> Result<bool> {
        let Some(image) = self.logged_image(Key::Object(id))? else { return Ok(false) };
        Ok(matches!(ObjectImage::decode(&image)?.state, State::Made { .. }))
    }

    /// What the slot held before this view's transaction changed it, if it has.
    pub(crate) fn first_occupant(&self, place: Place) -> Result<Option<Option<Id>>> {
        self.own_image(Key::Slot(place))?.map(|image| Ok(SlotImage::decode(&image)?.occupant)).transpose()
    }

    /// `present`, with the old value of each attribute that transaction `xid` has changed. `first` and `touched` are
    /// from its first image of the object.
    pub(crate) fn undone(
        &self,
        xid: Xid,
        id: Id,
        first: &Attributes,
        touched: Option<Touched>,
        mut present: Attributes,
    ) -> Result<Attributes> {
        let touched = match touched {
            Some(touched) => touched,
            None => Touched::in_format_1(self.has_role(id, xid, Role::Written)?, self.has_role(id, xid, Role::Dated)?),
        };
        present.take_from(first, touched);
        if present == *first {
            return Ok(present);
        }
        // What still differs was changed later: by the transaction if it has logged that, or by another program.
        let mut later = self.view.scan(&key::attributes_by(id, xid), &[], usize::MAX, |_| true)?;
        later.sort_unstable_by_key(|(_, owner)| std::cmp::Reverse(owner.sequence()));
        for (key, owner) in later {
            if let Key::Attributes { touched, .. } = decode_key(&key)? {
                present.take_from(&Image::decode(&self.view.image(&owner)?)?, touched);
            }
        }
        present.take_from(first, touched);
        Ok(present)
    }

    pub(crate) fn attributes(&self, obj: &Obj) -> Result<Attributes> {
        Ok(Attributes::new(&obj.stat, self.insist(&[obj], || Ok(obj.node.xattrs()?))?))
    }

    /// What the disk has under `name`, whatever the directory's mode.
    pub(crate) fn lookup(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        self.insist(&[dir], || dir.lookup(name))
    }

    /// Like [`Tree::lookup`], where another filesystem that is mounted on the name counts as nothing.
    pub(crate) fn lookup_own(&self, dir: &Obj, name: &[u8]) -> Result<Option<Obj>> {
        unless(Errno::XDEV, self.lookup(dir, name)).map(Option::flatten)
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
        self.view.undo_system_actions(mark).and(result)
    }

    pub(crate) fn protect(&self, obj: &Obj, mode: u32, rest: Option<Attributes>) -> Result<usize> {
        // An image has a limit. The ancestors of a very deep object are found by their notes.
        let trail = obj.trail.ancestry().take(undo_txn::MAX_IMAGE / 1024).map(|trail| trail.place()).collect();
        self.files.handles.put(obj);
        let rest = rest.map(|attributes| (attributes, Some(self.files.disk.now().into())));
        self.view.begin_system_action(&MendImage { id: obj.id(), mode, rest, trail }.encode())
    }

    pub(crate) fn undo_system_action(&self, image: &[u8]) -> Result<()> {
        let MendImage { id, mode, rest, trail } = Image::decode(image)?;
        let Some(obj) = self.locate_along(id, &trail)? else { return Ok(()) };
        // After a crash another program may have been here first, and its changes stay.
        let stat = obj.node.stat()?;
        match rest {
            Some((old, time)) => {
                let mut target = self.attributes(&Obj { stat, ..obj.clone() })?;
                let is_edited = time.is_some_and(|time| stat.mtime.sec > time.sec + GRACE.as_secs() as i64);
                target.take_from(&old, Touched::by_rewrite(!is_edited));
                self.put_back(&obj, stat, &target, false)?;
            }
            None if stat.mode != mode && stat.mode & 0o600 == 0o600 => obj.node.chmod(mode)?,
            None => {}
        }
        self.files.sync_now([&obj])
    }

    /// Gives `obj`, which is now as `stat` says, all of `attributes` but the size. See [`Attributes::impose`].
    pub(crate) fn put_back(&self, obj: &Obj, stat: Stat, attributes: &Attributes, has_xattrs: bool) -> Result<()> {
        let mut lifted = None;
        let protect = || self.protect(obj, attributes.mode, None).map(|mark| lifted = Some(mark));
        let stat = attributes.impose(&*obj.node, stat, has_xattrs, protect)?;
        lifted.map_or(Ok(()), |mark| self.view.undo_system_actions(mark))?;
        if stat.mtime != attributes.mtime {
            match obj.node.set_mtime(attributes.mtime).map_err(crate::Error::from) {
                // Only its owner may set a file's mtime, though others may write to it.
                Err(error) if error.is(Errno::PERM) && ![0, stat.uid].contains(&self.files.disk.uid()) => {
                    tracing::warn!(path = ?obj.trail.path(), "the mtime of another user's file cannot be restored");
                    // Undo's own new mtime must not pass for another program's edit.
                    self.view.mark(&Key::Checked(obj.id(), self.view.xid(), stat.mtime).encode())?;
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
