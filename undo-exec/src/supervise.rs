//! The supervisor's loop: it keeps the transaction alive, and follows the command to its end.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::answer::answer_calls;
use crate::ending::Ending;
use crate::policy::Policy;
use crate::serve::Server;
use crate::sys::{Listener, Message, Spawned};
use crate::terminal::Terminal;
use crate::write_behind::WriteBehind;
use crate::{Error, Leftovers};

const TICK: Duration = Duration::from_millis(250);
/// How often the terminal's mode is looked at after Ctrl-C.
const GLANCE: Duration = Duration::from_millis(20);

/// How the supervision has ended.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub(crate) status: ExitStatus,
    /// Whether processes may be left. Their calls wait until they are released or killed.
    pub(crate) is_paused: bool,
}

pub(crate) fn supervise(
    server: &Mutex<Server>,
    mut write_behind: WriteBehind,
    spawned: &Spawned,
    policy: &Policy,
) -> Result<End, Error> {
    let (Spawned { keeper, listener, .. }, is_over) = (spawned, AtomicBool::new(false));
    let timeout = server.lock().timeout();
    let end = thread::scope(|scope| {
        let dismissal = keeper.dismiss_on_drop();
        let answer = || answer_calls(server, listener, keeper, &is_over);
        let answering = thread::Builder::new().spawn_scoped(scope, answer).map_err(Error::Supervisor)?;
        let join = || answering.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let tick = || {
            // One call can take long, and a signal to stop must not wait for it.
            let Some(mut server) = server.try_lock_for(TICK / 5) else { return Ok(()) };
            server.heartbeat()?;
            write_behind.advance(server.changed_objects()).map_err(Error::Transaction)
        };
        let end = watch(spawned, policy, tick, || timeout.get().is_some());
        if let Ok(End { is_paused: true, .. }) = end {
            join()?;
            std::mem::forget(dismissal);
            return end;
        }
        is_over.store(true, Ordering::SeqCst);
        drop(dismissal);
        let outlasted = outlast_strays(listener).map_err(Error::supervisor);
        join().and(outlasted).and(end)
    });
    let is_stopped = || {
        policy.heed_interrupt();
        policy.requested_stop().is_some()
    };
    let synced = write_behind.finish_unless(is_stopped).map_err(Error::Transaction);
    let end = end.and_then(|end| synced.and_then(|()| server.lock().heartbeat()).map(|()| end));
    // The writers are reported even after a failure, since the rollback needs to know what it may delete.
    let reported = server.lock().report_last_writers(!matches!(end, Ok(End { is_paused: false, .. })));
    let end = end.and_then(|end| reported.map(|()| end));
    policy.heed_interrupt();
    match (end, policy.requested_stop()) {
        (Err(Error::Transaction(cause)), Some(signal)) if cause.kind() == io::ErrorKind::Interrupted => {
            Ok(End { status: ExitStatus::from_raw(signal), is_paused: false })
        }
        (end, _) => end,
    }
}

/// Follows the command to its end, and calls `tick` a few times a second.
fn watch(
    Spawned { keeper, listener, pid, .. }: &Spawned,
    policy: &Policy,
    mut tick: impl FnMut() -> Result<(), Error>,
    has_timed_out: impl Fn() -> bool,
) -> Result<End, Error> {
    let (mut ending, mut next_tick) = (Ending::new(policy, keeper), Instant::now() + TICK);
    loop {
        if Instant::now() >= next_tick {
            tick()?;
            next_tick = Instant::now() + TICK;
        }
        let now = Instant::now();
        ending.advance(now).map_err(Error::Supervisor)?;

        let pause = if ending.is_watching_terminal() { GLANCE } else { next_tick.saturating_duration_since(now) };
        let timeout = Timespec { tv_sec: 0, tv_nsec: pause.subsec_nanos().into() };
        match poll(&mut [PollFd::new(keeper, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(Errno::INTR) => continue,
            polled => polled.map_err(Error::supervisor)?,
        };
        match keeper.receive().map_err(Error::Supervisor)? {
            Some(Message::Ended(status)) => {
                let status = ExitStatus::from_raw(status);
                if ending.ended(status, has_timed_out()) == Leftovers::Release {
                    return listener.pause().map(|()| End { status, is_paused: true }).map_err(Error::supervisor);
                }
            }
            Some(Message::Stopped(signal)) => {
                // A command that is due to be killed is not waited for.
                let is_job = policy.keyboard.is_some() && policy.requested_stop().is_none();
                if let Some(terminal) = is_job.then(Terminal::open).flatten() {
                    terminal.follow_stop(keeper, *pid, signal).map_err(Error::Supervisor)?;
                }
            }
            Some(Message::AllGone) if let Some(status) = ending.status => return Ok(End { status, is_paused: false }),
            _ => return Err(Error::Supervisor(io::Error::other("its keeper process was killed"))),
        }
    }
}

/// Waits until no process has the filter. If the keeper was killed, some may.
fn outlast_strays(listener: &Listener) -> rustix::io::Result<()> {
    if !listener.await_end(Some(Timespec { tv_sec: 1, tv_nsec: 0 }))? {
        tracing::warn!("waiting for the command's remaining processes, which may still write; end them to go on");
        listener.await_end(None)?;
    }
    Ok(())
}
