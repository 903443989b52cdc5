//! An object's attributes, which undo restores one by one.
//!
//! Each change says which attributes it touches, side effects included. Undo gives those the values that they had
//! before the transaction first touched them, and leaves the rest as another program may since have set them.

use std::io;
use std::ops::Range;

use rustix::io::Errno;
use undo_disk::{Node, Stat};
use undo_state::{FileType, Timestamp, Xattrs};

const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
const CAPABILITIES: &[u8] = b"security.capability";
const SET_ID_BITS: u32 = 0o6000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub mtime: Timestamp,
    pub xattrs: Xattrs,
}

/// How much of an object a change, or a process, is about to change.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Extent {
    /// Its mode.
    Mode,
    /// Its owner.
    User,
    /// Its group.
    Group,
    /// The extended attribute of this name.
    Xattr(Vec<u8>),
    /// Its mtime.
    Time,
    /// Its bytes, length and mtime.
    Content,
    /// These of its bytes, which may lie past its end, and its length and mtime. To shorten a file is to change all
    /// from the new length on. To append is to change all from the old one on.
    ///
    /// The supervisor must watch such a file for other programs' writes: see `undo_tree::external::Request::Share`.
    Bytes(Range<u64>),
}

/// A set of attributes. Its bits are part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Touched<'a> {
    pub bits: u8,
    /// The name of one xattr, or nothing.
    pub xattr: &'a [u8],
}

impl<'a> Touched<'a> {
    /// The mode, but for setuid and setgid.
    const PERMISSIONS: u8 = 1;
    const SET_ID: u8 = 2;
    const USER: u8 = 4;
    const GROUP: u8 = 8;
    const MTIME: u8 = 16;
    const SIZE: u8 = 32;
    const ALL_XATTRS: u8 = 64;

    /// What a change of `extents`, which touch one xattr at most, can touch in an object that is as `stat` says.
    pub fn by(extents: &'a [Extent], stat: &Stat) -> Touched<'a> {
        // A write or a new owner clears these bits and the capabilities, and an ACL can clear setgid.
        let cleared = if stat.mode & SET_ID_BITS == 0 { 0 } else { Self::SET_ID };
        let each = extents.iter().map(|extent| match extent {
            Extent::Mode => (Self::PERMISSIONS | Self::SET_ID, &[][..]),
            Extent::User => (Self::USER | cleared, CAPABILITIES),
            Extent::Group => (Self::GROUP | cleared, CAPABILITIES),
            Extent::Time => (Self::MTIME, &[][..]),
            Extent::Content | Extent::Bytes(_) => (Self::SIZE | Self::MTIME | cleared, CAPABILITIES),
            Extent::Xattr(name) if name == ACCESS_ACL => (Self::PERMISSIONS | cleared, ACCESS_ACL),
            Extent::Xattr(name) => (0, &name[..]),
        });
        each.fold(Touched { bits: 0, xattr: &[] }, |all, (bits, xattr)| Touched { bits: all.bits | bits, xattr })
    }

    /// What writing within a file's length can touch. The mtime is left out unless `with_mtime`.
    pub fn by_rewrite(with_mtime: bool) -> Touched<'static> {
        Touched { bits: Self::SET_ID | if with_mtime { Self::MTIME } else { 0 }, xattr: CAPABILITIES }
    }

    /// What an image of format 1 stands for.
    pub fn in_format_1(is_written: bool, is_dated: bool) -> Touched<'static> {
        let times = if is_written { Self::SIZE | Self::MTIME } else { u8::from(is_dated) * Self::MTIME };
        Touched {
            bits: Self::PERMISSIONS | Self::SET_ID | Self::USER | Self::GROUP | Self::ALL_XATTRS | times,
            xattr: &[],
        }
    }

    /// Whether the set can come from a change of the contents.
    pub fn has_contents(self) -> bool {
        self.bits & Self::SIZE != 0
    }

    pub fn covers(self, other: Touched) -> bool {
        other.bits & !self.bits == 0 && (other.xattr.is_empty() || other.xattr == self.xattr)
    }
}

impl Attributes {
    /// Takes the values of the `touched` attributes from `old`.
    pub fn take_from(&mut self, old: &Attributes, touched: Touched) {
        let has = |bit| touched.bits & bit != 0;
        let mask = |bit, mask| if has(bit) { mask } else { 0 };
        let mask = mask(Touched::PERMISSIONS, !SET_ID_BITS) | mask(Touched::SET_ID, SET_ID_BITS);
        self.mode = self.mode & !mask | old.mode & mask;
        self.uid = if has(Touched::USER) { old.uid } else { self.uid };
        self.gid = if has(Touched::GROUP) { old.gid } else { self.gid };
        self.size = if has(Touched::SIZE) { old.size } else { self.size };
        self.mtime = if has(Touched::MTIME) { old.mtime } else { self.mtime };
        if has(Touched::ALL_XATTRS) {
            self.xattrs.clone_from(&old.xattrs);
        }
        match old.xattrs.get(touched.xattr) {
            Some(value) => self.xattrs.insert(touched.xattr.into(), value.clone()),
            None => self.xattrs.remove(touched.xattr),
        };
        if let Some(acl) = self.xattrs.get_mut(ACCESS_ACL) {
            set_acl_mode(acl, self.mode);
        }
    }

