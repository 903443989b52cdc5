//! The calls that the kernel has been left to make, and may not have made yet.
//!
//! The kernel resolves such a call's path again, at a moment that the supervisor cannot see. If a name on the way
//! changed first, the call could land on an unsaved object beneath the root. Every change of a name passes through the
//! supervisor, so it holds one back until the calls in flight that use the name are past their paths.
//!
//! Names are compared without their directories. A false match costs only a short wait.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::HashMap;
use rustix::io::{Errno, Result};

use crate::credentials::Proc;
use crate::sys::Notification;

/// So many threads are remembered before those that have moved on are looked for.
const SWEEP_FROM: usize = 64;
/// Resolving a path takes far less processor time than this, in the hundredths of a second that `/proc` counts in.
const RESOLVED_WITHIN: u64 = 3;
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// Components of paths, by their hashes.
#[derive(Clone, Debug, Default)]
pub struct Names(Vec<u64>);

impl Names {
    pub fn add<'a>(&mut self, names: impl IntoIterator<Item = &'a [u8]>) {
        self.0.extend(names.into_iter().map(|name| foldhash::fast::FixedState::default().hash_one(name)));
    }

    /// Adds the absence of each of `names`. A call that has found a name missing uses that, and one that makes the name
    /// changes it, so calls that have found it there need not wait for its maker.
    pub fn add_absent(&mut self, names: &Names) {
        self.0.extend(names.0.iter().map(|name| !name));
    }

    fn meet(&self, other: &Names) -> bool {
        self.0.iter().any(|name| other.0.contains(name))
    }
}

#[derive(Debug)]
pub struct Flight {
    pub call: Notification,
    /// The names that its paths go through, those in symlinks included.
    pub uses: Names,
    /// The names that it gives another meaning.
    pub changes: Names,
}

/// The calls in flight, by thread. A thread's next call shows that its last one has ended.
#[derive(Debug, Default)]
pub struct InFlight {
    flights: HashMap<u32, Flight>,
    left_by_last_sweep: usize,
}

impl InFlight {
    pub fn add(&mut self, proc: &Proc, flight: Flight) {
        if self.flights.len() >= SWEEP_FROM.max(2 * self.left_by_last_sweep) {
            self.flights.retain(|_, flight| progress(proc, &flight.call) != Ok(Progress::Past));
            self.left_by_last_sweep = self.flights.len();
        }
        self.flights.insert(flight.call.thread, flight);
    }

    pub fn note_call(&mut self, thread: u32) {
        self.flights.remove(&thread);
    }

    /// Waits until every call is past its paths.
    pub fn await_all(&mut self, watch: &Watch) -> Result<()> {
        self.flights.drain().try_for_each(|(_, flight)| watch.await_past(&flight.call))
    }

    /// Forgets the calls that were received before the one with this `id`.
    pub fn forget_before(&mut self, id: u64) {
        self.flights.retain(|_, flight| flight.call.id.wrapping_sub(id) as i64 >= 0);
    }

    /// Waits for the calls that use a name in `changes`, or change one in `uses`. Returns whether there were any of
    /// the second kind, since a path that was resolved before this may then lead elsewhere.
    pub fn await_conflicts(&mut self, watch: &Watch, uses: &Names, changes: &Names) -> Result<bool> {
        let conflicts = |flight: &&Flight| changes.meet(&flight.uses) || flight.changes.meet(uses);
        let calls: Vec<_> = self.flights.values().filter(conflicts).map(|flight| flight.call).collect();
        let mut is_outdated = false;
        for call in calls {
            watch.await_past(&call)?;
            is_outdated |= self.flights.remove(&call.thread).is_some_and(|flight| flight.changes.meet(uses));
        }
        Ok(is_outdated)
    }
}

/// What shows how far a thread has got.
pub struct Watch<'a> {
    pub proc: &'a Proc,
    /// The calls that are received and not yet served.
    pub waiting: &'a [Notification],
}

impl Watch<'_> {
    /// Waits until `call`, which has been let continue, is past its paths.
    pub fn await_past(&self, call: &Notification) -> Result<()> {
        if self.waiting.iter().any(|next| next.thread == call.thread) {
            return Ok(());
        }
        let (mut pause, mut first_seen) = (FIRST_PAUSE, None);
        loop {
            match progress(self.proc, call)? {
                Progress::Past => return Ok(()),
                Progress::Running { ticks } if ticks >= *first_seen.get_or_insert(ticks) + RESOLVED_WITHIN => {
                    return Ok(());
                }
                Progress::Running { .. } | Progress::Blocked => std::thread::sleep(pause),
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Progress {
    Past,
    /// In the call or after it, with so much processor time used.
    Running {
        ticks: u64,
    },
    /// In the call, waiting for the disk or for a directory's lock.
    Blocked,
}

fn progress(proc: &Proc, call: &Notification) -> Result<Progress> {
    let Some(stat) = proc.read_of_thread(call.thread, "stat")? else { return Ok(Progress::Past) };
    // "PID (NAME) STATE …", where the name may hold anything: see proc_pid_stat(5).
    let mut fields = stat.rsplit(')').next().unwrap_or_default().split_ascii_whitespace();
    Ok(match fields.next().ok_or(Errno::IO)? {
        "R" => {
            let user_and_system = fields.skip(10).take(2).map(|ticks| ticks.parse::<u64>().or(Err(Errno::IO)));
            Progress::Running { ticks: user_and_system.sum::<Result<_>>()? }
        }
        // The reply has woken the thread, and a local filesystem resolves a path with no sleep that a signal can end.
        // So it is dead, stopped, in a later call, or at the far end of this one, as in the opening of a FIFO.
        "S" | "T" | "t" | "Z" | "X" => Progress::Past,
        _ => {
            let [a, b, ..] = call.args;
            let this_call = format!("{} {a:#x} {b:#x} ", call.number);
            match proc.read_of_thread(call.thread, "syscall")? {
                Some(text) if text.starts_with(&this_call) || text.starts_with("running") => Progress::Blocked,
                _ => Progress::Past,
            }
        }
    })
}
