//! The recorder's process: the command's parent, with a thread for each thing that it waits for.
//!
//! When the command ends, so does the recording. The process then holds nothing of the root, and stays only to let the
//! calls of remaining descendants continue, since they cannot shed their filter.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, Shutdown};
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit, Signal, WaitOptions};
use rustix::thread::CapabilitySet;
use undo_journal::control::{self, Request};
use undo_journal::{Recorder, Spool};
use undo_trap::credentials::Proc;
use undo_trap::exclusions::Exclusions;
use undo_trap::root::Root;
use undo_trap::sys::{Listener, Message, Reply, channel, install};
use undo_trap::zones::{Surroundings, Zones};

use crate::captions::Captions;
use crate::intent::Scope;
use crate::serve::{Next, Server, serve};
use crate::sys::{self, Inherited};
use crate::{Recording, filter};

const TICK: Duration = Duration::from_millis(500);
/// How long a call waits for another recording to end its entry.
const PATIENCE: Duration = Duration::from_secs(2);
/// Upkeep is due when so many stretches wait, or one has waited so long.
const MANY_WAITING: usize = 64;
const LONG_WAIT: Duration = Duration::from_secs(600);
/// How often that is looked at.
const UPKEEP_EVERY: Duration = Duration::from_secs(10);

type Shared = Arc<Mutex<Option<Server>>>;

/// What the recorder has from the process that it is a copy of.
pub(crate) struct Heritage<'a> {
    pub(crate) front: BorrowedFd<'a>,
    pub(crate) inherited: Inherited,
    /// The number of a call that the recorder has lately received. Those that it leaves unanswered are near that.
    pub(crate) last_call: &'static AtomicU64,
}

/// The status as a shell gives it.
pub(crate) fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

pub(crate) fn close_standard_streams(also_errors: bool) -> rustix::io::Result<()> {
    let null = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null))?;
    if also_errors { rustix::stdio::dup2_stderr(&null) } else { Ok(()) }
}

/// Ends the process. The one that stands in for the command then has the command's calls continue.
fn die(error: impl std::fmt::Display) -> ! {
    tracing::error!("{error}");
    sys::exit(1)
}

fn spawn(work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<thread::JoinHandle<()>> {
    thread::Builder::new().spawn(|| work().unwrap_or_else(|error| die(error)))
}

pub(crate) fn main(recording: Recording, exclusions: Exclusions, command: Command, heritage: Heritage) -> ! {
    std::panic::set_hook(Box::new(|panic| die(panic)));
    record(recording, exclusions, command, &heritage).map_or_else(|error| die(error), |()| sys::exit(0))
}

/// The command's process. It installs the filter, waits for leave to go on, and executes the command.
fn become_command(mut command: Command, socket: BorrowedFd, heritage: &Heritage) -> ! {
    // Only a privileged process may have a filter and still gain from setuid programs.
    let is_privileged =
        rustix::thread::capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::SYS_ADMIN));
    let installed = install(socket, &filter::program(!is_privileged));
    if let Ok(Some(_)) = installed.and_then(|()| channel::receive(socket, RecvFlags::empty())) {
        // Calls are numbered from a random start. This one, which does nothing, shows the recorder where that is.
        let is_answered = rustix::fs::rmdir("") != Err(Errno::NOSYS);
        let ready = if is_answered { heritage.inherited.restore() } else { Err(Errno::NOSYS) };
        let error = ready.map_or_else(Into::into, |()| sys::exec(&mut command));
        // If this fails, nobody is left to tell.
        let _told = channel::send(heritage.front, Message::NotRun(error.raw_os_error().unwrap_or(libc::EINVAL)), None);
    }
    sys::exit(127)
}

