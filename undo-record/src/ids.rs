use std::fmt;
use std::num::NonZeroU64;

/// The number of a transaction. Later transactions have higher numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Xid(u64);

impl Xid {
    /// Stands on records that belong to no transaction.
    pub const NONE: Xid = Xid(0);

    /// The transaction with this number.
    pub const fn new(number: u64) -> Self {
        Xid(number)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Where a record is in the log. Later records compare higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(NonZeroU64);

impl Lsn {
    /// The position with this number. Zero is the end of a chain, and gives `None`.
    pub fn new(number: u64) -> Option<Self> {
        NonZeroU64::new(number).map(Lsn)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0.get()
    }

    /// The inverse of [`Lsn::new`].
    pub fn or_zero(link: Option<Lsn>) -> u64 {
        link.map_or(0, Lsn::get)
    }
}
