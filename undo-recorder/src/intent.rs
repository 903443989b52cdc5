//! What a stopped call is about to do to the tree.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};
use undo_disk::{Identity, RenameFlag};
use undo_home::STORE_DIR;
use undo_journal::{Arrival, Change, Recorder, Target};
use undo_trap::access::Access;
use undo_trap::builds::Builds;
use undo_trap::call::{self, At, Call, Open, Subject};
use undo_trap::caller::Caller;
use undo_trap::exclusions::Exclusions;
use undo_trap::in_flight::Names;
use undo_trap::mounts;
use undo_trap::resolve::{Entry, Found, Last, Walk};
use undo_trap::root::{Place, Root};
use undo_trap::stat::{Object, Stat};
use undo_trap::zones::{Zone, Zones};

/// What decides whether a change is recorded.
pub(crate) struct Scope {
    pub(crate) root: Root,
    pub(crate) exclusions: Exclusions,
    pub(crate) zones: Zones,
    pub(crate) builds: Builds,
    /// The names at which the command has made something in this stretch, where changes are not recorded.
    pub(crate) made_elsewhere: HashSet<(Identity, Vec<u8>)>,
}

/// So many of those names are remembered. What was made at another counts as older work when it is moved in.
const MAX_MADE_ELSEWHERE: usize = 50_000;

fn key(entry: &Entry) -> (Identity, Vec<u8>) {
    (entry.dir.stat.identity(), entry.name.clone())
}

#[derive(Debug, Default)]
pub(crate) struct Intent {
    pub(crate) change: Option<Change>,
    /// The absolute paths that it changes unrecorded, and that a user should hear of.
    pub(crate) unrecorded: Vec<PathBuf>,
    /// The names that it gives another meaning.
    pub(crate) renames: Names,
    /// Those that it gives to something new, through which no older object can be reached.
    pub(crate) makes: Names,
    /// Whether it opens a file of the store's log for writing, as only a process does that has the store open.
    pub(crate) opens_store: bool,
}

/// The reading of one call. An error says that the call is going to fail too.
pub(crate) struct Reading<'a> {
    pub(crate) scope: &'a mut Scope,
    pub(crate) recorder: &'a mut Recorder,
    pub(crate) caller: &'a Caller<'a>,
    pub(crate) intent: Intent,
}

