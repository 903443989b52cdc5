//! Entries from recordings, which leave their stretches in a spool and never open the store: see `undo-journal`.

use std::io;
use std::time::Duration;

use rustix::io::Errno;
use undo_disk::Unsynced;
use undo_journal::control::{Recordings, Request};
use undo_journal::{Intake, Spool};
use undo_tree::namespace::files::Files;
use undo_txn::Engine;

use crate::Result;
use crate::archive::hook::HasArchive;

/// How long a recording may take to end its stretch. It may have to copy a large file that is open.
const PATIENCE: Duration = Duration::from_secs(60);
/// So many stretches share two syncs.
const AT_ONCE: usize = 256;

fn spool(files: &Files) -> Result<Option<Spool>> {
    let archive = files.archive().find(&files.home, &*files.disk)?;
    Ok(archive.map_or(Ok(None), |archive| Spool::within(&files.disk, archive))?)
}

fn recordings(files: &Files) -> Result<Option<Recordings>> {
    let mut recordings = spool(files)?.map(|spool| Recordings::new(spool, PATIENCE));
    Ok(recordings.as_mut().map_or(Ok(()), Recordings::refresh).map(|()| recordings)?)
}

/// Whether the root has a recording that has not ended.
pub(crate) fn is_under_way(files: &Files) -> Result<bool> {
    Ok(recordings(files)?.is_some_and(|recordings| !recordings.is_empty()))
}

/// Has each recording end its stretch.
pub(super) fn cut(files: &Files) -> Result<()> {
    Ok(recordings(files)?.map_or(Ok(()), |mut recordings| recordings.ask(&Request::Cut))?)
}

/// A stretch that fails for a reason of its own is rescued whole, so that it holds up no later one.
fn unless_stuck<T>(intake: &Intake, name: &[u8], outcome: io::Result<T>) -> io::Result<Option<T>> {
    const OWN: [Errno; 6] = [Errno::PERM, Errno::ACCESS, Errno::NOENT, Errno::NOTDIR, Errno::ISDIR, Errno::NOTEMPTY];
    match outcome {
        Err(error) if Errno::from_io_error(&error).is_some_and(|errno| OWN.contains(&errno)) => {
            tracing::warn!(%error, "no entry can be made of some recorded changes");
            intake.set_aside(name).map(|()| None)
        }
        outcome => outcome.map(Some),
    }
}

/// Makes entries of the stretches that have ended, oldest first.
pub(crate) fn take_in(engine: &Engine<Files>) -> Result<()> {
    let files = engine.resource();
    let (Some(spool), Some(archive)) = (spool(files)?, files.archive().existing()) else { return Ok(()) };
    let _alone = files.archive().taking_in.lock();
    let rescue =
        |dir: &_, obj: &_| Ok(files.rescue_from_history(dir, obj, "what a recording had saved, and no entry holds")?);
    let (scratch, ctimes) = (files.scratch(), &files.archive().ctimes);
    let note_ctimes = |file, found_and_left| ctimes.note_recorded(file, found_and_left);
    let intake =
        Intake { spool: &spool, scratch: &scratch, syncer: &files.syncer, rescue: &rescue, note_ctimes: &note_ctimes };
    for stretches in spool.ended()?.chunks(AT_ONCE) {
        let (mut manifests, mut renames) = (Unsynced::default(), Unsynced::default());
        let mut prepared = Vec::new();
        for (_, name) in stretches {
            prepared.extend(unless_stuck(&intake, name, intake.prepare(name, &mut manifests))?.map(|()| name));
        }
        ctimes.save(files, &mut manifests);
        files.syncer.sync(manifests)?;
        let number = || engine.read(|view| files.archive().next_number(view)).map_err(io::Error::from);
        for name in prepared {
            if unless_stuck(&intake, name, intake.file_away(name, archive, number, &mut renames))? == Some(true) {
                files.archive().note_change();
            }
        }
        ctimes.save(files, &mut renames);
        files.syncer.sync(renames)?;
    }
    Ok(())
}

/// [`take_in`], for a transaction that is about to get its number. A failure must not keep it from committing.
pub(crate) fn take_in_earlier(engine: &Engine<Files>) {
    if let Err(error) = take_in(engine) {
        tracing::warn!(%error, "recorded changes cannot be made into entries yet");
    }
}