    /// Whether undo, in going from these attributes to `target`, would overwrite one that has changed since `sealed`.
    pub fn would_lose_a_change(&self, sealed: &Attributes, target: &Attributes) -> bool {
        fn is_lost<T: PartialEq>([present, sealed, target]: [T; 3]) -> bool {
            present != sealed && present != target
        }
        let all = [self, sealed, target];
        let mut names = self.xattrs.keys().chain(sealed.xattrs.keys());
        is_lost(all.map(|it| it.mode))
            || is_lost(all.map(|it| it.uid))
            || is_lost(all.map(|it| it.gid))
            || is_lost(all.map(|it| it.mtime))
            || names.any(|name| is_lost(all.map(|it| it.xattrs.get(name))))
    }

    pub fn new(stat: &Stat, xattrs: Xattrs) -> Attributes {
        Attributes { mode: stat.mode, uid: stat.uid, gid: stat.gid, size: stat.size, mtime: stat.mtime, xattrs }
    }

    /// Gives `node`, whose owner and mode are those of `stat`, this owner, these xattrs and this mode. The order
    /// matters: a chown clears setuid bits and capabilities, and an ACL rewrites the mode.
    ///
    /// `has_xattrs` says that `node` is known to have these xattrs already. `before_lifting` is called before its mode
    /// is changed for a moment.
    pub fn impose<E: From<io::Error>>(
        &self,
        node: &dyn Node,
        mut stat: Stat,
        has_xattrs: bool,
        before_lifting: impl FnOnce() -> Result<(), E>,
    ) -> Result<Stat, E> {
        let mut mode_is_known = true;
        if (stat.uid, stat.gid) != (self.uid, self.gid) {
            node.chown(Some(self.uid), Some(self.gid))?;
            mode_is_known = false;
        }
        match if has_xattrs && mode_is_known { Ok(false) } else { self.impose_xattrs(node) } {
            // An owner needs permission to read and write its own xattrs.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::ACCESS) && stat.kind != FileType::Symlink => {
                before_lifting()?;
                node.chmod(stat.mode | 0o600)?;
                self.impose_xattrs(node)?;
                mode_is_known = false;
            }
            changed => mode_is_known &= !changed?,
        }
        if !mode_is_known {
            stat = node.stat()?;
        }
        if stat.mode != self.mode && stat.kind != FileType::Symlink {
            node.chmod(self.mode)?;
        }
        Ok(stat)
    }

    /// Gives `node` these xattrs, and returns whether any changed. It removes before it sets, as the room for them is
    /// limited.
    fn impose_xattrs(&self, node: &dyn Node) -> io::Result<bool> {
        let present = node.xattrs()?;
        for (name, value) in &present {
            if self.xattrs.get(name).is_none_or(|wanted| wanted.len() < value.len() && name.starts_with(b"user.")) {
                node.set_xattr(name, None)?;
            }
        }
        for (name, value) in self.xattrs.iter().filter(|(name, value)| present.get(*name) != Some(value)) {
            node.set_xattr(name, Some(value))?;
        }
        Ok(present != self.xattrs)
    }
}

impl std::fmt::Display for Attributes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Attributes { mode, uid, gid, size, mtime: Timestamp { sec, nsec }, xattrs } = self;
        write!(f, "mode {mode:04o}, owner {uid}:{gid}, size {size}, mtime {sec}.{nsec:09}")?;
        xattrs.iter().try_for_each(|(name, value)| write!(f, ", {}=\"{}\"", name.escape_ascii(), value.escape_ascii()))
    }
}

/// Does to an ACL what chmod does: three of its entries repeat the mode. After a version (u32), each entry is a tag
/// (u16), permissions (u16) and an id (u32).
fn set_acl_mode(acl: &mut [u8], mode: u32) {
    const OWNER: u8 = 1;
    const GROUP: u8 = 4;
    const MASK: u8 = 16;
    const OTHERS: u8 = 32;
    let (entries, _) = acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>();
    let group_class = if entries.iter().any(|entry| entry[0] == MASK) { MASK } else { GROUP };
    for (tag, shift) in [(OWNER, 6), (group_class, 3), (OTHERS, 0)] {
        entries.iter_mut().filter(|entry| entry[0] == tag).for_each(|entry| entry[2] = (mode >> shift & 7) as u8);
    }
}
