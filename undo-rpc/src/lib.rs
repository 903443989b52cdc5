//! The protocol of the undo daemon, JSON-RPC 2.0 on a Unix socket: its [`Server`], its [`Client`], and [`Plan`] files.
//!
//! ```
//! use undo_rpc::{Client, Op, Server};
//!
//! # let root = tempfile::tempdir()?;
//! let store = undo_fs::Store::open(&root)?;
//! let _server = Server::start(&store, root.path().join(".undo/socket"))?;
//!
//! let mut client = Client::find(&root)?.expect("a server runs there");
//! client.begin()?;
//! client.apply([Op::Put { path: "motd".into(), data: "hello".into(), mode: None }])?;
//! client.commit()?;
//! assert_eq!(client.read("motd", 0, None)?.data.0, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod browser;
mod cancel;
mod client;
mod connections;
mod diff;
mod error;
mod external;
mod history;
mod mode;
mod mount;
mod op;
mod peer;
mod pipeline;
mod plan;
mod remote_state;
pub mod reply;
mod request;
mod rights;
mod server;
mod session;
mod socket;
mod version;

pub use client::Client;
pub use diff::{Compared, Detail};
pub use error::{Error, ErrorKind, Result};
pub use external::Supervised;
pub use history::{Epilogue, Limits, Revert, Side};
pub use mode::Mode;
pub use mount::{MountRequest, Mounter};
pub use peer::Peer;
pub use plan::Plan;
pub use remote_state::{RemoteState, Which};
pub use request::parse_ops;
pub use server::{Server, serve};
pub use undo_fs::{Op, Options, RenameFlag, Store, Timestamp};
pub use undo_state::Bytes;
