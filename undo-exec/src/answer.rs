//! The thread that takes the command's calls from the listener, one at a time, until no process has the filter.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};

use crate::Error;
use crate::serve::{Server, Turn};
use crate::sys::{Keeper, Listener, Notification};

/// How soon the calls that are put off are served again.
const RETRY: Duration = Duration::from_millis(2);

struct Calls<'a> {
    listener: &'a Listener,
    waiting: VecDeque<Notification>,
    /// The calls that wait for a save, each with the time of its next turn.
    put_off: VecDeque<(Instant, Notification)>,
    last_caller: u32,
}

impl Calls<'_> {
    /// A signal can interrupt a call until it is received, so all are received before any is served. A thread that
    /// calls twice in a row is most likely alone, and is spared the look for others.
    fn next(&mut self) -> Result<Option<Notification>, Errno> {
        if let Some(&(due, call)) = self.put_off.front() {
            let patience =
                if self.waiting.is_empty() { due.saturating_duration_since(Instant::now()) } else { Duration::ZERO };
            if !self.listener.await_call(patience)? || Instant::now() >= due {
                self.put_off.pop_front();
                self.waiting.push_back(call);
            }
        } else if self.waiting.is_empty() {
            match self.listener.wait()? {
                Some(call) if std::mem::replace(&mut self.last_caller, call.thread) != call.thread => {
                    self.waiting.push_back(call);
                }
                call => return Ok(call),
            }
        }
        while let Some(call) = self.listener.try_receive()? {
            self.last_caller = call.thread;
            self.waiting.push_back(call);
        }
        Ok(self.waiting.pop_front().or_else(|| self.put_off.pop_front().map(|(_, call)| call)))
    }

    /// If the keeper was killed some processes may outlive it, and are known only by their calls.
    fn kill_callers(&mut self) -> Result<(), Errno> {
        while let Some(call) = self.next()? {
            let thread = self.listener.confirm(&call).and(Pid::from_raw(call.thread as i32).ok_or(Errno::SRCH));
            match thread.and_then(|thread| rustix::process::kill_process(thread, Signal::KILL)) {
                Ok(()) | Err(Errno::NOENT | Errno::SRCH) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }
}

/// Serves calls until one is fatal or `is_over` is set. Then it ends the command.
pub(crate) fn answer_calls(
    server: &Mutex<Server>,
    listener: &Listener,
    keeper: &Keeper,
    is_over: &AtomicBool,
) -> Result<(), Error> {
    let mut calls = Calls { listener, waiting: VecDeque::new(), put_off: VecDeque::new(), last_caller: 0 };
    let mut serve_all = || {
        // While the listener is open, a process that is about to be killed waits in its call, and reports no error.
        let dismissal = keeper.dismiss_on_drop();
        while let Some(call) = calls.next().map_err(Error::supervisor)? {
            let serve = || {
                let mut server = server.lock();
                let turn = server.serve(listener, &call, calls.waiting.make_contiguous());
                // The next call is there at once, and the heartbeat would never get its turn.
                MutexGuard::unlock_fair(server);
                turn
            };
            match (!is_over.load(Ordering::SeqCst)).then(serve).transpose() {
                Ok(Some(Turn::Answered)) => {}
                Ok(Some(Turn::PutOff)) => calls.put_off.push_back((Instant::now() + RETRY, call)),
                over => {
                    calls.waiting.push_back(call);
                    return over.map(drop);
                }
            }
        }
        // The keeper is not dismissed, since no process is to be killed: none is left, or the listener is paused.
        std::mem::forget(dismissal);
        Ok(())
    };
    serve_all().and(calls.kill_callers().map_err(Error::supervisor))
}
