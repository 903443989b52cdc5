//! Naming a mismatch between a client and its daemon, as after an upgrade with no restart.
//!
//! A later protocol only adds methods and fields, so the two work together until one uses something that the other
//! lacks. The daemon then refuses the request as it would a misspelt one. This client spells right, so it knows better.

use crate::reply::Root;
use crate::{Error, ErrorKind};

pub(crate) const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// The protocol's version. It goes up when a method or a parameter is added. A daemon of protocol 1 does not give it.
pub(crate) const PROTOCOL: u32 = 3;

pub(crate) fn own() -> String {
    format!("version {RELEASE} (protocol {PROTOCOL})")
}

/// Whether the daemon has refused a method, a field or a value that it does not know.
pub(crate) fn is_unknown(error: &Error) -> bool {
    let names_one = || ["unknown field `", "unknown variant `"].iter().any(|words| error.message.contains(words));
    error.code == crate::error::METHOD_NOT_FOUND || error.kind == ErrorKind::Invalid && names_one()
}

/// `refusal`, with both versions and the remedy. `daemon` is its answer to `root`, if it gave one.
pub(crate) fn explain(refusal: Error, daemon: Option<Root>) -> Error {
    let daemons = match daemon {
        Some(Root { version: Some(version), protocol: Some(protocol), .. }) => {
            format!("version {version} (protocol {protocol})")
        }
        Some(_) => "an earlier version (protocol 1)".into(),
        None => "another version".into(),
    };
    refusal.within(format_args!(
        "the daemon is {daemons} and this client is {}; restart the daemon from this version",
        own()
    ))
}
