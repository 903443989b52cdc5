//! What a transaction that commits with one flush logs, so that recovery can make its changes again.

use bytes::{Buf, BufMut};
use undo_disk::{Id, Place};
use undo_state::Timestamp;

use crate::attributes::Attributes;
use crate::image::Image;

/// The changes of one transaction. No two are of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Redo<'a> {
    /// When it was logged. The changes are made right after.
    pub time: Timestamp,
    /// The [boot](undo_disk::Disk::boot) that it was logged in.
    pub boot: Option<u128>,
    /// The changes.
    pub changes: Vec<NameChange<'a>>,
}

/// One name that is filled, emptied, or given to a new file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameChange<'a> {
    /// The name.
    pub place: Place<'a>,
    /// What it holds before, with that object's size and mtime.
    pub old: Option<(Id, u64, Timestamp)>,
    /// The file that is staged for it, with its attributes and bytes.
    pub new: Option<(Id, Attributes, &'a [u8])>,
}

impl<'a, A: Image<'a>, B: Image<'a>, C: Image<'a>> Image<'a> for (A, B, C) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
        self.2.put(out);
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        Some((A::take(input)?, B::take(input)?, C::take(input)?))
    }
}

impl Image<'_> for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(*self);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        input.try_get_u64_le().ok()
    }
}

impl<'a> Image<'a> for Redo<'a> {
    fn put(&self, out: &mut Vec<u8>) {
        self.time.put(out);
        self.boot.map(|boot| Id(boot.to_le_bytes())).put(out);
        for NameChange { place, old, new } in &self.changes {
            place.put(out);
            old.put(out);
            new.put(out);
        }
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let (time, boot) =
            (Image::take(input)?, <Option<Id> as Image>::take(input)?.map(|id| u128::from_le_bytes(id.0)));
        let change = |input: &mut &'a [u8]| Image::take(input).map(|(place, old, new)| NameChange { place, old, new });
        let changes = std::iter::from_fn(|| (!input.is_empty()).then(|| change(input))).collect::<Option<_>>()?;
        Some(Redo { time, boot, changes })
    }
}
