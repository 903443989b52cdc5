//! Files that have left the tree while the command had them open for writing. An undo or a rollback can put one back, and
//! no call would then announce the writes to it.

use std::io::Error;
use std::path::PathBuf;

use undo_disk::{Obj, bytes_of, unless};

use super::{Change, Recorder, Target, Unsaved};
use crate::finder::if_visible;
use crate::image;
use crate::stretch::Stretch;

pub(super) struct Stray {
    /// Its trail is where it was, and its `stat` is from the last look.
    pub(super) file: Obj,
    pub(super) appends: bool,
    pub(super) is_built: bool,
}

impl Stray {
    /// What has been written until `stretch` sealed the file is that one's.
    pub(super) fn catch_up_with(&mut self, stretch: &Stretch) {
        if let Some(left) = stretch.objects.get(&self.file.id()).and_then(|it| it.left.as_deref()) {
            (self.file.stat.size, self.file.stat.mtime) = (left.size, left.mtime);
        }
    }
}

impl Recorder {
    /// The last paths of the files that have been written unrecorded since the last call. Such a file may well be in the
    /// tree, under a name that no call has shown.
    pub fn written_strays(&mut self) -> std::io::Result<Vec<PathBuf>> {
        let mut written = Vec::new();
        for Stray { file, .. } in &mut self.strays {
            let (was, now) = (file.stat, file.node.stat()?);
            // The stretch may have come to the file by another name. What has been written since then is its own.
            let tracked = self.open.as_ref().and_then(|open| open.stretch.objects.get(&file.id()));
            let found = tracked.filter(|it| it.saved.is_some() || it.is_redated).and_then(|it| it.found.as_deref());
            if found.is_none() {
                file.stat = now;
            }
            if now.nlink > 0 && found.map_or((now.size, now.mtime), |it| (it.size, it.mtime)) != (was.size, was.mtime) {
                written.push(file.trail.path());
            }
        }
        Ok(written)
    }

    /// Saves each file that has come back to its name and is still open for writing, as at its opening. `is_open` is as
    /// in [`Cut`](super::Cut). Returns those for which that has failed, each with the cause. They are not tried again.
    #[must_use]
    pub fn save_returned(&mut self, is_open: &dyn Fn(u64) -> bool) -> Vec<(Change, Error)> {
        let mut unsaved = Vec::new();
        for stray in std::mem::take(&mut self.strays) {
            let Stray { ref file, appends, is_built } = stray;
            let write = Change::Write { file: Target { path: file.trail.path(), dir: None }, is_built, appends };
            match self.save_if_back(file, &write, is_open) {
                Ok(true) => {}
                Ok(false) | Err(Unsaved::NeedsCut) => self.strays.push(stray),
                Err(Unsaved::Failed(error)) => unsaved.push((write, error)),
            }
        }
        unsaved
    }

    /// Returns false if the file is still away, and still open.
    fn save_if_back(&mut self, file: &Obj, write: &Change, is_open: &dyn Fn(u64) -> bool) -> Result<bool, Unsaved> {
        let has_writer = image::open(file)?.map_or(Ok(None), |file| file.node.has_writer())?;
        if !has_writer.unwrap_or_else(|| is_open(file.stat.ino)) {
            return Ok(true);
        }
        let look = unless(rustix::io::Errno::NOTDIR, self.spool.root.lookup_path(bytes_of(&file.trail.path())));
        if if_visible(look)?.flatten().flatten().is_none_or(|found| found.id() != file.id()) {
            return Ok(false);
        }
        self.before(write, 0).map(|()| true)
    }
}
