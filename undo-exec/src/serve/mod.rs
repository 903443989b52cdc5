//! Answering one stopped call.
//!
//! The supervisor itself makes each change that names a path beneath the root, on the very object that it has had
//! logged. Were the kernel to resolve the path again, another thread's rename could put an unlogged object there.
//! For the same reason a path that does not resolve fails here, and is not passed on. [`pass`] has the rules for
//! the calls that are.

mod alter;
mod arrive;
mod bind;
mod built;
mod confined;
mod make;
mod mtimes;
mod names;
mod open;
mod pass;
mod refills;
mod save;
mod saved;
mod scope;
mod testify;
mod write;

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use foldhash::HashSet;
use rustix::io::Errno;
use undo_fs::Op;
use undo_fs::external::{self, External, Failure};

use crate::affinity::Affinity;
use crate::builds::Builds;
use crate::call::{Call, Subject};
use crate::caller::Caller;
use crate::credentials::Proc;
use crate::disposal::Disposal;
use crate::edge::{Crossings, Edge, Surroundings};
use crate::exclusions::Exclusions;
use crate::in_flight::{InFlight, Watch};
use crate::landlock::Landlock;
use crate::notice::Audience;
use crate::policy::Policy;
use crate::repeats::{Answer, Repeats};
use crate::resolve::{Last, Walk};
use crate::root::Root;
use crate::stat::{Object, Stat};
use crate::sys::{Listener, Notification, Reply};
use crate::table::Syscall;
use crate::watched::{Access, Watchlist};
use crate::{Error, Notice, Process};
use mtimes::Mtimes;
use saved::SavedObjects;
use scope::Scope;

/// How often a call starts again because other transactions keep changing what its path leads to.
const MAX_TRIES: usize = 16;

/// Why a call gets no ordinary reply.
enum Stop {
    Fail(Errno),
    /// The call must start again: while it waited for a lock or for another call, its path came to lead elsewhere.
    Again,
    /// The call needs long work that is still under way, and is to be served again.
    Later,
    /// The call has waited too long for another transaction's lock.
    TimedOut(io::Error),
    Fatal(io::Error),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Stop {
        Stop::Fail(errno)
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Stop {
        match failure {
            Failure::Refused(errno) => Stop::Fail(Errno::from_raw_os_error(errno)),
            Failure::TimedOut(error) => Stop::TimedOut(error),
            Failure::Fatal(error) => Stop::Fatal(error),
        }
    }
}

impl Stop {
    /// For an error that leaves an object at `path` which the caller or the store does not know of.
    fn fatal<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> Stop {
        move |cause| {
            let cause = cause.into();
            Stop::Fatal(io::Error::new(cause.kind(), format!("{path:?}: {cause}")))
        }
    }
}

type Served<T = Reply> = Result<T, Stop>;

/// What has become of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Answered,
    PutOff,
}

const DONE: Reply = Reply::Return(0);

pub(crate) struct Server<'a> {
    txn: &'a mut dyn External,
    proc: Proc,
    root: Root,
    saved: SavedObjects,
    watchlist: Watchlist,
    affinity: Affinity,
    in_flight: InFlight,
    scope: Scope,
    repeats: Repeats,
    audience: Audience,
    /// The names of the processes whose memory could not be read.
    unreadable: HashSet<String>,
    /// The first lock timeout. The supervising thread reads it while a call is being served.
    timeout: Arc<OnceLock<String>>,
}

/// One call, and all that serving it takes.
struct Request<'a> {
    txn: &'a mut dyn External,
    root: &'a Root,
    saved: &'a mut SavedObjects,
    watchlist: &'a mut Watchlist,
    audience: &'a Audience,
    affinity: &'a mut Affinity,
    in_flight: &'a mut InFlight,
    scope: &'a mut Scope,
    watch: Watch<'a>,
    caller: &'a Caller<'a>,
    listener: &'a Listener,
    notification: &'a Notification,
    /// What an `open` has come to, on a kernel where the caller may not hear of it.
    opened: Option<Answer>,
    /// Whether the caller is part of a build, once [`Request::identify_caller`] has found that out.
    is_build: bool,
}

