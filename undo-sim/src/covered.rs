//! A command's many small changes, under covers.
//!
//! The simulator plays the supervisor and the command, and another program that writes to excluded files meanwhile.
//! After any crash the store must give the old tree, with those files as they are.

use std::collections::BTreeSet;
use std::time::Duration;

use undo_disk::{Disk, Identity};
use undo_fs::archive::Keep;
use undo_fs::external::{Extent, External, Name, Request, Subject};
use undo_fs::{FileType, Op, RenameFlag, Store, Timestamp, Transaction};

use crate::check::{Excused, check_drained, check_reads};
use crate::life::drain_past_faults;
use crate::object::join;
use crate::seed::World;
use crate::workload::one_of;
use crate::{Failure, Machine, Snapshot};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const EXCLUDED: &str = ".log";
/// The chance of a crash before each call that writes or syncs.
const CRASH: f32 = 0.25;

pub(crate) fn run(world: &mut World, machine: Machine) -> Result<(), Failure> {
    world.log_ahead_after = world.log_ahead_after.or(Some(1));
    let mut scene = Scene { world, machine, made: BTreeSet::new() };
    let played = scene.play();
    played.map_err(|cause| scene.world.failure(&scene.machine, cause.to_string()))
}

struct Scene<'a> {
    world: &'a mut World,
    machine: Machine,
    /// The birth times of what the command has made in the present transaction.
    made: BTreeSet<Timestamp>,
}

