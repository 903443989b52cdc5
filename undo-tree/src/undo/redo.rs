//! Making again the changes of a commit that was promised, and not forced before a crash or a failed sync.
//!
//! | a name holds | redo |
//! |---|---|
//! | The staged file, as it was logged | Has nothing to do |
//! | The staged file, empty or torn; the old object; or nothing, if it was free or the power may have been cut | Makes the change. What it displaces is discarded for a day, and rescued if another program may have written it |
//! | One of those two, which another program has provably written since | Leaves it, and rescues the commit's bytes if they may be lost |
//! | Anything else | Leaves it: another program has replaced it, or redo itself has |
//!
//! A new file is synced before it gets its name, so a crash during redo leaves nothing half done.

use rustix::io::Errno;
use undo_disk::{Id, Obj, Place, RenameFlag, path_of};
use undo_format::attributes::Attributes;
use undo_format::image::{Image, WELL_PAST};
use undo_format::key::Key;
use undo_format::redo::{NameChange, Redo};
use undo_state::Timestamp;

use super::discards::Life;
use super::rescue::{flatten, link_once};
use super::{Discards, Restorer};
use crate::Result;
use crate::namespace::dirty::Dirty;
use crate::namespace::stash::Bin;

/// What the time and the boot say of a commit.
#[derive(Clone, Copy)]
struct Circumstances {
    /// A ctime after this is another program's.
    late: Timestamp,
    /// Whether the machine has provably stayed up, so that no change which was made is lost.
    has_stayed_up: bool,
    /// Whether, besides, the changes are known to have been made.
    is_made: bool,
}

