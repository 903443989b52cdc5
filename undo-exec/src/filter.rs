//! The seccomp program: which calls stop for the supervisor, and which are refused outright.

use libc::{BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, sock_filter};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_USER_NOTIF};
use rustix::process::Resource;
use undo_trap::bpf::{ARCH, CHANGING_FLAGS, NUMBER, give, if_argument, load, load_argument, mask, when};

use crate::sys::HANDOVER;
use crate::table::{self, Syscall};
use crate::watched::{NUMBERS, RWF_NOAPPEND};

/// The filter's instructions.
pub fn program() -> Vec<sock_filter> {
    let (allow, stop) = (give(SECCOMP_RET_ALLOW), give(SECCOMP_RET_USER_NOTIF));
    let fail = |errno: i32| give(SECCOMP_RET_ERRNO | errno as u32);
    let if_changing =
        |flags, action| [vec![load_argument(flags)], when(BPF_JSET, CHANGING_FLAGS, &[action]), vec![allow]].concat();

    // The watched numbers are all those that start with the same bits.
    let stop_if_watched = |fd| {
        let (first, count) = (NUMBERS.start as u32, NUMBERS.len() as u32);
        [vec![load_argument(fd), mask(!(count - 1))], when(BPF_JEQ, first, &[stop])].concat()
    };
    let if_watched = |fd| [stop_if_watched(fd), vec![allow]].concat();
    let stop_if_any = |values: &[u32]| values.iter().flat_map(|&value| when(BPF_JEQ, value, &[stop])).collect();

    let mut native = vec![load(NUMBER)];
    for (call, number) in Syscall::all() {
        let body = match call {
            Syscall::Open => if_changing(1, stop),
            Syscall::Openat => if_changing(2, stop),
            // Refused, since a file handle does not say whether its file is beneath the root.
            Syscall::OpenByHandleAt => if_changing(2, fail(libc::EPERM)),
            // Refused, since each fanotify event would bring a descriptor that is open for writing.
            Syscall::FanotifyInit => if_changing(1, fail(libc::EPERM)),
            Syscall::Ioctl => [
                vec![load_argument(1)],
                stop_if_any(&table::IOCTLS),
                vec![mask(0xffff)],
                stop_if_any(&table::PUNCHING_IOCTLS),
                stop_if_any(&table::INDIRECT_IOCTLS),
                if_watched(0),
            ]
            .concat(),
            Syscall::Write | Syscall::Writev | Syscall::Pwrite64 | Syscall::Pwritev | Syscall::Sendfile => {
                if_watched(0)
            }
            Syscall::Dup | Syscall::Dup2 | Syscall::Dup3 => if_watched(0),
            Syscall::PidfdGetfd => if_watched(1),
            Syscall::Splice | Syscall::CopyFileRange => if_watched(2),
            Syscall::Pwritev2 => [if_argument(5, BPF_JSET, RWF_NOAPPEND, &[stop]), if_watched(0)].concat(),
            Syscall::Mmap => [if_argument(3, BPF_JSET, libc::MAP_SHARED as u32, &if_watched(4)), vec![allow]].concat(),
            Syscall::Fcntl => {
                let unless_appending = [if_argument(2, BPF_JSET, libc::O_APPEND as u32, &[allow]), vec![stop]].concat();
                [
                    if_argument(1, BPF_JEQ, libc::F_SETFL as u32, &unless_appending),
                    when(BPF_JEQ, libc::F_DUPFD as u32, &if_watched(0)),
                    when(BPF_JEQ, libc::F_DUPFD_CLOEXEC as u32, &if_watched(0)),
                    vec![allow],
                ]
                .concat()
            }
            // The limit on locks marks a process's Landlock domain, so the supervisor must see changes to it.
            Syscall::Setrlimit => [if_argument(0, BPF_JEQ, Resource::Locks as u32, &[stop]), vec![allow]].concat(),
            Syscall::Prlimit64 => [if_argument(1, BPF_JEQ, Resource::Locks as u32, &[stop]), vec![allow]].concat(),
            Syscall::Sendmsg => [if_argument(2, BPF_JEQ, HANDOVER.bits(), &[allow]), vec![stop]].concat(),
            _ => vec![stop],
        };
        native.extend(when(BPF_JEQ, number, &body));
    }
    native.extend(table::IO_URING.iter().flat_map(|&number| when(BPF_JEQ, number, &[fail(libc::ENOSYS)])));
    // Calls newer than the table might change files unseen. x32 calls have high numbers, so they are refused too.
    native.extend(when(BPF_JGT, table::NEWEST, &[fail(libc::ENOSYS)]));
    native.push(allow);

    // A program of another architecture is killed, since it could not even exit if all its calls failed.
    let is_native = sock_filter { code: (BPF_JMP | BPF_JEQ) as u16, jt: 1, jf: 0, k: table::ARCH };
    [vec![load(ARCH), is_native, give(SECCOMP_RET_KILL_PROCESS)], native].concat()
}
