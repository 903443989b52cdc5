//! The parts of a seccomp program.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// An open without any of these changes nothing.
pub const CHANGING_FLAGS: u32 = (libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC) as u32;

// Offsets in `struct seccomp_data`.
pub const NUMBER: u32 = 0;
pub const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

pub fn load(offset: u32) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

pub fn load_argument(index: u32) -> sock_filter {
    load(ARGUMENTS + 8 * index)
}

pub fn mask(bits: u32) -> sock_filter {
    sock_filter { code: (BPF_ALU | BPF_AND) as u16, jt: 0, jf: 0, k: bits }
}

pub fn give(action: u32) -> sock_filter {
    sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k: action }
}

/// Runs `body`, which must return, if the loaded word passes `test` against `k`.
pub fn when(test: u32, k: u32, body: &[sock_filter]) -> Vec<sock_filter> {
    [&[sock_filter { code: (BPF_JMP | test) as u16, jt: 0, jf: body.len() as u8, k }], body].concat()
}

/// Like [`when`], for an argument, which it loads.
pub fn if_argument(index: u32, test: u32, k: u32, body: &[sock_filter]) -> Vec<sock_filter> {
    [vec![load_argument(index)], when(test, k, body)].concat()
}
