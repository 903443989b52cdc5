//! Plans: a JSON array or JSON Lines of operations, read one at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use undo_fs::Op;

use crate::op::Fields;
use crate::request::MAX_LINE;
use crate::{Client, Error, ErrorKind, Result};

pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const BATCH_OPS: usize = 2000;
/// Escaping can make data six times as long, and a request must still fit its line.
const BATCH_BYTES: u64 = 4 << 20;

/// A plan that is being read. It may have CRLF line ends, blank lines and a byte-order mark.
#[derive(Debug)]
pub struct Plan<R> {
    input: Counted<R>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Start,
    Lines,
    InArray,
    Done,
}

#[derive(Debug)]
struct Counted<R> {
    inner: BufReader<R>,
    line: usize,
    bytes: u64,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(buffer)?;
        self.line += buffer[..len].iter().filter(|&&byte| byte == b'\n').count();
        self.bytes += len as u64;
        Ok(len)
    }
}

struct Entry {
    line: usize,
    size: u64,
    op: Op,
    source: Option<PathBuf>,
}

fn at_line(line: usize, error: Error) -> Error {
    error.within(format!("line {line}"))
}

fn invalid<T>(message: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Invalid, message))
}

impl<R: Read> Plan<R> {
    /// A plan to be read from `input`.
    pub fn new(input: R) -> Self {
        Plan { input: Counted { inner: BufReader::new(input), line: 1, bytes: 0 }, state: State::Start }
    }

    /// Reads the whole plan without applying it, and returns how many operations it has.
    pub fn check(mut self) -> Result<usize> {
        std::iter::from_fn(|| self.next().transpose()).try_fold(0, |count, entry| entry.map(|_| count + 1))
    }

    /// Applies the plan in `client`'s open transaction, on the tree at `root`. Returns how many operations it had, and
    /// tells `progress` that count as it grows. An error names the line; roll back after one.
    pub fn apply(self, client: &mut Client, root: &Path, progress: impl FnMut(usize)) -> Result<usize> {
        self.apply_with(client, root, |source| File::open(source), progress)
    }

    /// Like [`Plan::apply`], with `open` to open each `source`, or to refuse it.
    pub fn apply_with<S: Read + AsFd>(
        mut self,
        client: &mut Client,
        root: &Path,
        mut open: impl FnMut(&Path) -> io::Result<S>,
        mut progress: impl FnMut(usize),
    ) -> Result<usize> {
        let mut batch = Batch { client, ops: Vec::new(), lines: Vec::new(), bytes: 0, sent: 0 };
        while let Some(Entry { line, mut size, mut op, source }) = self.next()? {
            let mut stream: Option<Box<dyn Read + '_>> = None;
            if let Some(source) = source {
                // An earlier operation may make or change the source, so the batch so far is applied first.
                if source.canonicalize().map_or(true, |source| source.starts_with(root)) {
                    batch.send()?;
                }
                let blame = |error: io::Error| at_line(line, Error::from(error).within(format!("source {source:?}")));
                let (head, rest) = open(&source).and_then(split_source).map_err(blame)?;
                size += head.len() as u64;
                stream = rest.map(|rest| Box::new(rest) as _);
                data_of(&mut op).into_iter().for_each(|data| data.clone_from(&head));
            }
            if size > BATCH_BYTES && matches!(op, Op::Create { .. } | Op::Put { .. } | Op::Write { .. }) {
                batch.send()?;
                let head = io::Cursor::new(data_of(&mut op).map(std::mem::take).unwrap_or_default());
                let applied = batch.client.apply_from(op, head.chain(stream.unwrap_or_else(|| Box::new(io::empty()))));
                applied.map_err(|error| Error { index: Some(batch.sent), ..at_line(line, error) })?;
                batch.sent += 1;
            } else if stream.is_some() {
                return Err(at_line(
                    line,
                    Error::new(ErrorKind::Limit, "this operation's source is over the limit of 4 MiB"),
                ));
            } else {
                batch.push(op, line, size)?;
            }
            progress(batch.sent);
        }
        batch.send().map(|()| batch.sent)
    }

