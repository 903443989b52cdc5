//! A backend's transaction over files, from its first change to its decision.

use std::cell::RefCell;

use pgrx::PgSqlErrorCode as Code;
use undo_rpc::{Client, Op};

use crate::error::{Error, Result};
use crate::link::{Deadline, Link};
use crate::name::{Name, Start};
use crate::savepoints::{Debt, Savepoints};
use crate::settings::{self, Limits};
use crate::{backend, settle};

/// The store's limit.
const MAX_SAVEPOINTS: usize = 1000;
/// More data than this is uploaded in parts.
const MAX_IN_LINE: usize = 4 << 20;

#[derive(Debug, Default)]
enum Phase {
    /// The transaction has changed no file.
    #[default]
    Idle,
    Open(Open),
    /// The files are prepared under this name, or may be.
    Prepared(String),
}

#[derive(Debug)]
struct Open {
    xid: u64,
    limits: Limits,
    /// Whether the last change was for a role that is no superuser.
    is_restricted: bool,
    savepoints: Savepoints,
}

#[derive(Debug, Default)]
pub(crate) struct Session {
    link: Option<Link>,
    phase: Phase,
    /// What [`backend::completions`] gave before the last settling.
    settled_at: Option<u64>,
}

thread_local! {
    // PostgreSQL exits from within a call on a fatal error, and its handlers then abort the transaction. They run after
    // the destructors of thread-local values, so this one must have none.
    static SESSION: &'static RefCell<Session> = Box::leak(Box::default());
}

/// Runs `work` on this backend's session. `None` while a fatal error has cut an earlier call short: the process is about
/// to exit, which closes its connection.
pub(crate) fn try_with<T>(work: impl FnOnce(&mut Session) -> T) -> Option<T> {
    SESSION.with(|session| session.try_borrow_mut().ok().map(|mut session| work(&mut session)))
}

/// Runs `work` for a SQL function, and raises its error.
pub(crate) fn call<T>(work: impl FnOnce(&mut Session) -> Result<T>) -> T {
    let outcome = try_with(work).unwrap_or_else(|| Err(Error::unavailable("the session is ending")));
    outcome.unwrap_or_else(|error| error.raise())
}

fn lost() -> Error {
    Error::new(
        Code::ERRCODE_TRANSACTION_ROLLBACK,
        "the connection to undo.root has broken, and the changes to files are lost",
    )
    .hint("Roll the transaction back, and try it again.")
}

impl Session {
    /// The link, with the files as this transaction is to see them.
    fn ready(&mut self) -> Result<&mut Link> {
        if backend::is_standby() {
            return Err(Error::unavailable("a standby does not serve undo.root"));
        } else if backend::is_parallel_worker() {
            let reason = "a parallel worker cannot use files, since it would miss the transaction's changes";
            return Err(Error::new(Code::ERRCODE_INVALID_TRANSACTION_STATE, reason));
        }
        match self.phase {
            Phase::Prepared(_) => {
                return Err(Error::new(Code::ERRCODE_INVALID_TRANSACTION_STATE, "the transaction is ending"));
            }
            Phase::Open(_) => self.catch_up()?,
            Phase::Idle => _ = self.link.take_if(|link| link.client.is_lost()),
        }
        let link = self.link.take().map_or_else(Link::open, Ok)?;
        let (link, completions) = (self.link.insert(link), Some(backend::completions()));
        // P3. A row becomes visible only when its transaction ends, so nothing is new while that count stands.
        if self.settled_at != completions {
            let gids = link.client.prepared()?;
            if !gids.is_empty() {
                link.aside(|spare, starts| settle::settle(spare, &gids, starts))?;
            }
            self.settled_at = completions;
        }
        Ok(link)
    }

    /// Tells the store what has become of the subtransactions.
    fn catch_up(&mut self) -> Result<()> {
        let (Phase::Open(open), Some(link)) = (&mut self.phase, self.link.as_mut().filter(|it| !it.client.is_lost()))
        else {
            return Err(lost());
        };
        let Debt { rollback, release } = open.savepoints.take_debt();
        let paid = rollback.map_or(Ok(()), |level| link.client.rollback_to(&level.to_string()));
        let paid = paid.and_then(|()| release.map_or(Ok(()), |level| link.client.release(&level.to_string())));
        // Changes that were rolled back may still stand, so the transaction must never commit.
        Ok(paid.inspect_err(|_| self.link = None)?)
    }

    /// Runs `work`, and again on a new connection if the old one has broken while it had no transaction.
    fn retrying<T>(&mut self, mut work: impl FnMut(&mut Session) -> Result<T>) -> Result<T> {
        let outcome = work(self);
        let is_lost = outcome.is_err() && self.link.as_ref().is_some_and(|link| link.client.is_lost());
        match self.phase {
            _ if !is_lost || backend::is_interrupted() => outcome,
            Phase::Idle => work(self),
            _ => Err(lost()),
        }
    }

    /// Reads the committed files, with this transaction's changes.
    pub(crate) fn read<T>(&mut self, mut read: impl FnMut(&mut Client) -> Result<T>) -> Result<T> {
        self.retrying(|this| read(&mut this.ready()?.client))
    }

    /// Makes calls that are no part of the transaction.
    pub(crate) fn aside<T>(&mut self, work: impl Fn(&mut Client, &[Start]) -> Result<T>) -> Result<T> {
        self.retrying(|this| {
            let link = this.ready()?;
            link.client.prepared()?;
            link.aside(&work)
        })
    }

