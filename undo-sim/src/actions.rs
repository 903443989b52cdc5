//! What the users of a store do, one action at a time, to the store and to the model alike.

use std::io::{self, Read};

use undo_disk::Disk;
use undo_fs::{ErrorKind, FileType, Op, Store, Transaction};

use crate::check::{check_reads_as, check_tree, is_due_denial};
use crate::life::Life;
use crate::model::{Editor, Layer, Promised};
use crate::object::ANY_INO;
use crate::workload::{Mix, one_of};

type Outcome = Result<(), String>;

/// A transaction, and what the model says it has done.
pub(crate) struct Open {
    txn: Transaction,
    changes: Layer,
    savepoints: Vec<Layer>,
    has_failed: bool,
    /// It still holds what a rollback to a savepoint has restored.
    has_rewound: bool,
}

/// Takes a checkpoint or drains, between the logging of a `put` and its change.
struct Interrupting<'a> {
    store: &'a Store,
    drains: bool,
    data: &'a [u8],
}

impl Read for Interrupting<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.drains { self.store.drain() } else { self.store.checkpoint() }.map_err(io::Error::other)?;
        self.data.read(buffer)
    }
}

impl Life<'_> {
    pub(crate) fn populate(&mut self) -> Outcome {
        self.begin();
        self.apply(0, Some(Mix::building()))?;
        self.commit(0)
    }

    pub(crate) fn act(&mut self) -> Outcome {
        self.machine.wait(self.world.pause());
        let (fault, faults) = (self.world.fault(), self.machine.counts().faults);
        self.machine.fail(fault);
        if self.open.is_empty() || self.open.len() < self.world.crowd && self.world.chance(0.3) {
            self.begin();
        }
        let index = self.world.rng.usize(..self.open.len());
        let Open { has_failed, ref savepoints, .. } = self.open[index];
        let has_savepoint = !savepoints.is_empty();
        match self.world.rng.u8(..100) {
            0..8 | 85.. if self.world.promises => self.commit_at_once(),
            8..11 => self.tolerate("checkpoint", self.store.checkpoint()).map(drop),
            11..13 if !self.is_beside_a_worker => self.drain(),
            13..18 if !self.promised.prepared.is_empty() => self.decide(),
            18..28 | 50.. if has_savepoint && (has_failed || self.world.chance(0.2)) => self.roll_back_to(index),
            _ if has_failed => self.roll_back(index),
            18..26 => self.savepoint(index),
            26..38 => self.roll_back(index),
            38..47 => self.commit(index),
            47..50 => self.prepare(index),
            _ => self.apply(index, None),
        }?;
        self.machine.fail(None);
        if self.machine.counts().faults != faults || self.world.chance(0.3) { self.look() } else { Ok(()) }
    }

    /// Checks what each kind of reader sees.
    fn look(&mut self) -> Outcome {
        let (uid, tree) = (self.world.uid, &self.promised.tree);
        let read = |reader, changes| {
            let (wanted, faults) = (tree.with(changes).snapshot(), self.machine.counts().faults);
            // The sync of a lifted mode may be the first to hear of an earlier lost write. The next read must be right.
            check_reads_as(uid, reader, &wanted).or_else(|cause| {
                if self.machine.counts().faults > faults && cause.contains("a read failed") {
                    check_reads_as(uid, reader, &wanted)
                } else {
                    Err(cause)
                }
            })
        };
        let check = |who: &str, reader, changes| match read(reader, changes) {
            // An ordinary user's read may have to lift a mode, which must be logged.
            Err(cause) if self.machine.counts().log_faults > 0 && cause.contains("log") => Ok(()),
            Err(cause) if self.machine.counts().faults > 0 && cause.contains("a failed sync") => Ok(()),
            checked => checked.map_err(|cause| format!("for {who}, {cause}")),
        };
        let none = Layer::default();
        check("a reader", self.store.reader(), &none)?;
        for Open { txn, changes, .. } in self.open.iter().filter(|open| !open.has_failed) {
            check("a transaction", txn.reader(), changes)?;
        }
        let mut prepared = self.promised.prepared.iter();
        prepared
            .try_for_each(|(gid, changes)| check("a prepared transaction", self.store.prepared_reader(gid), changes))
    }

    /// An error is fine only once a call has been made to fail.
    fn tolerate<T>(&self, what: &str, result: undo_fs::Result<T>) -> Result<Option<T>, String> {
        self.machine.note(|| format!("  {what}: {:?}", result.as_ref().map(drop).map_err(ToString::to_string)));
        match result {
            Err(error) if self.machine.counts().faults == 0 => Err(format!("{what} failed: {error}")),
            result => Ok(result.ok()),
        }
    }

    fn begin(&mut self) {
        let mut txn = self.world.begin(&self.store);
        txn.set_instant_abort_threshold(one_of(&mut self.world.rng, &[0, 0, 0, u64::MAX]));
        self.open.push(Open {
            txn,
            changes: Layer::default(),
            savepoints: Vec::new(),
            has_failed: false,
            has_rewound: false,
        });
    }

    fn apply(&mut self, index: usize, mix: Option<Mix>) -> Outcome {
        let (world, open) = (&mut *self.world, &mut self.open[index]);
        let len = if mix.is_some() { world.rng.usize(4..14) } else { one_of(&mut world.rng, &[1, 1, 2, 3, 6]) };
        let may_fail = mix.is_none() && world.chance(0.05);
        let (view, changes) = (self.promised.tree.with(&open.changes), open.changes.clone());
        let mut editor =
            Editor { view, changes, now: self.machine.now().into(), uid: world.uid, next_id: &mut world.next_id };
        let (ops, is_valid) = mix.as_ref().unwrap_or(&world.mix).batch(&mut world.rng, &mut editor, len, may_fail);
        self.machine.note(|| format!("{} applies {}", open.txn.xid(), describe(&ops)));
        let result = match &ops[..] {
            [op @ (Op::Put { data, .. } | Op::Create { data, .. })] if world.rng.bool() => {
                let drains = !self.is_beside_a_worker && world.rng.bool();
                open.txn.apply_from(op.clone(), Interrupting { store: &self.store, drains, data })
            }
            ops => open.txn.apply(ops),
        };
        match result {
            Ok(()) if !is_valid => return Err(format!("the last of {} should have failed", describe(&ops))),
            Ok(()) => {
                editor.learn_inos(|path| self.machine.ino(path));
                open.changes = editor.changes;
                world.report.operations += ops.len() as u64;
            }
            Err(error) => {
                open.has_failed = open.txn.check().is_err();
                editor.view = self.promised.tree.with(&open.changes);
                ops[..error.index().unwrap_or(0)].iter().for_each(|op| _ = editor.apply(op));
                let is_crowded = self.open.len() + self.promised.prepared.len() > 1;
                let is_due = !is_valid && error.index() == Some(ops.len() - 1)
                    || error.kind() == ErrorKind::LockTimeout && is_crowded
                    || world.uid != 0 && is_due_denial(&error, &editor.view.snapshot());
                self.machine.note(|| format!("  refused: {error}"));
                if !is_due {
                    self.tolerate::<()>("an operation", Err(error))?;
                }
            }
        }
        Ok(())
    }

    /// A batch that is a transaction by itself.
    fn commit_at_once(&mut self) -> Outcome {
        let (world, view, changes) = (&mut *self.world, self.promised.tree.clone(), Layer::default());
        let mut editor =
            Editor { view, changes, now: self.machine.now().into(), uid: world.uid, next_id: &mut world.next_id };
        let len = one_of(&mut world.rng, &[1, 1, 2, 3]);
        let (ops, _) = Mix::redoable().batch(&mut world.rng, &mut editor, len, false);
        editor.learn_inos(|_| Some(ANY_INO));
        let next = Promised { tree: editor.view.clone(), ..self.promised.clone() };
        self.machine.note(|| format!("one batch commits {}", describe(&ops)));
        self.is_reverted = false;
        match self.store.apply(&ops) {
            Ok(()) => {
                self.world.report.commits += 1;
                self.promise(next);
            }
            Err(error) => {
                let (is_crowded, uid) = (self.open.len() + self.promised.prepared.len() > 0, editor.uid);
                editor.view = self.promised.tree.clone();
                ops[..error.index().unwrap_or(0)].iter().for_each(|op| _ = editor.apply(op));
                let is_due = error.kind() == ErrorKind::LockTimeout && is_crowded
                    || uid != 0 && is_due_denial(&error, &editor.view.snapshot());
                // A crash before the batch was taken back may keep it.
                *if error.kind() == ErrorKind::OutcomeUnknown { &mut self.in_doubt } else { &mut self.earlier } =
                    Some(next);
                if !is_due {
                    self.tolerate::<()>("a batch", Err(error))?;
                }
            }
        }
        Ok(())
    }

    fn savepoint(&mut self, index: usize) -> Outcome {
        let Open { txn, changes, savepoints, .. } = &mut self.open[index];
        self.machine.note(|| format!("{} sets or releases a savepoint after {}", txn.xid(), savepoints.len()));
        let result = if !savepoints.is_empty() && self.world.chance(0.3) {
            savepoints.truncate(self.world.rng.usize(..savepoints.len()));
            txn.release(&savepoints.len().to_string())
        } else {
            savepoints.push(changes.clone());
            txn.savepoint(&(savepoints.len() - 1).to_string())
        };
        result.map_err(|error| format!("a savepoint failed: {error}"))
    }

    fn roll_back_to(&mut self, index: usize) -> Outcome {
        let Open { txn, changes, savepoints, has_failed, has_rewound } = &mut self.open[index];
        let depth = self.world.rng.usize(..savepoints.len());
        self.machine.note(|| format!("{} rolls back to savepoint {depth}", txn.xid()));
        let result = txn.rollback_to(&depth.to_string());
        (*changes, *has_failed, *has_rewound) = (savepoints[depth].clone(), result.is_err(), true);
        savepoints.truncate(depth + 1);
        self.tolerate("rollback_to", result).map(drop)
    }

    pub(crate) fn roll_back(&mut self, index: usize) -> Outcome {
        let (txn, waits) = (self.open.remove(index).txn, self.world.chance(0.1));
        self.machine.note(|| format!("{} rolls back; waits: {waits}", txn.xid()));
        let result = if waits { txn.rollback_and_wait() } else { txn.rollback() };
        self.is_reverted &= self.tolerate("rollback", result)?.is_some_and(|rollback| waits || !rollback.deferred);
        self.edit_directly()
    }

    /// Takes in the result of a call that, if it succeeds, makes `change` to what is promised.
    fn settle(&mut self, result: undo_fs::Result<()>, change: impl FnOnce(&mut Promised)) -> Result<bool, String> {
        let mut next = self.promised.clone();
        change(&mut next);
        match &result {
            Ok(()) => self.promise(next),
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => self.in_doubt = Some(next),
            Err(_) => self.is_reverted = false,
        }
        Ok(self.tolerate("the decision", result)?.is_some())
    }

    fn commit(&mut self, index: usize) -> Outcome {
        if self.open[index].has_failed {
            return self.roll_back(index);
        }
        let Open { txn, changes, .. } = self.open.remove(index);
        self.machine.note(|| format!("{} commits", txn.xid()));
        let is_committed = self.settle(txn.commit(), |next| next.tree = next.tree.with(&changes))?;
        self.world.report.commits += u64::from(is_committed);
        Ok(())
    }

    fn prepare(&mut self, index: usize) -> Outcome {
        let Open { mut txn, changes, .. } = self.open.remove(index);
        (self.world.next_id, self.world.has_prepared) = (self.world.next_id + 1, true);
        let gid = format!("g{}", self.world.next_id);
        self.machine.note(|| format!("{} prepares as {gid}", txn.xid()));
        self.settle(txn.prepare(&gid), |next| drop(next.prepared.insert(gid, changes))).map(drop)
    }

    /// Commits a prepared transaction, or rolls it back.
    pub(crate) fn decide(&mut self) -> Outcome {
        let Some(gid) = self.world.rng.choice(self.promised.prepared.keys()).cloned() else { return Ok(()) };
        let commits = self.world.rng.bool();
        self.machine.note(|| format!("{gid} is decided; commits: {commits}"));
        self.is_reverted &= commits;
        let result = match commits {
            true => self.store.commit_prepared(&gid),
            false => match self.store.rollback_prepared(&gid, self.world.rng.bool()) {
                // The decision stands, and only its revert is pending.
                Err(error) if error.kind() == ErrorKind::RevertFailed && self.machine.counts().faults > 0 => Ok(()),
                result => result.map(drop),
            },
        };
        let change = |next: &mut Promised| {
            if let Some(changes) = next.prepared.remove(&gid).filter(|_| commits) {
                next.tree = next.tree.with(&changes);
            }
        };
        self.settle(result, change).map(drop)
    }

    pub(crate) fn drain(&mut self) -> Outcome {
        // A clone's closing leaves the log as the last one's would, so a kill after it stands for the next command.
        let closes = self.world.chance(0.5);
        self.machine.note(|| format!("drain; closes: {closes}"));
        let drained = self.store.drain().and_then(|()| if closes { self.store.clone().close() } else { Ok(()) });
        self.is_reverted = self.tolerate("drain", drained)?.is_some();
        self.edit_directly()
    }

    /// When nothing is pending the directory is right, and the user's to edit. No later undo may disturb that.
    fn edit_directly(&mut self) -> Outcome {
        self.machine.fail(None);
        let is_idle = self
            .open
            .iter()
            .all(|open| open.changes.is_empty() && open.savepoints.is_empty() && !open.has_failed && !open.has_rewound);
        if !(self.is_reverted && is_idle && self.promised.prepared.is_empty()) {
            return Ok(());
        }
        let tree = self.promised.tree.snapshot();
        check_tree(&self.machine, &tree).map_err(|cause| format!("with all reverted, {cause}"))?;
        if self.world.chance(0.6) {
            return Ok(());
        }
        self.machine.note(|| "another program edits every file".into());
        let (view, changes) = (self.promised.tree.clone(), Layer::default());
        let now = self.machine.wait(self.world.pause());
        let mut editor = Editor { view, changes, now, uid: self.world.uid, next_id: &mut self.world.next_id };
        // The model has no state for half an edit.
        self.machine
            .uncaptured(|| {
                for (path, _) in tree.0.iter().filter(|(_, object)| object.kind == FileType::File) {
                    let (data, mode) = (vec![self.world.rng.u8(1..); 2], one_of(&mut self.world.rng, &[0o640, 0o604]));
                    let file = self.machine.node(path)?;
                    file.write_at(&data, 0)
                        .and_then(|()| file.chmod(mode))
                        .and_then(|()| self.machine.sync(&[file]))?;
                    editor.apply(&Op::Write { path: path.into(), data, offset: Some(0) });
                    editor.apply(&Op::Chmod { path: path.into(), mode });
                }
                io::Result::Ok(())
            })
            .map_err(|error| format!("a direct edit failed: {error}"))?;
        let next = Promised { tree: editor.view, ..self.promised.clone() };
        self.promise(next);
        Ok(())
    }
}

/// Shows each run of data as its length.
pub(crate) fn describe(ops: &[Op]) -> String {
    let short = |op: &Op| match op {
        Op::Create { path, data, mode } => format!("Create {path:?} {} bytes, mode {mode:?}", data.len()),
        Op::Put { path, data, .. } => format!("Put {path:?} {} bytes", data.len()),
        Op::Write { path, data, offset } => format!("Write {path:?} {} bytes at {offset:?}", data.len()),
        Op::Expect { path, .. } => format!("Expect {path:?}"),
        op => format!("{op:?}"),
    };
    ops.iter().map(short).collect::<Vec<_>>().join("; ")
}
