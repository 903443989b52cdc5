//! Files that have left the tree while the command had them open for writing. An undo or a rollback can put one back, and
//! no call would then announce the writes to it.

use std::io::Result;

use undo_disk::{Obj, bytes_of, unless};

use super::{Change, Recorder, Target, Unsaved};
use crate::finder::if_visible;
use crate::image;

pub(super) struct Stray {
    /// Its trail is where it was.
    pub(super) file: Obj,
    pub(super) appends: bool,
}

impl Recorder {
    /// Saves each file that has come back to its name and is still open for writing, as at its opening. `is_open` is as
    /// in [`Cut`](super::Cut).
    pub fn save_returned(&mut self, is_open: &dyn Fn(u64) -> bool) -> Result<()> {
        for index in (0..self.strays.len()).rev() {
            let stray = self.strays.swap_remove(index);
            let has_writer = image::open(&stray.file)?.map_or(Ok(None), |file| file.node.has_writer())?;
            if has_writer.unwrap_or_else(|| is_open(stray.file.stat.ino)) && !self.save_if_back(&stray)? {
                self.strays.push(stray);
            }
        }
        Ok(())
    }

    /// Returns false if that has to wait.
    fn save_if_back(&mut self, &Stray { ref file, appends }: &Stray) -> Result<bool> {
        let path = file.trail.path();
        let look = unless(rustix::io::Errno::NOTDIR, self.spool.root.lookup_path(bytes_of(&path)));
        if if_visible(look)?.flatten().flatten().is_none_or(|found| found.id() != file.id()) {
            return Ok(false);
        }
        match self.before(&Change::Write { file: Target { path, dir: None }, is_built: false, appends }, 0) {
            Ok(()) => Ok(true),
            Err(Unsaved::NeedsCut) => Ok(false),
            Err(Unsaved::Failed(error)) => Err(error),
        }
    }
}