impl Restorer<'_> {
    /// Redoes the view's transaction, and notes in `dirty` all that it has changed, then or now.
    pub fn redo(&self, dirty: &mut Dirty) -> Result<()> {
        let (tree, xid) = (self.tree, self.tree.view.xid());
        let image = tree.log.logged_image(Key::Redo(xid))?.unwrap_or_default();
        let Redo { time, boot, changes } = Image::decode(&image)?;
        let has_stayed_up = boot.is_some() && boot == tree.view.config().boot;
        let is_made = has_stayed_up && tree.view.owner(&Key::Applied(xid).encode())?.is_some();
        let late = Timestamp { sec: time.sec.saturating_add(WELL_PAST.as_secs() as i64), ..time };
        for change in &changes {
            let is_settled = match self.redo_change(change, Circumstances { late, has_stayed_up, is_made }, dirty) {
                // Another program may remove the directory after it has been found.
                Err(error) if super::is_undeletable(&error) || error.is(Errno::NOENT) => false,
                redone => redone?,
            };
            if !is_settled {
                let (id, data) =
                    change.new.as_ref().map_or((Id::ROOT, &b"a commit has removed this"[..]), |new| (new.0, new.2));
                let why = "what a commit has left at a name that another program has changed since a crash";
                let ending = if change.new.is_some() { "new-content" } else { "unrestored" };
                self.rescue_left((id, change.place), ending, data, why, dirty)?;
            }
        }
        Ok(())
    }

    /// Returns false if the change may be lost, and cannot be made.
    fn redo_change(&self, change: &NameChange, known: Circumstances, dirty: &mut Dirty) -> Result<bool> {
        let (tree, NameChange { place, old, new }) = (self.tree, change);
        let Some(dir) = tree.directory(place.dir)? else { return Ok(known.is_made) };
        tree.files.touch_slot(dirty, &dir, place.name);
        let Some(live) = tree.lookup_own(&dir, place.name)? else {
            // On btrfs a power cut can keep half of the exchange: the old file has left, and the new one is lost.
            let is_due = new.as_ref().filter(|_| !known.is_made && (old.is_none() || !known.has_stayed_up));
            return is_due
                .map_or(Ok(()), |(_, wanted, data)| self.refill(&dir, place.name, None, Some((wanted, data)), dirty))
                .map(|()| true);
        };
        let (version, is_late) = ((live.stat.size, live.stat.mtime), live.stat.ctime > known.late);
        let mut wanted = new.as_ref().map(|(_, attributes, data)| (attributes.clone(), *data));
        let may_be_edited = match (old, new) {
            (Some((id, size, mtime)), _) if *id == live.id() => match version != (*size, *mtime) {
                _ if known.is_made => return Ok(true),
                true if is_late => return Ok(false),
                is_edited => is_edited,
            },
            (_, Some((id, logged, data))) if *id == live.id() => {
                tree.files.touch(dirty, [&live]);
                let ((bytes, has_hole), is_others_turn) =
                    (self.read_from_disk(&live, data.len() + 1)?, is_late || known.has_stayed_up);
                let is_whole = bytes == *data && !has_hole;
                if is_others_turn && version != (logged.size, logged.mtime) {
                    return Ok(is_whole || known.has_stayed_up);
                }
                let present = tree.attributes(&live)?;
                if is_whole && (is_others_turn || present == *logged) {
                    return Ok(true);
                } else if is_others_turn {
                    wanted = Some((present, *data));
                }
                let is_torn =
                    bytes.len() <= data.len() && bytes.iter().zip(*data).all(|(found, own)| [0, *own].contains(found));
                !is_torn
            }
            // A redo that was cut short may have displaced the staged file.
            (_, Some((staged, ..))) => return self.keep_displaced(*staged, *place, dirty).map(|()| true),
            _ => return Ok(true),
        };
        if may_be_edited {
            let (mut linked, path) = (Dirty::default(), tree.log.logged_path(dir.id())?.join(path_of(place.name)));
            tree.files.touch(&mut linked, [&live]);
            tree.files.rescue_link(&tree.files.rescue_dir(tree.view.xid(), &mut linked)?, &live, &path)?;
            tree.files.sync(linked)?;
        }
        self.refill(&dir, place.name, Some(&live), wanted.as_ref().map(|(it, data)| (it, *data)), dirty)?;
        // The link below gives the file a late ctime. If a second crash kept that and lost the replacement, the file would
        // pass for another program's work.
        tree.files.sync_now([&dir])?;
        self.keep_displaced(live.id(), *place, dirty).map(|()| true)
    }

    /// Links the file `id` among the discarded ones, if it is in the stash. A program that has opened it since the crash
    /// may yet write to it. It stays in the stash too, where an earlier transaction's undo may look for it.
    fn keep_displaced(&self, id: Id, from: Place, dirty: &mut Dirty) -> Result<()> {
        let tree = self.tree;
        let Some((_, file)) = tree.files.stash.fetch(tree.view.xid(), id, Bin::find)? else { return Ok(()) };
        let name = flatten(&tree.log.logged_path(from.dir)?.join(path_of(from.name)));
        tree.files.touch(dirty, [&file]);
        link_once(&tree.files.part::<Discards>().dir_for(tree, Life::Day, dirty)?, &file, &name).map(drop)
    }

    /// Up to `len` bytes of `file`, as the disk has them unless they are yet to be written, and whether they have a hole.
    fn read_from_disk(&self, file: &Obj, len: usize) -> Result<(Vec<u8>, bool)> {
        let (open, mut bytes) =
            (self.tree.with_permissions_lifted(&[file], || Ok(file.node.open(false)?))?, vec![0; len]);
        open.drop_cache()?;
        let len = open.read_at(&mut bytes, 0)?;
        bytes.truncate(len);
        Ok((bytes, len > 0 && open.next_hole(0)? < len as u64))
    }

    /// Makes `name` hold a new file, or nothing. What it holds now goes to the stash.
    fn refill(
        &self,
        dir: &Obj,
        name: &[u8],
        live: Option<&Obj>,
        new: Option<(&Attributes, &[u8])>,
        dirty: &mut Dirty,
    ) -> Result<()> {
        let (files, mut staged) = (self.tree.files, Dirty::default());
        let stage = |(attributes, data): (&Attributes, &[u8])| -> Result<Obj> {
            let node = dir.node.make_file(0o600)?;
            let file = dir.entry(name, node.clone(), node.stat()?);
            files.touch_written(&mut staged, &file);
            node.write_at(data, 0)?;
            attributes.impose(&*node, file.stat, false, || Ok::<_, crate::Error>(()))?;
            node.set_mtime(attributes.mtime)?;
            files.sync(staged).map(|()| file)
        };
        let file = new.map(stage).transpose()?;
        let Some(live) = live else {
            return Ok(file
                .map_or(Ok(None), |file| undo_disk::unless(Errno::EXIST, dir.node.link(name, &*file.node)))
                .map(drop)?);
        };
        let bin = files.bin_for(self.tree.view.xid(), live.id(), dirty)?;
        let Some(file) = file else {
            return bin
                .add(live.id(), |to| Ok(dir.node.rename(name, &*bin.0.node, to, RenameFlag::NoReplace)?))
                .map(drop);
        };
        let stashed = bin.add(live.id(), |stashed| Ok(bin.0.node.link(stashed, &*file.node)?))?;
        Ok(bin.0.node.rename(&stashed, &*dir.node, name, RenameFlag::Exchange)?)
    }
}
