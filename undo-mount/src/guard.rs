//! Ending the kernel's connection when this process dies.
//!
//! The kernel ends a connection by itself once the server's last thread has exited. But a thread that is invalidating a
//! file waits, and cannot be killed, for each page that is being read, until that request is answered. If the process is
//! killed just then, nobody answers: the reader hangs, the process never finishes dying, and the store stays locked.
//!
//! So a small process waits beside this one, with the connection's `abort` file open. It writes to that file when the
//! thread that started it ends. That fails every request, and everything comes loose.

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::point::Device;

/// `read` returns at the signal, or at the end of its input.
const SCRIPT: &str = "trap : USR1; trap '' HUP INT TERM; read -r _; echo 1";

/// The handle on the guard process. Dropping it ends the kernel's connection.
#[derive(Debug)]
pub(crate) struct Guard {
    abort: Arc<File>,
    /// The guard's parent is a thread that does nothing else, and so can always be killed.
    parent: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Guard {
    pub(crate) fn start(device: Device) -> io::Result<Guard> {
        let abort = open_abort_file(device)?;
        let (output, (report, outcome), (stop, stopped)) = (abort.try_clone()?, mpsc::channel(), mpsc::channel());
        let attend = move || {
            let mut child = match spawn(output) {
                Ok(child) => child,
                Err(error) => return drop(report.send(Err(error))),
            };
            let _is_dropped = report.send(Ok(())).map(|()| stopped.recv());
            if let Err(error) = child.kill().and_then(|()| child.wait()) {
                tracing::warn!(%error, "the mount's guard cannot be stopped");
            }
        };
        let thread = thread::Builder::new().name("undo-guard".into()).spawn(attend)?;
        outcome.recv().map_err(io::Error::other)??;
        Ok(Guard { abort: Arc::new(abort), parent: Some((stop, thread)) })
    }

    pub(crate) fn abort_file(&self) -> Arc<File> {
        self.abort.clone()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        abort(&self.abort);
        if let Some((stop, thread)) = self.parent.take() {
            drop(stop);
            let _has_logged = thread.join();
        }
    }
}

/// Fails every request of a connection, now and later. It does nothing to one that has ended.
pub(crate) fn abort(file: &File) {
    if let Err(error) = rustix::io::write(file, b"1") {
        tracing::warn!(%error, "the mount's connection cannot be ended");
    }
}

/// Opens the connection's `abort` file, in `fusectl`. A container has none mounted, but its root can open its own.
fn open_abort_file(Device(number): Device) -> io::Result<File> {
    let privately = || -> io::Result<File> {
        let context = mount::fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_create(&context)?;
        let top = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        Ok(rustix::fs::openat(top, format!("{number}/abort"), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?.into())
    };
    let path = format!("/sys/fs/fuse/connections/{number}/abort");
    File::options().write(true).open(&path).or_else(|cause| {
        privately().map_err(|_| io::Error::new(cause.kind(), format!("{path}: {cause}; is fusectl mounted?")))
    })
}

#[allow(unsafe_code)]
fn spawn(abort: File) -> io::Result<Child> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", SCRIPT, "undo-mount-guard"]).env_clear().current_dir("/").process_group(0);
    command.stdin(Stdio::piped()).stdout(abort).stderr(Stdio::null());
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::USR1))?)) };
    command.spawn()
}