    /// The next byte that is not white space, left unread.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.input.inner.fill_buf()? {
                [0xFF | 0xFE | 0, ..] | [_, 0, ..] => {
                    return invalid("the plan looks like UTF-16 or binary data; save it as UTF-8");
                }
                [byte, ..] if byte.is_ascii_whitespace() => self.skip()?,
                // A byte-order mark is skipped between lines too, where concatenating files leaves one.
                [0xEF, ..] => {
                    let mut mark = [0; 3];
                    if self.input.read_exact(&mut mark).is_err() || mark != BYTE_ORDER_MARK {
                        return invalid("expected an operation");
                    }
                }
                bytes => return Ok(bytes.first().copied()),
            }
        }
    }

    fn skip(&mut self) -> Result<()> {
        Ok(self.input.read_exact(&mut [0])?)
    }

    /// Moves to the next operation, if there is one.
    fn advance(&mut self) -> Result<bool> {
        let mut next = self.peek()?;
        match (self.state, next) {
            (State::Start, Some(b'[')) | (State::InArray, Some(b',')) => {
                self.skip()?;
                next = self.peek()?;
                if self.state == State::InArray && next == Some(b']') {
                    return invalid("a comma cannot follow the last operation");
                }
                self.state = State::InArray;
            }
            (State::Start, _) => self.state = State::Lines,
            (State::InArray, Some(b']') | None) | (State::Lines | State::Done, _) => {}
            (State::InArray, Some(_)) => return invalid("expected `,` or `]` after an operation"),
        }
        match (self.state, next) {
            (State::InArray, Some(b']')) => {
                self.state = State::Done;
                self.skip().and_then(|()| self.advance())
            }
            (State::InArray, None) => invalid("the plan ends before its `]`"),
            (State::Done, Some(_)) => invalid("nothing may follow the plan's `]`"),
            (State::Lines, Some(b',')) => invalid("commas separate operations only within `[` and `]`"),
            (_, Some(b'{')) => Ok(true),
            (_, Some(_)) => invalid("expected an operation, such as {\"op\": \"unlink\", \"path\": \"old\"}"),
            (_, None) => Ok(false),
        }
    }

    fn next(&mut self) -> Result<Option<Entry>> {
        if !self.advance().map_err(|error| at_line(self.input.line, error))? {
            return Ok(None);
        }
        let (line, start) = (self.input.line, self.input.bytes);
        let parsed =
            Fields::deserialize(&mut serde_json::Deserializer::from_reader(self.input.by_ref().take(MAX_LINE as u64)));
        let size = self.input.bytes - start;
        let fields = parsed.map_err(|error| match size >= MAX_LINE as u64 {
            true => {
                at_line(line, Error::new(ErrorKind::Limit, "an operation is over the limit of 64 MiB; use `source`"))
            }
            // At column 0 the parser has just read the end of the line that is at fault.
            false => at_line(
                line + error.line().saturating_sub(1 + usize::from(error.column() == 0)),
                Error::unparsed(&error),
            ),
        })?;
        let (op, source) = fields.into_op_and_source().map_err(|error| at_line(line, error))?;
        Ok(Some(Entry { line, size, op, source }))
    }
}

pub(crate) fn data_of(op: &mut Op) -> Option<&mut Vec<u8>> {
    match op {
        Op::Create { data, .. } | Op::Put { data, .. } | Op::Write { data, .. } | Op::SetXattr { data, .. } => {
            Some(data)
        }
        Op::Expect { data, .. } => data.as_mut(),
        _ => None,
    }
}

/// The start of a file, and the rest if it is large.
fn split_source<S: Read + AsFd>(mut file: S) -> io::Result<(Vec<u8>, Option<io::Take<S>>)> {
    let (stat, mut head) = (rustix::fs::fstat(&file)?, Vec::new());
    let len = file.by_ref().take(BATCH_BYTES + 1).read_to_end(&mut head)? as u64;
    let has_length = rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_size > 0;
    // Reading stops at the file's present length, or appending a file to itself would never end.
    let rest = if has_length { (stat.st_size as u64).saturating_sub(len) } else { u64::MAX };
    Ok((head, (len > BATCH_BYTES).then(|| file.take(rest))))
}

struct Batch<'a> {
    client: &'a mut Client,
    ops: Vec<Op>,
    lines: Vec<usize>,
    bytes: u64,
    sent: usize,
}

impl Batch<'_> {
    fn push(&mut self, op: Op, line: usize, size: u64) -> Result<()> {
        if self.ops.len() == BATCH_OPS || self.bytes + size > BATCH_BYTES {
            self.send()?;
        }
        self.ops.push(op);
        self.lines.push(line);
        self.bytes += size;
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        let lines = std::mem::take(&mut self.lines);
        self.client.apply(std::mem::take(&mut self.ops)).map_err(|error| {
            match error.index.filter(|&i| i < lines.len()) {
                Some(index) => Error { index: Some(self.sent + index), ..at_line(lines[index], error) },
                None => error,
            }
        })?;
        (self.sent, self.bytes) = (self.sent + lines.len(), 0);
        Ok(())
    }
}
