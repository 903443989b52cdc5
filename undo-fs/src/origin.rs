//! Which process began a transaction, so that a person can tell who holds a lock.
//!
//! An open transaction has its origin only in memory. A prepared one outlives its process, so it logs it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use parking_lot::Mutex;
use undo_txn::{Engine, Plan, Xid};

use crate::Result;
use crate::files::Files;
use crate::format::key::Key;

/// The process that began a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// Its number. The process of a prepared transaction may have ended since.
    pub pid: u32,
    /// Its command line.
    pub command: String,
    /// When the transaction began.
    pub began: SystemTime,
}

impl Origin {
    fn encode(&self) -> Vec<u8> {
        let began = self.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        [&began.to_le_bytes()[..], &self.pid.to_le_bytes(), self.command.as_bytes()].concat()
    }

    pub(crate) fn decode(image: &[u8]) -> Option<Origin> {
        let (&began, rest) = image.split_first_chunk()?;
        let (&pid, command) = rest.split_first_chunk()?;
        Some(Origin {
            pid: u32::from_le_bytes(pid),
            command: String::from_utf8_lossy(command).into(),
            began: SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(u64::from_le_bytes(began)))?,
        })
    }
}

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
        return Ok(engine.resource().origins.get(xid));
    }
    engine.read(|view| {
        let Some(owner) = view.owner(&Key::Origin(xid).encode())? else { return Ok(None) };
        let origin = Origin::decode(&view.image(&owner)?);
        Ok(Some(origin.ok_or_else(|| undo_txn::Error::Damaged("a transaction's origin".into()))?))
    })
}
