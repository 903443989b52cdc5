//! A supervisor that does nothing: the same calls stop as under `run`, and it lets each go on at once.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::process::Command;

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};

use crate::shell::Run;

/// What the benchmarks' commands change files with, beside `openat`.
const STOPPED: [libc::c_long; 10] = [
    libc::SYS_mkdirat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    libc::SYS_unlinkat,
    libc::SYS_renameat2,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
];
/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`, as `run` sets it.
const SYNC_WAKE_UP: libc::c_ulong = 1;

fn filter() -> Vec<sock_filter> {
    const NUMBER: u32 = 0;
    const THIRD_ARGUMENT: u32 = 32;
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let (load, stop) = (|at| step(BPF_LD | BPF_W | BPF_ABS, at, 0), step(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0));
    let changing = (libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC) as u32;
    let always = STOPPED.iter().flat_map(|&number| [step(BPF_JMP | BPF_JEQ, number as u32, 1), stop]);
    let open = [step(BPF_JMP | BPF_JEQ, libc::SYS_openat as u32, 3), load(THIRD_ARGUMENT)];
    let end = [step(BPF_JMP | BPF_JSET, changing, 1), stop, step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0)];
    [load(NUMBER)].into_iter().chain(always).chain(open).chain(end).collect()
}

/// Puts this thread, and what it starts, under the filter. Returns the listener.
fn install() -> io::Result<OwnedFd> {
    let mut filter = filter();
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel only reads the program, and the descriptor that it returns is new.
    unsafe {
        match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) as i32 {
            -1 => Err(io::Error::last_os_error()),
            // Before Linux 6.6 the request fails, and `run` does without it too.
            fd => Ok((libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP), OwnedFd::from_raw_fd(fd)).1),
        }
    }
}

/// Answers calls until no thread has the filter. It needs Linux 6.11, which then ends the wait.
fn let_all_continue(listener: &OwnedFd) -> Result<()> {
    loop {
        // SAFETY: zeros are a valid notification, and each request gets the structure that it takes.
        let is_answered = unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) == 0 && {
                let mut reply = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
                libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply) == 0
            }
        };
        let mut events = [PollFd::new(listener, PollFlags::IN)];
        if !is_answered && poll(&mut events, None).map(|_| events[0].revents().contains(PollFlags::HUP))? {
            return Ok(());
        }
    }
}

pub(super) fn run(command: &mut Command) -> Result<()> {
    let (give, take) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        let parent = scope.spawn(move || {
            give.send(install()?)?;
            command.text().map(drop)
        });
        let answered = take.recv().context("the filter cannot be installed").and_then(|it| let_all_continue(&it));
        parent.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(answered)
    })
}
