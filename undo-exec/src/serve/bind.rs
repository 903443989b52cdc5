//! Binding a Unix socket to a path, which makes a file there.
//!
//! Only the caller has the socket, so as a rule the kernel makes the call. Beneath the root the supervisor then serves
//! no other until this one has ended, and so the file is recorded before anything in the run can move it.

use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType};
use rustix::io::{Errno, Result};
use rustix::net::{self, SocketAddrUnix};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags};

use super::{DONE, Request, Served, Stop};
use crate::call::At;
use crate::resolve::{Entry, Walk};
use crate::stat::Stat;
use crate::sys::{self, Reply};

impl Request<'_> {
    pub(super) fn bind(&mut self, socket: i32, at: &At) -> Served {
        let entry = Walk::new(self.caller, at).entry()?;
        match self.must_be_free(&entry, false) {
            Err(Stop::Fail(Errno::EXIST)) => return Err(Errno::ADDRINUSE.into()),
            free => free?,
        }
        let path = self.path_to_fill(&entry, false)?;
        // Another thread can change the working directory, and with it the meaning of a relative path.
        let is_steady = at.path.starts_with(b"/") || self.caller.is_steady() || !self.can_stand_in(&entry.dir)?;
        let socket = if is_steady { None } else { self.borrow(socket) };
        let bind_here = |this: &Self| socket.and_then(|socket| this.bind_for_caller(&socket, at, &entry).transpose());
        self.before_changing(&[])?;
        let Some(path) = path else {
            return bind_here(self).map_or_else(|| self.let_continue(&[]), |bound| Ok(bound.map(|()| DONE)?));
        };
        self.announce(&entry, &path, None)?;
        let reply = match bind_here(self) {
            Some(bound) => bound.map_or_else(Reply::Fail, |()| DONE),
            None => {
                let replied = self.listener.reply(self.notification, Reply::Continue);
                replied.and_then(|_| self.watch.await_past(self.notification)).map_err(Stop::fatal(&path))?;
                Reply::Sent
            }
        };
        let made = Stat::at(&entry.dir.fd, &entry.name[..]).map_err(Stop::fatal(&path))?;
        self.end_announcement(&entry, &path, made.filter(|made| made.kind == FileType::Socket))?;
        Ok(reply)
    }

    /// A copy of the caller's descriptor. Containers often refuse that, and the kernel reports a bad descriptor itself.
    pub(super) fn borrow(&self, fd: i32) -> Option<OwnedFd> {
        let process = Pid::from_raw(self.caller.status().ok()?.process as i32)?;
        let process = process::pidfd_open(process, PidfdFlags::empty()).ok()?;
        let copy = process::pidfd_getfd(process, fd, PidfdGetfdFlags::empty()).ok()?;
        self.listener.confirm(self.notification).ok().map(|()| copy)
    }

    /// Binds `socket` on the caller's behalf. `None` if no thread with a working directory of its own can be had.
    fn bind_for_caller(&self, socket: &OwnedFd, at: &At, entry: &Entry) -> Result<Option<()>> {
        let (cwd, umask) = (self.caller.descriptor(libc::AT_FDCWD)?, self.caller.status()?.umask);
        // A socket reports the path that it was bound by, so the caller's own path is used if it leads to the same
        // place.
        let parent = [at.path.strip_suffix(&entry.name[..]).unwrap_or_default(), b"."].concat();
        let is_same = Stat::following(&cwd, parent).is_ok_and(|dir| dir.is(&entry.dir.stat));
        let (dir, path) = if is_same { (&cwd, &at.path) } else { (&entry.dir.fd, &entry.name) };
        let address = SocketAddrUnix::new(&path[..])?;
        let bind = || {
            process::umask(fs::Mode::from_bits_retain(umask));
            process::fchdir(dir).and_then(|()| net::bind(socket, &address))
        };
        self.caller.act(|| sys::with_own_directory(bind).transpose())
    }
}
