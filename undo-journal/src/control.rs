//! Reaching the recordings of a root. Each listens on a socket in the [`Spool`], which only its user can get to.

use std::io::{Error, ErrorKind, Read, Result, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use foldhash::HashMap;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use undo_disk::unless;

use crate::Spool;
use crate::spool::parse;

const MAX_MESSAGE: u32 = 64 << 20;

/// What a recording is asked. Both ends must be of one version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// End the stretch. The next keeps the label.
    Cut,
    /// End the stretch, and give the next this label and working directory.
    Mark(Option<String>, Vec<u8>),
    /// End the stretch if it has changed one of these paths from the root, which the asker is about to change.
    Yield(Vec<Vec<u8>>),
    /// Another recording has begun.
    Hello,
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    let body = postcard::to_stdvec(message).map_err(Error::other)?;
    stream.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())
}

fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> Result<T> {
    let mut len = [0; 4];
    stream.read_exact(&mut len)?;
    let mut body = vec![0; u32::from_le_bytes(len).min(MAX_MESSAGE) as usize];
    stream.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(Error::other)
}

/// Whether an error only says that the other end has gone.
fn has_ended(error: &Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | NotFound | UnexpectedEof)
}

/// Answers the requests on one connection, until it is closed.
pub fn serve(stream: &UnixStream, mut answer: impl FnMut(Request) -> Result<()>) -> Result<()> {
    loop {
        match receive(stream).and_then(|request| send(stream, &answer(request).err().map(|error| error.to_string()))) {
            Err(error) if has_ended(&error) => return Ok(()),
            served => served?,
        }
    }
}

impl Spool {
    /// A path that fits a socket address, however long the store's is.
    fn socket(&self, token: u64) -> Result<PathBuf> {
        let dir = self.dir.node.descriptor().ok_or(ErrorKind::Unsupported)?;
        Ok(format!("/proc/self/fd/{}/{token}.socket", dir.as_raw_fd()).into())
    }

    pub(crate) fn listen(&self, token: u64) -> Result<UnixListener> {
        UnixListener::bind(self.socket(token)?)
    }

    pub(crate) fn remove_socket(&self, token: u64) -> Result<()> {
        unless(Errno::NOENT, self.dir.node.unlink(format!("{token}.socket").as_bytes())).map(drop)
    }
}

/// Connections to the recordings of a root.
#[derive(Debug)]
pub struct Recordings {
    spool: Spool,
    patience: Duration,
    /// The caller's own token, if it is a recording.
    pub(crate) own: Option<u64>,
    streams: HashMap<u64, UnixStream>,
}

impl Recordings {
    /// None is known until [`Recordings::refresh`]. Each gets so much `patience` for an answer.
    pub fn new(spool: Spool, patience: Duration) -> Recordings {
        Recordings { spool, patience, own: None, streams: HashMap::default() }
    }

    /// Connects to those that have begun since the last call, and clears away the sockets of those that were killed.
    pub fn refresh(&mut self) -> Result<()> {
        for name in self.spool.dir.names()? {
            let Some((token, "socket")) = parse(&name) else { continue };
            if Some(token) == self.own || self.streams.contains_key(&token) {
                continue;
            }
            match UnixStream::connect(self.spool.socket(token)?) {
                Err(error) if has_ended(&error) && self.spool.is_alive(token)? => {}
                Err(error) if has_ended(&error) => self.spool.remove_socket(token)?,
                stream => {
                    let stream = stream?;
                    stream.set_read_timeout(Some(self.patience))?;
                    self.streams.insert(token, stream);
                }
            }
        }
        Ok(())
    }

    /// Whether none is known.
    pub fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    /// Asks each, also after one has failed. One that does not answer in time is forgotten.
    pub fn ask(&mut self, request: &Request) -> Result<()> {
        let mut failure = None;
        self.streams.retain(|_, stream| {
            let answer = send(stream, request).and_then(|()| receive::<Option<String>>(stream));
            match &answer {
                Ok(None) => {}
                Err(error) if has_ended(error) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => failure = Some("it does not answer".into()),
                Err(error) => failure = Some(error.to_string()),
                Ok(refusal) => failure.clone_from(refusal),
            }
            answer.is_ok()
        });
        failure.map_or(Ok(()), |cause| Err(Error::other(format!("a recording cannot end its entry: {cause}"))))
    }
}
