//! Requests, and their JSON-RPC envelope.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use undo_fs::Op;

use crate::error::{INVALID_REQUEST, METHOD_NOT_FOUND, PARSE_ERROR};
use crate::external::{Attempt, WireSubject};
use crate::op::Fields;
use crate::rights::Rights;
use crate::{Bytes, Detail, Epilogue, Error, ErrorKind, Limits, Result, Revert, Side, version};

/// The most that a request line holds.
pub(crate) const MAX_LINE: usize = 64 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Request {
    Begin {
        #[serde(skip_serializing_if = "Option::is_none")]
        label: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        cwd: Option<Bytes>,
        instant_abort_threshold: Option<u64>,
        lock_timeout_ms: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        keep_nothing: Option<bool>,
    },
    Apply {
        #[serde(serialize_with = "serialize_ops", skip_deserializing)]
        ops: Vec<Op>,
    },
    Commit {},
    Rollback {
        wait: Option<bool>,
    },
    Savepoint {
        name: String,
    },
    RollbackTo {
        name: String,
    },
    Release {
        name: String,
    },
    Prepare {
        gid: String,
    },
    CommitPrepared {
        gid: String,
    },
    RollbackPrepared {
        gid: String,
        wait: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        keep_mtimes: Option<bool>,
    },
    Stat {
        path: Bytes,
        #[serde(skip_serializing_if = "Option::is_none")]
        entry: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        side: Option<Side>,
        gid: Option<String>,
    },
    Read {
        path: Bytes,
        #[serde(skip_serializing_if = "Option::is_none")]
        entry: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        side: Option<Side>,
        offset: Option<u64>,
        length: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        file: Option<String>,
        gid: Option<String>,
    },
    ReadAll {
        paths: Vec<Bytes>,
        gid: Option<String>,
    },
    List {
        path: Bytes,
        #[serde(skip_serializing_if = "Option::is_none")]
        entry: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        side: Option<Side>,
        after: Option<Bytes>,
        limit: Option<usize>,
        gid: Option<String>,
    },
    Diff {
        #[serde(skip_serializing_if = "Option::is_none")]
        entry: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        since: Option<u64>,
        gid: Option<String>,
        after: Option<Bytes>,
        limit: Option<usize>,
        #[serde(default, skip_serializing_if = "Detail::is_plain")]
        detail: Detail,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        paths: Vec<Bytes>,
    },
    Epilogue(Epilogue),
    Pin {
        ids: Vec<u64>,
    },
    Unpin {
        ids: Vec<u64>,
    },
    History {
        #[serde(default)]
        paths: Vec<Bytes>,
        limit: Option<usize>,
    },
    Undo(Revert),
    Redo(Revert),
    Forget {
        #[serde(default)]
        ids: Vec<u64>,
        #[serde(default)]
        all: bool,
    },
    Retention(Limits),
    Mount {
        dir: Bytes,
        gid: Option<String>,
        #[serde(default)]
        allow_other: bool,
    },
    Unmount {},
    Configure {
        instant_abort_threshold: Option<u64>,
        lock_timeout_ms: Option<u64>,
    },
    Cancel {
        xid: u64,
    },
    Prepared {},
    Checkpoint {},
    Drain {},
    Abandon {
        xid: u64,
    },
    Status {},
    Root {},
    Upload {
        data: Bytes,
    },
    ApplyUpload {
        op: Box<Fields>,
    },
    Attempt {
        what: Attempt,
    },
    SaveAhead {
        file: WireSubject,
        range: std::ops::Range<u64>,
    },
    KeepAlive {},
    Restrict {
        is_restricted: bool,
    },
    LimitUndo {
        bytes: u64,
    },
    Attend {
        xid: u64,
        rights: Rights,
    },
}

/// What a method's failure does to a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Begin,
    Upload,
    /// A method whose failure leaves the transaction as it is.
    Harmless,
    Other,
}

fn serialize_ops<S: serde::Serializer>(ops: &[Op], serializer: S) -> Result<S::Ok, S::Error> {
    use serde::ser::{Error, SerializeSeq};
    let mut sequence = serializer.serialize_seq(Some(ops.len()))?;
    ops.iter().try_for_each(|op| sequence.serialize_element(&Fields::of(op.clone()).map_err(S::Error::custom)?))?;
    sequence.end()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope<'a> {
    jsonrpc: String,
    #[serde(borrow)]
    id: &'a RawValue,
    method: String,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

/// What can be made out of a request that is not well formed.
#[derive(Default, Deserialize)]
struct Outline<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Option<&'a RawValue>,
}

/// A request line, taken apart.
pub(crate) struct Incoming<'a> {
    pub(crate) id: Option<&'a RawValue>,
    pub(crate) class: Class,
    pub(crate) request: Result<Request>,
}

/// Whatever was meant as a `begin` must fail as one, or the rest of its pipeline would commit call by call.
fn mentions_begin(text: &str) -> bool {
    text.as_bytes().windows(5).any(|word| word.eq_ignore_ascii_case(b"begin"))
}

