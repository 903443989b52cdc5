//! Keeping the supervisor and a busy caller on one CPU while a descriptor passes between them.
//!
//! The kernel does that for a call and its reply, but not for the descriptor: it wakes the caller on an idle CPU, and
//! then the supervisor on this one, which has gone idle meanwhile. That takes longer than making the file.
//!
//! Nothing depends on it, so a change of affinity that the kernel refuses is done without.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// So many calls in a row from one thread show that no other competes for the supervisor.
const ALONE: u64 = 16;
/// After this many calls in a row, the supervisor lets the scheduler choose its CPU again.
const TERM: u64 = 1024;

#[derive(Default)]
pub(crate) struct Affinity {
    caller: u32,
    calls_in_a_row: u64,
    /// The CPU that this thread keeps to, and those that it had before.
    kept: Option<(usize, CpuSet)>,
}

/// Pins `thread`, or this thread, to `cpu` if that is one of several that it may use. Returns its former CPUs.
fn hold(thread: Option<Pid>, cpu: usize) -> Option<CpuSet> {
    let own = sched_getaffinity(thread).ok().filter(|own| own.is_set(cpu) && own.count() > 1)?;
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(thread, &only).ok().map(|()| own)
}

fn release(thread: Option<Pid>, own: &CpuSet) {
    // The call fails only if the thread is gone, or a new cpuset has given it other CPUs. Neither needs a remedy.
    let _ = sched_setaffinity(thread, own);
}

impl Affinity {
    pub(crate) fn note_call(&mut self, caller: u32) {
        let is_same = std::mem::replace(&mut self.caller, caller) == caller;
        self.calls_in_a_row = if is_same { self.calls_in_a_row + 1 } else { 0 };
        if let Some((_, own)) = self.kept.take_if(|_| self.calls_in_a_row.is_multiple_of(TERM)) {
            release(None, &own);
        }
    }

    /// Runs `work` with the caller on this CPU. The caller's process must have no other thread, since one could see or
    /// undo the change.
    pub(crate) fn together<T>(&mut self, work: impl FnOnce() -> T) -> T {
        if self.kept.is_none() && self.calls_in_a_row >= ALONE {
            let cpu = sched_getcpu();
            self.kept = hold(None, cpu).map(|own| (cpu, own));
        }
        let (Some((cpu, _)), caller @ Some(_)) = (&self.kept, Pid::from_raw(self.caller as i32)) else { return work() };
        let (own, result) = (hold(caller, *cpu), work());
        if let Some(own) = own {
            release(caller, &own);
        }
        result
    }
}
