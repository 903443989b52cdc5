//! Answering SIGTERM and Ctrl-C within a second, whatever the program is doing.
//!
//! A signal sets a flag, which ends a command, a plan or a wait for a lock, and the program rolls back. A watchdog thread
//! gives that until a deadline. Then it says what is left undone, and exits. To the store that is a crash, which it
//! survives at any moment, so only the message and the exit status depend on the [`Phase`].
//!
//! While the command of a `run` lives, Ctrl-C may be meant for it alone. So that sets a second flag, and `undo-exec`
//! decides whether to clear it or to pass it on to the first.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::low_level;

use crate::exit;
use crate::output::{interject, say};

/// The time from a signal to the exit.
const DEADLINE: Duration = Duration::from_millis(750);
/// The time from a signal until a command that ignores it has been killed.
const COMMAND_GRACE: Duration = Duration::from_millis(3300);
/// The time allowed for undo after a command has ended, if the command used up the deadline.
const AFTER_COMMAND: Duration = Duration::from_millis(500);
/// How long the exit waits for its message to be written, in case the stream is a full pipe.
const MESSAGE_TIMEOUT: Duration = Duration::from_millis(100);
/// The most polls for the decision on a Ctrl-C, which takes three seconds unless the store hangs.
const DECISION_POLLS: u32 = 1000;
const POLL: Duration = Duration::from_millis(10);

static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static KEYBOARD: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static IS_KEYBOARD_LENT: AtomicBool = AtomicBool::new(false);
static KEEPS_CHANGES: AtomicBool = AtomicBool::new(false);
static STATUS_WHEN_KEPT: AtomicU8 = AtomicU8::new(exit::DONE);
static PHASE: Mutex<Phase> = Mutex::new(Phase::Idle);

/// What an exit at this moment would leave behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Nothing: this process has made no change.
    Idle,
    /// A command's changes. The command has the signal too, and time to tidy up.
    Command,
    /// The changes of an open transaction.
    Working,
    /// Changes that are not yet undone.
    Undoing,
    /// A decision that may or may not be in the log.
    Deciding,
    /// Only the clean-up after changes that are committed or held.
    Kept,
    /// The daemon's work, which its next start resumes.
    Serving,
}

/// Whose exit statuses apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Program {
    Daemon,
    Run,
    Other,
}

pub(crate) fn enter(phase: Phase) {
    *PHASE.lock() = phase;
}

/// Enters [`Phase::Kept`], in which an early exit has this `status`.
pub(crate) fn enter_kept(status: u8) {
    STATUS_WHEN_KEPT.store(status, Ordering::SeqCst);
    enter(Phase::Kept);
}

/// Says that the changes are to be kept after a signal too. An exit would roll them back, so it takes a second signal.
pub(crate) fn keep_changes() {
    KEEPS_CHANGES.store(true, Ordering::SeqCst);
}

/// Enters a phase that must not begin after a signal.
pub(crate) fn try_enter(phase: Phase) -> io::Result<()> {
    let mut current = PHASE.lock();
    check().map(|()| *current = phase)
}

/// Enters [`Phase::Undoing`], unless the changes are kept.
pub(crate) fn begin_drain() {
    let mut current = PHASE.lock();
    if *current != Phase::Kept {
        *current = Phase::Undoing;
    }
}

/// The flag that holds the number of the last signal that was caught, or 0.
pub(crate) fn flag() -> Arc<AtomicUsize> {
    CAUGHT.clone()
}

/// The flag of Ctrl-C and Ctrl-\.
pub(crate) fn keyboard() -> Arc<AtomicUsize> {
    KEYBOARD.clone()
}

/// Until `supervise` returns, the signals in [`keyboard`] do not count as [`caught`].
pub(crate) fn lend_keyboard<T>(supervise: impl FnOnce() -> T) -> T {
    IS_KEYBOARD_LENT.store(true, Ordering::SeqCst);
    let outcome = supervise();
    IS_KEYBOARD_LENT.store(false, Ordering::SeqCst);
    outcome
}

pub(crate) fn caught() -> Option<i32> {
    let signal_in = |flag: &AtomicUsize| Some(flag.load(Ordering::SeqCst) as i32).filter(|&signal| signal != 0);
    signal_in(&CAUGHT).or_else(|| signal_in(&KEYBOARD).filter(|_| !IS_KEYBOARD_LENT.load(Ordering::SeqCst)))
}

/// Waits for the decision on a signal from the keyboard. Returns whether the command has handled it.
fn is_commands_business() -> bool {
    // The loop counts polls and not time, since Ctrl-Z suspends the decision too.
    for _ in 0..DECISION_POLLS {
        if caught().is_some() {
            break;
        } else if KEYBOARD.load(Ordering::SeqCst) == 0 {
            return true;
        }
        thread::sleep(POLL);
    }
    false
}

pub(crate) fn check() -> io::Result<()> {
    caught().map_or(Ok(()), |_| Err(io::Error::other("stopped by a signal")))
}