impl Scene<'_> {
    fn play(&mut self) -> Outcome {
        let store = self.machine.open(&self.world.options())?;
        let mut txn = store.begin();
        for dir in ["d", "d/d", "e"] {
            txn.mkdir(dir)?;
            ["a", "b"].iter().try_for_each(|name| txn.create(join(dir, name), self.bytes()))?;
        }
        txn.commit().and_then(|()| store.drain())?;
        (0..3).try_for_each(|_| self.transact(&store))?;
        self.world.report.calls += self.machine.counts().calls;
        Ok(())
    }

    fn transact(&mut self, store: &Store) -> Outcome {
        let (mut txn, mut old) = (store.begin(), self.machine.snapshot());
        if self.world.rng.bool() {
            txn.keep(Keep::Always, Vec::new());
        }
        txn.request(&Request::LogAhead { excluded: vec![format!("*{EXCLUDED}").into()] })?;
        self.made.clear();
        self.machine.capture(self.world.crash_chance(CRASH));
        for _ in 0..self.world.rng.u8(5..25) {
            self.machine.wait(Duration::from_millis(one_of(&mut self.world.rng, &[1, 1, 1, 1, 1, 1, 30, 240])));
            txn.heartbeat()?;
            self.change(&mut txn)?;
            self.crashes_give(&[&old])?;
            if self.world.chance(0.1) {
                self.machine.clone().uncaptured(|| self.write_excluded(&mut old))?;
            }
        }
        let new = self.machine.snapshot();
        let commits = self.world.rng.bool();
        if commits { txn.commit() } else { txn.rollback().map(drop) }?;
        drain_past_faults(&self.machine, store)?;
        self.machine.capture(0.0);
        self.crashes_give(&[if commits { &new } else { &old }, &old])?;
        Ok(check_reads(store.reader(), if commits { &new } else { &old })?)
    }

    fn bytes(&mut self) -> Vec<u8> {
        let most = one_of(&mut self.world.rng, &[9, 700, 9000]);
        vec![self.world.rng.u8(1..); self.world.rng.usize(1..most)]
    }

    /// Another program durably makes or writes an excluded file, and `tree` takes that in.
    fn write_excluded(&mut self, tree: &mut Snapshot) -> Outcome {
        let (root, name) = (self.machine.root(), format!("{}{EXCLUDED}", self.world.rng.u8(..3)));
        self.machine.note(|| format!("another program writes {name}"));
        if self.machine.node(&name).is_err() {
            root.link(name.as_bytes(), &*root.make_file(0o644)?)?;
        }
        let file = self.machine.node(&name)?;
        file.write_at(&self.bytes(), 0)?;
        self.machine.sync(&[file, root])?;
        tree.0.extend(self.machine.snapshot().0.remove_entry(&name));
        Ok(())
    }

    fn pick(&mut self, kind: FileType) -> Option<String> {
        let paths =
            self.machine.snapshot().0.into_iter().filter(|(path, it)| it.kind == kind && !path.ends_with(EXCLUDED));
        self.world.rng.choice(paths.map(|(path, _)| path).collect::<Vec<_>>())
    }

    fn change(&mut self, txn: &mut Transaction) -> Outcome {
        let (dir, name) =
            (self.pick(FileType::Dir).unwrap_or_default(), one_of(&mut self.world.rng, &["a", "b", "c", "t"]));
        let (place, file, kind) = (join(&dir, name), self.pick(FileType::File), self.world.rng.u8(..17));
        self.machine.note(|| format!("the command does {kind} with {file:?} and {place}"));
        self.world.report.operations += 1;
        let (Some(file), 4..) = (file, kind) else { return self.make(txn, &dir, name, kind == 0).map(drop) };
        let (node, bytes) = (self.machine.node(&file)?, self.bytes());
        let mut expose = |extent| txn.request(&Request::Expose(Subject::Path(file.clone().into()), extent));
        match kind {
            4 => expose(Extent::Content).map(|()| node.write_at(&bytes, self.world.rng.u64(..5000)))??,
            5 => expose(Extent::Content).map(|()| node.set_len(0).and_then(|()| node.write_at(&bytes, 0)))??,
            6 => expose(Extent::Mode).map(|()| node.chmod(one_of(&mut self.world.rng, &[0o600, 0o640, 0o755])))??,
            7 => expose(Extent::Time)
                .map(|()| node.set_mtime(Timestamp { sec: self.world.rng.i64(0..99), nsec: 0 }))??,
            8 => self.apply(txn, Op::Unlink { path: file.clone().into() }, &file),
            9 => self.apply(txn, Op::Rmdir { path: dir.clone().into() }, &dir),
            10 => self.apply(txn, Op::Link { from: file.into(), to: place.clone().into() }, &place),
            11 => self.apply(
                txn,
                Op::Rename { from: file.into(), to: place.clone().into(), flag: RenameFlag::Replace },
                &place,
            ),
            // As git does. The command may also leave the name free.
            14.. if !self.made.contains(&node.stat()?.born) => {
                let (dir, name) = file.rsplit_once('/').unwrap_or((".", &file));
                txn.request(&Request::Vacate(file.clone().into()))?;
                match kind {
                    14 => txn.request(&Request::Retract(self.name(dir, name)?))?,
                    _ => self.fill(txn, dir, name, false)?,
                }
            }
            // As an editor saves a file.
            _ if self.make(txn, &dir, "t", false)? => {
                let op =
                    Op::Rename { from: join(&dir, "t").into(), to: file.clone().into(), flag: RenameFlag::Replace };
                self.apply(txn, op, &file);
            }
            _ => {}
        }
        Ok(())
    }

    /// Has the store apply `op`, which may take the name `victim` from a file. What is refused changes nothing.
    fn apply(&mut self, txn: &mut Transaction, op: Op, victim: &str) {
        let victim = self.machine.node(victim).and_then(|node| node.stat()).ok();
        let own = victim.filter(|stat| self.made.contains(&stat.born) && stat.kind == FileType::File);
        let request = match own {
            Some(stat) if !matches!(op, Op::Link { .. }) => Request::Discard(op, Identity::of(&stat)),
            _ => Request::Apply(op),
        };
        let outcome = txn.request(&request);
        self.machine.note(|| format!("  {outcome:?}"));
    }

    fn name(&self, dir: &str, name: &str) -> Outcome<Name> {
        Ok(Name { path: join(dir, name).into(), parent: self.machine.node(dir)?.stat()?.ino })
    }

    /// Returns whether the name was free.
    fn make(&mut self, txn: &mut Transaction, dir: &str, name: &str, is_dir: bool) -> Outcome<bool> {
        if self.machine.node(&join(dir, name)).is_ok() {
            return Ok(false);
        }
        txn.request(&Request::Announce { name: self.name(dir, name)?, target: None })?;
        self.fill(txn, dir, name, is_dir).map(|()| true)
    }

    /// Makes something at a name that is announced.
    fn fill(&mut self, txn: &mut Transaction, dir: &str, name: &str, is_dir: bool) -> Outcome {
        let (path, parent) = (join(dir, name), self.machine.node(dir)?);
        match is_dir {
            true => parent.make_dir(name.as_bytes(), 0o755),
            false => parent.link(name.as_bytes(), &*parent.make_file(0o644)?),
        }?;
        let node = self.machine.node(&path)?;
        let made = node.stat().map(|stat| Identity::of(&stat))?;
        txn.request(&Request::Adopt { name: self.name(dir, name)?, made, is_dir })?;
        self.made.insert(made.born);
        if !is_dir {
            node.write_at(&self.bytes(), 0)?;
        }
        Ok(())
    }

    /// Each crash since the last call must give one of `wanted`, and one now the first.
    fn crashes_give(&mut self, wanted: &[&Snapshot]) -> Outcome {
        let earlier = self.machine.captured().into_iter().map(|image| (image, wanted));
        let now = self.world.chance(self.world.crash_chance(1.0)).then(|| (self.machine.image(), &wanted[..1]));
        for (image, wanted) in earlier.chain(now) {
            let machine = self.world.restart(&image);
            self.recover(&machine, wanted, 1).inspect_err(|_| self.machine = machine)?;
        }
        Ok(())
    }

    fn recover(&mut self, machine: &Machine, wanted: &[&Snapshot], depth: usize) -> Outcome {
        machine.capture(if depth == 1 { 0.01 } else { 0.0 });
        let store = machine.open(&self.world.options())?;
        // Until the store is open it has promised nothing, and a power cut may lose a commit that a kill left unflushed.
        let while_opening = machine.captured();
        self.world.report.recoveries += 1;
        self.world.report.nested += u64::from(depth > 1);
        let found = wanted.iter().find(|tree| check_reads(store.reader(), tree).is_ok()).unwrap_or(&wanted[0]);
        check_reads(store.reader(), found)?;
        drain_past_faults(machine, &store)?;
        let excused = if machine.has_lost_power() { Excused::Suspects } else { Excused::Copies };
        check_drained(machine, found, excused)?;
        let later = machine.captured().into_iter().map(|image| (image, std::slice::from_ref(found)));
        for (image, wanted) in while_opening.into_iter().map(|image| (image, wanted)).chain(later) {
            let again = self.world.restart(&image);
            self.recover(&again, wanted, depth + 1).inspect_err(|_| machine.adopt_history(&again))?;
        }
        machine.switch_off();
        Ok(())
    }
}
