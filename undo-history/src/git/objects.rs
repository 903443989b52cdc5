//! Whether a repository has an object, as it is in a draft: loose, or in the index of a pack.

use std::cmp::Ordering;
use std::path::Path;

use gix_hash::ObjectId;
use undo_fs::archive::Inspector;

use crate::Result;
use crate::content::Content;
use crate::draft::{Draft, NodeId};

/// A pack's index starts with these bytes, then has 256 counts of the ids up to each first byte, and then the sorted
/// ids.
const PACK_INDEX: &[u8] = b"\xfftOc\0\0\0\x02";
const FAN_OUT: u64 = 256 * 4;

pub(super) struct ObjectStore {
    objects: Option<NodeId>,
    pack_indexes: Vec<Content>,
    /// Whether the repository borrows objects, fetches them on demand, or has a pack in an unknown format. Every object
    /// then counts as present.
    is_open_ended: bool,
}

impl ObjectStore {
    pub(super) fn open(draft: &mut Draft, disk: &mut Inspector, repository: NodeId) -> Result<ObjectStore> {
        let mut find = |path| draft.descend(disk, repository, Path::new(path));
        let (objects, packs) = (find("objects")?, find("objects/pack")?);
        let is_open_ended = find("objects/info/alternates")?.is_some();
        let mut store = ObjectStore { objects, pack_indexes: Vec::new(), is_open_ended };
        let Some(mut children) = packs.map(|packs| draft.list(disk, packs)).transpose()? else { return Ok(store) };
        while let Some((name, child)) = draft.next_child(&mut children)? {
            store.is_open_ended |= name.ends_with(b".promisor");
            if name.ends_with(b".idx") && !draft.node(child)?.is_dir() {
                let index = draft.content(draft.node(child)?.object)?;
                store.is_open_ended |= index.read(disk, 0, PACK_INDEX.len())? != PACK_INDEX;
                store.pack_indexes.push(index);
            }
        }
        Ok(store)
    }

    pub(super) fn has(&self, draft: &mut Draft, disk: &mut Inspector, id: &ObjectId) -> Result<bool> {
        let (Some(objects), hex) = (self.objects.filter(|_| !self.is_open_ended), id.to_string()) else {
            return Ok(self.is_open_ended);
        };
        let (dir, name) = hex.split_at(2);
        let loose = draft.descend(disk, objects, Path::new(dir))?.map(|dir| draft.peek(disk, dir, name.as_bytes()));
        if loose.transpose()?.flatten().is_some() {
            return Ok(true);
        }
        self.pack_indexes.iter().try_fold(false, |has, index| Ok(has || is_in_pack(disk, index, id.as_slice())?))
    }
}

fn is_in_pack(disk: &Inspector, index: &Content, id: &[u8]) -> Result<bool> {
    let counts = PACK_INDEX.len() as u64;
    let up_to = |byte: u8| -> Result<u64> {
        Ok(index.read(disk, counts + 4 * u64::from(byte), 4)?.try_into().map_or(0, u32::from_be_bytes).into())
    };
    let (mut low, mut high) = (id[0].checked_sub(1).map_or(Ok(0), up_to)?, up_to(id[0])?);
    while low < high {
        let middle = low.midpoint(high);
        match index.read(disk, counts + FAN_OUT + middle * id.len() as u64, id.len())?[..].cmp(id) {
            Ordering::Less => low = middle + 1,
            Ordering::Equal => return Ok(true),
            Ordering::Greater => high = middle,
        }
    }
    Ok(false)
}
