//! A record is a kind byte, the xid, and the kind's fields. Integers are little-endian.

use bytes::{Buf, BufMut, Bytes, TryGetError};

use crate::{Body, Change, Lsn, Record, Xid};

/// The longest key or prepared transaction's name, in bytes.
pub const MAX_KEY: usize = 1024;
/// The largest image, in bytes.
pub const MAX_IMAGE: usize = 1 << 20;

/// Why a record cannot be encoded or decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes end before the record does, or go on after it.
    #[error("the record's length does not match its contents")]
    Length,
    /// The kind byte is not one of this version's.
    #[error("unknown record kind {0}")]
    Kind(u8),
    /// A flag is set that this version does not know.
    #[error("unknown record flags {0:#04x}")]
    Flags(u8),
    /// A key is longer than [`MAX_KEY`].
    #[error("a key of {0} bytes is over the limit of {MAX_KEY}")]
    KeyTooLong(usize),
    /// An image is larger than [`MAX_IMAGE`].
    #[error("an image of {0} bytes is over the limit of {MAX_IMAGE}")]
    ImageTooLarge(usize),
}

impl From<TryGetError> for Error {
    fn from(_: TryGetError) -> Self {
        Error::Length
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        let is_too_large = matches!(error, Error::KeyTooLong(_) | Error::ImageTooLarge(_));
        Self::new(if is_too_large { std::io::ErrorKind::InvalidInput } else { std::io::ErrorKind::InvalidData }, error)
    }
}

const CHANGE: u8 = 1;
const REWOUND: u8 = 2;
const CLOCK: u8 = 3;
const PREPARE: u8 = 4;
const COMMIT: u8 = 5;
const ABORT: u8 = 6;
const UNDO_BEGAN: u8 = 7;
const PROGRESS: u8 = 8;
const RELEASE: u8 = 9;
const FORGET: u8 = 10;
const SYSTEM_ACTION: u8 = 11;
const SYSTEM_ACTIONS_UNDONE: u8 = 12;
const MARK: u8 = 13;
const AFTER: u8 = 14;
const KEPT: u8 = 15;
const ERASED: u8 = 16;
const PROMISE: u8 = 17;
const FORGET_SPARING: u8 = 18;

const FIRST: u8 = 1;
const NEEDS_PURGE: u8 = 2;
const DEFERS_PURGE: u8 = 4;
const LOCK_ONLY: u8 = 8;
const AHEAD: u8 = 16;

impl Change {
    /// The size of the record that holds this change.
    pub fn encoded_len(&self) -> usize {
        20 + self.key.len() + self.image.len()
    }
}

impl Record {
    /// Appends the record's bytes to `out`. On an error `out` is unchanged.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<(), Error> {
        self.check_sizes()?;
        let start = out.len();
        out.put_u8(0);
        out.put_u64_le(self.xid.get());
        out[start] = encode_body(&self.body, out);
        Ok(())
    }

    /// Reads the one record that `bytes` holds. Keys and images share its memory.
    pub fn decode(mut bytes: Bytes) -> Result<Record, Error> {
        let kind = bytes.try_get_u8()?;
        let xid = Xid::new(bytes.try_get_u64_le()?);
        let record = Record { xid, body: decode_body(kind, &mut bytes)? };
        if bytes.has_remaining() {
            return Err(Error::Length);
        }
        record.check_sizes()?;
        Ok(record)
    }

    fn check_sizes(&self) -> Result<(), Error> {
        let (key, image) = match &self.body {
            Body::Change(change) => (change.key.len(), change.image.len()),
            Body::Prepare(key) | Body::Release(key) | Body::Mark(key) => (key.len(), 0),
            Body::Protect(image) => (0, image.len()),
            _ => (0, 0),
        };
        if key > MAX_KEY {
            return Err(Error::KeyTooLong(key));
        }
        if image > MAX_IMAGE {
            return Err(Error::ImageTooLarge(image));
        }
        Ok(())
    }
}

