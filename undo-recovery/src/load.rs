//! Loading: the last checkpoint, and then each record that was logged after it.
//!
//! The log was made as durable as the checkpoint before that was written. So a log that ends before the checkpoint's position is
//! damaged, not torn by a crash, and is refused.

use std::sync::Arc;

use undo_record::Record;
use undo_txn::restart::{Checkpoint, RecoveredState};
use undo_txn::{Config, Error};
use undo_wal::storage::Storage;

/// The engine's state at the end of the log.
pub(crate) struct Loaded {
    pub(crate) state: RecoveredState,
    pub(crate) records_replayed: u64,
}

pub(crate) fn load(storage: Arc<dyn Storage>, config: &Config) -> Result<Loaded, Error> {
    let checkpoint = Checkpoint::load_newest(&*storage, config)?;
    let tail = checkpoint.replay_from();
    let log = undo_wal::Options::default()
        .segment_size(config.segment_size)
        .least_segment_size(config.least_segment_size)
        .durable_to(checkpoint.durable_to())
        .open_in(storage.clone())?;
    let mut state = RecoveredState::new(storage, checkpoint, log)?;
    state.configure(config);
    let mut records_replayed = 0;
    for entry in state.log().written_entries(tail) {
        let (position, bytes) = entry?;
        let len = bytes.len();
        let record = Record::decode(bytes.into()).map_err(|_| undo_wal::Error::Damaged(position))?;
        state.replay(position, record, len)?;
        records_replayed += 1;
    }
    Ok(Loaded { state, records_replayed })
}
