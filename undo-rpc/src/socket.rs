//! Unix sockets at paths of any length, and the file that says where a root's daemon listens.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use undo_fs::Store;
use undo_home::STORE_DIR;

const MAX_ADDRESS: usize = 107;

/// A symlink to the socket, while a daemon runs. It lies in the store's directory, `store`.
pub(crate) fn pointer(store: &Path) -> PathBuf {
    store.join("daemon")
}

/// Where to bind a socket so that the absolute `path` leads to it. `.undo/socket` may be a link into the store.
pub(crate) fn place_for(store: &Store, path: PathBuf) -> PathBuf {
    let is_in_root =
        || path.ancestors().nth(2).is_some_and(|dir| dir.canonicalize().is_ok_and(|dir| dir == store.root()));
    if path.ends_with(Path::new(STORE_DIR).join("socket")) && is_in_root() { store.dir().join("socket") } else { path }
}

/// Gives `call` a path to the same place that fits a socket address.
fn shortened<T>(path: &Path, call: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(dir), Some(name)) if path.as_os_str().len() > MAX_ADDRESS => {
            let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            call(&Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(name))
        }
        _ => call(path),
    }
}

pub(crate) fn connect(path: &Path) -> io::Result<UnixStream> {
    shortened(path, |path| UnixStream::connect(path))
}

/// Takes the place of a socket that nothing listens on, and of nothing else.
pub(crate) fn listen(path: &Path) -> io::Result<UnixListener> {
    let is_dead = || connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
    if path.symlink_metadata().is_ok_and(|meta| meta.file_type().is_socket()) && is_dead() {
        std::fs::remove_file(path)?;
    }
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // The file takes its mode from the socket, so it is never open to others.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    shortened(path, |path| Ok(net::bind(&socket, &SocketAddrUnix::new(path)?)?))?;
    net::listen(&socket, 1024)?;
    Ok(socket.into())
}