impl<'a> Server<'a> {
    pub(crate) fn new(txn: &'a mut dyn External, policy: &Policy, around: Surroundings) -> Result<Self, Error> {
        let proc = Proc::new().map_err(Error::Supervisor)?;
        let root = Root::open(&proc, txn.root()).map_err(Error::Supervisor)?;
        let exclusions = Exclusions::load(root.path(), &policy.excluded).map_err(Error::Exclusions)?;
        let log_ahead = external::Request::LogAhead { excluded: exclusions.lines() };
        txn.request(&log_ahead).map_err(|cause| Error::Transaction(cause.into()))?;
        let mtimes = if policy.keeps_mtimes { Mtimes::AlwaysOld } else { Mtimes::Old };
        Ok(Server {
            scope: Scope {
                exclusions,
                mtimes,
                builds: Builds::default(),
                too_large: HashSet::default(),
                landlock: Landlock::new(),
                untruncatable: HashSet::default(),
                disposal: Disposal::default(),
                outputs: Vec::new(),
                announced: None,
                refills: Default::default(),
                edge: Edge::new(root.path(), policy, around),
            },
            txn,
            proc,
            root,
            saved: SavedObjects::default(),
            watchlist: Watchlist::default(),
            affinity: Affinity::default(),
            in_flight: InFlight::default(),
            repeats: Repeats::default(),
            audience: policy.audience.clone(),
            unreadable: HashSet::default(),
            timeout: Arc::default(),
        })
    }

    /// Keeps the contents and attributes of these files out of the transaction.
    pub(crate) fn leave_alone(&mut self, files: Vec<Stat>) {
        self.scope.outputs = files;
    }

    pub(crate) fn timeout(&self) -> Arc<OnceLock<String>> {
        self.timeout.clone()
    }

    pub(crate) fn into_crossings(self) -> Crossings {
        self.scope.edge.crossings
    }

    pub(crate) fn connection(&self) -> Option<BorrowedFd<'_>> {
        self.txn.connection()
    }

    pub(crate) fn heartbeat(&mut self) -> Result<(), Error> {
        self.root.ancestry.get_mut().doubt();
        self.scope.builds.forget();
        self.scope.announced = None;
        self.scope.disposal.let_go();
        self.repeats.forget_ended(&self.proc);
        self.scope.refills.withdraw(self.txn).map_err(|cause| Error::Transaction(cause.into()))?;
        self.txn.heartbeat().map_err(Error::Transaction)?;
        self.report_writers()
    }

    /// How many objects the command has made or altered.
    pub(crate) fn changed_objects(&self) -> usize {
        self.saved.len()
    }

    /// `waiting` has the calls that are received and not yet served.
    pub(crate) fn serve(
        &mut self,
        listener: &Listener,
        notification: &Notification,
        waiting: &[Notification],
    ) -> Result<Turn, Error> {
        let syscall = Syscall::from_number(notification.number).ok_or(Errno::NOSYS);
        self.affinity.note_call(notification.thread);
        self.in_flight.note_call(notification.thread);
        // This is a fast path, since most writes are to ranges that are saved already, and there can be millions.
        let access = syscall.ok().and_then(|syscall| Access::decode(syscall, notification.args));
        let may_be_forbidden = syscall == Ok(Syscall::Ftruncate) && !self.scope.untruncatable.is_empty();
        if !may_be_forbidden && access.is_some_and(|access| self.watchlist.allows(&access)) {
            return listener.reply(notification, Reply::Continue).map(|_| Turn::Answered).map_err(Error::supervisor);
        }
        let Server { txn, proc, root, saved, watchlist, audience, affinity, in_flight, scope, .. } = self;
        let caller = &Caller::new(proc, notification.thread);
        let (txn, watch) = (&mut **txn, Watch { proc, waiting });
        let mut request = Request {
            txn,
            root,
            saved,
            watchlist,
            audience,
            affinity,
            in_flight,
            scope,
            watch,
            caller,
            listener,
            notification,
            opened: None,
            is_build: false,
        };
        let call = syscall.and_then(|syscall| request.decode(syscall));
        // The arguments just read belong to this call only if its thread has not gone on meanwhile.
        let call = request.confirm_if_interruptible().and(call);
        let served = call.as_ref().map_err(|&errno| Stop::Fail(errno)).and_then(|call| {
            if may_be_forbidden {
                request.judge_ftruncate(notification.args[0] as i32)?;
            }
            let repeated = self.repeats.take(caller.thread, call).and_then(|answer| request.repeat(answer));
            let mut tries = std::iter::repeat_with(|| request.answer(call)).take(MAX_TRIES);
            repeated.or_else(|| tries.find(|served| !matches!(served, Err(Stop::Again)))).unwrap_or(Err(Stop::Again))
        });
        let opened = request.opened;
        if call == Err(Errno::PERM) {
            self.note_unreadable(notification.thread);
        }
        let Some(reply) = self.reply_for(served)? else { return Ok(Turn::PutOff) };
        let is_heard = listener.reply(notification, reply).map_err(Error::supervisor)?;
        let answer = opened.or(matches!(reply, Reply::Return(0)).then_some(Answer::Done));
        if !is_heard
            && listener.is_interruptible()
            && let (Ok(call), Some(answer)) = (call, answer)
        {
            self.repeats.keep(notification.thread, call, answer);
        }
        Ok(Turn::Answered)
    }

    /// The reply for a served call. `None` if the call is put off.
    fn reply_for(&self, served: Served) -> Result<Option<Reply>, Error> {
        Ok(Some(match served {
            _ if self.proc.is_stuck() => return Err(Error::Supervisor(io::Error::other("its credentials are lost"))),
            Ok(reply) => reply,
            Err(Stop::Fail(errno)) => Reply::Fail(errno),
            Err(Stop::Again) => Reply::Fail(Errno::STALE),
            Err(Stop::Later) => return Ok(None),
            Err(Stop::TimedOut(cause)) => {
                if self.timeout.set(cause.to_string()).is_ok() {
                    self.audience.tell(Notice::LockTimeout(cause.to_string()));
                }
                Reply::Fail(Errno::BUSY)
            }
            Err(Stop::Fatal(cause)) => return Err(Error::Transaction(cause)),
        }))
    }

    fn note_unreadable(&mut self, thread: u32) {
        let process = Process::of(self.proc.status(thread).map_or(thread, |status| status.process));
        if self.unreadable.insert(process.name.clone()) {
            self.audience.tell(Notice::Unreadable(process));
        }
    }
}