impl Reading<'_> {
    pub(crate) fn read(mut self, call: &Call) -> Result<Intent> {
        let change = match call {
            Call::Open(open) | Call::UnknownOpen(open, _) => self.open(open)?,
            Call::Make(at, new) => self.make(at, Some(new))?,
            Call::Bind(_, at) => self.make(at, None)?,
            Call::Link(from, to) => self.link(from, to)?,
            Call::Rename(from, to, flag) => self.rename(from, to, *flag)?,
            Call::Unlink(at) => self.remove(at, false)?,
            Call::Rmdir(at) => self.remove(at, true)?,
            Call::Alter(subject, change) => self.alter(subject, change)?,
            Call::Access(Access::Reshape { fd, .. }) => self.write_through(*fd, |_, _| true)?,
            Call::Access(Access::StopAppending(fd) | Access::Unseen(fd)) => {
                self.write_through(*fd, |recorder, file| recorder.trusts_appends_to(file.identity()))?
            }
            _ => None,
        };
        Ok(Intent { change, ..self.intent })
    }

    fn is_on_roots_device(&self, stat: &Stat) -> bool {
        stat.device == self.scope.root.dir.stat.device
    }

    /// The target at `place`, which is that of `object`, or of its entry `name`. `None` if its changes are not recorded.
    fn target(&mut self, place: Place, object: &Object, name: Option<&[u8]>, is_dir: bool) -> Result<Option<Target>> {
        let dir = if name.is_some() { Some(object) } else { object.dir() }.map(|dir| dir.stat.identity());
        let path = match place {
            Place::Inside(path) if path.iter().any(|name| name == STORE_DIR) => return Ok(None),
            // An undo takes a new directory away whole, so no path in one is excluded.
            Place::Inside(path) => {
                let is_excluded = self.scope.exclusions.cover(&path, is_dir)
                    && !dir.is_some_and(|dir| self.recorder.has_made(dir))
                    && !self.recorder.has_made(object.stat.identity());
                // The recorder goes by this path, also if the call goes by a descriptor or from a working directory.
                self.caller.names.borrow_mut().add(path.iter().map(OsStr::as_bytes));
                return Ok((!is_excluded).then_some(Target { path, dir }));
            }
            Place::Outside if !self.scope.root.is_private(self.caller.proc, object)? => {
                mounts::path_of(self.caller.proc, self.caller.thread, object)?
            }
            Place::Outside | Place::Removed | Place::Home => None,
        };
        let path = path.map(|path| name.into_iter().fold(path, |dir, name| dir.join(OsStr::from_bytes(name))));
        let is_of_note = |path: &PathBuf| {
            let has_left_the_root = self.scope.zones.first_beneath_root(&self.caller.symlinks.borrow()).is_some();
            match self.scope.zones.of(path) {
                Zone::Repository | Zone::WorkTree | Zone::Other | Zone::Temporary { is_in_work_tree: true } => true,
                Zone::Temporary { .. } | Zone::Cache => has_left_the_root,
                Zone::Device | Zone::Kernel | Zone::StoreLinks => false,
            }
        };
        let path = path.filter(|path| path.is_absolute() && is_of_note(path));
        self.intent.unrecorded.extend(path);
        Ok(None)
    }

    fn place_of(&self, object: &Object) -> Result<Place> {
        self.scope.root.place_for(self.caller.proc, self.caller.thread, object)
    }

    fn name(&mut self, entry: &Entry, is_dir: bool) -> Result<Option<Target>> {
        if entry.is_dots() {
            return Err(Errno::INVAL);
        }
        let place = self.scope.root.entry_of(self.place_of(&entry.dir)?, &entry.name);
        self.target(place, &entry.dir, Some(&entry.name), is_dir)
    }

    /// [`Reading::name`], for a name that is to get something of the command's own.
    fn name_to_fill(&mut self, entry: &Entry, is_dir: bool) -> Result<Option<Target>> {
        self.intent.makes.add([&entry.name[..]]);
        let (target, made) = (self.name(entry, is_dir)?, &mut self.scope.made_elsewhere);
        if target.is_none() && entry.dir.stat.device == self.scope.root.dir.stat.device {
            if made.len() >= MAX_MADE_ELSEWHERE {
                made.clear();
            }
            made.insert(key(entry));
        }
        Ok(target)
    }

    fn object(&mut self, object: &Object) -> Result<Option<Target>> {
        self.target(self.place_of(object)?, object, None, object.stat.is_dir())
    }

    fn find(&self, subject: &Subject) -> Result<Object> {
        match subject {
            Subject::File(fd) | Subject::Descriptor(fd) => Object::new(self.caller.descriptor(*fd)?),
            Subject::Path { at, follows } => {
                Walk::new(self.caller, at).find(Last { follows: *follows, creates: false })?.existing()
            }
        }
    }

    fn is_built(&mut self) -> Result<bool> {
        self.scope.builds.include(self.caller)
    }

    fn write(&mut self, file: &Object, appends: bool) -> Result<Option<Change>> {
        let Some(file) = self.object(file)? else { return Ok(None) };
        Ok(Some(Change::Write { file, is_built: self.is_built()?, appends }))
    }

    fn open(&mut self, open: &Open) -> Result<Option<Change>> {
        let (flags, creates) = (open.flags, open.flags.contains(OFlags::CREATE));
        let must_be_new = creates && flags.contains(OFlags::EXCL);
        let follows = !must_be_new && !flags.contains(OFlags::NOFOLLOW);
        // A descriptor that can read can be mapped.
        let appends = flags.contains(OFlags::WRONLY | OFlags::APPEND) && !flags.contains(OFlags::TRUNC);
        let writes =
            flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) && !flags.contains(OFlags::DIRECTORY);
        let found =
            Walk::new(self.caller, &open.at).restricted(open.resolve, follows)?.find(Last { follows, creates })?;
        let change = match &found {
            Found::Object(file) if file.stat.kind == FileType::RegularFile && writes && !must_be_new => {
                self.write(file, appends)?
            }
            Found::Nothing(entry) if creates => match self.name_to_fill(entry, false)? {
                Some(at) => Some(Change::Make { at, is_built: self.is_built()?, appends }),
                None => None,
            },
            _ => return Ok(None),
        };
        let dir = match &found {
            Found::Object(file) => file.dir(),
            Found::Nothing(entry) => Some(&entry.dir),
        };
        self.intent.opens_store = dir.is_some_and(|dir| self.scope.root.is_log(&dir.stat));
        Ok(change)
    }

    fn make(&mut self, at: &At, new: Option<&call::New>) -> Result<Option<Change>> {
        let (entry, is_dir) = (Walk::new(self.caller, at).entry()?, matches!(new, Some(call::New::Dir { .. })));
        // `mkdir -p` tries each directory on the way.
        if Stat::at(&entry.dir.fd, &entry.name[..])?.is_some() {
            return Err(Errno::EXIST);
        } else if matches!(new, Some(call::New::Symlink { .. })) {
            self.intent.renames.add([&entry.name[..]]);
        }
        Ok(self.name_to_fill(&entry, is_dir)?.map(|at| Change::Make { at, is_built: false, appends: false }))
    }

    fn link(&mut self, from: &Subject, to: &At) -> Result<Option<Change>> {
        let (source, entry) = (self.find(from)?, Walk::new(self.caller, to).entry()?);
        let Some(to) = self.name(&entry, false)? else { return Ok(None) };
        self.intent.renames.add([&entry.name[..]]);
        let from = match self.place_of(&source)? {
            Place::Inside(path) if self.scope.root.holds(&path, &source.stat) => {
                self.target(Place::Inside(path), &source, None, false)?
            }
            _ => None,
        };
        let is_own = source.stat.links == 0
            || source.found_at.as_ref().is_some_and(|it| self.scope.made_elsewhere.contains(&key(it)));
        let arrival = from.is_none().then(|| Arrival { object: source.stat.identity(), is_own });
        Ok(Some(Change::Link { from, to, arrival }))
    }

    fn remove(&mut self, at: &At, is_dir: bool) -> Result<Option<Change>> {
        let entry = Walk::new(self.caller, at).entry()?;
        self.intent.renames.add([&entry.name[..]]);
        self.scope.made_elsewhere.remove(&key(&entry));
        Ok(self.name(&entry, is_dir)?.map(Change::Remove))
    }

    fn rename(&mut self, from: &At, to: &At, flag: Option<RenameFlag>) -> Result<Option<Change>> {
        let (from, to) = (Walk::new(self.caller, from).entry()?, Walk::new(self.caller, to).entry()?);
        let (moved, replaced) =
            (Stat::at(&from.dir.fd, &from.name[..])?.ok_or(Errno::NOENT)?, Stat::at(&to.dir.fd, &to.name[..])?);
        if from.dir.stat.mount != to.dir.stat.mount {
            return Err(Errno::XDEV);
        } else if flag == Some(RenameFlag::NoReplace) && replaced.is_some() {
            return Err(Errno::EXIST);
        }
        self.intent.renames.add([&from.name[..], &to.name[..]]);
        let [is_own, _] = [&from, &to].map(|entry| self.scope.made_elsewhere.remove(&key(entry)));
        let (source, is_exchange) = (key(&from), flag == Some(RenameFlag::Exchange));
        let from = self.name(&from, moved.is_dir())?;
        let to = if is_own { self.name_to_fill(&to, moved.is_dir()) } else { self.name(&to, moved.is_dir()) }?;
        let arrival = match (&from, &to, replaced) {
            (None, Some(_), _) => Some(Arrival { object: moved.identity(), is_own }),
            (Some(_), None, Some(other)) if is_exchange => Some(Arrival { object: other.identity(), is_own: false }),
            _ => None,
        };
        // The call may be read again.
        self.scope.made_elsewhere.extend((is_own && to.is_some()).then_some(source));
        Ok((from.is_some() || to.is_some()).then_some(Change::Rename { from, to, is_exchange, arrival }))
    }

    fn alter(&mut self, subject: &Subject, change: &call::Change) -> Result<Option<Change>> {
        let object = self.find(subject)?;
        let shuts = object.stat.is_dir() && matches!(change, call::Change::Mode(mode) if mode & 0o100 == 0);
        Ok(match change {
            call::Change::Length(_) if object.stat.kind == FileType::RegularFile => self.write(&object, false)?,
            call::Change::Length(_) | call::Change::Irreversible => None,
            _ if !shuts && self.is_on_roots_device(&object.stat) && self.recorder.is_free(object.stat.identity()) => {
                None
            }
            _ => {
                let (sets_mtime, identity) = (matches!(change, call::Change::Times { .. }), object.stat.identity());
                let target = self.object(&object)?;
                let is_held = self.is_on_roots_device(&object.stat) && self.recorder.holds(identity);
                // The kernel gives a removed file's descriptor a path too.
                if is_held && target.as_ref().is_none_or(|it| !self.scope.root.holds(&it.path, &object.stat)) {
                    Some(Change::AlterRemoved { object: identity, sets_mtime })
                } else {
                    target.map(|object| Change::Alter { object, sets_mtime, shuts })
                }
            }
        })
    }

    /// For a call that can overwrite the file of `fd`, if that `is_at_risk`.
    fn write_through(&mut self, fd: i32, is_at_risk: impl Fn(&Recorder, &Stat) -> bool) -> Result<Option<Change>> {
        let file = Object::new(self.caller.descriptor(fd)?)?;
        let is_due =
            file.stat.kind == FileType::RegularFile && file.stat.links > 0 && is_at_risk(self.recorder, &file.stat);
        if is_due { self.write(&file, false) } else { Ok(None) }
    }
}

/// The absolute paths of `change`, beneath `root`.
pub(crate) fn paths_of(root: &Path, change: &Change) -> Vec<PathBuf> {
    change.targets().map(|target| root.join(&target.path).components().collect()).collect()
}
