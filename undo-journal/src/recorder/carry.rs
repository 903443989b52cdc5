//! Carrying a file that is open for writing from one stretch to the next.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use undo_disk::Obj;
use undo_state::FileType;

use super::Unsaved;
use super::open::Open;
use super::strays::Stray;
use crate::finder::Finder;
use crate::image::{self, SMALL};
use crate::journal::Note;

/// Where the kernel says that `file` is, from `root`.
fn present_path(file: &Obj, root: &Path) -> io::Result<PathBuf> {
    let link = format!("/proc/self/fd/{}", file.node.descriptor().ok_or(Errno::BADF)?.as_raw_fd());
    Ok(std::fs::read_link(link)?.strip_prefix(root).or(Err(Errno::XDEV))?.into())
}

impl Open {
    /// The present paths of the directories that have been moved into the tree.
    pub(super) fn arrived_dirs(&self) -> io::Result<Vec<PathBuf>> {
        let (mut finder, mut paths) = (Finder::new(&self.spool.root), Vec::new());
        for (&id, object) in &self.stretch.objects {
            if object.has_arrived && object.latest().is_some_and(|it| it.kind == FileType::Dir) {
                paths.extend(finder.object(&self.stretch, id)?.map(|dir| dir.trail.path()));
            }
        }
        Ok(paths)
    }
}

/// The further paths at which the stretch has met `file`, and which it still has.
fn other_names(open: &Open, file: &Obj) -> io::Result<Vec<PathBuf>> {
    let (mut finder, mut paths) = (Finder::new(&open.spool.root), Vec::new());
    let places = open.stretch.objects.get(&file.id()).filter(|_| file.stat.nlink > 1).map_or(&[][..], |it| &it.places);
    for place in BTreeSet::from_iter(places).into_iter().filter(|place| place.as_place() != file.trail.place()) {
        let link = finder.occupant(&open.stretch, place)?.flatten().filter(|it| it.id() == file.id());
        paths.extend(link.map(|link| link.trail.path()));
    }
    Ok(paths)
}

/// Whether a lookup has failed because the path leads nowhere by now, or nowhere that is recorded.
fn is_out_of_reach(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Unsupported
        || matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::XDEV))
}

/// Seals a file that is still open for writing in `old`, and saves it for `next`. Both get the same bytes, so a write
/// that races the cut is in just one of the two entries. Returns whether it could be saved.
pub(super) fn carry(old: &mut Open, next: &mut Open, file: &Obj) -> io::Result<bool> {
    let Some(tracked) = old.stretch.objects.get(&file.id()) else { return Ok(true) };
    let (appends, is_built) = (tracked.appends == Some(true), tracked.is_built);
    // No time shows a write to a page that is mapped and dirty, so only a comparison can tell that there was none.
    let mut unchanged = tracked.saved.clone().filter(|saved| image::is_large(&file.stat) && saved.bytes.is_whole);
    old.compare(file.id(), (&file.node, file.stat.size))?;
    unchanged.take_if(|_| old.stretch.objects.get(&file.id()).is_none_or(|it| it.differs != Some(None)));
    let other_names = other_names(old, file)?;
    let bytes = (file.stat.size <= SMALL).then(|| image::read(file)).transpose()?;
    let mut save = || {
        let root = next.spool.root().to_owned();
        let mut find = |path: &Path| {
            next.walk(path).and_then(|found| Some(found).filter(|it| it.id() == file.id()).ok_or(Unsaved::NeedsCut))
        };
        // The command may yet remove any one of the file's names, and go on writing.
        for path in &other_names {
            match find(path) {
                Err(Unsaved::Failed(error)) if !is_out_of_reach(&error) => return Err(Unsaved::Failed(error)),
                _ => {}
            }
        }
        let found = find(&file.trail.path()).or_else(|_| find(&present_path(file, &root)?))?;
        next.carried.insert(file.id(), Obj { trail: found.trail, ..file.clone() });
        match &unchanged {
            // The copy that the old stretch has serves the next as it is.
            Some(saved) => {
                let copy = old.copy_of(&saved.bytes)?;
                next.papers()?.node.link(&copy.trail.name, &*copy.node)?;
                next.before_altering(file)?;
                next.note(Note::Saved(file.id(), saved.clone()));
            }
            None => next.save_bytes(file, appends, bytes.as_deref())?,
        }
        next.note_opening(file.id(), appends);
        is_built.then(|| next.note(Note::Built(file.id())));
        Ok::<_, Unsaved>(())
    };
    let is_saved = save().inspect_err(|error| tracing::debug!(%error, "an open file is not saved")).is_ok();
    if !next.carried.contains_key(&file.id()) {
        old.strays.push(Stray { file: file.clone(), appends, is_built });
    }
    old.seal(file, bytes)?;
    let saved = next.stretch.objects.get(&file.id()).and_then(|it| it.saved.as_deref());
    match saved.filter(|saved| saved.bytes.is_whole && image::is_large(&file.stat)) {
        Some(saved) if unchanged.is_none() => {
            old.compare(file.id(), (&next.copy_of(&saved.bytes)?.node, file.stat.size))?
        }
        _ => {}
    }
    Ok(is_saved)
}
