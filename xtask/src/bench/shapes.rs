//! Transactions that are harder to undo than a run of chmods: tangled, deep, or within one large file.

use std::fs;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use undo_rpc::{Client, Op, RenameFlag};

use super::workload::{Bench, Workload, path};

const BLOCK: usize = 4096;
const LARGE: &str = "large";
const BLOCKS_PER_WRITE: usize = 8;
const KNOTS: usize = 64;
const DEPTH: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    /// N chmods of N files.
    Chmods,
    /// N files move into 64 directories, which keep moving into each other.
    Tangled,
    /// N files move into a new tree, between 100 and 200 levels down.
    Deep,
    /// All N blocks of one file are overwritten.
    LargeFile,
}

/// The directories of [`Shape::Tangled`], each with the one that it lies in.
struct Tangle([Option<usize>; KNOTS]);

impl Tangle {
    fn ancestry(&self, knot: usize) -> Vec<usize> {
        std::iter::successors(Some(knot), |&knot| self.0[knot]).collect()
    }

    fn path(&self, knot: usize) -> PathBuf {
        self.ancestry(knot).iter().rev().map(|knot| format!("k{knot}")).collect()
    }

    /// Moves one directory into another, or to the top if that would make a ring.
    fn twist(&mut self, rng: &mut fastrand::Rng) -> Op {
        let (knot, into) = (rng.usize(..KNOTS), rng.usize(..KNOTS));
        let from = self.path(knot);
        self.0[knot] = (!self.ancestry(into).contains(&knot)).then_some(into);
        rename(from, self.path(knot))
    }
}

fn rename(from: PathBuf, to: PathBuf) -> Op {
    Op::Rename { from, to, flag: RenameFlag::Replace }
}

fn is_empty(dir: &Path) -> Result<bool> {
    Ok(fs::read_dir(dir)?.next().is_none())
}

impl Shape {
    pub(super) const HARD: [Shape; 3] = [Shape::Tangled, Shape::Deep, Shape::LargeFile];

    pub(super) fn name(self) -> &'static str {
        match self {
            Shape::Chmods => "chmods",
            Shape::Tangled => "tangled moves",
            Shape::Deep => "deep tree",
            Shape::LargeFile => "large file",
        }
    }

    /// Makes what a transaction of `n` operations works on.
    pub(super) fn prepare(self, bench: &Bench, n: usize) -> Result<()> {
        (0..KNOTS).try_for_each(|knot| fs::create_dir_all(bench.root.join(format!("k{knot}"))))?;
        if self == Shape::LargeFile {
            let mut file = BufWriter::new(fs::File::create(bench.root.join(LARGE))?);
            (0..n).try_for_each(|_| file.write_all(&[b'o'; BLOCK]))?;
            file.flush()?;
        }
        bench.grow(if self == Shape::LargeFile { 0 } else { n })
    }

    /// Leaves a transaction of `n` operations open.
    pub(super) fn fill(self, bench: &Bench, client: &mut Client, n: usize) -> Result<()> {
        if self == Shape::Chmods {
            return bench.fill(client, Workload::Distinct, n, None);
        }
        client.begin()?;
        let level = |depth: usize| PathBuf::from("n/".repeat(depth));
        if self == Shape::Deep {
            client.apply([Op::Mkdir { path: level(DEPTH), mode: None, parents: true }])?;
        }
        let (mut tangle, mut rng, mut batch) = (Tangle([None; KNOTS]), fastrand::Rng::with_seed(1), Vec::new());
        for i in 0..n {
            let name = format!("f{i}");
            match self {
                Shape::Tangled => {
                    batch.push(rename(path(i), tangle.path(rng.usize(..KNOTS)).join(name)));
                    batch.extend((i % KNOTS == 0).then(|| tangle.twist(&mut rng)));
                }
                Shape::Deep => batch.push(rename(path(i), level(DEPTH - i / 40 % 100).join(name))),
                _ if i % BLOCKS_PER_WRITE != 0 => {}
                _ => batch.push(Op::Write {
                    path: LARGE.into(),
                    data: vec![b'n'; BLOCK * BLOCKS_PER_WRITE.min(n - i)],
                    offset: Some((i * BLOCK) as u64),
                }),
            }
            if batch.len() >= 500 || i + 1 == n {
                client.apply(std::mem::take(&mut batch))?;
            }
        }
        Ok(())
    }

    /// Whether the store shows what the first and the last operation changed as committed.
    pub(super) fn reads_right(self, bench: &Bench, client: &mut Client, n: usize) -> Result<bool> {
        match self {
            Shape::LargeFile => Ok(client.read(LARGE, ((n - 1) * BLOCK) as u64, None)?.data.0 == [b'o'; BLOCK]),
            _ => bench.reads_right(client, Workload::Distinct, n),
        }
    }

    /// Whether a plain program sees everything as committed.
    pub(super) fn is_restored(self, bench: &Bench, n: usize) -> Result<bool> {
        if self == Shape::LargeFile {
            let (mut file, mut block) = (BufReader::new(fs::File::open(bench.root.join(LARGE))?), [0; BLOCK]);
            return (0..n)
                .try_fold(true, |all, _| Ok(file.read_exact(&mut block).map(|()| all && block == [b'o'; BLOCK])?));
        }
        let is_untangled = (0..KNOTS)
            .try_fold(true, |all, knot| is_empty(&bench.root.join(format!("k{knot}"))).map(|empty| all && empty))?;
        Ok(is_untangled && !bench.root.join("n").exists() && bench.is_restored(Workload::Distinct, n)?)
    }
}
