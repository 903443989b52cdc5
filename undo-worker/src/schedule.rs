//! Which jobs are due, and which transactions share one.
//!
//! A slice costs a sync however little it does, so small transactions are grouped. A large one gets a job to itself,
//! or it would use up the group's slice. So does one that has failed, or its next failure could fail the group.

use std::time::Instant;

use undo_txn::backlog::{Readiness, Task};
use undo_txn::{Engine, ResourceManager, Xid};

use crate::retry;

/// The most transactions in a group. One is small if this many of its size fit in a slice.
const GROUP: usize = 64;

/// One piece of background work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Job {
    /// One slice of a task, for these transactions together.
    Slice(Task, Vec<Xid>),
    Checkpoint,
    Erasure,
    Reminder,
}

impl Job {
    pub(crate) fn is_revert(&self) -> bool {
        matches!(self, Job::Slice(Task::Revert, _))
    }

    /// Does as much of the job as is still due. The engine keeps any failure.
    pub(crate) fn run<R: ResourceManager>(&self, engine: &Engine<R>, go_on: &dyn Fn() -> bool) {
        match self {
            Job::Slice(task, xids) => engine.backlog().lease(*task, xids).run(go_on),
            Job::Checkpoint => engine.backlog().checkpoint_if_due(),
            Job::Erasure => engine.backlog().erase(),
            Job::Reminder => engine.backlog().remind(),
        }
    }
}

/// What there is to do at one moment.
#[derive(Debug)]
pub(crate) struct Agenda {
    now: Instant,
    /// Reverts, then purges, then a checkpoint, then an erasure.
    pub(crate) jobs: Vec<Job>,
    /// If there are no jobs, when the passing of time alone makes one due.
    pub(crate) next_due_at: Option<Instant>,
}

impl Agenda {
    /// The jobs that are due at `now`: for each task, `limit` of them and one incomplete group at most.
    pub(crate) fn of<R: ResourceManager>(engine: &Engine<R>, limit: usize, now: Instant) -> Agenda {
        let mut agenda = Agenda { now, jobs: Vec::new(), next_due_at: None };
        agenda.add(engine, Task::Revert, limit);
        agenda.add(engine, Task::Purge, limit);
        if let Some(checkpoint) = engine.backlog().pending_checkpoint()
            && agenda.has_come(checkpoint.failures.map(retry::checkpoint_at))
        {
            agenda.jobs.push(Job::Checkpoint);
        }
        agenda
    }

    /// Adds the resource's reminder and the erasure of finished transactions' images, if those are due. Only the passing
    /// of time makes them so, and a simulator, which must be repeatable, leaves them out.
    pub(crate) fn with_timers<R: ResourceManager>(mut self, engine: &Engine<R>) -> Agenda {
        if engine.backlog().reminder_due_at().is_some_and(|at| self.has_come(Some(at))) {
            self.jobs.insert(0, Job::Reminder);
        }
        if engine.backlog().erasure_due_at().is_some_and(|at| self.has_come(Some(at))) {
            self.jobs.push(Job::Erasure);
        }
        self
    }

    fn add<R: ResourceManager>(&mut self, engine: &Engine<R>, task: Task, limit: usize) {
        let most_records = (engine.config().revert_slice / GROUP) as u64;
        let (mut complete, mut group) = (Vec::new(), Vec::new());
        for pending in engine.backlog().pending(task) {
            let postponed_until = match pending.readiness {
                Readiness::Ready => None,
                Readiness::PostponedUntil(at) => Some(at),
                // The engine wakes the workers when a lease ends or a transaction is purged.
                _ => continue,
            };
            if !self.has_come(postponed_until.max(pending.failures.map(retry::task_at))) {
                continue;
            }
            if pending.failures.is_some() || pending.records > most_records {
                complete.push(vec![pending.xid]);
            } else {
                group.push(pending.xid);
                if group.len() == GROUP {
                    complete.push(std::mem::take(&mut group));
                }
            }
            if complete.len() == limit {
                break;
            }
        }
        let groups = [group].into_iter().chain(complete).filter(|xids| !xids.is_empty());
        self.jobs.extend(groups.map(|xids| Job::Slice(task, xids)));
    }

    /// Whether something that must wait until `time` is due. If not, that time counts towards `next_due_at`.
    fn has_come(&mut self, time: Option<Instant>) -> bool {
        let Some(time) = time.filter(|&time| time > self.now) else { return true };
        self.next_due_at = Some(self.next_due_at.map_or(time, |earlier| earlier.min(time)));
        false
    }
}
