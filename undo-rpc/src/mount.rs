//! Asking a daemon for a mount. This crate knows nothing of FUSE: the server is given a function that mounts.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::request::Request;
use crate::{Client, Error, ErrorKind, Result};

/// What a client wants mounted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MountRequest {
    /// Where, as an absolute path.
    pub dir: PathBuf,
    /// The prepared transaction whose changes it is to show.
    pub gid: Option<String>,
    /// Whether other users may read it.
    pub allow_other: bool,
}

/// Makes mounts for the clients of a [`crate::Server::start_with_mounter`].
pub trait Mounter: Debug + Send + Sync {
    /// Mounts. Dropping the result must unmount.
    fn mount(&self, request: &MountRequest) -> Result<Box<dyn Debug + Send + Sync>>;
}

/// The mounts of one connection, which last until it closes.
#[derive(Debug, Default)]
pub(crate) struct Mounts {
    pub(crate) mounter: Option<Arc<dyn Mounter>>,
    made: Vec<Box<dyn Debug + Send + Sync>>,
}

impl Mounts {
    pub(crate) fn add(&mut self, request: &MountRequest) -> Result<()> {
        let mounter =
            self.mounter.as_ref().ok_or_else(|| Error::new(ErrorKind::Invalid, "this server makes no mounts"))?;
        if !request.dir.is_absolute() {
            return Err(Error::new(ErrorKind::Invalid, "`dir` must be an absolute path"));
        }
        self.made.push(mounter.mount(request)?);
        Ok(())
    }

    pub(crate) fn clear(&mut self) {
        self.made.clear();
    }
}

impl Client {
    /// Has the daemon serve the committed state at `dir`, until [`Client::unmount`] or the end of this connection.
    /// With a `gid`, it shows the changes of that prepared transaction too.
    pub fn mount(&mut self, dir: impl AsRef<Path>, gid: Option<&str>, allow_other: bool) -> Result<()> {
        let dir = std::path::absolute(dir)?.as_path().into();
        self.tell(Request::Mount { dir, gid: gid.map(Into::into), allow_other })
    }

    /// Unmounts all that this client has had mounted.
    pub fn unmount(&mut self) -> Result<()> {
        self.tell(Request::Unmount {})
    }
}
