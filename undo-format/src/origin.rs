//! Which process began a transaction.

use std::time::{Duration, SystemTime};

/// The process that began a transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The process id. The process of a prepared transaction may have ended since.
    pub pid: u32,
    /// Its command line.
    pub command: String,
    /// When the transaction began.
    pub began: SystemTime,
}

impl Origin {
    /// A process that began a transaction at this time.
    pub fn new(pid: u32, command: &str, began: SystemTime) -> Origin {
        Origin { pid, command: command.into(), began }
    }

    #[doc(hidden)]
    pub fn encode(&self) -> Vec<u8> {
        let began = self.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        [&began.to_le_bytes()[..], &self.pid.to_le_bytes(), self.command.as_bytes()].concat()
    }

    #[doc(hidden)]
    pub fn decode(image: &[u8]) -> Option<Origin> {
        let (&began, rest) = image.split_first_chunk()?;
        let (&pid, command) = rest.split_first_chunk()?;
        Some(Origin {
            pid: u32::from_le_bytes(pid),
            command: String::from_utf8_lossy(command).into(),
            began: SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(u64::from_le_bytes(began)))?,
        })
    }
}
