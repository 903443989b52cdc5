//! Answering a call again, on a kernel that lets a signal take it back after the supervisor has made it.
//!
//! Before Linux 5.19 a signal ends a caller's wait at any moment. The kernel then restarts the call, or the program
//! retries it after `EINTR`. Made twice, a `mkdir` would fail with `EEXIST` and an exchange would undo itself. So an
//! answer that finds its caller gone is kept, and given to the same thread when it makes the same call.
//!
//! A signal's handler may make other calls first. But a program that does not retry must not get the answer for a later,
//! like call. So the answer is forgotten once the thread has made [`MAX_BETWEEN`] others, or one that uses the same name.

use std::os::fd::OwnedFd;

use foldhash::HashMap;

use crate::call::Call;
use crate::credentials::Proc;
use crate::stat::Stat;

const MAX_BETWEEN: u32 = 16;

/// What a call has come to.
#[derive(Debug)]
pub(crate) enum Answer {
    Done,
    /// A file that is open, and that the caller has yet to get.
    Opened {
        file: OwnedFd,
        closes_on_exec: bool,
    },
    /// The caller has the file under this number, and has not heard so.
    Given {
        fd: i32,
        file: Stat,
    },
}

#[derive(Debug)]
struct Unheard {
    call: Call,
    answer: Answer,
    calls_since: u32,
}

/// The answers that callers have missed, by thread.
#[derive(Debug, Default)]
pub(crate) struct Repeats(HashMap<u32, Vec<Unheard>>);

impl Repeats {
    pub(crate) fn keep(&mut self, thread: u32, call: Call, answer: Answer) {
        self.0.entry(thread).or_default().push(Unheard { call, answer, calls_since: 0 });
    }

    /// The answer to `call`, if it is a repeat.
    pub(crate) fn take(&mut self, thread: u32, call: &Call) -> Option<Answer> {
        let kept = self.0.get_mut(&thread)?;
        let answer = kept.iter().rposition(|it| it.call == *call).map(|index| kept.remove(index).answer);
        let names = call.last_names();
        kept.retain_mut(|it| {
            it.calls_since += 1;
            it.calls_since <= MAX_BETWEEN && !it.call.last_names().iter().any(|name| names.contains(name))
        });
        if kept.is_empty() {
            self.0.remove(&thread);
        }
        answer
    }

    /// Drops the answers of threads that have ended, since a caller that is killed misses its answer too.
    pub(crate) fn forget_ended(&mut self, proc: &Proc) {
        self.0.retain(|&thread, _| proc.open(&thread.to_string()).is_ok());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::At;

    fn unlink(path: &str) -> Call {
        Call::Unlink(At { dir: libc::AT_FDCWD, path: path.into() })
    }

    #[test]
    fn an_answer_outlasts_a_handler_and_not_a_program_that_has_moved_on() {
        let is_answered_after = |between: &[&str]| {
            let mut repeats = Repeats::default();
            repeats.keep(1, unlink("d/a"), Answer::Done);
            assert!(repeats.take(2, &unlink("d/a")).is_none());
            assert!(between.iter().all(|path| repeats.take(1, &unlink(path)).is_none()));
            [(); 2].map(|()| repeats.take(1, &unlink("d/a")).is_some())
        };
        assert_eq!(is_answered_after(&[]), [true, false]);
        assert_eq!(is_answered_after(&["d/b"; 16]), [true, false]);
        assert_eq!(is_answered_after(&["d/b"; 17]), [false, false]);
        assert_eq!(is_answered_after(&["./d/a/"]), [false, false]);
    }
}
