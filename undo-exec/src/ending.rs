//! Deciding when the command must end: by a signal, by its own exit, or not at all after a Ctrl-C that it has handled.

use std::io;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use crate::policy::Policy;
use crate::processes::descendants;
use crate::sys::{Keeper, Message};
use crate::terminal::Terminal;
use crate::{Leftovers, Notice};

/// How long a command has to tidy up, its terminal above all, after a signal to stop.
const GRACE: Duration = Duration::from_secs(3);
/// How long leftover processes are awaited in silence.
const PATIENCE: Duration = Duration::from_secs(1);

/// A Ctrl-C whose [`GRACE`] is running.
struct Interrupt {
    terminal: Terminal,
    due_at: Instant,
    is_interactive: bool,
}

/// How far the command has got towards its end.
pub(crate) struct Ending<'a> {
    policy: &'a Policy,
    keeper: &'a Keeper,
    pub(crate) status: Option<ExitStatus>,
    interrupt: Option<Interrupt>,
    is_stopping: bool,
    kill_at: Option<Instant>,
    warn_at: Option<Instant>,
}

impl<'a> Ending<'a> {
    pub(crate) fn new(policy: &'a Policy, keeper: &'a Keeper) -> Self {
        Ending { policy, keeper, status: None, interrupt: None, is_stopping: false, kill_at: None, warn_at: None }
    }

    /// Whether the terminal's mode must be looked at often.
    pub(crate) fn is_watching_terminal(&self) -> bool {
        self.interrupt.is_some()
    }

    pub(crate) fn advance(&mut self, now: Instant) -> io::Result<()> {
        if !self.is_stopping {
            self.follow_interrupt(now);
        }
        if let Some(signal) = self.policy.requested_stop().filter(|_| !self.is_stopping) {
            self.is_stopping = true;
            let due_at = self.interrupt.take().map_or(now + GRACE, |interrupt| interrupt.due_at);
            self.kill_at = Some(if self.status.is_some() { now } else { due_at });
            if Terminal::that_sent(signal).is_none() {
                self.keeper.send(Message::Signal(signal))?;
            }
        }
        if self.kill_at.take_if(|at| *at <= now).is_some() {
            self.keeper.send(Message::KillAll)?;
        } else if self.warn_at.take_if(|at| *at <= now).is_some() {
            let leftovers = descendants(self.keeper.pid);
            if !leftovers.is_empty() {
                self.policy.audience.tell(Notice::Leftovers(leftovers));
            }
        }
        Ok(())
    }

    fn follow_interrupt(&mut self, now: Instant) {
        let Some(signal) = self.policy.interrupt() else { return };
        let start = |terminal| Interrupt { terminal, due_at: now + GRACE, is_interactive: false };
        self.interrupt = self.interrupt.take().or_else(|| Terminal::that_sent(signal).map(start));
        let Some(interrupt) = self.interrupt.as_mut().filter(|_| self.status.is_none()) else {
            return self.policy.heed_interrupt();
        };
        interrupt.is_interactive |= interrupt.terminal.is_read_key_by_key();
        if now >= interrupt.due_at && interrupt.is_interactive {
            self.interrupt = None;
            self.policy.forget_interrupt();
        } else if now >= interrupt.due_at {
            self.policy.heed_interrupt();
        }
    }

    /// The command itself has ended. Returns what is to become of the processes that it has left.
    pub(crate) fn ended(&mut self, status: ExitStatus, has_timed_out: bool) -> Leftovers {
        self.status = Some(status);
        self.policy.heed_interrupt();
        let has_succeeded = status.success() && !has_timed_out && self.policy.requested_stop().is_none();
        let leftovers = if has_succeeded { self.policy.leftovers } else { Leftovers::Kill };
        match leftovers {
            Leftovers::Wait => self.warn_at = Some(Instant::now() + PATIENCE),
            Leftovers::Kill => self.kill_at = Some(Instant::now()),
            Leftovers::Release => {}
        }
        leftovers
    }
}
