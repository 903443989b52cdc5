//! Keys, encoded so that their bytes sort as they do.

use bytes::Buf;
use undo_disk::{Id, Identity};

/// The key of a [`Table`](super::Table), or the start of one. A byte string runs to the end, so it must come last.
pub trait Key: Sized {
    /// Appends its bytes.
    fn put(&self, out: &mut Vec<u8>);

    /// Takes it from the start of `input`.
    fn take(input: &mut &[u8]) -> Option<Self>;

    /// Its bytes.
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(32);
        self.put(&mut out);
        out
    }
}

macro_rules! integers {
    ($($type:ty: $get:ident),*) => {$(
        impl Key for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_be_bytes());
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                input.$get().ok()
            }
        }
    )*};
}

integers!(u8: try_get_u8, u32: try_get_u32, u64: try_get_u64, u128: try_get_u128);

macro_rules! tuples {
    ($(($($part:ident $index:tt),*)),*) => {$(
        #[allow(unused_variables, reason = "the empty tuple has no parts")]
        impl<$($part: Key),*> Key for ($($part,)*) {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$index.put(out);)*
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(($($part::take(input)?,)*))
            }
        }
    )*};
}

tuples!((), (A 0, B 1), (A 0, B 1, C 2));

impl Key for Vec<u8> {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some(std::mem::take(input).into())
    }
}

impl Key for Id {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self.0);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        u128::take(input).map(|number| Id(number.to_be_bytes()))
    }
}

impl Key for Identity {
    fn put(&self, out: &mut Vec<u8>) {
        (self.ino, self.born.sec as u64, self.born.nsec).put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let (ino, sec, nsec) = <(u64, u64, u32)>::take(input)?;
        Some(Identity { ino, born: undo_state::Timestamp { sec: sec as i64, nsec } })
    }
}
