//! Which process began a transaction, so that a person can tell who holds a lock.
//!
//! An open transaction has its origin only in memory. A prepared one outlives its process, so it logs it.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use undo_format::key::Key;
use undo_tree::namespace::files::Files;
use undo_txn::{Engine, Plan, Xid};

use crate::{Origin, Result};

/// The origins of the transactions that have a handle.
#[derive(Clone, Debug, Default)]
pub(crate) struct Origins(Arc<Mutex<HashMap<Xid, Origin>>>);

/// Keeps one transaction in [`Origins`], until it is dropped.
#[derive(Debug)]
pub(crate) struct Registration {
    all: Origins,
    xid: Xid,
}

impl Origins {
    pub(crate) fn add(&self, xid: Xid, origin: Origin) -> Registration {
        self.0.lock().insert(xid, origin);
        Registration { all: self.clone(), xid }
    }

    fn get(&self, xid: Xid) -> Option<Origin> {
        self.0.lock().get(&xid).cloned()
    }
}

impl Registration {
    pub(crate) fn log(&self, plan: &Plan<Files>) -> Result<()> {
        self.all.get(self.xid).map_or(Ok(()), |origin| plan.annotate(&Key::Origin(self.xid).encode(), origin.encode()))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.xid);
    }
}

pub(crate) fn find(engine: &Engine<Files>, xid: Xid, is_prepared: bool) -> Result<Option<Origin>> {
    if !is_prepared {
        return Ok(engine.resource().part::<Origins>().get(xid));
    }
    engine.read(|view| {
        let Some(owner) = view.owner(&Key::Origin(xid).encode())? else { return Ok(None) };
        let origin = Origin::decode(&view.image(&owner)?);
        Ok(Some(origin.ok_or_else(|| undo_txn::Error::Damaged("a transaction's origin".into()))?))
    })
}
