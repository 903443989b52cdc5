//! The before-images of the keys, and their encoding. docs/format.md gives the layout.

use std::time::Duration;

use bytes::{Buf, BufMut};
use undo_disk::{Id, Place};
use undo_state::Timestamp;

use crate::Result;
use crate::attributes::{Attributes, Touched};
use crate::key::Key;

/// A transaction at work logs the time twice a second. So a change this much later than its last record is not its own.
pub const WELL_PAST: Duration = Duration::from_secs(3);
/// File times come from a clock that lags by up to a few ticks.
pub const CLOCK_LAG: Duration = Duration::from_millis(20);
/// A seal has the hash of a file up to this size. A larger one goes by its size and times.
pub const MAX_HASHED: u64 = 4 << 20;

/// What a slot holds, and where the transaction is about to move that, if not to the stash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotImage<'a> {
    pub occupant: Option<Id>,
    /// If the slot is free and is about to get a further link, this is the name that the link is made from.
    pub moves_to: Option<Place<'a>>,
    /// An object that exists already, which this step can leave here and no newer record takes away. Only a rollback
    /// to a savepoint needs it.
    pub receives: Option<Id>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State<'a> {
    /// The transaction made the object, so there is nothing to go back to.
    Made { is_dir: bool },
    /// The attributes before a change, and which of them it touches. Format 1 does not say which.
    Was(Attributes, Option<Touched<'a>>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectImage<'a> {
    pub place: Place<'a>,
    pub state: State<'a>,
}

/// `None` is a hole. The bytes stop short at the end of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockImage<'a>(pub Option<&'a [u8]>);

/// Whether an image holds bytes of a file, which must not outlast its transaction. The image of a hole is one byte
/// long.
pub fn holds_file_bytes(key: &[u8], image: &[u8]) -> bool {
    image.len() > 1 && matches!(Key::decode(key), Some(Key::Block(..) | Key::Cover(_, true) | Key::Redo(_)))
}

/// The image of a span. The key says where the span ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanImage {
    pub start: u64,
    /// Whether its bytes are in the transaction's copy of the file, at their offsets. If not, it was a hole.
    pub is_copied: bool,
}

/// Whose bytes a file holds after a transaction has made or written it. Of two findings, the later variant prevails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Finding {
    /// No other program has written to the file since.
    Own,
    /// There is no evidence either way.
    Unknown,
    Edited,
}

/// The state that a prepared transaction left an object in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seal {
    pub attributes: Attributes,
    pub ctime: Timestamp,
    /// The hash of the contents, if the transaction wrote them and they are small.
    pub hash: Option<u128>,
    /// The finding as of the sealing. Formats 1 and 2 record none, and read as `Unknown`.
    pub finding: Finding,
}

/// Takes back a system action: a lifted mode, or the side effects of undo's own write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SystemActionImage<'a> {
    pub id: Id,
    pub mode: u32,
    /// Present if the contents are about to be written, with the time. Format 1 has no time.
    pub rest: Option<(Attributes, Option<Timestamp>)>,
    /// The object's place, then its parent's, and so on: no transaction need have logged them.
    pub trail: Vec<Place<'a>>,
}

pub trait Image<'a>: Sized {
    fn put(&self, out: &mut Vec<u8>);

    fn take(input: &mut &'a [u8]) -> Option<Self>;

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(96);
        self.put(&mut out);
        out
    }

    fn decode(mut input: &'a [u8]) -> Result<Self> {
        let image = Self::take(&mut input).filter(|_| input.is_empty());
        image.ok_or_else(|| undo_txn::Error::Damaged("a before-image".into()))
    }
}

impl<'a> Image<'a> for &'a [u8] {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.len() as u32);
        out.put_slice(self);
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let len = input.try_get_u32_le().ok()?;
        input.split_off(..len as usize)
    }
}

impl<'a, T: Image<'a>> Image<'a> for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u8(self.is_some().into());
        self.iter().for_each(|value| value.put(out));
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        match input.try_get_u8().ok()? {
            0 => Some(None),
            1 => T::take(input).map(Some),
            _ => None,
        }
    }
}

impl Image<'_> for Id {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_slice(&self.0);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        input.split_off(..16)?.try_into().ok().map(Id)
    }
}

impl<'a> Image<'a> for Place<'a> {
    fn put(&self, out: &mut Vec<u8>) {
        self.dir.put(out);
        Image::put(&self.name, out);
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        Some(Place { dir: Image::take(input)?, name: Image::take(input)? })
    }
}