/// Writes the fields, and returns the kind.
fn encode_body(body: &Body, out: &mut Vec<u8>) -> u8 {
    let mut put = |kind, numbers: &[u64], rest: &[u8]| {
        numbers.iter().for_each(|&number| out.put_u64_le(number));
        out.put_slice(rest);
        kind
    };
    match body {
        Body::Change(Change { prev, key, image, first, bare, litters, lingers, ahead }) => {
            out.put_u64_le(Lsn::or_zero(*prev));
            let flags =
                [(first, FIRST), (bare, LOCK_ONLY), (litters, NEEDS_PURGE), (lingers, DEFERS_PURGE), (ahead, AHEAD)];
            out.put_u8(flags.iter().filter(|(set, _)| **set).map(|(_, bit)| bit).sum());
            out.put_u16_le(key.len() as u16);
            out.put_slice(key);
            out.put_slice(image);
            CHANGE
        }
        Body::Rewound { prev, to } => put(REWOUND, &[Lsn::or_zero(*prev), Lsn::or_zero(*to)], &[]),
        Body::Clock(time) => put(CLOCK, &[*time], &[]),
        Body::Prepare(gid) => put(PREPARE, &[], gid),
        Body::Commit => COMMIT,
        Body::Promise => PROMISE,
        Body::Abort => ABORT,
        Body::UndoBegan(time) => put(UNDO_BEGAN, &[*time], &[]),
        Body::Progress { next, applied } => put(PROGRESS, &[Lsn::or_zero(*next), *applied], &[]),
        Body::Release(key) => put(RELEASE, &[], key),
        Body::Forget => FORGET,
        Body::ForgetSparing => FORGET_SPARING,
        Body::Erased => ERASED,
        Body::Mark(key) => put(MARK, &[], key),
        Body::After(other) => put(AFTER, &[other.get()], &[]),
        Body::Kept(bytes) => put(KEPT, &[*bytes], &[]),
        Body::Protect(image) => put(SYSTEM_ACTION, &[], image),
        Body::Mended(depth) => put(SYSTEM_ACTIONS_UNDONE, &[], &depth.to_le_bytes()),
    }
}

fn decode_body(kind: u8, bytes: &mut Bytes) -> Result<Body, Error> {
    let link = |bytes: &mut Bytes| bytes.try_get_u64_le().map(Lsn::new);
    Ok(match kind {
        CHANGE => {
            let (prev, flags, key_len) = (link(bytes)?, bytes.try_get_u8()?, usize::from(bytes.try_get_u16_le()?));
            if flags & !(FIRST | LOCK_ONLY | NEEDS_PURGE | DEFERS_PURGE | AHEAD) != 0 {
                return Err(Error::Flags(flags));
            }
            if key_len > bytes.len() {
                return Err(Error::Length);
            }
            Body::Change(Change {
                prev,
                key: bytes.split_to(key_len),
                image: std::mem::take(bytes),
                first: flags & FIRST != 0,
                bare: flags & LOCK_ONLY != 0,
                litters: flags & NEEDS_PURGE != 0,
                lingers: flags & DEFERS_PURGE != 0,
                ahead: flags & AHEAD != 0,
            })
        }
        REWOUND => Body::Rewound { prev: link(bytes)?, to: link(bytes)? },
        CLOCK => Body::Clock(bytes.try_get_u64_le()?),
        PREPARE => Body::Prepare(std::mem::take(bytes)),
        COMMIT => Body::Commit,
        PROMISE => Body::Promise,
        ABORT => Body::Abort,
        UNDO_BEGAN => Body::UndoBegan(bytes.try_get_u64_le()?),
        PROGRESS => Body::Progress { next: link(bytes)?, applied: bytes.try_get_u64_le()? },
        RELEASE => Body::Release(std::mem::take(bytes)),
        FORGET => Body::Forget,
        FORGET_SPARING => Body::ForgetSparing,
        ERASED => Body::Erased,
        MARK => Body::Mark(std::mem::take(bytes)),
        KEPT => Body::Kept(bytes.try_get_u64_le()?),
        AFTER => Body::After(Xid::new(bytes.try_get_u64_le()?)),
        SYSTEM_ACTION => Body::Protect(std::mem::take(bytes)),
        SYSTEM_ACTIONS_UNDONE => Body::Mended(bytes.try_get_u32_le()?),
        unknown => return Err(Error::Kind(unknown)),
    })
}
