//! Answering one stopped call.
//!
//! The supervisor itself makes each change that names a path beneath the root, on the very object that it has had
//! logged. Were the kernel to resolve the path again, another thread's rename could put an unlogged object there.
//! For the same reason a path that does not resolve fails here, and is not passed on. [`pass`] has the rules for
//! the calls that are.

mod alter;
mod bind;
mod make;
mod names;
mod open;
mod pass;

use std::io;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rustix::io::Errno;
use undo_fs::external::{self, Failure};
use undo_fs::{Op, Timestamp};

use crate::affinity::Affinity;
use crate::call::{Call, Subject};
use crate::caller::Caller;
use crate::credentials::Proc;
use crate::in_flight::{InFlight, Watch};
use crate::resolve::{Entry, Last, Walk};
use crate::root::{Place, Root};
use crate::stat::Object;
use crate::sys::{Listener, Notification, Reply};
use crate::table::Syscall;
use crate::{Error, Transaction};
use alter::Saved;

/// How often a call starts again because other transactions keep changing what its path leads to.
const MAX_TRIES: usize = 16;

/// Why a call gets no ordinary reply.
enum Stop {
    Fail(Errno),
    /// While it waited for a lock or for another call, its path came to lead elsewhere.
    Again,
    Fatal(io::Error),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Stop {
        Stop::Fail(errno)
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

const DONE: Reply = Reply::Return(0);

pub(crate) struct Server<'a> {
    txn: &'a mut dyn Transaction,
    proc: Proc,
    root: Root,
    /// By inode number and birth time, since the layers of an overlay may repeat a number.
    saved: HashMap<(u64, Timestamp), Saved>,
    affinity: Affinity,
    in_flight: InFlight,
    /// Whether some process has taken on Landlock rules, which would not bind the supervisor.
    is_confined: bool,
    has_warned: bool,
}

/// One call, and all that serving it takes.
struct Request<'a> {
    txn: &'a mut dyn Transaction,
    root: &'a Root,
    saved: &'a mut HashMap<(u64, Timestamp), Saved>,
    affinity: &'a mut Affinity,
    in_flight: &'a mut InFlight,
    is_confined: &'a mut bool,
    watch: Watch<'a>,
    caller: &'a Caller<'a>,
    listener: &'a Listener,
    notification: &'a Notification,
}

impl<'a> Server<'a> {
    pub(crate) fn new(txn: &'a mut dyn Transaction) -> io::Result<Self> {
        let proc = Proc::new()?;
        let root = Root::open(&proc, txn.root())?;
        let (saved, affinity, in_flight) = Default::default();
        Ok(Server { txn, proc, root, saved, affinity, in_flight, is_confined: false, has_warned: false })
    }

    pub(crate) fn root(&self) -> &Root {
        &self.root
    }

    pub(crate) fn heartbeat(&mut self) -> Result<(), Error> {
        self.root.ancestry.get_mut().doubt();
        self.txn.heartbeat().map_err(Error::Transaction)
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
    ) -> Result<(), Error> {
        let syscall = Syscall::from_number(notification.number).ok_or(Errno::NOSYS);
        let Server { txn, proc, root, saved, affinity, in_flight, is_confined, .. } = self;
        let caller = &Caller::new(proc, notification.thread);
        affinity.note_call(caller.thread);
        in_flight.note_call(caller.thread);
        let (txn, watch) = (&mut **txn, Watch { proc, waiting });
        let mut request =
            Request { txn, root, saved, affinity, in_flight, is_confined, watch, caller, listener, notification };
        let call = syscall.and_then(|syscall| request.decode(syscall));
        if matches!(call, Err(Errno::PERM)) && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(pid = caller.thread, "a process whose memory cannot be read may change no file");
        }
        let served = call.map_err(Stop::Fail).and_then(|call| {
            let mut tries = std::iter::repeat_with(|| request.answer(&call)).take(MAX_TRIES);
            tries.find(|served| !matches!(served, Err(Stop::Again))).unwrap_or(Err(Stop::Again))
        });
        let reply = match served {
            _ if self.proc.is_stuck() => Err(Error::Supervisor(io::Error::other("its credentials are lost"))),
            Ok(reply) => Ok(reply),
            Err(Stop::Fail(errno)) => Ok(Reply::Fail(errno)),
            Err(Stop::Again) => Ok(Reply::Fail(Errno::STALE)),
            Err(Stop::Fatal(cause)) => Err(Error::Transaction(cause)),
        }?;
        listener.reply(notification, reply).map_err(Error::supervisor)
    }
}

impl Request<'_> {
    fn decode(&self, syscall: Syscall) -> Result<Call, Errno> {
        // Archivers make up to three such calls for each file.
        let altered = Call::altered_descriptor(syscall, self.notification.args);
        let is_made = |fd| self.caller.stat(fd).is_ok_and(|stat| self.saved(&stat).is_made);
        if self.caller.is_alone && altered.is_some_and(is_made) {
            return Ok(Call::Harmless);
        }
        Call::decode(self.caller, syscall, self.notification.args)
    }

    fn answer(&mut self, call: &Call) -> Served {
        let served = match call {
            Call::Open(open) => self.open(open),
            Call::Make(at, new) => self.make(at, new),
            Call::Bind(socket, at) => self.bind(*socket, at),
            Call::Link(from, to) => self.link(from, to),
            Call::Rename(from, to, flag) => self.rename(from, to, *flag),
            Call::Unlink(at) => self.remove(at, false),
            Call::Rmdir(at) => self.remove(at, true),
            Call::Alter(subject, change) => self.alter(subject, change),
            Call::Confine => {
                *self.is_confined = true;
                Ok(Reply::Continue)
            }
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
        self.txn.request(&request).map_err(|failure| match failure {
            Failure::Refused(errno) => Stop::Fail(Errno::from_raw_os_error(errno)),
            Failure::Fatal(error) => Stop::Fatal(error),
        })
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

    fn place_of(&self, object: &Object) -> Served<Place> {
        Ok(self.root.place_of(self.caller.proc, object)?)
    }

    /// The path in the root of a name that is to be filled or emptied, or `None` if it is outside.
    fn path_of(&self, entry: &Entry) -> Served<Option<PathBuf>> {
        match self.root.place_in(self.caller.proc, &entry.dir, &entry.name)? {
            Place::Outside => Ok(None),
            Place::Inside(_) if entry.dir.stat.links == 0 => Err(Errno::NOENT.into()),
            Place::Inside(path) => Ok(Some(path)),
            Place::Removed => Err(Errno::NOENT.into()),
            Place::Home => Err(Errno::PERM.into()),
        }
    }
}
