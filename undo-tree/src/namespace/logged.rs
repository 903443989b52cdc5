//! What the log says of objects and names. Nothing here touches the tree on the disk.
//!
//! Each question is a lookup or a prefix scan in the engine's version index, over the keys of [`undo_format::key`].
//! "Own" means logged by the transaction whose view this is.

use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;
use undo_disk::{Id, Place, PlaceBuf, path_of};
use undo_format::attributes::{Attributes, Touched};
use undo_format::image::{Image, ObjectImage, SlotImage, SpanImage, State};
use undo_format::key::{self, Key, Mtimes, Role, decode_key};
use undo_state::Timestamp;
use undo_txn::{Owner, Standing, View, Xid};

use crate::Result;
use crate::namespace::files::Files;

const SCAN_PAGE: usize = 256;
/// Reading this many keys costs about as much as a new seek in the index.
const SKIP_PAGE: usize = 8;
/// A path that is made up for a message or a rescued file keeps about this many bytes of its end.
const MAX_LOGGED_PATH: usize = 4096;

/// A run of blocks that has one image.
#[derive(Clone, Debug)]
pub struct Span {
    pub key: Bytes,
    pub range: Range<u64>,
    /// The transaction whose copy has the span's old bytes. `None` if the span was a hole.
    pub copied_by: Option<Xid>,
}

/// The facts about a transaction that undo needs for every key. They stay the same once the transaction is aborted.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    xid: Xid,
    has_command: bool,
    has_later_attributes: bool,
    gives_new_mtimes: bool,
    has_suspects: bool,
}

#[derive(Clone, Copy)]
pub struct Logged<'a> {
    pub(super) view: &'a View<'a, Files>,
    /// The transaction whose changes a reader sees. It is the view's own, or none.
    pub(super) reader: Xid,
    pub(super) profile: Option<Profile>,
}