/// Catches the signals, and starts the watchdog. A signal unparks the calling thread.
pub(crate) fn catch(program: Program, as_json: bool) -> io::Result<()> {
    let ignored = ignored()?;
    let not_ignored =
        |all: &[i32]| all.iter().copied().filter(|signal| ignored & 1 << (signal - 1) == 0).collect::<Vec<_>>();
    // With a handler, a write past the file size limit fails with EFBIG, and does not end the process.
    for signal in not_ignored(&[SIGXFSZ]) {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let wanted = if program == Program::Daemon {
        vec![SIGINT, SIGTERM]
    } else {
        not_ignored(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM])
    };
    for &signal in &wanted {
        let flag =
            if program == Program::Run && matches!(signal, SIGINT | SIGQUIT) { KEYBOARD.clone() } else { flag() };
        signal_hook::flag::register_usize(signal, flag, signal as usize)?;
    }
    let (mut signals, main) = (SignalsInfo::<WithRawSiginfo>::new(wanted)?, thread::current());
    let watch = move || {
        let mut has_asked = false;
        while let Some(info) = signals.forever().next() {
            // A code above 0 means that the kernel sent the signal, as for a key press, and not a process.
            let (signal, is_typed) = (info.si_signo, info.si_code > 0);
            if is_typed && is_commands_business() {
                continue;
            }
            CAUGHT.store(signal as usize, Ordering::SeqCst);
            main.unpark();
            // At a terminal, the first Ctrl-C lets the rollback run to its end, and only a second one exits early.
            let is_open = matches!(*PHASE.lock(), Phase::Command | Phase::Working);
            let asks = signal == SIGINT && is_open && !has_asked && io::stderr().is_terminal();
            if !has_asked {
                await_deadline(signal);
            }
            let is_undecided = matches!(*PHASE.lock(), Phase::Command | Phase::Working | Phase::Deciding);
            if KEEPS_CHANGES.load(Ordering::SeqCst) && is_undecided && !has_asked {
                has_asked = true;
                // A signal that came before this message is no answer to it: `timeout`, for one, sends two at once.
                signals.pending().for_each(drop);
                interject("keeping the changes; another signal leaves them to `undo-bin recover`, which may undo them");
            } else if asks && !KEEPS_CHANGES.load(Ordering::SeqCst) {
                has_asked = true;
                interject("still rolling back; Ctrl-C again leaves the rest to `undo-bin recover`");
            } else if signal != SIGHUP {
                // After a hangup nobody waits for the exit, so the work is finished instead.
                leave(program, as_json, signal);
            }
        }
    };
    thread::Builder::new().name("undo-signals".into()).spawn(watch).map(drop)
}

/// The mask of the signals that are ignored, as under `nohup`. They are not caught, so that `run`'s command inherits
/// that: `exec` would reset a handler to the default action.
fn ignored() -> io::Result<u64> {
    let status = match std::fs::read("/proc/self/status") {
        // Without `/proc` the store cannot open, and reports that more clearly.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        status => status?,
    };
    let ignored = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    Ok(ignored.unwrap_or(0))
}

fn await_deadline(signal: i32) {
    let began = Instant::now();
    let mut deadline = began + DEADLINE;
    while Instant::now() < deadline {
        match *PHASE.lock() {
            Phase::Idle => die_of(signal),
            Phase::Command if began.elapsed() < COMMAND_GRACE => {
                deadline = deadline.max(Instant::now() + AFTER_COMMAND)
            }
            _ => {}
        }
        thread::sleep(POLL);
    }
}

/// Ends the process by the signal's default action. A shell stops a script only if its command has died that way.
fn die_of(signal: i32) -> ! {
    // The kernel does not apply default actions to process 1, as in a container.
    if !rustix::process::getpid().is_init() {
        let _exits_below = low_level::emulate_default_handler(signal);
    }
    low_level::exit(128 + signal)
}

/// Says what is left undone, and exits.
fn leave(program: Program, as_json: bool, signal: i32) -> ! {
    // The lock is held until the exit, so the phase cannot change after the message is chosen.
    let phase = PHASE.lock();
    let failure = |status| if program == Program::Run { exit::RUN_FAILED } else { status };
    let (status, kind, text) = match *phase {
        Phase::Idle => die_of(signal),
        Phase::Serving => (exit::DONE, None, "unfinished work resumes at the next start"),
        Phase::Kept => {
            (STATUS_WHEN_KEPT.load(Ordering::SeqCst), None, "the changes are kept, and the next command cleans up")
        }
        Phase::Deciding => (
            failure(exit::OUTCOME_UNKNOWN),
            Some("outcome_unknown"),
            "the outcome is unknown; run `undo-bin recover`, and look",
        ),
        Phase::Command | Phase::Working | Phase::Undoing => {
            (failure(exit::NEEDS_ATTENTION), Some("cancelled"), "undo is still pending; run `undo-bin recover`")
        }
    };
    let (done, is_done) = mpsc::channel::<()>();
    let _left_unsaid = thread::Builder::new().spawn(move || {
        let message = format!("stopped by a signal: {text}");
        interject(&message);
        if let Some(kind) = kind.filter(|_| as_json) {
            say(true, json!({ "error": { "message": message, "data": { "kind": kind } } }), "stopped");
        }
        drop(done);
    });
    let _said_or_stuck = is_done.recv_timeout(MESSAGE_TIMEOUT);
    low_level::exit(status.into())
}

/// A file whose reads fail once a signal has been caught, also while they wait for a pipe.
pub(crate) struct Interruptible(pub(crate) File);

impl AsFd for Interruptible {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Read for Interruptible {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let pause = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        loop {
            let ready = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&pause)))?;
            // The signal may have killed the pipe's writer too. Checking after the wait keeps the early end of the
            // input from passing for the end of the plan.
            check()?;
            if ready > 0 {
                return self.0.read(buffer);
            }
        }
    }
}
