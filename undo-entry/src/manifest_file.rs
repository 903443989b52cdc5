//! An entry's manifest as a file: a pointer, the runs of its five tables, and then the head that the pointer leads to.

use std::io::Result;
use std::sync::Arc;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use undo_disk::{Obj, Syncer, Unsynced, errno, unless};
use undo_table::{Root, Run, Scratch, Source, Table};

use crate::framing::{self, Reader, Writer};
use crate::observation::PAPERS;
use crate::{Manifest, Summary, format_2};

/// The file's name among an entry's papers.
pub const MANIFEST: &[u8] = b"manifest";

/// Where each table's run is. The order and types of these fields are part of the format.
#[derive(Serialize, Deserialize)]
struct Roots([Option<Root>; 5]);

/// Writes the file, in place of any other. A crash before `unsynced` is synced may leave it torn.
///
/// `summary` is told the file's size.
pub fn write(
    syncer: &Syncer,
    papers: &Obj,
    manifest: &Manifest,
    summary: impl FnOnce(u64) -> Summary,
    unsynced: &mut Unsynced,
) -> Result<()> {
    let pointer = |offset: u64| Writer::new().value(&offset.to_le_bytes());
    let (file, mut end) = (framing::nameless_file(syncer, papers, unsynced)?, pointer(0)?.offset());
    let mut store = |store: &dyn Fn(u64) -> Result<Option<Root>>| {
        store(end).inspect(|root| end = root.as_ref().map_or(end, |root| root.span.end))
    };
    let roots = Roots([
        store(&|at| manifest.items.store(&file.node, at))?,
        store(&|at| manifest.names.store(&file.node, at))?,
        store(&|at| manifest.identities.store(&file.node, at))?,
        store(&|at| manifest.bytes.store(&file.node, at))?,
        store(&|at| manifest.shelf.store(&file.node, at))?,
    ]);
    Writer::headless().value(&summary(end))?.value(&roots)?.write_at(&file, end)?;
    pointer(end)?.write_at(&file, 0)?;
    framing::name(syncer, papers, MANIFEST, &file, unsynced)
}

/// A manifest's file, whose summary has been read.
pub struct Opened {
    reader: Reader,
    /// What the entry says of itself.
    pub summary: Summary,
}

impl Opened {
    /// Opens the manifest in an entry's `papers`. `None` if it is missing, torn or damaged.
    pub fn in_papers(papers: &Obj) -> Result<Option<Opened>> {
        let Some(mut reader) = Reader::open(papers, MANIFEST)? else { return Ok(None) };
        let summary = if reader.version == format_2::VERSION {
            format_2::summary(&mut reader)?
        } else {
            let Some(head) = reader.value()?.map(u64::from_le_bytes) else { return Ok(None) };
            reader.seek(head);
            reader.value()?
        };
        Ok(summary.map(|summary| Opened { reader, summary }))
    }

    /// Opens the manifest of the entry that has `name` in `archive`. `None` if it is missing, torn or damaged.
    pub fn of_entry(archive: &Obj, name: &[u8]) -> Result<Option<Opened>> {
        papers_of(archive, name)?.map_or(Ok(None), |papers| Opened::in_papers(&papers))
    }

    /// The file itself.
    pub fn file(&self) -> &Obj {
        &self.reader.file
    }

    /// The tables, which read their blocks from `source`. `None` if the file is torn or damaged.
    pub fn manifest(mut self, scratch: &Scratch, source: Arc<dyn Source>) -> Result<Option<Manifest>> {
        let Summary { outcome, items: end, .. } = self.summary;
        if self.reader.version == format_2::VERSION {
            return format_2::manifest(&mut self.reader, scratch, outcome);
        }
        let Some(Roots(roots)) = self.reader.value()? else { return Ok(None) };
        let [items, names, identities, bytes, shelf] =
            roots.map(|root| root.map(|root| Run::new(scratch, source.clone(), root)));
        Ok(Some(Manifest {
            outcome,
            end,
            items: Table::stored(scratch, items),
            names: Table::stored(scratch, names),
            identities: Table::stored(scratch, identities),
            bytes: Table::stored(scratch, bytes),
            shelf: Table::stored(scratch, shelf),
        }))
    }
}

fn papers_of(archive: &Obj, name: &[u8]) -> Result<Option<Obj>> {
    let child = |dir: Option<Obj>, name| Ok(dir.map_or(Ok(None), |dir| dir.lookup(name))?.filter(Obj::is_dir));
    [name, PAPERS.as_bytes()].into_iter().try_fold(Some(archive.clone()), child)
}

/// An entry's file, opened anew for each block. One undo may have a thousand manifests at hand, and few descriptors.
#[derive(Debug)]
pub struct InEntry {
    /// The directory of all entries.
    pub archive: Obj,
    /// The entry's name in it.
    pub name: Vec<u8>,
}

impl Source for InEntry {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let file = papers_of(&self.archive, &self.name)?.map_or(Ok(None), |papers| papers.lookup(MANIFEST))?;
        let file = file.map_or(Ok(None), |file| unless(Errno::NOENT, file.node.open(false)))?;
        file.map_or_else(|| errno(Errno::STALE), |file| Source::read_at(&file, buffer, offset))
    }
}
