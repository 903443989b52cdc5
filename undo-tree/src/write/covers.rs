//! The covers that stand, and keeping them apart from other transactions' changes.
//!
//! After a power cut, recovery takes any difference from a cover for a change of that cover's transaction. So a cover
//! leaves out what others own, and whoever is about to change something in it first withdraws it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use undo_cover::{Access, Cover, Guard};
use undo_disk::{Id, Obj};
use undo_format::key::{self, Key, Role};
use undo_txn::{Owner, Standing, View, Xid};

use super::planner::Planner;
use crate::namespace::files::Files;
use crate::{Error, Result};

/// A worker flushes the records of covered changes after this long.
pub(super) const FLUSH_BEHIND: Duration = Duration::from_millis(100);

#[derive(Debug)]
struct Logged {
    key: Vec<u8>,
    cover: Arc<Cover>,
    objects: HashSet<Id>,
}

/// Each transaction's cover, from when it is logged until it is withdrawn. The log changes only under this lock.
#[derive(Debug, Default)]
pub struct Covers(Mutex<HashMap<Xid, Logged>>);

impl Covers {
    pub(super) fn of(&self, xid: Xid) -> Option<Arc<Cover>> {
        self.0.lock().get(&xid).map(|logged| logged.cover.clone())
    }

    /// Logs `cover` in place of the transaction's last one.
    pub(super) fn log(&self, planner: &Planner, cover: Cover) -> Result<()> {
        let (plan, Some(image)) = (planner.plan, cover.encode()) else { return Ok(()) };
        let (key, mut all) = (Key::Cover(plan.xid(), cover.has_bytes()).encode(), self.0.lock());
        withdraw(plan, &mut all, |xid, _| xid == plan.xid())?;
        plan.needs_clean_up();
        plan.log_ahead(&key, image)?;
        all.insert(plan.xid(), Logged { key, objects: cover.objects().collect(), cover: Arc::new(cover) });
        plan.remind_at(Instant::now() + FLUSH_BEHIND);
        Ok(())
    }

    /// Withdraws the covers of other transactions that hold object `id`. Returns whether there were any.
    pub(super) fn withdraw_around(&self, view: &View<Files>, id: Id) -> Result<bool> {
        withdraw(view, &mut self.0.lock(), |xid, logged| xid != view.xid() && logged.objects.contains(&id))
    }

    /// Withdraws the cover of the view's transaction. Call it when that will change nothing more.
    pub fn withdraw_own(&self, view: &View<Files>) -> Result<()> {
        withdraw(view, &mut self.0.lock(), |xid, _| xid == view.xid()).map(drop)
    }

    /// Call it when a transaction is durably reverted. Recovery no longer looks at its cover then.
    pub fn forget(&self, xid: Xid) {
        self.0.lock().remove(&xid);
    }

    /// Withdraws the covers that have lapsed. The next flush makes that durable. The view must hold the latch, so that no
    /// plan which relies on one of them logs its records after this.
    pub fn withdraw_lapsed(&self, view: &View<Files>) -> Result<()> {
        let now = view.resource().disk.now();
        withdraw(view, &mut self.0.lock(), |_, logged| !logged.cover.stands_at(now)).map(drop)
    }

    /// Withdraws the covers that have lapsed, and asks for the next flush behind the others.
    pub fn flush_behind(&self, view: &View<Files>) -> Result<()> {
        self.withdraw_lapsed(view)?;
        if !self.0.lock().is_empty() {
            view.remind_at(Instant::now() + FLUSH_BEHIND);
        }
        Ok(())
    }

    fn is_in_anothers(&self, xid: Xid, id: Id) -> bool {
        self.0.lock().iter().any(|(&other, logged)| other != xid && logged.objects.contains(&id))
    }
}

fn withdraw(view: &View<Files>, all: &mut HashMap<Xid, Logged>, is_due: impl Fn(Xid, &Logged) -> bool) -> Result<bool> {
    let due: Vec<Xid> = all.iter().filter(|&(&xid, logged)| is_due(xid, logged)).map(|(&xid, _)| xid).collect();
    for xid in &due {
        view.withdraw(&all[xid].key)?;
        all.remove(xid);
    }
    Ok(!due.is_empty())
}

impl Planner<'_> {
    fn is_anothers(&self, owner: &Owner) -> bool {
        owner.xid != self.plan.xid() && (owner.standing != Standing::Ended || owner.is_unforced())
    }

    /// Whether another transaction has changed `obj`, may yet change it with no new record, or has it in its cover.
    fn is_in_others_hands(&self, obj: &Obj) -> Result<bool> {
        if self.plan.is_alone() {
            return Ok(false);
        }
        // Passing through a directory changes nothing of it.
        let lockers = if obj.is_dir() { Vec::new() } else { self.tree.log.lockers(obj.id())? };
        let owner = self.plan.owner(&Key::Object(obj.id()).encode())?;
        Ok(owner.iter().chain(&lockers).any(|owner| self.is_anothers(owner))
            || self.tree.files.part::<Covers>().is_in_anothers(self.plan.xid(), obj.id()))
    }
}

impl Guard for Planner<'_> {
    type Error = Error;

    fn admits(&self, dir: &Obj) -> Result<bool> {
        // An ended transaction's keys stay for a while, and passing over many of them would take long.
        const MOST: usize = 64 << 10;
        let slots = || self.plan.scan_all(&key::slots_of(dir.id()), &[], MOST);
        let slots = if self.plan.is_alone() { Vec::new() } else { slots()? };
        let is_shared =
            slots.len() == MOST || slots.iter().filter_map(|(_, it)| it.as_ref()).any(|it| self.is_anothers(it));
        Ok(!is_shared && !self.is_in_others_hands(dir)? && self.must_be_in_reach(dir).is_ok())
    }

    fn access(&self, obj: &Obj, wanted: Access) -> Result<Access> {
        let is_the_stores = obj.trail.depth == 1 && *obj.trail.name == *undo_home::STORE_DIR.as_bytes();
        Ok(match wanted {
            _ if is_the_stores || self.is_in_others_hands(obj)? => Access::Nothing,
            Access::Bytes if !self.tree.files.logs_contents_ahead => Access::Attributes,
            Access::Bytes if self.tree.log.has_role(obj.id(), self.plan.xid(), Role::Written)? => Access::Attributes,
            wanted => wanted,
        })
    }

    fn parent(&self, dir: &Obj) -> Result<Option<Obj>> {
        // A cached handle may have a trail from before a move, so the way up follows this directory's own.
        if dir.trail.depth == 1 { self.tree.root().map(Some) } else { Ok(dir.climb()?) }
    }

    fn is_awaited(&self) -> bool {
        self.plan.is_contended()
    }
}
