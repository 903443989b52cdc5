//! The checkpoint file: everything that recovery would otherwise have to read the whole log for.
//!
//! It is written under another name, synced and renamed, so it is always whole. A checksum catches later damage.

use std::io;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use undo_record::{Lsn, Xid};
use undo_wal::Position;
use undo_wal::storage::{File, Storage};

use crate::Phase;
use crate::erase::Places;
use crate::error::{Error, Result};
use crate::index::{Extent, RunInfo};
use crate::journal::start_of;
use crate::table::Logged;

const NAME: &str = "checkpoint";
const UNFINISHED: &str = "checkpoint.tmp";
/// A checkpoint that is not synced, after the boot that it serves and the fields of [`Lead`].
const SOFT: &str = "checkpoint.soft";
const MAGIC: &[u8; 8] = b"UNDO-CKP";
const VERSION: u32 = 3;
/// No store ever counts this far, so a higher number of a transaction or a run is damage, and counting on cannot overflow.
pub(crate) const NUMBER_LIMIT: u64 = 1 << 62;
const PHASES: [Phase; 5] = [Phase::Active, Phase::Prepared, Phase::Committed, Phase::Aborted, Phase::Reverted];

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Manifest {
    pub(crate) replay_from: Position,
    pub(crate) next_xid: u64,
    pub(crate) next_run: u64,
    pub(crate) runs: Vec<RunInfo>,
    pub(crate) txns: Vec<(Xid, Logged)>,
    pub(crate) system_actions: Vec<Bytes>,
    /// Where forgotten transactions have left images to erase.
    pub(crate) unerased: Places,
    /// Where they have left images that may stay until the next erasure.
    pub(crate) spared: Places,
}

/// How far a soft checkpoint is ahead of what is durable.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lead {
    /// The weight of the log since the durable checkpoint.
    pub(crate) weight: u64,
    /// How far the log was durable.
    pub(crate) durable_to: Position,
}

