//! Observing a large commit on two threads.
//!
//! One thread goes down the log and finds the objects. The other reads the *plain* ones: small files that were not
//! changed in place, and of which the log therefore has nothing to say. Both work within one hold of the latch.

use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};

use undo_disk::{Disk, Obj};
use undo_entry::Facts;
use undo_tree::namespace::tree::Tree;

use super::examine::facts_on_disk;
use super::observe::Observer;
use crate::Result;

/// The most files that are handed over at a time.
pub(super) const HANDFUL: usize = 128;
/// So many handfuls can wait while the second thread is busy.
const QUEUED: usize = 4;
/// The largest plain file. A thread that wants the latch waits until the files in hand are read.
pub(super) const MAX_PLAIN: u64 = 32 << 10;
/// A hold of the latch takes so many of the observer's steps, or fewer if their observations take this many bytes.
const STEPS: usize = 16;
const MAX_WEIGHT: usize = 1 << 20;
/// A second thread is worth its start once the observer has met a handful, or this part of a revert's slice.
const LEAST_PART: usize = 64;

/// The facts of a file, or the file if it could not be read.
pub(super) type Examined = std::result::Result<Facts, Obj>;

fn examine(disk: &dyn Disk, files: Vec<Obj>) -> impl Iterator<Item = Examined> {
    files.into_iter().map(move |file| facts_on_disk(disk, &file).map_err(|_| file))
}

/// Does as [`Observer::advance_all`], on two threads if that is worth it. The second one then does `chore` first.
pub(super) fn advance(observer: &mut Observer, tree: &Tree, chore: &mut (dyn FnMut() + Send)) -> Result<bool> {
    let disk = &*tree.files.disk;
    // Beside another transaction, a reader may have to see that one's before-image of a file.
    if observer.objects < HANDFUL.min(tree.view.config().revert_slice / LEAST_PART)
        || !disk.has_second_core()
        || !tree.view.is_alone()
    {
        chore();
        return observer.advance_all(tree);
    }
    let (queue, handfuls) = sync_channel(QUEUED);
    let (mut queue, mut examined, mut outcome) = (Some(queue), Vec::new(), Ok(false));
    let (found, mut find) = (&mut examined, || outcome = queue.take().map_or(Ok(false), |it| lead(observer, tree, it)));
    disk.side_by_side(&mut find, &mut move || {
        chore();
        found.extend(handfuls.iter().flat_map(|files| examine(disk, files)));
    });
    examined.into_iter().for_each(|file| observer.note_examined(file));
    outcome.map(|is_last| is_last && observer.is_idle())
}

/// Takes the observer's steps, and queues the plain files. While the queue is full it reads them itself.
fn lead(observer: &mut Observer, tree: &Tree, queue: SyncSender<Vec<Obj>>) -> Result<bool> {
    let disk = &*tree.files.disk;
    for _ in 0..STEPS {
        observer.plain = Some(Vec::new());
        let is_last = observer.advance_all(tree);
        if let Err(TrySendError::Full(files) | TrySendError::Disconnected(files)) =
            observer.plain.take().filter(|files| !files.is_empty()).map_or(Ok(()), |files| queue.try_send(files))
        {
            examine(disk, files).for_each(|file| observer.note_examined(file));
        }
        if is_last? {
            return Ok(true);
        } else if tree.view.is_contended() || observer.dirty.is_crowded(disk) || observer.weight() > MAX_WEIGHT {
            break;
        }
    }
    Ok(false)
}
