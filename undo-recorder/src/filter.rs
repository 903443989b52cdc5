//! The seccomp program. It refuses only io_uring, whose operations pass no filter.

use libc::{BPF_JEQ, BPF_JSET, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_USER_NOTIF, sock_filter};
use undo_trap::access::RWF_NOAPPEND;
use undo_trap::bpf::{ARCH, CHANGING_FLAGS, NUMBER, give, if_argument, load, when};
use undo_trap::table::{self, Syscall};

/// `openat`, in the 32-bit programs that this architecture can run. The other `at` calls follow it.
const FOREIGN_OPENAT: u32 = if cfg!(target_arch = "x86_64") { 295 } else { 322 };
const FOREIGN_OPEN: u32 = 5;
/// `creat`, `link`, `unlink`, `mknod`, `chmod`, `rename`, `mkdir`, `rmdir`, `symlink` and `truncate` there.
const FOREIGN_CHANGES: [u32; 10] = [8, 9, 10, 14, 15, 38, 39, 40, 83, 92];
/// `mkdirat`, `mknodat`, `fchownat`, `unlinkat`, `renameat`, `linkat`, `symlinkat` and `fchmodat`, counted from `openat`.
const FOREIGN_CHANGES_AT: [u32; 8] = [1, 2, 3, 6, 7, 8, 9, 11];

/// It `stops_exec` for a recorder that is to notice setuid programs.
pub(crate) fn program(stops_exec: bool) -> Vec<sock_filter> {
    let (allow, stop) = (give(SECCOMP_RET_ALLOW), give(SECCOMP_RET_USER_NOTIF));
    let stop_if = |argument, bits| [if_argument(argument, BPF_JSET, bits, &[stop]), vec![allow]].concat();

    // The calls of a 32-bit program are stopped only to name it.
    let changes = FOREIGN_CHANGES.into_iter().chain(FOREIGN_CHANGES_AT.map(|offset| FOREIGN_OPENAT + offset));
    let mut foreign = vec![load(NUMBER)];
    foreign.extend(changes.flat_map(|number| when(BPF_JEQ, number, &[stop])));
    foreign.extend(when(BPF_JEQ, FOREIGN_OPEN, &stop_if(1, CHANGING_FLAGS)));
    foreign.extend(when(BPF_JEQ, FOREIGN_OPENAT, &stop_if(2, CHANGING_FLAGS)));
    foreign.push(allow);

    let mut native = vec![load(NUMBER)];
    for (call, number) in Syscall::all() {
        use Syscall::*;
        let body = match call {
            Open => stop_if(1, CHANGING_FLAGS),
            Openat | OpenByHandleAt => stop_if(2, CHANGING_FLAGS),
            // These two can overwrite through a descriptor that was opened to append.
            Pwritev2 => stop_if(5, RWF_NOAPPEND),
            Fcntl => {
                let unless_appending = [if_argument(2, BPF_JSET, libc::O_APPEND as u32, &[allow]), vec![stop]].concat();
                [if_argument(1, BPF_JEQ, libc::F_SETFL as u32, &unless_appending), vec![allow]].concat()
            }
            Write
            | Writev
            | Pwrite64
            | Pwritev
            | Sendfile
            | Splice
            | CopyFileRange
            | Mmap
            | Ioctl
            | Dup
            | Dup2
            | Dup3
            | Sendmsg
            | Sendmmsg
            | IoSubmit
            | PidfdGetfd
            | FanotifyInit
            | FileSetattr
            | Setrlimit
            | Prlimit64
            | LandlockCreateRuleset
            | LandlockAddRule
            | LandlockRestrictSelf => continue,
            _ => vec![stop],
        };
        native.extend(when(BPF_JEQ, number, &body));
    }
    native.extend(stops_exec.then(|| when(BPF_JEQ, libc::SYS_execve as u32, &[stop])).into_iter().flatten());
    native.extend(when(BPF_JEQ, libc::SYS_setpgid as u32, &[stop]));
    let missing = give(SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
    native.extend(table::IO_URING.iter().flat_map(|&number| when(BPF_JEQ, number, &[missing])));
    native.push(allow);

    let is_native = sock_filter { jt: foreign.len() as u8, ..when(BPF_JEQ, table::ARCH, &[])[0] };
    [vec![load(ARCH), is_native], foreign, native].concat()
}
