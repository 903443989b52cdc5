use std::time::Duration;

/// The engine's settings. Start from [`Config::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// A transaction with at least this many bytes of undo is reverted in the background; a smaller one by the
    /// caller of `rollback`. Default 65536; 0 always defers.
    pub instant_abort_threshold: u64,
    /// How long a step waits for other transactions. Default 10 s.
    pub lock_timeout: Duration,
    /// The most undo that one transaction may log, in bytes. Default: no limit.
    pub max_undo_bytes: Option<u64>,
    /// How much log makes a checkpoint due. It bounds both memory and what recovery reads. Default 1 MiB.
    /// From 2,048 records up, each counts as at least 512 bytes.
    pub checkpoint_bytes: u64,
    /// A number that stays the same only while nothing unsynced can have been lost, as `undo_disk::Disk::boot` gives it.
    /// With one, most checkpoints are not synced, serve only a restart with the same number, and are due after half as
    /// many records. After a power cut recovery then reads up to four times `checkpoint_bytes`. Default: none.
    pub boot: Option<u128>,
    /// The size of a log segment. Default 4 MiB.
    pub segment_size: u32,
    /// The size that segments start at, and that [`crate::Engine::shrink`] leaves. Default: the same.
    pub least_segment_size: Option<u32>,
    /// How many records a revert undoes before it syncs and logs its progress. It bounds the work that a crash makes
    /// it repeat. A record counts half while two threads share the revert. Default 8192.
    pub revert_slice: usize,
    /// Whether the image of a key must not stay in the log once its transaction is finished. The engine then overwrites
    /// it, if it has at least four bytes: see [`crate::Engine::erase_finished`]. The answer must follow from the key and
    /// the image's length, since the image may be half overwritten. Default: never.
    pub must_erase: fn(key: &[u8], image: &[u8]) -> bool,
    /// With more transactions than this waiting for their revert or purge, `begin` first does a slice of that work.
    /// Default 4096.
    pub(crate) max_backlog: usize,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            instant_abort_threshold: 65536,
            lock_timeout: Duration::from_secs(10),
            max_undo_bytes: None,
            checkpoint_bytes: 1 << 20,
            boot: None,
            segment_size: 4 << 20,
            least_segment_size: None,
            revert_slice: 8192,
            must_erase: |_, _| false,
            max_backlog: 4096,
        }
    }
}