fn start_server(recording: &Recording, exclusions: Exclusions, around: Surroundings) -> io::Result<Server> {
    let (proc, captions) = (Proc::new()?, Captions::new(&recording.root, &recording.label));
    let recorder = Recorder::start(Spool::make(&recording.root)?, captions.tag(captions.work)?)?;
    let (root, zones) = (Root::open(&proc, &recording.root)?, Zones::new(&recording.root, around));
    let (others, scope) = (
        Arc::new(Mutex::new(recorder.others(PATIENCE))),
        Scope { root, exclusions, zones, builds: Default::default(), made_elsewhere: Default::default() },
    );
    let (has_others, in_flight, exempt, told, served) = Default::default();
    Ok(Server { proc, scope, recorder, captions, others, has_others, in_flight, exempt, told, served })
}

fn record(recording: Recording, exclusions: Exclusions, command: Command, heritage: &Heritage) -> io::Result<()> {
    let (front, around, stand_in) = (heritage.front, Surroundings::of(&command), process::getppid());
    process::set_child_subreaper(Some(process::getpid()))?;
    let (socket, theirs) = channel::pair()?;
    let Some(pid) = sys::fork()? else {
        drop(socket);
        become_command(command, theirs.as_fd(), heritage)
    };
    drop(theirs);
    std::mem::forget(command);
    // It stays in the session. Otherwise a group that the command makes for itself would be orphaned, and not stop.
    process::setpgid(None, None)?;
    rustix::thread::set_name(c"undo-recorder")?;
    sys::close_inherited(&[front, socket.as_fd()])?;
    close_standard_streams(false)?;
    // The command's limit on descriptors need not be the recorder's.
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    let mut is_interruptible = false;
    let listener = loop {
        match channel::receive(socket.as_fd(), RecvFlags::empty())? {
            Some((Message::Interruptible, _)) => is_interruptible = true,
            Some((Message::Protected(_), Some(listener))) => break listener,
            Some((refusal, _)) => return Ok(channel::send(front, refusal, None)?),
            None => return Err(io::Error::other("the command has ended while it installed the filter")),
        }
    };
    let server = start_server(&recording, exclusions, around)?;
    process::chdir("/")?;
    let (requests, others, mut greeter) =
        (server.recorder.listen()?, server.others.clone(), server.recorder.others(PATIENCE));
    let (shared, pidfd): (Shared, _) =
        (Arc::new(Mutex::new(Some(server))), process::pidfd_open(pid, PidfdFlags::empty())?);
    let (stop_listening, server) = (requests.try_clone()?, shared.clone());
    let listening = spawn(move || listen(&requests, &server))?;
    // The greeting has connections of its own, since one that comes the other way needs the lock on these.
    let greeted = greeter.refresh().and_then(|()| greeter.ask(&Request::Hello)).and_then(|()| others.lock().refresh());
    let has_others = !greeter.is_empty();
    drop((others, greeter));
    shared.lock().iter_mut().zip([greeted]).for_each(|(server, greeted)| {
        server.has_others |= has_others;
        server.report(greeted);
    });

    channel::send(front, Message::Started(pid.as_raw_pid()), Some(pidfd.as_fd()))?;
    let (listener, server, last_call) =
        (Listener::new(listener, is_interruptible)?, shared.clone(), heritage.last_call);
    let told = front.try_clone_to_owned()?;
    spawn(move || answer_calls(&listener, &server, last_call, (pid, told.as_fd())))?;
    let ((stop_ticking, ticks), (stop_upkeep, rounds)) = (mpsc::channel(), mpsc::channel());
    let (server, root) = (shared.clone(), recording.root.clone());
    let chores = [spawn(move || tick(&ticks, &server))?, spawn(move || keep_up(&rounds, &root, &*recording.upkeep))?];
    let watched = front.try_clone_to_owned()?;
    spawn(move || kill_with_front(&watched, &pidfd))?;
    channel::send(socket.as_fd(), Message::Resumed, None)?;

    let status = follow(pid, front, stand_in)?;
    drop((stop_ticking, stop_upkeep));
    // The socket stays until the last stretch has ended, so whoever asks for history meanwhile waits for that.
    let mut server = shared.lock();
    let sync = server.take().map(|server| finish(server, status));
    drop(server);
    rustix::net::shutdown(stop_listening, Shutdown::Both)?;
    if let Some(Err(error)) = sync.map(|sync| sync()) {
        tracing::warn!("the last changes may not be in history: {error}");
    }
    chores.into_iter().chain([listening]).for_each(|thread| drop(thread.join()));
    close_standard_streams(true)?;
    channel::tell(front, Message::Ended(status.into_raw()), None)?;
    wake(front, stand_in)?;
    // No descendant is left when there is no child.
    while retry_on_intr(|| process::wait(WaitOptions::empty())).is_ok() {}
    Ok(())
}

