//! The process at the other end of a session.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

/// The most of a command line that is read.
const MAX_COMMAND: u64 = 1024;

/// The process at the other end of a connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peer {
    /// Its number.
    pub pid: u32,
    /// The start of its command line. Empty if `/proc` hides it.
    pub command: String,
}

impl Peer {
    /// The peer of `connection`, or else this process. `None` for one in a PID namespace that this one cannot see.
    pub(crate) fn of(connection: Option<&UnixStream>) -> Option<Peer> {
        let pid = match connection {
            Some(stream) => getsockopt(stream, PeerCredentials).ok()?.pid() as u32,
            None => std::process::id(),
        };
        (pid != 0).then(|| Peer::with_pid(pid))
    }

    /// Looks up the command line of a process.
    pub fn with_pid(pid: u32) -> Peer {
        let mut words = Vec::new();
        let read =
            File::open(format!("/proc/{pid}/cmdline")).and_then(|file| file.take(MAX_COMMAND).read_to_end(&mut words));
        Peer { pid, command: read.map(|_| as_typed(&words)).unwrap_or_default() }
    }
}

/// The NUL-terminated `words` as a shell would take them, and without the program's directory.
fn as_typed(words: &[u8]) -> String {
    let text = String::from_utf8_lossy(words);
    let mut words = text.split_terminator('\0');
    let program =
        words.next().map(|path| if path.contains(' ') { path } else { path.rsplit('/').next().unwrap_or(path) });
    shell_words::join(program.into_iter().chain(words))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_command_line_reads_as_it_was_typed() {
        assert_eq!(super::as_typed(b"/bin/sh\0-c\0sleep 1\0\0"), "sh -c 'sleep 1' ''");
        assert_eq!(super::as_typed(b""), "");
    }
}
