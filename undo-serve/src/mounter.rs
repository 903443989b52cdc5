//! Making mounts of an open store, for this process and for its clients.

use std::fmt::Debug;
use std::path::Path;

use undo_fs::Store;
use undo_mount::{Mount, Options};
use undo_rpc::MountRequest;

/// Makes mounts of a store.
#[derive(Debug)]
pub struct Mounter(pub Store);

impl Mounter {
    /// Mounts the committed state at `dir`, with the changes of the transaction that is `held` under that name.
    pub fn at(&self, dir: &Path, held: Option<&str>, allow_other: bool) -> undo_rpc::Result<Mount> {
        let nodes = held.map_or_else(|| Ok(self.0.nodes()), |id| self.0.prepared_nodes(id))?;
        Ok(Mount::new(nodes, dir, &Options::default().allow_other(allow_other)).map_err(std::io::Error::other)?)
    }
}

impl undo_rpc::Mounter for Mounter {
    fn mount(&self, request: &MountRequest) -> undo_rpc::Result<Box<dyn Debug + Send + Sync>> {
        Ok(Box::new(self.at(&request.dir, request.gid.as_deref(), request.allow_other)?))
    }
}
