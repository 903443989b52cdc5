//! The supervisor's loop: it answers calls, keeps the transaction alive, and decides when the command must end.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};

use crate::Error;
use crate::serve::Server;
use crate::sys::{Keeper, Listener, Message};

const TICK: Duration = Duration::from_millis(250);
/// How long a command has to tidy up, its terminal above all, after a signal to stop.
const GRACE: Duration = Duration::from_secs(3);
/// How long leftover processes are awaited in silence.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Policy {
    pub(crate) kills_leftovers: bool,
    pub(crate) stop: Arc<AtomicUsize>,
}

/// How far the command has got towards its end.
struct Ending<'a> {
    policy: &'a Policy,
    keeper: &'a Keeper,
    status: Option<ExitStatus>,
    stopped_by: Option<i32>,
    kill_at: Option<Instant>,
    warn_at: Option<Instant>,
}

pub(crate) fn supervise(
    mut server: Server,
    keeper: Keeper,
    listener: Listener,
    policy: &Policy,
) -> Result<ExitStatus, Error> {
    let status = serve_to_the_end(&mut server, &keeper, &listener, policy);
    // While the listener is open, a process that is about to be killed waits in its call, and reports no error.
    drop(keeper);
    if status.is_err() {
        outlast_strays(&listener).map_err(Error::supervisor)?;
    }
    status.and_then(|status| server.keep_alive().map(|()| status))
}

fn serve_to_the_end(
    server: &mut Server,
    keeper: &Keeper,
    listener: &Listener,
    policy: &Policy,
) -> Result<ExitStatus, Error> {
    let mut ending = Ending { policy, keeper, status: None, stopped_by: None, kill_at: None, warn_at: None };
    let (mut waiting, mut next_tick, mut has_callers) = (VecDeque::new(), Instant::now() + TICK, true);
    let mut last_caller = 0;
    loop {
        let now = Instant::now();
        if now >= next_tick {
            server.keep_alive()?;
            next_tick = now + TICK;
        }
        ending.advance(now).map_err(Error::Supervisor)?;

        let timeout = if waiting.is_empty() { next_tick - now } else { Duration::ZERO };
        let mut fds = [PollFd::new(keeper, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        let timeout = Timespec { tv_sec: 0, tv_nsec: timeout.subsec_nanos().into() };
        match poll(&mut fds[..1 + usize::from(has_callers)], Some(&timeout)) {
            Err(Errno::INTR) => continue,
            polled => polled.map_err(Error::supervisor)?,
        };
        let [from_keeper, from_callers] = fds.map(|fd| fd.revents());
        has_callers &= !from_callers.contains(PollFlags::HUP);

        if !from_keeper.is_empty() {
            match keeper.receive().map_err(Error::Supervisor)? {
                Some(Message::Ended(status)) => ending.ended(ExitStatus::from_raw(status)),
                Some(Message::AllGone) if let Some(status) = ending.verdict() => return Ok(status),
                _ => return Err(Error::Supervisor(io::Error::other("its keeper process was killed"))),
            }
        } else if from_callers.contains(PollFlags::IN) {
            // A signal can interrupt a call until it is received, so all are received before any is served. A thread
            // that calls twice in a row is most likely alone, and is spared the look for others.
            match listener.receive().map_err(Error::supervisor)? {
                Some(call) if std::mem::replace(&mut last_caller, call.thread) == call.thread && waiting.is_empty() => {
                    server.serve(listener, &call)?;
                }
                call => waiting.extend(call),
            }
        } else if let Some(call) = waiting.pop_front() {
            server.serve(listener, &call)?;
        }
    }
}

impl Ending<'_> {
    fn requested_stop(&self) -> Option<i32> {
        let signal = self.policy.stop.load(Ordering::Relaxed);
        (signal != 0).then_some(if signal <= 64 { signal as i32 } else { libc::SIGKILL })
    }

    fn advance(&mut self, now: Instant) -> io::Result<()> {
        if let (None, Some(signal)) = (self.stopped_by, self.requested_stop()) {
            self.stopped_by = Some(signal);
            self.kill_at = Some(if self.status.is_some() { now } else { now + GRACE });
            if !is_from_terminal(signal) {
                self.keeper.send(Message::Signal(signal))?;
            }
        }
        if self.kill_at.take_if(|at| *at <= now).is_some() {
            self.keeper.send(Message::KillAll)?;
        } else if self.warn_at.take_if(|at| *at <= now).is_some() {
            tracing::warn!("the command has ended; waiting for the processes that it left running");
        }
        Ok(())
    }

    fn ended(&mut self, status: ExitStatus) {
        self.status = Some(status);
        if status.success() && !self.policy.kills_leftovers && self.stopped_by.is_none() {
            self.warn_at = Some(Instant::now() + PATIENCE);
        } else {
            self.kill_at = Some(Instant::now());
        }
    }

    fn verdict(&self) -> Option<ExitStatus> {
        match (self.status?, self.stopped_by.or_else(|| self.requested_stop())) {
            (status, Some(signal)) if status.success() || status.signal() == Some(libc::SIGKILL) => {
                Some(ExitStatus::from_raw(signal))
            }
            (status, _) => Some(status),
        }
    }
}

/// A terminal sends its keys' signals to the whole foreground group, so the command has this one already.
fn is_from_terminal(signal: i32) -> bool {
    let foreground = || {
        let terminal = rustix::fs::open("/dev/tty", OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
        terminal.and_then(rustix::termios::tcgetpgrp)
    };
    matches!(signal, libc::SIGINT | libc::SIGQUIT)
        && foreground().is_ok_and(|group| group == rustix::process::getpgrp())
}

/// Waits until no process has the filter. If the keeper was killed some may, and are known only by their calls.
fn outlast_strays(listener: &Listener) -> rustix::io::Result<()> {
    let (mut timeout, mut fds) = (Some(Timespec { tv_sec: 1, tv_nsec: 0 }), [PollFd::new(listener, PollFlags::IN)]);
    loop {
        if rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))? == 0 {
            tracing::warn!("waiting for the command's remaining processes, which may still write; end them to go on");
            timeout = None;
        } else if fds[0].revents().contains(PollFlags::HUP) {
            return Ok(());
        } else if fds[0].revents().contains(PollFlags::IN)
            && let Some(thread) = listener.receive()?.and_then(|call| Pid::from_raw(call.thread as i32))
        {
            match rustix::process::kill_process(thread, Signal::KILL) {
                Ok(()) | Err(Errno::SRCH) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
}
