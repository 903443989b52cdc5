//! One seed: its settings, and what came of it.

use std::panic::catch_unwind;
use std::time::Duration;

use fastrand::Rng;
use undo_fs::archive::Keep;
use undo_fs::{Options, Store, Transaction};
use undo_txn::Config;

use crate::Machine;
use crate::model::{Layer, Promised};
use crate::workload::{Mix, one_of};
use crate::{covered, kept, life, meddled, shapes, watched};

/// Seeds from this one on are brief: they crash a twentieth as often, and so try many more workloads in the same time.
pub const FIRST_BRIEF_SEED: u64 = 1 << 32;

/// What a seed has exercised. The same seed always gives the same report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Crashes after which the store was opened and checked.
    pub recoveries: u64,
    /// Those of them that interrupted a recovery, or the work after one.
    pub nested: u64,
    /// Acknowledged commits.
    pub commits: u64,
    /// Operations applied.
    pub operations: u64,
    /// Calls that were made to fail.
    pub faults: u64,
    /// Recoveries among which another program was at work in the tree.
    pub beside_an_outsider: u64,
    /// Recoveries after which the entries of history were checked.
    pub with_history: u64,
    /// Calls to the disk.
    pub calls: u64,
}

/// A broken promise. [`run_seed`] with the same seed breaks it again.
#[derive(Debug, thiserror::Error)]
#[error("seed {seed}: {cause}")]
#[non_exhaustive]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// What was wrong.
    pub cause: String,
    /// The actions, changes to the disk and crashes that led there, one a line.
    pub history: String,
}

/// What every life of a seed shares.
pub(crate) struct World {
    pub(crate) seed: u64,
    pub(crate) rng: Rng,
    pub(crate) report: Report,
    pub(crate) config: Config,
    pub(crate) log_ahead_after: Option<usize>,
    /// Whether small batches commit with one flush.
    pub(crate) promises: bool,
    pub(crate) mix: Mix,
    pub(crate) uid: u32,
    /// The most transactions that are open at once.
    pub(crate) crowd: usize,
    pub(crate) fault_chance: f32,
    /// How often the workers get a turn. When it is seldom, aborted transactions pile up.
    pub(crate) work_chance: f32,
    /// Whether a power cut can leave a file under two names.
    pub(crate) doubles: bool,
    /// Whether minutes can pass, so that undo looks out for other programs' edits.
    pub(crate) dawdles: bool,
    /// A short workload crashes at every step, and a long one at random.
    pub(crate) is_long: bool,
    /// Whether history keeps the transactions of ordinary lives. That must change nothing else about them.
    pub(crate) labels: bool,
    /// Whether any life so far has prepared a transaction.
    pub(crate) has_prepared: bool,
    pub(crate) next_id: u64,
}

impl World {
    fn new(seed: u64) -> World {
        let (mut rng, mut config) = (Rng::with_seed(seed), Config::default());
        config.lock_timeout = Duration::ZERO;
        config.instant_abort_threshold = one_of(&mut rng, &[0, 0, 600]);
        config.checkpoint_bytes = one_of(&mut rng, &[400, 3000, 20_000, 1 << 20]);
        config.segment_size = one_of(&mut rng, &[512, 2048, 8192, 8192]);
        config.least_segment_size = seed.is_multiple_of(3).then_some(512);
        config.revert_slice = one_of(&mut rng, &[1, 3, 8, 8192]);
        World {
            seed,
            config,
            log_ahead_after: [None, Some(0), Some(2)][(seed / 48 % 3) as usize],
            promises: seed / 144 % 2 == 1,
            report: Report::default(),
            mix: Mix::new(&mut rng),
            uid: one_of(&mut rng, &[0, 0, 1000]),
            crowd: rng.usize(1..=3),
            fault_chance: one_of(&mut rng, &[0.0, 0.05, 0.2, 0.3]),
            work_chance: one_of(&mut rng, &[0.03, 0.1, 0.2]),
            doubles: rng.u8(..3) == 0,
            dawdles: rng.u8(..3) == 0,
            is_long: rng.bool(),
            labels: matches!(seed % 16, 5 | 6),
            has_prepared: false,
            next_id: 0,
            rng,
        }
    }

    pub(crate) fn options(&self) -> Options {
        Options::default().config(self.config.clone()).log_ahead_after(self.log_ahead_after).log_contents_ahead(true)
    }

    pub(crate) fn begin(&self, store: &Store) -> Transaction {
        let mut txn = store.begin();
        if self.labels {
            txn.keep(Keep::Always, Vec::new());
        }
        txn
    }

    pub(crate) fn is_brief(&self) -> bool {
        self.seed >= FIRST_BRIEF_SEED
    }

    /// The chance of a crash at some point of a first life, from that for a seed which is not brief.
    pub(crate) fn crash_chance(&self, chance: f32) -> f32 {
        if self.is_brief() { chance / 20.0 } else { chance }
    }

    pub(crate) fn chance(&mut self, chance: f32) -> bool {
        self.rng.f32() < chance
    }
}

/// Runs the workload of `seed`, with a few hundred crashes unless it is [brief](FIRST_BRIEF_SEED).
///
/// An even seed is checked against an exact model; one in eight of them walks through history. An odd one has another
/// program at work in the tree, but for one in eight of them, which has a large, awkward shape and a bound on its
/// calls, and another, in which a command writes parts of a large file, or makes many small changes.
pub fn run_seed(seed: u64) -> Result<Report, Failure> {
    // Keeping a history is slow, so only a seed that has failed gets one.
    attempt(seed, false).map_err(|failure| attempt(seed, true).err().unwrap_or(failure))
}

/// Whether another program is at work in the tree throughout the workload of `seed`.
pub fn has_outsider(seed: u64) -> bool {
    seed % 2 == 1 && seed % 8 != 7
}

/// Whether the workload of `seed` has a large file or a large shape. Its size then decides how long it takes.
pub fn is_large(seed: u64) -> bool {
    seed % 32 == 7 || seed % 16 == 15
}

fn attempt(seed: u64, keeps_history: bool) -> Result<Report, Failure> {
    let run = || {
        let mut world = World::new(seed);
        let machine = Machine::new(world.uid);
        if keeps_history {
            machine.keep_history();
        }
        machine.note(|| format!("uid {}, {:?}", world.uid, world.config));
        if world.chance(0.2) {
            machine.hide_sync_errors();
        }
        if seed.is_multiple_of(7) {
            machine.hide_boot();
        }
        if seed.is_multiple_of(5) {
            // A quiet disk is synced whole. A busy one is synced in batches, for a while or for good.
            machine.set_foreign_bytes([0, 17 << 20, 1 << 30][seed as usize / 5 % 3]);
            (!seed.is_multiple_of(25)).then(|| machine.ration_handles());
        }
        let promised = Promised { tree: Layer::root(&machine.snapshot()), prepared: Default::default() };
        match seed % 16 {
            7 if is_large(seed) => watched::run(&mut world, machine),
            7 => covered::run(&mut world, machine),
            14 => kept::run(&mut world, machine),
            15 => shapes::run(&mut world, machine),
            _ if has_outsider(seed) => meddled::run(&mut world, machine),
            _ => life::live(&mut world, machine, &[promised], 0),
        }?;
        Ok(world.report)
    };
    catch_unwind(run).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure { seed, cause: format!("panic: {}", text.unwrap_or_default()), history: String::new() })
    })
}