fn class_of(method: &str) -> Class {
    match method {
        _ if mentions_begin(method) => Class::Begin,
        "upload" => Class::Upload,
        "stat" | "read" | "read_all" | "list" | "diff" | "history" | "status" | "prepared" | "root" | "attempt"
        | "save_ahead" => Class::Harmless,
        _ => Class::Other,
    }
}

impl<'a> Incoming<'a> {
    /// Fails only if `line` is not JSON.
    pub(crate) fn parse(line: &'a [u8]) -> Result<Incoming<'a>> {
        let is_object = line.trim_ascii_start().starts_with(b"{");
        let is_id = |id: &RawValue| !id.get().starts_with(['{', '[', 't', 'f', 'n']);
        let problem = match serde_json::from_slice::<Envelope>(line) {
            _ if !is_object => Error::new(ErrorKind::Invalid, "a request is one JSON object; batches are not accepted"),
            Ok(envelope) if envelope.jsonrpc != "2.0" => Error::new(ErrorKind::Invalid, "`jsonrpc` must be \"2.0\""),
            Ok(envelope) if !is_id(envelope.id) => Error::new(ErrorKind::Invalid, "`id` must be a number or a string"),
            Ok(Envelope { id, method, params, .. }) => {
                let request = Request::parse(&method, params.map_or("{}", RawValue::get));
                return Ok(Incoming { id: Some(id), class: class_of(&method), request });
            }
            Err(error) => Error::unparsed(&error),
        };
        let whole = serde_json::from_slice::<&RawValue>(line);
        let whole = whole.map_err(|error| Error {
            code: PARSE_ERROR,
            ..Error::new(ErrorKind::Invalid, format!("not JSON: {error}"))
        })?;
        let outline: Outline = is_object.then(|| serde_json::from_str(whole.get()).ok()).flatten().unwrap_or_default();
        let method = outline.method.and_then(|method| serde_json::from_str::<String>(method.get()).ok());
        let request = Err(Error { code: INVALID_REQUEST, ..problem });
        Ok(Incoming {
            id: outline.id.filter(|id| is_id(id)),
            class: class_of(method.as_deref().unwrap_or(whole.get())),
            request,
        })
    }
}

fn parse_each(ops: Vec<&RawValue>) -> Result<Vec<Op>> {
    let parse = |(index, op): (usize, &RawValue)| {
        let op = serde_json::from_str(op.get()).map_err(|error| Error::unparsed(&error)).and_then(Fields::into_op);
        op.map_err(|error| Error { index: Some(index), ..error.within(format!("operation {index}")) })
    };
    ops.into_iter().enumerate().map(parse).collect()
}

/// Parses a JSON array of operations, as `apply` takes them.
pub fn parse_ops(json: &[u8]) -> Result<Vec<Op>> {
    parse_each(serde_json::from_slice(json).map_err(|error| Error::unparsed(&error))?)
}

impl Request {
    fn parse(method: &str, params: &str) -> Result<Request> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Apply<'a> {
            #[serde(borrow)]
            ops: Vec<&'a RawValue>,
        }
        if !params.starts_with('{') {
            return Err(Error::new(ErrorKind::Invalid, "`params` must be an object"));
        } else if method != "apply" {
            return serde_json::from_str(&format!("{{{}:{params}}}", serde_json::json!(method))).map_err(|error| {
                let error = Error::unparsed(&error);
                match error.message.strip_prefix(&format!("unknown variant `{method}`")) {
                    Some(_) => Error {
                        code: METHOD_NOT_FOUND,
                        ..Error::new(ErrorKind::Invalid, format!("there is no method {method:?} in {}", version::own()))
                    },
                    None => error,
                }
            });
        }
        let Apply { ops } = serde_json::from_str(params).map_err(|error| Error::unparsed(&error))?;
        Ok(Request::Apply { ops: parse_each(ops)? })
    }

    /// The request's line, with its newline.
    pub(crate) fn encode(&self) -> Result<String> {
        let tagged = serde_json::to_string(self).map_err(|error| Error::unparsed(&error))?;
        // serde gives the form {"method":{…}}.
        let (method, rest) = tagged[1..].split_once(':').unwrap_or_default();
        Ok(format!("{{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":{method},\"params\":{rest}\n"))
    }

    pub(crate) fn class(&self) -> Class {
        use Request::{Attempt, Begin, Diff, List, Read, Root, Stat, Status};
        match self {
            Begin { .. } => Class::Begin,
            Request::Upload { .. } => Class::Upload,
            Stat { .. }
            | Read { .. }
            | Request::ReadAll { .. }
            | List { .. }
            | Diff { .. }
            | Request::History { .. }
            | Status {}
            | Request::Prepared {}
            | Root {}
            | Request::SaveAhead { .. }
            | Attempt { .. } => Class::Harmless,
            _ => Class::Other,
        }
    }
}