/// Ends the last stretch. Returns the job that makes it durable.
fn finish(mut server: Server, status: ExitStatus) -> impl FnOnce() -> io::Result<()> {
    let ended = server.end_stretch(&[], Next::End(shell_status(status))).and(server.recorder.stop_listening());
    let unnamed = server.captions.epilogue(None);
    if let Some(path) = unnamed.outside.first().filter(|_| ended.is_ok()) {
        tracing::warn!("the change to {path:?} could not be recorded");
    } else if let Some(name) = unnamed.unrecorded.first().filter(|_| ended.is_ok()) {
        tracing::warn!("what {name:?} may have changed could not be recorded");
    }
    let sync = server.recorder.sync_job();
    move || ended.and(sync())
}

/// Continues the process that stands in for the command, unless it is gone.
fn continue_front(stand_in: Option<Pid>) -> io::Result<()> {
    match stand_in.filter(|&pid| process::getppid() == Some(pid)).map(|pid| process::kill_process(pid, Signal::CONT)) {
        Some(Err(errno)) if errno != Errno::SRCH => Err(errno.into()),
        _ => Ok(()),
    }
}

/// Waits until that process has heard of the command's end. It may have stopped along with the command.
fn wake(front: BorrowedFd, stand_in: Option<Pid>) -> io::Result<()> {
    let pause = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
    while retry_on_intr(|| poll(&mut [PollFd::new(&front, PollFlags::IN)], Some(&pause)))? == 0 {
        continue_front(stand_in)?;
    }
    Ok(())
}

/// Reaps children, and tells of the command's stops, until it has ended.
fn follow(command: Pid, front: BorrowedFd, stand_in: Option<Pid>) -> io::Result<ExitStatus> {
    loop {
        let event = retry_on_intr(|| process::wait(WaitOptions::UNTRACED | WaitOptions::CONTINUED))?;
        let Some((_, status)) = event.filter(|&(pid, _)| pid == command) else { continue };
        match status.stopping_signal() {
            Some(signal) => channel::tell(front, Message::Stopped(signal), None)?,
            None if status.continued() => continue_front(stand_in)?,
            None => return Ok(ExitStatus::from_raw(status.as_raw())),
        }
    }
}

/// SIGKILL cannot be passed on, so the command gets it once the process that stands in for it is gone.
fn kill_with_front(front: &OwnedFd, command: &OwnedFd) -> io::Result<()> {
    channel::receive(front.as_fd(), RecvFlags::empty())?;
    Ok(sys::send_signal(command, libc::SIGKILL)?)
}

fn answer_calls(
    listener: &Listener,
    server: &Shared,
    last_call: &AtomicU64,
    (command, front): (Pid, BorrowedFd),
) -> io::Result<()> {
    // The first call is that of `become_command`. Only with its number can the front find what a killed recorder has left.
    let Some(first) = listener.wait()? else { return Ok(()) };
    last_call.store(first.id, Ordering::SeqCst);
    channel::tell(front, Message::Started(command.as_raw_pid()), Some(listener.as_fd()))?;
    listener.reply(&first, Reply::Continue)?;

    let (mut waiting, mut last_caller) = (VecDeque::new(), 0);
    while let Some(call) = waiting.pop_front().map_or_else(|| listener.wait(), |call| Ok(Some(call)))? {
        // A signal can interrupt a call until it is received, so all are received before any is served. A thread that
        // calls twice in a row is most likely alone, and is spared the look for others.
        if std::mem::replace(&mut last_caller, call.thread) != call.thread {
            while let Some(next) = listener.try_receive()? {
                waiting.push_back(next);
            }
        }
        last_call.store(waiting.back().unwrap_or(&call).id, Ordering::SeqCst);
        serve(&mut server.lock(), listener, &call, waiting.make_contiguous())?;
        let is_commands = |number: u64| [0, command.as_raw_pid()].contains(&(number as i32));
        let is_setpgid = !call.is_foreign && i64::from(call.number) == libc::SYS_setpgid;
        if is_setpgid
            && Pid::from_raw(call.thread as i32) == Some(command)
            && call.args[..2].iter().all(|&it| is_commands(it))
        {
            channel::tell(front, Message::Regrouped, None)?;
        }
    }
    Ok(())
}

