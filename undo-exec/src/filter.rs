//! The seccomp program: which calls stop for the supervisor, and which are refused outright.

use libc::{BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_USER_NOTIF};

use crate::table::{self, Syscall};

/// An open without any of these changes nothing.
pub(crate) const CHANGING_FLAGS: u32 = (libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC) as u32;

// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

fn load_argument(index: u32) -> sock_filter {
    load(ARGUMENTS + 8 * index)
}

fn give(action: u32) -> sock_filter {
    sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k: action }
}

/// Runs `body`, which must return, if the loaded word passes `test` against `k`.
fn when(test: u32, k: u32, body: &[sock_filter]) -> Vec<sock_filter> {
    [&[sock_filter { code: (BPF_JMP | test) as u16, jt: 0, jf: body.len() as u8, k }], body].concat()
}

pub(crate) fn program() -> Vec<sock_filter> {
    let (allow, stop) = (give(SECCOMP_RET_ALLOW), give(SECCOMP_RET_USER_NOTIF));
    let fail = |errno: i32| give(SECCOMP_RET_ERRNO | errno as u32);
    let if_changing =
        |flags, action| [vec![load_argument(flags)], when(BPF_JSET, CHANGING_FLAGS, &[action]), vec![allow]].concat();

    let mut native = vec![load(NUMBER)];
    for (call, number) in Syscall::all() {
        let body = match call {
            Syscall::Open => if_changing(1, stop),
            Syscall::Openat => if_changing(2, stop),
            // A handle does not say where its file is.
            Syscall::OpenByHandleAt => if_changing(2, fail(libc::EPERM)),
            Syscall::Ioctl => {
                let tests = table::IOCTLS.iter().flat_map(|&request| when(BPF_JEQ, request, &[stop]));
                [load_argument(1)].into_iter().chain(tests).chain([allow]).collect()
            }
            _ => vec![stop],
        };
        native.extend(when(BPF_JEQ, number, &body));
    }
    native.extend(table::IO_URING.iter().flat_map(|&number| when(BPF_JEQ, number, &[fail(libc::ENOSYS)])));
    // That takes in the x32 calls too.
    native.extend(when(BPF_JGT, table::NEWEST, &[fail(libc::ENOSYS)]));
    native.push(allow);

    // A foreign program could not even exit if its calls only failed.
    let is_native = sock_filter { code: (BPF_JMP | BPF_JEQ) as u16, jt: 1, jf: 0, k: table::ARCH };
    [vec![load(ARCH), is_native, give(SECCOMP_RET_KILL_PROCESS)], native].concat()
}
