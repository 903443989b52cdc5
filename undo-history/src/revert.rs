//! Undo and redo: choosing the entries, checking them all, and then changing the tree in one transaction.

use std::path::PathBuf;

use undo_fs::archive::{Inspector, Keep};
use undo_fs::{Change, Transaction};

use crate::apply;
use crate::ledger::{self, Effect, Ledger, Role, Row, Tag};
use crate::links::load_other_links;
use crate::pool::Pool;
use crate::take_back::Workbench;
use crate::{Conflict, Error, History, Kind, Problem, Result};

/// Which entries an undo or a redo is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// For an undo, the newest commit or redone rollback that is in effect. For a redo, the newest undo or rollback
    /// that is. So repeating either goes further.
    #[default]
    Newest,
    /// The entry of this number. A redo of a commit takes back the undo of it, and an undo of a rollback its redo.
    Entry(u64),
    /// For an undo: this entry and all later ones.
    Since(u64),
}

/// What to undo or redo, and how. Start from [`Request::default`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// Which entries.
    pub target: Target,
    /// Only what lies at or beneath these paths from the root. None means all.
    pub paths: Vec<PathBuf>,
    /// Go on past conflicts. What is displaced is kept in the new entry.
    pub force: bool,
    /// Check and report, and change nothing.
    pub dry_run: bool,
}

/// What an undo or a redo did, or in a dry run would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The entries that it took back, newest first.
    pub entries: Vec<u64>,
    /// The kind of its own entry. To undo an undo is a redo.
    pub kind: Kind,
    /// The label of its own entry.
    pub label: String,
    /// The changes to the tree, by path.
    pub changes: Vec<Change>,
    /// The conflicts that it was forced past.
    pub conflicts: Vec<Conflict>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Undo,
    Redo,
}

impl Direction {
    /// Whether taking back this entry goes in this direction, for a request that names none.
    fn fits(self, row: &Row) -> bool {
        match self {
            Direction::Undo => row.kind() == Kind::Committed || row.tag.role == Role::RedoAsWork,
            Direction::Redo => matches!(row.kind(), Kind::Undo | Kind::RolledBack),
        }
    }
}

fn nothing<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::NothingToDo(reason.into()))
}

/// The entries from `id` on that have changed the tree, newest first. A rollback has left it as it found it.
pub(crate) fn since(ledger: &Ledger, id: u64) -> Result<Vec<u64>> {
    let later = ledger.entries.range(id..).rev().map(|(&id, _)| Ok((id, ledger.row(id)?.kind())));
    later.filter(|row| !matches!(row, Ok((_, Kind::RolledBack)))).map(|row| row.map(|(id, _)| id)).collect()
}

/// The entry to take back, for a request that names entry `id`.
fn named(ledger: &Ledger, id: u64, direction: Direction) -> Result<u64> {
    let row = ledger.row(id)?;
    let is_forward = matches!(row.kind(), Kind::Committed | Kind::Redo);
    if is_forward == (direction == Direction::Undo) || row.kind() == Kind::Undo && !row.is_undone() {
        let verb = if direction == Direction::Undo { "undone" } else { "redone" };
        return if row.is_undone() { nothing(format!("entry @{id} is already {verb}")) } else { Ok(id) };
    }
    let took_it_back = |later: &Row| later.tag.effects.iter().any(|effect| effect.entry == id && effect.is_undone);
    match ledger.rows().find(|(_, later)| !later.is_undone() && took_it_back(later)) {
        Some((later, _)) if !row.undone.is_empty() => Ok(later),
        _ if is_forward && !row.undone.is_empty() => {
            nothing(format!("the undo of entry @{id} is no longer in history"))
        }
        _ if is_forward => nothing(format!("entry @{id} is in effect, so there is nothing to redo")),
        _ => nothing(format!("the changes of entry @{id} are not in effect; `redo` brings them back")),
    }
}

impl History {
    /// Takes back committed work. See [`Request`].
    ///
    /// It checks everything first. On a conflict it changes nothing, unless it is forced.
    pub fn undo(&self, request: &Request) -> Result<Report> {
        self.revert(self.store.begin(), Direction::Undo, request)
    }

    /// Brings back what an undo or a rollback took away. It checks as [`History::undo`] does.
    pub fn redo(&self, request: &Request) -> Result<Report> {
        self.revert(self.store.begin(), Direction::Redo, request)
    }

    /// [`History::undo`], in a new transaction that has settings of its own.
    pub fn undo_in(&self, txn: Transaction, request: &Request) -> Result<Report> {
        self.revert(txn, Direction::Undo, request)
    }

    /// [`History::redo`], in a new transaction that has settings of its own.
    pub fn redo_in(&self, txn: Transaction, request: &Request) -> Result<Report> {
        self.revert(txn, Direction::Redo, request)
    }

    /// The entries to take back, newest first.
    fn choose(&self, ledger: &Ledger, direction: Direction, request: &Request) -> Result<Vec<u64>> {
        match request.target {
            Target::Entry(id) => Ok(vec![named(ledger, id, direction)?]),
            Target::Since(id) if direction == Direction::Undo => {
                match ledger.row(id).map(|_| ledger.forgotten.range(id..).next())? {
                    Some((&gap, _)) if !request.force => Err(Error::Gap(gap)),
                    _ => since(ledger, id),
                }
            }
            Target::Since(_) => Err(undo_fs::Error::Invalid("only an undo can go since an entry").into()),
            Target::Newest => {
                for &id in ledger.entries.keys().rev() {
                    let row = ledger.row(id)?;
                    if direction.fits(row)
                        && !row.is_undone()
                        && self.changes_any(id, &row.remaining(), &request.paths)?
                    {
                        return Ok(vec![id]);
                    }
                }
                let verb = if direction == Direction::Undo { "undo" } else { "redo" };
                nothing(format!(
                    "there is nothing to {verb}{}",
                    if request.paths.is_empty() { "" } else { " at those paths" }
                ))
            }
        }
    }

