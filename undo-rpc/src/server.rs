//! The server: a thread for each connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use undo_fs::Store;

use crate::connections::{self, Connections};
use crate::pipeline::Pipeline;
use crate::request::{Incoming, MAX_LINE};
use crate::session::Session;
use crate::{Error, ErrorKind, Mounter, Result, socket};

/// How long a stopping server waits for calls that are under way.
const PATIENCE: Duration = Duration::from_millis(300);
/// A connection keeps a buffer of this size between requests.
const KEPT_BUFFER: usize = 1 << 20;

/// Serves a store on a Unix socket. Dropping it closes the connections, which rolls their transactions back.
#[derive(Debug)]
pub struct Server {
    shared: Arc<Shared>,
    acceptor: Option<JoinHandle<()>>,
    files: Vec<PathBuf>,
}

#[derive(Debug)]
struct Shared {
    listener: UnixListener,
    connections: Arc<Connections>,
    is_read_only: bool,
    mounter: Option<Arc<dyn Mounter>>,
}

impl Server {
    /// Listens at `path`, with mode 0600, and leaves that path in the store for [`crate::Client::find`].
    ///
    /// It refuses the connections that would leave undo too few descriptors under the process's `RLIMIT_NOFILE`.
    pub fn start(store: &Store, path: impl AsRef<Path>) -> io::Result<Server> {
        Server::listening(store, path.as_ref(), None)
    }

    /// Like [`Server::start`], and has `mounter` answer the method `mount`.
    pub fn start_with_mounter(store: &Store, path: impl AsRef<Path>, mounter: Arc<dyn Mounter>) -> io::Result<Server> {
        Server::listening(store, path.as_ref(), Some(mounter))
    }

    fn listening(store: &Store, path: &Path, mounter: Option<Arc<dyn Mounter>>) -> io::Result<Server> {
        let (path, pointer) = (socket::place_for(store, std::path::absolute(path)?), socket::pointer(&store.dir()));
        let listen = || {
            let listener = socket::listen(&path)?;
            remove(&pointer)?;
            std::os::unix::fs::symlink(&path, &pointer).map(|()| listener)
        };
        let is_full =
            |error: &io::Error| matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        let listener =
            listen().or_else(|error| if is_full(&error) && store.make_room() { listen() } else { Err(error) })?;
        store.mend_links();
        Server::accepting(
            store,
            Shared { listener, connections: Arc::default(), is_read_only: false, mounter },
            vec![pointer, path],
        )
    }

    /// Serves only the methods that change nothing, to [`crate::Client::find_reader`]. It is for a process that has the
    /// store open for one long job. Others can then look on, and do not take it for a daemon.
    pub fn start_read_only(store: &Store) -> io::Result<Server> {
        let path = store.dir().join(undo_home::READ_SOCKET);
        let shared =
            Shared { listener: socket::listen(&path)?, connections: Arc::default(), is_read_only: true, mounter: None };
        Server::accepting(store, shared, vec![path])
    }

    fn accepting(store: &Store, shared: Shared, files: Vec<PathBuf>) -> io::Result<Server> {
        let shared = Arc::new(shared);
        let (accepting, store) = (shared.clone(), store.clone());
        let acceptor = thread::Builder::new().name("undo-accept".into()).spawn(move || accepting.accept(&store))?;
        Ok(Server { shared, acceptor: Some(acceptor), files })
    }
}

