//! Answering one stopped call. Whatever becomes of saving, the kernel then makes the call.

use std::cell::OnceCell;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};
use undo_disk::{Identity, bytes_of, into_path, path_of};
use undo_journal::control::{Recordings, Request};
use undo_journal::{Change, Cut, Recorder, Target, Unsaved};
use undo_trap::call::Call;
use undo_trap::caller::Caller;
use undo_trap::credentials::Proc;
use undo_trap::in_flight::{Flight, InFlight, Names, Watch};
use undo_trap::processes::Process;
use undo_trap::stat::Stat;
use undo_trap::sys::{Listener, Notification, Reply};
use undo_trap::table::Syscall;

use crate::captions::Captions;
use crate::descriptors;
use crate::intent::{Intent, Reading, Scope, paths_of};
use crate::marks::{MARK, RECORDER};

/// How often a call is read again because the stretch has ended, or its path may lead elsewhere.
const MAX_TRIES: usize = 8;
const SETUID: u32 = 0o4000;

pub(crate) struct Server {
    pub(crate) proc: Proc,
    pub(crate) scope: Scope,
    pub(crate) recorder: Recorder,
    pub(crate) captions: Captions,
    /// The root's other recordings. It is locked only while the server is not, since they may be asking too.
    pub(crate) others: Arc<Mutex<Recordings>>,
    pub(crate) has_others: bool,
    pub(crate) in_flight: InFlight,
    /// The processes that have opened the store, which keeps their changes in history itself. Each has its pidfd and its program.
    pub(crate) exempt: HashMap<u32, (OwnedFd, Option<Identity>)>,
    /// What the user has been told.
    pub(crate) told: HashSet<String>,
    /// The last call that has been served, and those that had been by the last two ticks.
    pub(crate) served: [u64; 3],
}

/// The server, until the recording ends.
pub(crate) type Guard<'a> = MutexGuard<'a, Option<Server>>;

/// What follows a cut.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    Entry,
    /// The rest of the same work, which the recorder has had to split in the middle of a command.
    Rest,
    /// Nothing, since the command has ended with this status.
    End(i32),
}

/// What has come of one reading of a call.
enum Turn {
    Reply(Reply),
    /// The other recordings must first let go of these paths.
    Ask(Vec<Vec<u8>>),
    Again,
}

/// Serves `call`, and replies to it. `waiting` has the calls that are received and not yet served.
pub(crate) fn serve(
    server: &mut Guard,
    listener: &Listener,
    call: &Notification,
    waiting: &[Notification],
) -> io::Result<()> {
    let (mut has_asked, mut tries) = (false, 0);
    let reply = loop {
        let Some(this) = server.as_mut() else { break Reply::Continue };
        tries += 1;
        match this.turn(call, waiting, has_asked, tries >= MAX_TRIES) {
            Turn::Reply(reply) => break reply,
            Turn::Again => {}
            Turn::Ask(paths) => {
                let others = this.others.clone();
                let asked = MutexGuard::unlocked(server, || others.lock().ask(&Request::Yield(paths)));
                server.iter_mut().zip(asked.err()).for_each(|(this, error)| this.warn(error.to_string()));
                has_asked = true;
            }
        }
    };
    Ok(listener.reply(call, reply).map(drop)?)
}

impl Server {
    /// Says each thing once, and then no more than a few.
    pub(crate) fn warn(&mut self, message: String) {
        if self.told.len() < 16 && self.told.insert(message.clone()) {
            tracing::warn!("{message}");
        }
    }