impl Request<'_> {
    fn decode(&self, syscall: Syscall) -> Result<Call, Errno> {
        // A change to the metadata of a file that the command has made needs no undo. It gets a fast path, since
        // archivers make up to three such calls for each file.
        let altered = Call::altered_descriptor(syscall, self.notification.args);
        let is_made = |fd| self.caller.stat(fd).is_ok_and(|stat| self.saved(&stat).is_made);
        if self.caller.is_alone && altered.is_some_and(is_made) {
            return Ok(Call::Harmless);
        }
        Call::decode(self.caller, syscall, self.notification.args)
    }

    fn answer(&mut self, call: &Call) -> Served {
        self.caller.symlinks.borrow_mut().clear();
        let served = match call {
            Call::Open(open) => self.open(open),
            Call::UnknownOpen(open, errno) => self.open_unknown(open, *errno),
            Call::Make(at, new) => self.make(at, new),
            Call::Bind(socket, at) => self.bind(*socket, at),
            Call::Link(from, to) => self.link(from, to),
            Call::Rename(from, to, flag) => self.rename(from, to, *flag),
            Call::Unlink(at) => self.remove(at, false),
            Call::Rmdir(at) => self.remove(at, true),
            Call::RemoveSubvolume(at) => self.remove_subvolume(at),
            Call::ByHandle => Err(Errno::PERM.into()),
            Call::Alter(subject, change) => self.alter(subject, change),
            Call::Access(access) => self.access(access),
            Call::Confine(call) => self.confine(call),
            Call::Idle => Ok(DONE),
            Call::Harmless => Ok(Reply::Continue),
        };
        if matches!(served, Err(Stop::Again)) {
            self.root.ancestry.borrow_mut().doubt();
        }
        served
    }

    /// Has the store do something for a caller that is still waiting.
    fn ask(&mut self, request: external::Request) -> Served<()> {
        self.listener.confirm(self.notification)?;
        self.ask_confirmed(request)
    }

    /// Like [`Request::ask`], for a caller that has just been seen to wait.
    fn ask_confirmed(&mut self, request: external::Request) -> Served<()> {
        self.scope.announced = None;
        self.scope.refills.withdraw(self.txn)?;
        Ok(self.txn.request(&request)?)
    }

    /// Checks that the caller still waits, on a kernel where a signal can take its call back. On others only death ends
    /// the wait, so no check is needed.
    fn confirm_if_interruptible(&self) -> Result<(), Errno> {
        if self.listener.is_interruptible() { self.listener.confirm(self.notification) } else { Ok(()) }
    }

    /// Gives an answer that the caller has missed. `None` if it no longer holds.
    fn repeat(&mut self, answer: Answer) -> Option<Served> {
        match answer {
            Answer::Done => Some(Ok(DONE)),
            Answer::Opened { file, closes_on_exec } => Some(self.hand_over(file, None, closes_on_exec)),
            Answer::Given { fd, file } => self.caller.stat(fd).is_ok_and(|now| now.is(&file)).then(|| {
                self.opened = Some(Answer::Given { fd, file });
                Ok(Reply::Return(fd.into()))
            }),
        }
    }

    fn apply(&mut self, op: Op) -> Served<()> {
        self.ask(external::Request::Apply(op))
    }

    fn find(&self, subject: &Subject) -> Served<Object> {
        Ok(match subject {
            Subject::File(fd) | Subject::Descriptor(fd) => Object::new(self.caller.descriptor(*fd)?),
            Subject::Path { at, follows } => {
                Walk::new(self.caller, at).find(Last { follows: *follows, creates: false })?.existing()
            }
        }?)
    }
}