/// Answers other processes, until the socket is shut down.
fn listen(requests: &UnixListener, server: &Shared) -> io::Result<()> {
    let mut streams = Vec::new();
    while let Ok((stream, _)) = requests.accept() {
        let (stream, server) = (Arc::new(stream), server.clone());
        streams.retain(|stream: &std::sync::Weak<_>| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        let answer = move |request| {
            let others =
                server.lock().as_ref().filter(|_| request == Request::Hello).map(|server| server.others.clone());
            others.map_or(Ok(()), |others| others.lock().refresh())?;
            server.lock().as_mut().map_or(Ok(()), |server| server.answer(request))
        };
        // A connection that breaks is the asker's to report.
        spawn(move || control::serve(&stream, answer).or(Ok(())))?;
    }
    streams
        .iter()
        .filter_map(std::sync::Weak::upgrade)
        .for_each(|stream| drop(stream.shutdown(std::net::Shutdown::Both)));
    Ok(())
}

/// Seals what is due, and makes the journal durable, twice a second.
fn tick(ticks: &Receiver<()>, shared: &Shared) -> io::Result<()> {
    let mut next = Instant::now() + TICK;
    while ticks.recv_timeout(next.saturating_duration_since(Instant::now())) == Err(RecvTimeoutError::Timeout) {
        next = Instant::now() + TICK;
        let mut guard = shared.lock();
        let mut has_more = guard.as_mut().map_or(Ok(false), |server| server.tick().map(|()| true));
        while matches!(has_more, Ok(true)) && Instant::now() < next {
            // The command's calls come first.
            MutexGuard::bump(&mut guard);
            has_more = guard.as_mut().map_or(Ok(false), |server| server.recorder.seal_some());
        }
        let Some((sync, others)) =
            guard.as_mut().map(|server| (server.recorder.sync_job(), server.has_others.then(|| server.others.clone())))
        else {
            break;
        };
        let (synced, refreshed) =
            MutexGuard::unlocked(&mut guard, || (sync(), others.as_ref().map_or(Ok(()), |it| it.lock().refresh())));
        let Some(server) = guard.as_mut() else {
            synced.unwrap_or_else(|error| tracing::warn!("some changes may not be in history: {error}"));
            return Ok(());
        };
        server.has_others &= others.is_none_or(|others| others.try_lock().is_none_or(|others| !others.is_empty()));
        server.report(has_more.and(synced).and(refreshed));
    }
    Ok(())
}

/// Has waiting stretches made into entries, so that history's limits apply to them.
fn keep_up(rounds: &Receiver<()>, root: &std::path::Path, upkeep: &dyn Fn()) -> io::Result<()> {
    loop {
        // An error here also stops the recording itself, which reports it.
        let ended = Spool::find(root).ok().flatten().and_then(|spool| spool.ended().ok()).unwrap_or_default();
        let is_old =
            |&(time, _): &(u64, _)| SystemTime::UNIX_EPOCH + Duration::from_nanos(time) + LONG_WAIT < SystemTime::now();
        if ended.len() >= MANY_WAITING || ended.first().is_some_and(is_old) {
            upkeep();
        }
        if rounds.recv_timeout(UPKEEP_EVERY) != Err(RecvTimeoutError::Timeout) {
            return Ok(());
        }
    }
}
