//! The log together with all that is derived from it: the transaction table and the version index.
//!
//! A record enters all three under one lock, which a checkpoint also takes, so no checkpoint sees half of one.

use std::sync::Arc;

use parking_lot::Mutex;
use undo_record::{Body, Lsn, Record, Xid};
use undo_wal::storage::Storage;
use undo_wal::{Backwards, Position, Wal};

use crate::erase::MustErase;
use crate::error::{Error, Result};
use crate::index::{Entry, Index};
use crate::table::{Logged, Table};

/// What the log adds to each record.
pub(crate) const FRAMING: u64 = 16;

/// The position of a segment's first record.
pub(crate) fn start_of(segment: u32) -> Position {
    Position::from(u64::from(segment) << 32 | u64::from(Position::FIRST.offset()))
}

#[derive(Debug)]
pub(crate) struct Journal {
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) wal: Wal,
    pub(crate) table: Mutex<Table>,
    pub(crate) index: Index,
    /// Orders appends and checkpoints. It guards the buffer that records are encoded in.
    pub(crate) order: Mutex<Vec<u8>>,
    /// Held for the whole of a checkpoint. It guards the number of the next index run.
    pub(crate) checkpointing: Mutex<u64>,
    pub(crate) must_erase: MustErase,
}

impl Journal {
    /// Logs a record, without flushing it.
    pub(crate) fn append(&self, xid: Xid, body: Body) -> Result<Lsn> {
        let record = Record::new(xid, body);
        let mut bytes = self.order.lock();
        bytes.clear();
        record.encode(&mut bytes)?;
        let position = self.wal.append(&bytes)?;
        self.take_in(position, record, bytes.len())
    }

    /// Brings the table and the index up to a record that is in the log.
    pub(crate) fn take_in(&self, position: Position, record: Record, len: usize) -> Result<Lsn> {
        let lsn = Lsn::new(position.into()).ok_or(undo_wal::Error::NoEntry(position))?;
        let must_erase = matches!(&record.body, Body::Change(change) if (self.must_erase)(&change.key, &change.image));
        self.table.lock().take_in(lsn, &record, len as u64 + FRAMING, must_erase);
        if let Some((key, entry)) = Entry::of(&record, lsn) {
            self.index.insert(key, entry);
        }
        Ok(lsn)
    }

    pub(crate) fn flush_to(&self, lsn: Lsn) -> Result<(), undo_wal::Error> {
        self.wal.flush_to(lsn.get().into())
    }

    /// A record of `xid`'s chain, and the link to the one before it.
    pub(crate) fn read_link(&self, xid: Xid, lsn: Lsn) -> Result<(Body, Option<Lsn>)> {
        Journal::follow_link(&mut self.wal.backwards(), xid, lsn)
    }

    /// [`Journal::read_link`], for a walk along the chain.
    pub(crate) fn follow_link(log: &mut Backwards, xid: Xid, lsn: Lsn) -> Result<(Body, Option<Lsn>)> {
        let position = Position::from(lsn.get());
        let record = Record::decode(log.read(position)?.into())?;
        match record.body {
            Body::Change(undo_record::Change { prev, .. }) | Body::Rewound { prev, .. }
                if record.xid == xid && prev < Some(lsn) =>
            {
                Ok((record.body, prev))
            }
            _ => Err(Error::Damaged(format!("the chain of transaction {xid} at {position}"))),
        }
    }

    /// Reads something from what the log says of `xid`.
    pub(crate) fn logged<T: Default>(&self, xid: Xid, get: impl FnOnce(&Logged) -> T) -> T {
        self.table.lock().txns.get(&xid).map(|txn| get(&txn.logged)).unwrap_or_default()
    }
}
