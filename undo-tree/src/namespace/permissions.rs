//! Getting past a mode that locks out the file's own owner, and setting attributes back.
//!
//! Without root, undo may have to enter a directory of mode 000 or write to a read-only file. It lifts the mode for a
//! moment. That is a *system action*: a change that belongs to no transaction. Its undo image is durable first, and
//! it is taken back before the latch is released, or by recovery. So no caller of the store ever sees the lifted mode.

use rustix::io::Errno;
use undo_disk::{Obj, Stat};
use undo_format::attributes::{Attributes, Touched};
use undo_format::image::{Image, SystemActionImage, WELL_PAST};
use undo_state::FileType;

use crate::Result;
use crate::namespace::tree::Tree;

impl Tree<'_> {
    /// Runs `call`. If it is denied, gives the owner all permissions on those of `objs` that the process owns, for
    /// the time of a second try. Nobody sees that, even after a crash.
    pub fn with_permissions_lifted<T>(&self, objs: &[&Obj], mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let denied = match call() {
            Err(error) if error.is(Errno::ACCESS) => error,
            result => return result,
        };
        let (mut first_mark, mut nameless) = (None, Vec::new());
        let mut lift = |obj: &&Obj| -> Result<()> {
            let stat = obj.node.stat()?;
            if let Some(lifted) = self.lifted_mode(&stat) {
                first_mark.get_or_insert(self.begin_system_action(obj, stat.mode, None)?);
                nameless.extend((stat.nlink == 0).then(|| (obj.node.clone(), stat.mode)));
                obj.node.chmod(lifted)?;
            }
            Ok(())
        };
        let lifted = objs.iter().try_for_each(&mut lift);
        let Some(mark) = first_mark else { return lifted.and(Err(denied)) };
        let result = lifted.and_then(|()| call());
        // A system action is undone by name, and a staged file has none yet.
        let lowered = nameless.iter().try_for_each(|(node, mode)| node.chmod(*mode));
        self.view.undo_system_actions(mark).and(lowered.map_err(Into::into)).and(result)
    }

    /// The mode that [`Tree::with_permissions_lifted`] would give an object, if it would change it.
    pub fn lifted_mode(&self, stat: &Stat) -> Option<u32> {
        let lifted = stat.mode | if stat.kind == FileType::Dir { 0o700 } else { 0o600 };
        (stat.uid == self.files.disk.uid() && lifted != stat.mode).then_some(lifted)
    }

    pub fn begin_system_action(&self, obj: &Obj, mode: u32, rest: Option<Attributes>) -> Result<usize> {
        // An image's size is limited, so the trail is cut. The further ancestors of a very deep object are found by
        // their logged locations.
        let trail = obj.trail.ancestry().take(undo_txn::MAX_IMAGE / 1024).map(|trail| trail.place()).collect();
        self.files.handles.put(obj);
        let rest = rest.map(|attributes| (attributes, Some(self.files.disk.now().into())));
        self.view.begin_system_action(&SystemActionImage { id: obj.id(), mode, rest, trail }.encode())
    }

    pub fn undo_system_action(&self, image: &[u8]) -> Result<()> {
        let SystemActionImage { id, mode, rest, trail } = Image::decode(image)?;
        let Some(obj) = self.locate_along(id, &trail)? else { return Ok(()) };
        // After a crash another program may have been here first, and its changes stay.
        let stat = obj.node.stat()?;
        match rest {
            Some((old, time)) => {
                let mut target = self.attributes(&Obj { stat, ..obj.clone() })?;
                let is_edited = time.is_some_and(|time| stat.mtime.sec > time.sec + WELL_PAST.as_secs() as i64);
                target.take_from(&old, Touched::by_rewrite(!is_edited));
                self.put_back(&obj, stat, &target, false)?;
            }
            None if stat.mode != mode && stat.mode & 0o600 == 0o600 => {
                obj.node.chmod(mode)?;
                self.files.history.note_undone(&obj, stat.size)?;
            }
            None => {}
        }
        self.files.sync_now([&obj])
    }

    /// Gives `obj`, which is now as `stat` says, all of `attributes` but the size. See [`Attributes::impose`].
    pub fn put_back(&self, obj: &Obj, stat: Stat, attributes: &Attributes, has_xattrs: bool) -> Result<()> {
        let mut lifted = None;
        let protect = || self.begin_system_action(obj, attributes.mode, None).map(|mark| lifted = Some(mark));
        let stat = attributes.impose(&*obj.node, stat, has_xattrs, protect)?;
        lifted.map_or(Ok(()), |mark| self.view.undo_system_actions(mark))?;
        if stat.mtime != attributes.mtime {
            match obj.node.set_mtime(attributes.mtime).map_err(crate::Error::from) {
                // Only its owner may set a file's mtime, though others may write to it.
                Err(error) if error.is(Errno::PERM) && ![0, stat.uid].contains(&self.files.disk.uid()) => {
                    tracing::warn!(path = ?obj.trail.path(), "the mtime of another user's file cannot be restored");
                }
                set => set?,
            }
        }
        self.files.history.note_undone(obj, attributes.size)
    }
}