fn remove(path: &Path) -> io::Result<()> {
    std::fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl Drop for Server {
    fn drop(&mut self) {
        let stopped =
            rustix::net::shutdown(&self.shared.listener, rustix::net::Shutdown::Both).map_err(io::Error::from);
        let is_joined = stopped.is_ok() && self.acceptor.take().is_some_and(|thread| thread.join().is_ok());
        let mut connections = self.shared.connections.open.lock();
        let hung_up = connections.values().map(|stream| stream.shutdown(Shutdown::Both));
        for error in hung_up.chain(self.files.iter().map(|file| remove(file))).chain([stopped]).filter_map(Result::err)
        {
            tracing::warn!(%error, is_joined, "while stopping the server");
        }
        self.shared.connections.closed.wait_while_for(&mut connections, |open| !open.is_empty(), PATIENCE);
    }
}

impl Shared {
    fn accept(&self, store: &Store) {
        for (number, stream) in (0..).zip(self.listener.incoming()) {
            match stream.and_then(|stream| self.admit(number, Arc::new(stream), store.clone())) {
                Ok(()) => {}
                // The listener has been shut down.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                Err(error) => {
                    tracing::warn!(%error, "a connection could not be served");
                    thread::sleep(Duration::from_millis(10));
                }
            }
        }
    }

    fn admit(&self, number: u64, stream: Arc<UnixStream>, store: Store) -> io::Result<()> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let (mut connections, limit) = (self.connections.open.lock(), connections::limit(descriptors));
        if connections.len() >= limit {
            let refusal = format!("the limit of {limit} connections is reached (RLIMIT_NOFILE is {descriptors})");
            return answer(&mut &*stream, None, Err(Error::new(ErrorKind::Limit, refusal)));
        }
        let (all, own) = (self.connections.clone(), stream.clone());
        let mut session = Session::new(store).read_only(self.is_read_only).on_connection(own.clone(), all.clone());
        session.mounts.mounter.clone_from(&self.mounter);
        thread::Builder::new().name("undo-session".into()).spawn(move || {
            // A panic ends the session like any other failure, and must not leave the client waiting.
            let pipeline = Pipeline::new(&own);
            let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                converse(session, &pipeline, &pipeline).and_then(|()| (&pipeline).flush())
            }));
            if let Ok(Err(error)) = served {
                tracing::debug!(%error, "a connection broke");
            }
            all.open.lock().remove(&number);
            all.closed.notify_all();
        })?;
        connections.insert(number, stream);
        Ok(())
    }
}

/// Serves one connection on any pair of streams, until its input ends. Its open transaction is then rolled back.
pub fn serve(store: Store, input: impl Read, output: impl Write) -> io::Result<()> {
    converse(Session::new(store), input, output)
}

fn converse(mut session: Session, input: impl Read, mut output: impl Write) -> io::Result<()> {
    let (mut input, mut line) = (BufReader::with_capacity(64 << 10, input), Vec::new());
    loop {
        line.clear();
        line.shrink_to(KEPT_BUFFER);
        match input.by_ref().take(MAX_LINE as u64 + 1).read_until(b'\n', &mut line) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => {
                drop(session);
                return answer(&mut output, None, Err(Error::new(ErrorKind::Limit, error)));
            }
            read => read?,
        };
        let incoming = match line.strip_suffix(b"\n").unwrap_or(&line) {
            line if line.len() > MAX_LINE => {
                Err(Error::new(ErrorKind::Limit, "a request line is over the limit of 64 MiB"))
            }
            line if line.trim_ascii().is_empty() => continue,
            line => Incoming::parse(line.strip_prefix(crate::plan::BYTE_ORDER_MARK).unwrap_or(line)),
        };
        match incoming {
            Ok(Incoming { id, class, request }) => answer(&mut output, id, session.handle(class, request))?,
            Err(error) => {
                drop(session);
                return answer(&mut output, None, Err(error));
            }
        }
    }
}

fn answer(output: &mut impl Write, id: Option<&RawValue>, outcome: Result<Value>) -> io::Result<()> {
    #[derive(Serialize)]
    #[serde(rename_all = "snake_case")]
    enum Outcome {
        Result(Value),
        Error(Error),
    }
    #[derive(Serialize)]
    struct Answer<'a> {
        jsonrpc: &'static str,
        id: Option<&'a RawValue>,
        #[serde(flatten)]
        outcome: Outcome,
    }
    let mut line = serde_json::to_vec(&Answer {
        jsonrpc: "2.0",
        id,
        outcome: outcome.map_or_else(Outcome::Error, Outcome::Result),
    })?;
    line.push(b'\n');
    output.write_all(&line)
}