impl Manifest {
    /// The latest checkpoint. Before the first, it is as if one stood at the start of the log.
    pub(crate) fn load(storage: &dyn Storage) -> Result<Manifest> {
        let file = match storage.open(NAME) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let (runs, txns, system_actions, unerased, spared) = Default::default();
                return Ok(Manifest {
                    replay_from: Position::FIRST,
                    next_xid: 1,
                    next_run: 1,
                    runs,
                    txns,
                    system_actions,
                    unerased,
                    spared,
                });
            }
            opened => opened?,
        };
        Manifest::parse(&read_all(&*file)?)
    }

    /// The soft checkpoint that follows the durable one `self`, with its lead, if there is one that `boot` can use.
    pub(crate) fn load_soft(&self, storage: &dyn Storage, boot: Option<u128>) -> Result<Option<(Manifest, Lead)>> {
        let bytes = match storage.open(SOFT) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => read_all(&*file?)?,
        };
        let mut rest = &bytes[..];
        let lead = rest.try_get_u128_le().ok().filter(|&its| Some(its) == boot).and(numbers(&mut rest).ok());
        let lead = lead.map(|[weight, durable_to]| Lead { weight, durable_to: durable_to.into() });
        let soft = lead.and_then(|lead| Some((Manifest::parse(rest).ok()?, lead)));
        let soft = soft.filter(|(soft, _)| soft.next_run > self.next_run);
        // The numbers of its runs are about to be used again, so no later opening must take it up.
        soft.map_or_else(|| Manifest::remove_soft(storage).map(|()| None), |soft| Ok(Some(soft))).map_err(Into::into)
    }

    pub(crate) fn remove_soft(storage: &dyn Storage) -> io::Result<()> {
        storage.remove(SOFT).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    /// Replaces the soft checkpoint, with no sync. A kill leaves the new one, or none.
    pub(crate) fn store_soft(&self, storage: &dyn Storage, boot: u128, lead: Lead) -> io::Result<()> {
        let lead = [lead.weight, lead.durable_to.into()].map(u64::to_le_bytes);
        let bytes = [&boot.to_le_bytes()[..], lead.as_flattened(), &self.bytes()].concat();
        storage.create(UNFINISHED, 0)?.write_at(&bytes, 0)?;
        // ext4 would start to write a file that is renamed over another.
        Manifest::remove_soft(storage)?;
        storage.rename(UNFINISHED, SOFT)
    }

    fn parse(bytes: &[u8]) -> Result<Manifest> {
        let damaged = || Error::Damaged("the checkpoint".into());
        let (body, crc) = bytes.split_last_chunk().ok_or_else(damaged)?;
        let mut body =
            body.strip_prefix(MAGIC).filter(|_| crc32fast::hash(body).to_le_bytes() == *crc).ok_or_else(damaged)?;
        match body.try_get_u32_le().map_err(|_| damaged())? {
            version @ 1..=VERSION => {
                let manifest = decode(&mut body, version).ok();
                manifest.filter(|manifest| body.is_empty() && manifest.has_fresh_numbers()).ok_or_else(damaged)
            }
            version => Err(Error::Version { file: "the checkpoint".into(), version }),
        }
    }

    /// X3 and B4: whether the next run and the next transaction get numbers that are not in use.
    fn has_fresh_numbers(&self) -> bool {
        self.next_run.max(self.next_xid) < NUMBER_LIMIT
            && self.runs.iter().all(|run| run.number < self.next_run)
            && self.txns.iter().all(|(xid, _)| xid.get() < self.next_xid)
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = [MAGIC, &VERSION.to_le_bytes()[..]].concat();
        self.encode(&mut bytes);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// Replaces the checkpoint, durably and in one step.
    pub(crate) fn store(&self, storage: &dyn Storage) -> io::Result<()> {
        storage.create(UNFINISHED, 0)?.write_and_sync(&self.bytes(), 0)?;
        if !self.runs.is_empty() {
            // The names of the runs must be durable before a checkpoint that lists them is.
            storage.sync()?;
        }
        storage.rename(UNFINISHED, NAME)?;
        storage.sync()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let put = |out: &mut Vec<u8>, numbers: &[u64]| numbers.iter().for_each(|&number| out.put_u64_le(number));
        let put_bytes = |out: &mut Vec<u8>, bytes: &[u8]| {
            out.put_u64_le(bytes.len() as u64);
            out.put_slice(bytes);
        };
        put(out, &[self.replay_from.into(), self.next_xid, self.next_run, self.runs.len() as u64]);
        for run in &self.runs {
            put(out, &[run.number, run.entries, run.root.offset, run.root.len, run.height]);
            put(out, &[run.filter_offset, run.filter_lines, run.oldest.get(), run.newest.get()]);
        }
        put(out, &[self.txns.len() as u64]);
        for (xid, txn) in &self.txns {
            put(out, &[xid.get(), Lsn::or_zero(txn.head), Lsn::or_zero(txn.next), txn.records, txn.applied]);
            put(out, &[txn.bytes, txn.last_active, txn.undo_began]);
            let phase = PHASES.iter().take_while(|&&phase| phase != txn.phase).count();
            out.put_slice(&[
                phase as u8,
                u8::from(txn.needs_purge) | u8::from(txn.is_promised) << 1,
                txn.defers_purge_v1.into(),
            ]);
            put_bytes(out, &txn.gid);
            put(out, &[txn.segments.len() as u64]);
            txn.segments.iter().for_each(|&segment| out.put_u32_le(segment));
            out.put_slice(&[txn.was_prepared.into(), txn.may_lack_releases.into()]);
            put(out, &[txn.purge_after.len() as u64]);
            txn.purge_after.iter().for_each(|other| put(out, &[other.get()]));
            put(out, &[Lsn::or_zero(txn.first_to_erase)]);
        }
        put(out, &[self.system_actions.len() as u64]);
        self.system_actions.iter().for_each(|image| put_bytes(out, image));
        for places in [&self.unerased, &self.spared] {
            put(out, &[places.iter().len() as u64]);
            places.iter().for_each(|place| put(out, &[place.into()]));
        }
    }
}

fn read_all(file: &dyn File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.size()? as usize];
    file.read_at(&mut bytes, 0).map(|()| bytes)
}