    pub(crate) fn change(&mut self, mut ops: Vec<Op>) -> Result<()> {
        let xid = self.retrying(Session::enter)?;
        let (link, is_restricted) = (self.link.as_mut().ok_or_else(lost)?, !backend::is_superuser());
        if let Phase::Open(open) = &mut self.phase
            && open.is_restricted != is_restricted
        {
            link.client.restrict(is_restricted)?;
            open.is_restricted = is_restricted;
        }
        let large = match &mut ops[..] {
            [Op::Put { data, .. } | Op::Create { data, .. } | Op::Write { data, .. }] if data.len() > MAX_IN_LINE => {
                Some(std::mem::take(data))
            }
            _ => None,
        };
        let changed = link.change(xid, |client| match large {
            Some(data) => client.apply_from(ops.remove(0), &data[..]),
            None => client.apply(ops),
        });
        changed.map_err(|error| if link.client.is_lost() { lost() } else { error })
    }

    /// Begins the transaction, or a savepoint, if the present subtransaction has neither. Returns the transaction's number.
    fn enter(&mut self) -> Result<u64> {
        let (subtransaction, limits) = (backend::subtransaction(), settings::limits());
        self.ready()?;
        let client = &mut self.link.as_mut().ok_or_else(lost)?.client;
        let Phase::Open(open) = &mut self.phase else {
            let begun = client.begin_with(Some(limits.threshold), Some(limits.lock_timeout));
            // A `begin` that is refused leaves a connection which takes nothing but a rollback.
            let is_lost = client.is_lost();
            let xid = begun.inspect_err(|_| _ = self.link.take_if(|_| !is_lost))?;
            let savepoints = Savepoints::new(subtransaction);
            self.phase = Phase::Open(Open { xid, limits, is_restricted: false, savepoints });
            return Ok(xid);
        };
        match open.savepoints.missing(subtransaction) {
            Some(level) if level > MAX_SAVEPOINTS => {
                let reason = format!("at most {MAX_SAVEPOINTS} nested subtransactions can change files");
                return Err(Error::new(Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED, reason).hint("Release some savepoints."));
            }
            Some(level) => client.savepoint(&level.to_string()).map(|()| open.savepoints.add(subtransaction))?,
            None => {}
        }
        if open.limits != limits {
            client.configure(Some(limits.threshold), Some(limits.lock_timeout))?;
            open.limits = limits;
        }
        Ok(open.xid)
    }

    pub(crate) fn commit_subtransaction(&mut self, subtransaction: u32, parent: u32) {
        if let Phase::Open(open) = &mut self.phase {
            open.savepoints.commit(subtransaction, parent);
        }
    }

    pub(crate) fn abort_subtransaction(&mut self, subtransaction: u32) {
        if let Phase::Open(open) = &mut self.phase
            && open.savepoints.abort(subtransaction)
        {
            self.finish(false);
        }
    }

    /// P1. It comes just before the commit record, or that of `PREPARE TRANSACTION`.
    pub(crate) fn prepare(&mut self) -> Result<()> {
        let Phase::Open(_) = self.phase else { return Ok(()) };
        let _deadline = Deadline::start();
        self.catch_up()?;
        let ((cluster, timeline), (id, position)) = (backend::cluster_and_timeline(), backend::claim_id());
        let gid = Name { cluster, timeline, start: backend::start_time(), position, id }.to_string();
        let client = &mut self.link.as_mut().ok_or_else(lost)?.client;
        match client.prepare(&gid) {
            // If the files were prepared after all, the worker rolls them back.
            Err(_) if client.is_lost() => return Err(lost()),
            prepared => prepared?,
        }
        self.phase = Phase::Prepared(gid);
        Ok(())
    }

    /// Leaves the prepared files to `COMMIT PREPARED` or `ROLLBACK PREPARED`.
    pub(crate) fn let_go(&mut self) {
        self.phase = Phase::Idle;
    }

    /// Ends the files' transaction as PostgreSQL's has ended. It is too late for an error.
    pub(crate) fn finish(&mut self, is_committed: bool) {
        let (phase, link) = (std::mem::take(&mut self.phase), self.link.as_mut().filter(|it| !it.client.is_lost()));
        let Some(Link { client, .. }) = link else { return };
        let _deadline = Deadline::start();
        let failure = match phase {
            Phase::Idle => None,
            // A connection that is lost has rolled back too.
            Phase::Open(_) => client.rollback(false).err().filter(|_| !client.is_lost()).map(Error::from),
            Phase::Prepared(gid) => settle::decide(client, &gid, is_committed).err().map(|error| {
                let message = format!("the files of {gid} are not yet decided: {}", error.message);
                Error::new(error.code, message).hint("They follow the rows before anyone can use them.")
            }),
        };
        if let Some(failure) = failure {
            self.link = None;
            failure.warn();
        }
    }

    /// Decides the files of a transaction that `COMMIT PREPARED` or `ROLLBACK PREPARED` has just ended. It does not wait for
    /// a root that is not served.
    pub(crate) fn settle_if_served(&mut self) -> Result<()> {
        if self.link.is_none() && settings::root().is_ok() {
            self.link = Link::try_open()?;
        }
        let settled = if self.link.is_some() { self.ready().map(drop) } else { Ok(()) };
        // The worker that takes over from one that has gone settles the files itself.
        if self.link.take_if(|link| link.client.is_lost()).is_some() { Ok(()) } else { settled }
    }
}