impl Logged<'_> {
    /// Loads the profile of the view's transaction, which must be aborted. `known` carries the profile from one restore
    /// to the next.
    pub fn recall(&mut self, known: &mut Option<Profile>) -> Result<()> {
        let xid = self.view.xid();
        if known.is_none_or(|known| known.xid != xid) {
            let (has_command, has_later_attributes) = (self.has_command()?, self.has_later_attributes(xid)?);
            let gives_new_mtimes = self.gives_new_mtimes()?;
            let has_suspects = self.view.owner(&Key::HasSuspects(xid).encode())?.is_some();
            *known = Some(Profile { xid, has_command, has_later_attributes, gives_new_mtimes, has_suspects });
        }
        self.profile = *known;
        Ok(())
    }

    /// Whether a reader must use this owner's before-image in place of the live data.
    pub fn is_anothers_change(&self, owner: &Owner) -> bool {
        owner.xid != self.reader && owner.has_changed_it()
    }

    /// What a reader must use in place of the live data of `key`, if anything.
    pub fn before_image(&self, key: Key) -> Result<Option<Bytes>> {
        let owner = self.view.owner(&key.encode())?.filter(|owner| self.is_anothers_change(owner));
        owner.map(|owner| self.view.image(&owner)).transpose()
    }

    /// The first thing that `visit` returns for the keys from `from` on that start with `prefix`.
    pub fn find_key<T>(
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

    /// The first thing that `visit` returns for the locations in the intention locks that start with `prefix`.
    pub fn find_location<T>(
        &self,
        prefix: &[u8],
        mut visit: impl FnMut(Place, &Owner) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.find_key(
            prefix,
            prefix,
            |_| true,
            |key, owner| key.location().map_or(Ok(None), |place| visit(place, owner)),
        )
    }

    /// The location in the first intention lock that starts with `prefix`.
    pub fn first_location(&self, prefix: &[u8]) -> Result<Option<PlaceBuf>> {
        let Some((key, _)) = self.view.scan(prefix, &[], 1, |_| true)?.pop() else { return Ok(None) };
        Ok(decode_key(&key)?.location().map(Into::into))
    }

    /// The transactions that have an intention lock on an object, oldest first. It skips over the further locks of
    /// each.
    pub fn lockers(&self, id: Id) -> Result<Vec<Owner>> {
        let (prefix, mut from, mut lockers) = (key::intentions_of(id), Vec::new(), Vec::new());
        loop {
            let page = self.view.scan_all(&prefix, &from, SKIP_PAGE)?;
            lockers.extend(page.iter().filter_map(|(_, owner)| *owner));
            match page.get(SKIP_PAGE - 1).map(|(last, _)| decode_key(last)).transpose()? {
                Some(
                    Key::Intention { xid, .. }
                    | Key::Arrival { xid, .. }
                    | Key::Obsolete(xid, _)
                    | Key::Sought { xid, .. },
                ) => {
                    from = key::intentions_from(id, Xid::new(xid.get() + 1));
                }
                _ => break,
            }
        }
        lockers.dedup_by_key(|locker| locker.xid);
        Ok(lockers)
    }

    /// Those of [`Logged::lockers`] whose changes a reader must not see.
    pub fn unfinished_lockers(&self, id: Id) -> Result<Vec<Xid>> {
        let is_hidden = |locker: &Owner| locker.xid != self.reader && locker.standing != Standing::Ended;
        Ok(self.lockers(id)?.into_iter().filter(is_hidden).map(|locker| locker.xid).collect())
    }

    /// A path that this view's transaction knew an object by. It reads only the index, so it is for messages and
    /// names, and may mix the places of different times.
    pub fn logged_path(&self, id: Id) -> Result<PathBuf> {
        self.logged_path_within(id, MAX_LOGGED_PATH)
    }

    /// [`Logged::logged_path`], or the end of it from the name that takes it past `limit` bytes.
    pub fn logged_path_within(&self, mut id: Id, limit: usize) -> Result<PathBuf> {
        let (mut names, mut len) = (Vec::new(), 0);
        while id != Id::ROOT && len < limit {
            let place = match self.first_location(&key::intentions_from(id, self.view.xid()))? {
                Some(place) => place,
                None => match self.logged_image(Key::Object(id))? {
                    Some(image) => ObjectImage::decode(&image)?.place.into(),
                    None => Place { dir: Id::ROOT, name: format!("inode-{id}").as_bytes() }.into(),
                },
            };
            (id, len) = (place.dir, len + place.name.len() + 1);
            names.push(place.name);
        }
        Ok(names.iter().rev().map(|name| path_of(name)).collect())
    }

    pub fn has_role(&self, id: Id, xid: Xid, role: Role) -> Result<bool> {
        Ok(!self.view.scan(&key::intentions_by(id, xid, role), &[], 1, |_| true)?.is_empty())
    }

    /// Whether this view's transaction has taken a directory with all that it holds. Locks outlast a rollback to a
    /// savepoint, so one that it has known to be empty since then does not count.
    pub fn has_taken_whole(&self, id: Id) -> Result<bool> {
        let last = |role| -> Result<Option<u64>> {
            let locks = self.view.scan(&key::intentions_by(id, self.view.xid(), role), &[], usize::MAX, |_| true)?;
            Ok(locks.iter().map(|(_, owner)| owner.sequence()).max())
        };
        last(Role::Whole)?.map_or(Ok(false), |whole| Ok(Some(whole) > last(Role::Emptied)?))
    }

    /// This view's transaction's hold on `key`, if it has changed it and it is not yet restored.
    pub fn own_change(&self, key: Key) -> Result<Option<Owner>> {
        Ok(self.view.owner(&key.encode())?.filter(|owner| owner.xid == self.view.xid() && owner.has_changed_it()))
    }

    /// The oldest image of `key`, if this view's transaction has changed the key and it is not yet restored.
    pub fn own_image(&self, key: Key) -> Result<Option<Bytes>> {
        self.own_change(key)?.map(|own| self.view.image(&own)).transpose()
    }

    /// The oldest image of a key that this view's transaction has changed, also once the revert has passed it.
    pub fn logged_image(&self, key: Key) -> Result<Option<Bytes>> {
        let own = self.view.owner(&key.encode())?.filter(|owner| owner.xid == self.view.xid() && owner.has_image());
        own.map(|own| self.view.image(&own)).transpose()
    }

    /// Whether this view's transaction has made the object. The answer stays true once the revert has passed that
    /// record, since the object may still be in a slot that was logged earlier.
    pub fn has_made(&self, id: Id) -> Result<bool> {
        let Some(image) = self.logged_image(Key::Object(id))? else { return Ok(false) };
        Ok(matches!(ObjectImage::decode(&image)?.state, State::Made { .. }))
    }

    /// What the slot held before this view's transaction changed it, if it has.
    pub fn first_occupant(&self, place: Place) -> Result<Option<Option<Id>>> {
        self.own_image(Key::Slot(place))?.map(|image| Ok(SlotImage::decode(&image)?.occupant)).transpose()
    }

    /// Whether transaction `xid` has changed, on any object, an attribute that its first image of that object does not
    /// cover.
    pub fn has_later_attributes(&self, xid: Xid) -> Result<bool> {
        match self.profile {
            Some(profile) if profile.xid == xid => Ok(profile.has_later_attributes),
            _ => Ok(self.view.owner(&Key::HasAttributes(xid).encode())?.is_some()),
        }
    }

    /// Whether only a cover has shown that this view's transaction may have changed object `id`.
    pub fn is_suspect(&self, id: Id) -> Result<bool> {
        Ok(self.profile.is_none_or(|profile| profile.has_suspects)
            && self.has_role(id, self.view.xid(), Role::Suspect)?)
    }

    /// Whether a command has made or written anything in this view's transaction.
    pub fn has_command(&self) -> Result<bool> {
        match self.profile {
            Some(profile) => Ok(profile.has_command),
            None => Ok(self.view.owner(&Key::Command(self.view.xid()).encode())?.is_some()),
        }
    }

    /// Whether a command of this view's transaction has announced every name in directory `dir`. In a new directory one
    /// announcement stands for them all, also for a name that has been used before.
    pub fn has_announced_all_in(&self, dir: Id) -> Result<bool> {
        Ok(self.view.owner(&key::blanket_announcement(self.view.xid()))?.is_some() && self.has_made(dir)?)
    }

    /// Whether the rollback of this view's transaction gives the present time to files whose bytes it changes.
    pub fn gives_new_mtimes(&self) -> Result<bool> {
        if let Some(profile) = self.profile {
            return Ok(profile.gives_new_mtimes);
        }
        let chosen_at = |mtimes| -> Result<_> {
            Ok(self.view.owner(&Key::Mtimes(self.view.xid(), mtimes).encode())?.map(|owner| owner.sequence()))
        };
        Ok(chosen_at(Mtimes::Present)? > chosen_at(Mtimes::Old)?)
    }

    /// Whether the undo of transaction `xid` has given files this `mtime`.
    pub fn is_stamp(&self, xid: Xid, mtime: Timestamp) -> Result<bool> {
        Ok(self.view.owner(&Key::Stamp(xid, mtime).encode())?.is_some())
    }

    /// `present`, with the old value of each attribute that transaction `xid` has changed. `first` and `touched` are
    /// from its first image of the object.
    pub fn undone(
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
        if !self.has_later_attributes(xid)? {
            return Ok(present);
        }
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

    /// The first `limit` spans of a file that overlap `range`, and whose owner `wanted` accepts.
    pub fn spans(&self, id: Id, range: Range<u64>, limit: usize, wanted: impl Fn(&Owner) -> bool) -> Result<Vec<Span>> {
        let (mut from, mut spans) = (Key::Span(id, range.start.saturating_add(1)).encode(), Vec::new());
        while spans.len() < limit
            && let Some((key, owner)) = self.view.scan(&key::spans_of(id), &from, 1, &wanted)?.pop()
            && let Key::Span(_, end) = decode_key(&key)?
            && let SpanImage { start, is_copied } = Image::decode(&self.view.image(&owner)?)?
            && start < range.end
        {
            from = key::after(&key);
            spans.push(Span { key, range: start..end, copied_by: is_copied.then_some(owner.xid) });
        }
        Ok(spans)
    }

    /// The first own span of a file that overlaps `range`.
    pub fn own_span(&self, id: Id, range: Range<u64>) -> Result<Option<Span>> {
        Ok(self.spans(id, range, 1, |owner| owner.xid == self.view.xid())?.pop())
    }

    /// The first block of a file, from `offset` on, that has an own image. `u64::MAX` if there is none.
    pub fn next_own_block(&self, id: Id, offset: u64) -> Result<u64> {
        let (from, is_own) = (Key::Block(id, offset).encode(), |owner: &Owner| owner.xid == self.view.xid());
        let next = self.view.scan(&key::blocks_of(id), &from, 1, is_own)?.pop();
        Ok(match next.as_ref().map(|(key, _)| decode_key(key)).transpose()? {
            Some(Key::Block(_, offset)) => offset,
            _ => u64::MAX,
        })
    }
}