type Decoded<T> = Result<T, TryGetError>;

fn numbers<const N: usize>(input: &mut &[u8]) -> Decoded<[u64; N]> {
    let mut numbers = [0; N];
    numbers.iter_mut().try_for_each(|number| input.try_get_u64_le().map(|read| *number = read))?;
    Ok(numbers)
}

fn list<T>(input: &mut &[u8], item: impl Fn(&mut &[u8]) -> Decoded<T>) -> Decoded<Vec<T>> {
    (0..input.try_get_u64_le()?).map(|_| item(input)).collect()
}

fn bytes(input: &mut &[u8]) -> Decoded<Bytes> {
    list(input, |input| input.try_get_u8()).map(Bytes::from)
}

fn decode(input: &mut &[u8], version: u32) -> Decoded<Manifest> {
    let [replay_from, next_xid, next_run] = numbers(input)?;
    let runs = list(input, |input| {
        let [number, entries, offset, len, height, filter_offset, filter_lines, oldest, newest] = numbers(input)?;
        let (root, oldest, newest) = (Extent { offset, len }, Xid::new(oldest), Xid::new(newest));
        Ok(RunInfo { number, entries, root, height, filter_offset, filter_lines, oldest, newest })
    })?;
    let txns = list(input, |input| {
        let [xid, head, next, records, applied, size, last_active, undo_began] = numbers(input)?;
        let phase = usize::from(input.try_get_u8()?);
        let flags = input.try_get_u8()?;
        let mut txn = Logged {
            phase: *PHASES.get(phase).ok_or(TryGetError { requested: phase, available: PHASES.len() })?,
            needs_purge: flags & 1 != 0,
            is_promised: flags & 2 != 0,
            defers_purge_v1: input.try_get_u8()? != 0,
            gid: bytes(input)?,
            segments: list(input, |input| input.try_get_u32_le())?,
            was_prepared: version > 1 && input.try_get_u8()? != 0,
            may_lack_releases: if version > 1 { input.try_get_u8()? != 0 } else { undo_began > 0 },
            purge_after: if version > 1 {
                list(input, |input| input.try_get_u64_le().map(Xid::new))?
            } else {
                Vec::new()
            },
            first_to_erase: if version > 2 { Lsn::new(input.try_get_u64_le()?) } else { None },
            head: Lsn::new(head),
            next: Lsn::new(next),
            records,
            applied,
            bytes: size,
            last_active,
            undo_began,
        };
        if version <= 2 {
            txn.may_have_images_anywhere();
        }
        Ok((Xid::new(xid), txn))
    })?;
    let (system_actions, [mut unerased, mut spared]) = (list(input, bytes)?, <[Places; 2]>::default());
    if version > 2 {
        for places in [&mut unerased, &mut spared] {
            list(input, |input| input.try_get_u64_le())?.into_iter().for_each(|place| places.add(place.into()));
        }
    } else {
        // Nothing was erased before version 3, so any segment that is left may hold images.
        let kept = txns.iter().flat_map(|(_, txn)| txn.segments.iter().copied());
        kept.chain([Position::from(replay_from).segment()]).for_each(|segment| unerased.add(start_of(segment)));
    }
    Ok(Manifest { replay_from: replay_from.into(), next_xid, next_run, runs, txns, system_actions, unerased, spared })
}

#[cfg(test)]
mod tests {
    use undo_wal::storage::{Backend, Directory};

    use super::*;

    #[test]
    fn a_checkpoint_that_would_use_a_number_again_is_damaged() {
        let dir = tempfile::tempdir().unwrap();
        let storage = Directory::open(&dir, Backend::Sync).unwrap();
        let mut manifest = Manifest::load(&storage).unwrap();
        manifest.txns.push((Xid::new(7), Logged::default()));
        for (next_xid, is_sound) in [(8, true), (7, false), (u64::MAX, false)] {
            manifest.next_xid = next_xid;
            manifest.store(&storage).unwrap();
            assert_eq!(matches!(Manifest::load(&storage), Err(Error::Damaged(_))), !is_sound, "{next_xid}");
        }
    }
}
