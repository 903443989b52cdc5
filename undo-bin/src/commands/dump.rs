//! `dump`: the log as text.
//!
//! It reads the log's files without opening the store, so it changes nothing, and works on a log that recovery refuses.

use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use undo_record::{Body, Record};
use undo_screen::count;
use undo_wal::storage::Directory;

use crate::{exit, root};

pub(crate) fn dump(root: &Path, as_json: bool) -> Result<u8> {
    let dir = undo_home::store_dir(root)?.join("log");
    let log = match Directory::read_only(&dir) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Err(root::explained(root, error));
        }
        opened => opened.with_context(|| format!("{dir:?}"))?,
    };
    let (mut out, mut written, mut damaged) = (BufWriter::new(io::stdout().lock()), Ok(()), 0);
    undo_wal::inspect(&log, |entry| {
        let record = entry.and_then(|(at, bytes)| {
            Ok((at, Record::decode(bytes.to_vec().into()).map_err(|_| undo_wal::Error::Damaged(at))?))
        });
        damaged += u64::from(record.is_err());
        written = match record.map(|(at, record)| (at.to_string(), record.xid.get(), describe(&record.body))) {
            Ok((at, xid, (kind, detail))) if as_json => {
                writeln!(out, "{}", json!({ "position": at, "xid": xid, "kind": kind, "detail": detail }))
            }
            Ok((at, xid, (kind, detail))) => writeln!(out, "{at:<22} {xid:>6} {kind:<10} {detail}"),
            Err(error) if as_json => writeln!(out, "{}", json!({ "kind": "damage", "detail": error.to_string() })),
            Err(error) => writeln!(out, "{error}"),
        };
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    written.and_then(|()| out.flush())?;
    ensure!(damaged == 0, "the log cannot be read in {}", count(damaged, "place"));
    Ok(exit::DONE)
}

fn describe(body: &Body) -> (&'static str, String) {
    let time = |nanos: &u64| format!("{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000);
    match body {
        Body::Change(change) => {
            (if change.bare { "lock" } else { "image" }, undo_format::describe(&change.key, &change.image))
        }
        Body::Release(key) => ("release", undo_format::describe(key, &[])),
        Body::Mark(key) => ("mark", undo_format::describe(key, &[])),
        Body::Kept(bytes) => ("kept", format!("{bytes} bytes outside the log")),
        Body::After(other) => ("after", format!("transaction {other}")),
        Body::Prepare(gid) => ("prepare", format!("{:?}", String::from_utf8_lossy(gid))),
        Body::Clock(nanos) => ("clock", time(nanos)),
        Body::UndoBegan(nanos) => ("undo-began", time(nanos)),
        Body::Progress { next: Some(_), applied } => ("progress", count(*applied, "record")),
        Body::Progress { next: None, applied } => ("reverted", count(*applied, "record")),
        Body::Rewound { .. } => ("rewound", String::new()),
        Body::Commit => ("commit", String::new()),
        Body::Promise => ("promise", String::new()),
        Body::Abort => ("abort", String::new()),
        Body::Erased => ("erased", String::new()),
        Body::Forget | Body::ForgetSparing => ("forget", String::new()),
        Body::Protect(_) => ("protect", String::new()),
        Body::Mended(_) => ("mended", String::new()),
        other => ("other", format!("{other:?}")),
    }
}