    pub(crate) fn report(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.warn(format!("some changes are not recorded: {error}"));
        }
    }

    fn turn(&mut self, call: &Notification, waiting: &[Notification], has_asked: bool, is_last: bool) -> Turn {
        self.served[0] = call.id;
        self.in_flight.note_call(call.thread);
        let caught_up = self.recorder.catch_up(call.thread);
        self.report(caught_up);
        let Some(syscall) = Syscall::from_number(call.number).filter(|_| !call.is_foreign) else {
            match i64::from(call.number) {
                _ if call.is_foreign => self.name_process(call.thread),
                libc::SYS_execve => self.before_exec(call),
                _ => {}
            }
            return Turn::Reply(Reply::Continue);
        };
        if syscall == Syscall::Symlinkat && call.args[1] as i32 == RECORDER {
            return Turn::Reply(self.answer_from_inside(call, waiting));
        }
        let is_harmless = matches!(syscall, Syscall::Fcntl | Syscall::Pwritev2) && !self.recorder.trusts_appends();
        if is_harmless || self.is_exempt(call.thread) {
            return Turn::Reply(Reply::Continue);
        }
        let Some((intent, uses)) = self.read(syscall, call) else { return Turn::Reply(Reply::Continue) };
        intent.unrecorded.into_iter().for_each(|path| self.captions.watch(path));
        if intent.opens_store {
            self.exempt(call.thread);
        }
        if let Some(change) = intent.change.as_ref().filter(|_| self.has_others && !has_asked) {
            return Turn::Ask(change.targets().map(|target| bytes_of(&target.path).into()).collect());
        }
        // A call that seems to fail, or to lead elsewhere, may yet change the tree if a name on its way changes first.
        let mut changes = Names::default();
        if intent.change.is_some() {
            changes = intent.renames;
            changes.add_absent(&intent.makes);
        }
        let is_outdated = self.in_flight.await_conflicts(&Watch { proc: &self.proc, waiting }, &uses, &changes);
        if !is_last && is_outdated == Ok(true) {
            return Turn::Again;
        }
        let Some(change) = intent.change else {
            self.in_flight.add(&self.proc, Flight { call: *call, uses, changes });
            return Turn::Reply(Reply::Continue);
        };
        match self.recorder.before(&change, call.thread) {
            Err(Unsaved::NeedsCut) if !is_last => match self.end_stretch(waiting, Next::Rest) {
                Ok(()) => return Turn::Again,
                Err(error) => self.let_through(&change, error),
            },
            Err(unsaved) => self.let_through(&change, unsaved.into()),
            Ok(()) => {}
        }
        self.in_flight.add(&self.proc, Flight { call: *call, uses, changes });
        Turn::Reply(Reply::Continue)
    }

    /// The call's intent, and the names that its paths go through. `None` if it can need nothing done.
    fn read(&mut self, syscall: Syscall, call: &Notification) -> Option<(Intent, Names)> {
        // Archivers make up to three calls on the descriptor of each file that they have made.
        let device = self.scope.root.dir.stat.device;
        let stat = |fd| self.proc.follow(call.thread, fd, |dir, link| Stat::following(dir, link)).ok();
        let altered = Call::altered_descriptor(syscall, call.args).and_then(stat);
        if altered.is_some_and(|it| it.device == device && !it.is_dir() && self.recorder.is_free(it.identity())) {
            return None;
        }
        let caller = Caller::watched(&self.proc, call.thread);
        let decoded = Call::decode(&caller, syscall, call.args);
        let is_hidden = matches!(decoded, Err(Errno::PERM) | Ok(Call::ByHandle));
        let reading = Reading {
            scope: &mut self.scope,
            recorder: &mut self.recorder,
            caller: &caller,
            intent: Intent::default(),
        };
        let (intent, mut uses) = (decoded.and_then(|decoded| reading.read(&decoded)), caller.names.take());
        match intent {
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::IO | Errno::STALE)) => {
                self.name_process(call.thread);
                self.report(Err(errno.into()));
            }
            Err(Errno::NOENT) => uses.add_absent(&uses.clone()),
            _ if is_hidden => self.name_process(call.thread),
            _ => {}
        }
        Some((intent.unwrap_or_default(), uses))
    }

    /// Has the entry name a change that could not be saved.
    fn let_through(&mut self, change: &Change, error: io::Error) {
        use ErrorKind::{
            CrossesDevices, FileTooLarge, InvalidFilename, NotADirectory, NotFound, PermissionDenied, Unsupported,
        };
        // The entry names a path only if it has changed, so a call that fails too leaves no trace.
        paths_of(self.scope.root.path(), change).into_iter().for_each(|path| self.captions.watch(path));
        if !matches!(
            error.kind(),
            CrossesDevices | FileTooLarge | InvalidFilename | NotADirectory | NotFound | PermissionDenied | Unsupported
        ) {
            self.report(Err(error));
        }
    }

    fn process_of(&self, thread: u32) -> u32 {
        self.proc.status(thread).map_or(thread, |status| status.process)
    }

    fn name_process(&mut self, thread: u32) {
        self.captions.name_process(Process::of(self.process_of(thread)).name);
    }

    fn exempt(&mut self, thread: u32) {
        let process = self.process_of(thread);
        let pidfd =
            Pid::from_raw(process as i32).and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok());
        self.exempt.extend(pidfd.map(|pidfd| (process, (pidfd, program_of(process)))));
    }

    fn is_exempt(&mut self, thread: u32) -> bool {
        let is_alive =
            |pidfd: &OwnedFd| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(0);
        self.exempt.retain(|_, (pidfd, _)| is_alive(pidfd));
        // `undo-bin diff` becomes its pager, which has no store open.
        let is_same_program =
            |process| self.exempt.get(&process).is_some_and(|(_, program)| *program == program_of(process));
        !self.exempt.is_empty() && is_same_program(self.process_of(thread))
    }

    /// Tells the user why a setuid program is about to fail.
    fn before_exec(&mut self, call: &Notification) {
        let path = Caller::watched(&self.proc, call.thread).path(call.args[0]).map(into_path).unwrap_or_default();
        let program = path.is_absolute().then(|| Stat::following(rustix::fs::CWD, &path).ok()).flatten();
        if program.is_some_and(|it| it.mode & SETUID != 0 && it.uid != self.proc.own.credentials.uid) {
            self.warn(format!(
                "{path:?} is setuid, and gains no rights inside a recording; run it from another terminal"
            ));
        }
    }

    /// Answers a process that has reached the recorder through the filter. A mark returns 0, or an `errno`.
    fn answer_from_inside(&mut self, call: &Notification, waiting: &[Notification]) -> Reply {
        let caller = Caller::watched(&self.proc, call.thread);
        let (Ok(target), Ok(name)) = (caller.path(call.args[0]), caller.path(call.args[2])) else {
            return Reply::Continue;
        };
        if name != MARK.as_bytes() {
            return Reply::Return(0);
        }
        let label = String::from_utf8_lossy(target.get(1..).unwrap_or_default()).into();
        let cwd = std::fs::read_link(format!("/proc/{}/cwd", call.thread)).ok();
        Reply::Return(
            self.mark(Some(label), cwd, waiting)
                .map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO).into(), |()| 0),
        )
    }

    fn mark(&mut self, label: Option<String>, cwd: Option<PathBuf>, waiting: &[Notification]) -> io::Result<()> {
        self.captions.mark(label, cwd);
        self.cut(waiting)
    }

    fn cut(&mut self, waiting: &[Notification]) -> io::Result<()> {
        self.end_stretch(waiting, Next::Entry)
    }

    pub(crate) fn end_stretch(&mut self, waiting: &[Notification], next: Next) -> io::Result<()> {
        self.in_flight.await_all(&Watch { proc: &self.proc, waiting })?;
        let open_files = OnceCell::new();
        let is_open = |inode| open_files.get_or_init(descriptors::open_inodes).contains(&inode);
        let (status, work) = match next {
            Next::Entry => (None, Some(SystemTime::now())),
            Next::Rest => (None, Some(self.captions.work)),
            Next::End(status) => (Some(status), None),
        };
        self.name_written_strays()?;
        // This comes before the epilogue, so that a write between the two is not missed by both entries.
        let still_open = self.captions.still_open(&is_open);
        let (epilogue, next_tag) =
            (self.captions.epilogue(status).encode()?, work.map(|work| self.captions.tag(work)).transpose()?);
        let ended = self.recorder.cut(Cut { epilogue, next_tag, is_open: &is_open })?;
        self.captions.begin_entry(work.unwrap_or(self.captions.work), ended.leaves_entry, still_open);
        ended.unsaved.into_iter().for_each(|path| self.captions.watch(self.scope.root.path().join(path)));
        if status.is_none() {
            self.save_returned(&is_open);
            self.save_open_beneath(&ended.arrived);
        }
        if next == Next::Entry {
            self.scope.made_elsewhere = HashSet::default();
        }
        Ok(())
    }

    /// Answers a request that has come over the socket.
    pub(crate) fn answer(&mut self, request: Request) -> io::Result<()> {
        match request {
            Request::Cut => self.cut(&[]),
            Request::Mark(label, cwd) => self.mark(label, Some(into_path(cwd)), &[]),
            Request::Yield(paths) => self.let_go_of(paths.iter().map(|path| path_of(path))),
            Request::Hello => {
                self.has_others = true;
                Ok(())
            }
        }
    }

    fn let_go_of<'p>(&mut self, paths: impl Iterator<Item = &'p Path>) -> io::Result<()> {
        for path in paths {
            // Every call on that name must be over, whatever it does.
            let mut name = Names::default();
            name.add(path.file_name().map(|name| bytes_of(name.as_ref())));
            self.in_flight.await_conflicts(&Watch { proc: &self.proc, waiting: &[] }, &Names::default(), &name)?;
            if self.recorder.has_changed(path)? {
                return self.cut(&[]);
            }
        }
        Ok(())
    }

    /// Lets half a second pass.
    pub(crate) fn tick(&mut self) -> io::Result<()> {
        self.scope.root.ancestry.get_mut().doubt();
        self.scope.builds.forget();
        // A call that was let continue so long ago is over, and a thread that computes since would be waited for.
        self.in_flight.forget_before(self.served[2]);
        self.served = [self.served[0], self.served[0].wrapping_add(1), self.served[1]];
        self.name_written_strays()?;
        self.recorder.tick(self.captions.news()?).map(|()| self.save_returned(&|_| true))
    }

    /// Saves the files that are open for writing beneath `dirs`, as at their opening.
    fn save_open_beneath(&mut self, dirs: &[PathBuf]) {
        let (root, dirs) = (self.scope.root.path().to_owned(), HashSet::from_iter(dirs.iter().map(PathBuf::as_path)));
        let open = if dirs.is_empty() { HashSet::default() } else { descriptors::files_open_for_writing() };
        for path in open.iter().flat_map(|path| path.strip_prefix(&root)) {
            if path.ancestors().any(|dir| dirs.contains(dir)) && !self.scope.exclusions.cover(path, false) {
                let write =
                    Change::Write { file: Target { path: path.into(), dir: None }, is_built: false, appends: false };
                if let Err(unsaved) = self.recorder.before(&write, 0) {
                    self.let_through(&write, unsaved.into());
                }
            }
        }
    }

    fn name_written_strays(&mut self) -> io::Result<()> {
        self.recorder.written_strays().map(|paths| paths.iter().for_each(|path| self.captions.name_file(path)))
    }

    fn save_returned(&mut self, is_open: &dyn Fn(u64) -> bool) {
        self.recorder.save_returned(is_open).into_iter().for_each(|(change, error)| self.let_through(&change, error));
    }
}

fn program_of(process: u32) -> Option<Identity> {
    Stat::following(rustix::fs::CWD, format!("/proc/{process}/exe")).ok().map(|it| it.identity())
}