impl<'a> Image<'a> for SlotImage<'a> {
    fn put(&self, out: &mut Vec<u8>) {
        self.occupant.put(out);
        self.moves_to.put(out);
        self.receives.iter().for_each(|id| id.put(out));
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        Some(SlotImage { occupant: Image::take(input)?, moves_to: Image::take(input)?, receives: Image::take(input) })
    }
}

impl Image<'_> for Timestamp {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_i64_le(self.sec);
        out.put_u32_le(self.nsec);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some(Timestamp { sec: input.try_get_i64_le().ok()?, nsec: input.try_get_u32_le().ok()? })
    }
}

impl Image<'_> for SpanImage {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.start);
        out.extend(self.is_copied.then_some(1));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let start = input.try_get_u64_le().ok()?;
        let is_copied = **input == [1];
        input.advance(is_copied.into());
        Some(SpanImage { start, is_copied })
    }
}

impl Image<'_> for Seal {
    fn put(&self, out: &mut Vec<u8>) {
        self.attributes.put(out);
        self.ctime.put(out);
        self.hash.iter().for_each(|&hash| out.put_u128_le(hash));
        out.put_u8(self.finding as u8);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let (attributes, ctime, hash) = (Image::take(input)?, Image::take(input)?, input.try_get_u128_le().ok());
        let finding = input.try_get_u8().map_or(Finding::Unknown as usize, usize::from);
        Some(Seal {
            attributes,
            ctime,
            hash,
            finding: *[Finding::Own, Finding::Unknown, Finding::Edited].get(finding)?,
        })
    }
}

impl Image<'_> for Attributes {
    fn put(&self, out: &mut Vec<u8>) {
        [self.mode, self.uid, self.gid].into_iter().for_each(|number| out.put_u32_le(number));
        out.put_u64_le(self.size);
        self.mtime.put(out);
        out.put_u32_le(self.xattrs.len() as u32);
        self.xattrs.iter().flat_map(|(name, value)| [name, value]).for_each(|bytes| Image::put(&&bytes[..], out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let owned = |input: &mut &[u8]| <&[u8] as Image>::take(input).map(Vec::from);
        Some(Attributes {
            mode: input.try_get_u32_le().ok()?,
            uid: input.try_get_u32_le().ok()?,
            gid: input.try_get_u32_le().ok()?,
            size: input.try_get_u64_le().ok()?,
            mtime: Image::take(input)?,
            xattrs: (0..input.try_get_u32_le().ok()?).map(|_| owned(input).zip(owned(input))).collect::<Option<_>>()?,
        })
    }
}

impl<'a> Image<'a> for ObjectImage<'a> {
    fn put(&self, out: &mut Vec<u8>) {
        self.place.put(out);
        match &self.state {
            State::Made { is_dir } => out.put_u8(u8::from(*is_dir)),
            State::Was(attributes, touched) => {
                out.put_u8(2 + u8::from(touched.is_some()));
                attributes.put(out);
                if let Some(touched) = touched {
                    out.put_u8(touched.bits);
                    out.put_slice(touched.xattr);
                }
            }
        }
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let place = Image::take(input)?;
        let state = match input.try_get_u8().ok()? {
            tag @ (0 | 1) => State::Made { is_dir: tag == 1 },
            2 => State::Was(Image::take(input)?, None),
            3 => State::Was(
                Image::take(input)?,
                Some(Touched { bits: input.try_get_u8().ok()?, xattr: std::mem::take(input) }),
            ),
            _ => return None,
        };
        Some(ObjectImage { place, state })
    }
}

impl<'a> Image<'a> for BlockImage<'a> {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        <Option<&[u8]> as Image>::take(input)
            .filter(|bytes| bytes.map_or(0, <[u8]>::len) as u64 <= undo_disk::BLOCK)
            .map(BlockImage)
    }
}

impl<'a> Image<'a> for SystemActionImage<'a> {
    fn put(&self, out: &mut Vec<u8>) {
        self.id.put(out);
        out.put_u32_le(self.mode);
        out.put_u8(self.rest.as_ref().map_or(0, |(_, time)| 1 + u8::from(time.is_some())));
        if let Some((attributes, time)) = &self.rest {
            attributes.put(out);
            time.iter().for_each(|time| time.put(out));
        }
        self.trail.iter().for_each(|place| place.put(out));
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let (id, mode) = (Image::take(input)?, input.try_get_u32_le().ok()?);
        let rest = match input.try_get_u8().ok()? {
            0 => None,
            1 => Some((Image::take(input)?, None)),
            2 => Some((Image::take(input)?, Some(Image::take(input)?))),
            _ => return None,
        };
        let trail = std::iter::from_fn(|| (!input.is_empty()).then(|| Image::take(input))).collect::<Option<_>>()?;
        Some(SystemActionImage { id, mode, rest, trail })
    }
}
