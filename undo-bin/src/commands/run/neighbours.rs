//! The recordings beside a run. Each ends its entry before the run changes what it has changed, so that the two entries
//! can be undone one after the other.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use undo_fs::Op;
use undo_fs::external::{Request, Subject};
use undo_journal::Spool;
use undo_journal::control::{self, Recordings};

const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Neighbours {
    root: PathBuf,
    /// `None` while nothing has been recorded on the root, and after a failure.
    recordings: Option<Recordings>,
    has_failed: bool,
}

impl Neighbours {
    pub(super) fn of(root: &Path) -> Neighbours {
        Neighbours { root: root.into(), recordings: None, has_failed: false }
    }

    /// The run is safe without them, so a failure only has it go on alone.
    fn heed(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            tracing::warn!(%error, "a recording's entry may take in this run's changes");
            (self.recordings, self.has_failed) = (None, true);
        }
    }

    pub(super) fn refresh(&mut self) {
        let mut refresh = || {
            if self.recordings.is_none() && !self.has_failed {
                self.recordings = Spool::find(&self.root)?.map(|spool| Recordings::new(spool, PATIENCE));
            }
            self.recordings.as_mut().map_or(Ok(()), Recordings::refresh)
        };
        let refreshed = refresh();
        self.heed(refreshed);
    }

    pub(super) fn before(&mut self, request: &Request) {
        let Some(recordings) = self.recordings.as_mut().filter(|all| !all.is_empty()) else { return };
        let paths = match request {
            Request::Apply(op) | Request::Discard(op, _) => match op {
                Op::Rename { from, to, .. } | Op::Link { from, to } => vec![from, to],
                Op::Unlink { path } | Op::Rmdir { path } | Op::Lock { path } => vec![path],
                _ => return,
            },
            Request::Announce { name, .. } => vec![&name.path],
            Request::Vacate(path) | Request::Await(Subject::Path(path)) | Request::Expose(Subject::Path(path), _) => {
                vec![path]
            }
            _ => return,
        };
        let paths = paths.into_iter().map(|path| path.as_os_str().as_encoded_bytes().into());
        let asked = recordings.ask(&control::Request::Yield(paths.collect()));
        self.heed(asked);
    }
}