    fn revert(&self, mut txn: Transaction, direction: Direction, request: &Request) -> Result<Report> {
        let archive = self.store.archive();
        // Pending undo can take history's space only while the lock is free.
        self.finish_pending();
        let lock = archive.lock();
        // An undo that has just held the lock has yet to leave its entry, or to return what it took from another.
        self.finish_pending();
        let mut ledger = Ledger::load(archive)?;
        let chosen = self.choose(&ledger, direction, request)?;
        // A dry run takes the locks too, so it meets what the real one would wait for.
        let disk = Inspector::locking(&mut txn);
        let mut bench = Workbench::new(disk, Pool::new(archive, &ledger, request.force))?;
        let (entries, effects) = take_back(&mut bench, &mut ledger, &chosen, &request.paths)?;
        std::mem::take(&mut bench.pool.written).into_iter().for_each(|node| bench.conflict_at(node, Problem::Changed));
        let Workbench { mut draft, mut disk, mut conflicts, .. } = bench;
        load_other_links(&mut draft, &mut disk, archive.inspector())?;
        draft.settle_links();
        for path in draft.files_in_use(&disk)? {
            conflicts.push(Conflict { path, problem: Problem::InUse });
        }
        conflicts.sort_by(|a, b| a.path.cmp(&b.path));
        conflicts
            .dedup_by(|later, first| later.path == first.path && !(request.force && later.problem != first.problem));
        if !request.force && !conflicts.is_empty() {
            return Err(Error::Conflicts(conflicts));
        }
        (0..draft.nodes.len()).try_for_each(|node| apply::verify(&draft, &disk, node))?;
        let (changes, Some(&oldest)) = (apply::changes(&draft), entries.last()) else {
            let place = if request.paths.is_empty() { "there" } else { "at those paths" };
            return nothing(format!("no change that is in effect lies {place}"));
        };
        if changes.is_empty() && conflicts.iter().any(|conflict| conflict.problem == Problem::NotRestorable) {
            return Err(Error::Conflicts(conflicts));
        }
        let tag = Tag { was_forced: !conflicts.is_empty(), ..tag_for(&ledger, oldest, direction, request, effects)? };
        let kind = if tag.role == Role::Undo { Kind::Undo } else { Kind::Redo };
        let report = Report { entries, kind, label: tag.label.clone(), changes, conflicts };
        if let Some(txn) = disk.transaction().filter(|_| !request.dry_run) {
            // What a forced undo displaces may be the only copy of someone's work.
            txn.keep(if tag.was_forced { Keep::Required } else { Keep::IfCommitted }, tag.encode()?);
            apply::apply(&draft, &mut disk, &lock, archive.user())?;
        }
        if !request.dry_run {
            txn.commit()?;
        }
        Ok(report)
    }
}

/// Takes back each entry in the draft. Returns those that had anything to take back, and the effects.
pub(crate) fn take_back(
    bench: &mut Workbench,
    ledger: &mut Ledger,
    entries: &[u64],
    paths: &[PathBuf],
) -> Result<(Vec<u64>, Vec<Effect>)> {
    let (mut taken, mut effects) = (Vec::new(), Vec::new());
    for &id in entries {
        let row = ledger.row(id)?;
        let (remaining, step) = (row.remaining(), bench.step(id, row)?);
        let selected = step.select(&remaining, paths);
        if !selected.is_empty() {
            let all = step.select(&remaining, &[]);
            let items = step.run(&selected)?;
            let is_whole = all.iter().all(|&index| items.contains(&(index as u32)));
            effects.extend(ledger.take_back(id, if is_whole { remaining } else { items })?);
            taken.push(id);
        }
    }
    Ok((taken, ledger::condense(effects)))
}

/// `oldest` is the oldest entry that is taken back.
fn tag_for(ledger: &Ledger, oldest: u64, direction: Direction, request: &Request, effects: Vec<Effect>) -> Result<Tag> {
    let row = ledger.row(oldest)?;
    let restores_a_commit = effects.iter().any(|effect| effect.entry != oldest && !effect.is_undone);
    let role = match direction {
        Direction::Undo if row.kind() != Kind::Undo || matches!(request.target, Target::Since(_)) => Role::Undo,
        _ if restores_a_commit => Role::Redo,
        _ => Role::RedoAsWork,
    };
    let part = if request.paths.is_empty() { "" } else { "part of " };
    let label = match (request.target, row.kind()) {
        (Target::Since(id), _) => format!("{part}all since @{id}"),
        // Its label names the work already.
        (_, Kind::Undo | Kind::Redo) => {
            format!("{}{}", if row.tag.label.starts_with(part) { "" } else { part }, row.tag.label)
        }
        _ => format!("{part}@{oldest} {}", row.tag.label),
    };
    Ok(Tag { role, label, effects, was_forced: false })
}
