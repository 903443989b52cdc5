//! The supervisor's loop: it keeps the transaction alive, and decides when the command must end.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::Error;
use crate::answer::answer_calls;
use crate::serve::Server;
use crate::sys::{Keeper, Listener, Message};
use crate::write_behind::WriteBehind;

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

impl Policy {
    fn requested_stop(&self) -> Option<i32> {
        let signal = self.stop.load(Ordering::Relaxed);
        (signal != 0).then_some(if signal <= 64 { signal as i32 } else { libc::SIGKILL })
    }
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
    server: Server,
    mut write_behind: WriteBehind,
    keeper: &Keeper,
    listener: &Listener,
    policy: &Policy,
) -> Result<ExitStatus, Error> {
    let (server, is_over) = (Mutex::new(server), AtomicBool::new(false));
    let status = thread::scope(|scope| {
        let dismissal = keeper.dismiss_on_drop();
        let answer = || answer_calls(&server, listener, keeper, &is_over);
        let answering = thread::Builder::new().spawn_scoped(scope, answer).map_err(Error::Supervisor)?;
        let status = watch(keeper, policy, || {
            // One call can take long, and a signal to stop must not wait for it.
            let Some(mut server) = server.try_lock_for(TICK / 5) else { return Ok(()) };
            server.heartbeat()?;
            write_behind.advance(server.changed_objects()).map_err(Error::Transaction)
        });
        is_over.store(true, Ordering::SeqCst);
        drop(dismissal);
        let outlasted = outlast_strays(listener).map_err(Error::supervisor);
        answering.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(outlasted).and(status)
    });
    let synced = write_behind.finish_unless(|| policy.requested_stop().is_some()).map_err(Error::Transaction);
    let status = status.and_then(|status| synced.and_then(|()| server.lock().heartbeat()).map(|()| status));
    match (status, policy.requested_stop()) {
        (Err(Error::Transaction(cause)), Some(signal)) if cause.kind() == io::ErrorKind::Interrupted => {
            Ok(ExitStatus::from_raw(signal))
        }
        (Ok(status), Some(signal)) if status.success() => Ok(ExitStatus::from_raw(signal)),
        (status, _) => status,
    }
}

/// Follows the command to its end, and calls `tick` a few times a second.
fn watch(keeper: &Keeper, policy: &Policy, mut tick: impl FnMut() -> Result<(), Error>) -> Result<ExitStatus, Error> {
    let mut ending = Ending { policy, keeper, status: None, stopped_by: None, kill_at: None, warn_at: None };
    let mut next_tick = Instant::now() + TICK;
    loop {
        if Instant::now() >= next_tick {
            tick()?;
            next_tick = Instant::now() + TICK;
        }
        let now = Instant::now();
        ending.advance(now).map_err(Error::Supervisor)?;

        let timeout = Timespec { tv_sec: 0, tv_nsec: next_tick.saturating_duration_since(now).subsec_nanos().into() };
        match poll(&mut [PollFd::new(keeper, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(Errno::INTR) => continue,
            polled => polled.map_err(Error::supervisor)?,
        };
        match keeper.receive().map_err(Error::Supervisor)? {
            Some(Message::Ended(status)) => ending.ended(ExitStatus::from_raw(status)),
            Some(Message::AllGone) if let Some(status) = ending.verdict() => return Ok(status),
            _ => return Err(Error::Supervisor(io::Error::other("its keeper process was killed"))),
        }
    }
}

impl Ending<'_> {
    fn advance(&mut self, now: Instant) -> io::Result<()> {
        if let (None, Some(signal)) = (self.stopped_by, self.policy.requested_stop()) {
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
        match (self.status?, self.stopped_by.or_else(|| self.policy.requested_stop())) {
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

/// Waits until no process has the filter. If the keeper was killed, some may.
fn outlast_strays(listener: &Listener) -> rustix::io::Result<()> {
    if !listener.await_end(Some(Timespec { tv_sec: 1, tv_nsec: 0 }))? {
        tracing::warn!("waiting for the command's remaining processes, which may still write; end them to go on");
        listener.await_end(None)?;
    }
    Ok(())
}
