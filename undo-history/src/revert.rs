//! Undo and redo: choosing the entries, checking them all, and then changing the tree in one transaction.

use std::collections::BTreeSet;
use std::path::PathBuf;

use undo_entry::Counts;
use undo_fs::archive::{ArchiveLock, Inspector, Keep};
use undo_fs::{Change, Transaction};

use crate::apply::{self, Attached};
use crate::choose::{Direction, nothing};
use crate::ledger::{self, Ledger};
use crate::links::load_other_links;
use crate::loaded::Library;
use crate::pool::Pool;
use crate::tag::{Effect, Origin, Role, Tag};
use crate::take_back::Workbench;
use crate::{Conflict, Epilogue, Error, History, Kind, Problem, Result, git, mtimes};

/// The most changes that a report lists, unless the request says otherwise.
const MAX_LISTED: usize = 100_000;

/// Which entries an undo or a redo is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// For an undo, the newest commit or redone rollback that is in effect. For a redo, the newest undo or rollback
    /// that is. So repeating either goes further. Without paths, an undo passes over an entry that has only refreshed
    /// a git index.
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
    /// Only what lies at or beneath these paths from the root. An empty list means all.
    pub paths: Vec<PathBuf>,
    /// Leave out what these lines of a `.gitignore` in the root match, and the new directories that hold any of that.
    pub exclude: Vec<String>,
    /// Merge a text file that has been edited since, if those edits do not overlap the entry's.
    pub merge: bool,
    /// Go on past conflicts. What is displaced is kept in the new entry.
    pub force: bool,
    /// Check and report, and change nothing.
    pub dry_run: bool,
    /// Give every file its old mtime. Otherwise a file up to 4 MiB whose bytes change gets the present time, so that
    /// builds notice.
    pub keep_mtimes: bool,
    /// The caller's working directory, as an absolute path. With it, [`Target::Newest`] keeps to the caller's git work
    /// tree, unless there are `paths`.
    pub cwd: Option<PathBuf>,
    /// The most changes that the report lists. Default 100,000.
    pub limit: Option<usize>,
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
    /// How many paths it changes.
    pub counts: Counts,
    /// The first of those changes, by path.
    pub changes: Vec<Change>,
    /// The working directory that the oldest of `entries` began in, if that is known.
    pub cwd: Option<PathBuf>,
    /// What the commands of `entries` changed outside the root, which stays as it is.
    pub outside: Vec<PathBuf>,
    /// The processes whose changes those entries could not record.
    pub unrecorded: Vec<String>,
    /// The conflicts that it was forced past.
    pub conflicts: Vec<Conflict>,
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

    fn revert(&self, mut txn: Transaction, direction: Direction, request: &Request) -> Result<Report> {
        // Pending reverts finish before the lock is taken: on a full disk they can delete entries only while it is
        // free.
        self.finish_pending();
        self.catch_up_with_recordings()?;
        let lock = self.store.archive().lock();
        // The undo that last held the lock may have yet to leave its entry, or to return what it took from another
        // entry.
        self.finish_pending();
        // A dry run takes the locks too, so it meets what the real one would wait for.
        let report = self.draft_and_apply(Inspector::locking(&mut txn), &lock, direction, request)?;
        if !request.dry_run {
            txn.commit()?;
            self.spare_what_pins_need(&lock);
        }
        Ok(report)
    }

    fn draft_and_apply(
        &self,
        disk: Inspector,
        lock: &ArchiveLock,
        direction: Direction,
        request: &Request,
    ) -> Result<Report> {
        let (archive, library) = (self.store.archive(), Library::new(&self.store));
        let (mut ledger, origin) = (Ledger::load(archive)?, Origin::now(&self.store, request.cwd.as_deref()));
        let mut bench = Workbench::new(disk, Pool::new(&library, &ledger, request.force), request)?;
        let mut passed = Vec::new();
        let (entries, effects) = loop {
            let chosen = self.choose(&library, &ledger, direction, request, &passed)?;
            let is_incomplete = |id: &&u64| ledger.row(**id).is_ok_and(|row| row.summary.is_incomplete);
            if let Some(&id) = chosen.iter().find(is_incomplete).filter(|_| !request.force) {
                return Err(Error::Incomplete(id));
            }
            match take_back(&mut bench, &mut ledger, &chosen, &request.paths)? {
                // All that the newest entry has left in effect is excluded, so the one before it is meant.
                (entries, _)
                    if entries.is_empty() && request.target == Target::Newest && !request.exclude.is_empty() =>
                {
                    passed.extend(chosen)
                }
                taken => break taken,
            }
        };
        let Some(&oldest) = entries.last() else {
            let place = if request.paths.is_empty() { "there" } else { "at those paths" };
            let but = if request.exclude.is_empty() { "" } else { ", but for what is excluded" };
            return nothing(format!("no change that is in effect lies {place}{but}"));
        };
        std::mem::take(&mut bench.pool.written)
            .into_iter()
            .try_for_each(|node| bench.conflict_at(node, Problem::Changed))?;
        load_other_links(&mut bench.draft, &mut bench.disk, archive.inspector())?;
        let is_whole = git::check(&mut bench, &ledger);
        let Workbench { mut draft, mut disk, mut conflicts, rescues, stranded_heads, .. } = bench;
        stranded_heads.into_iter().for_each(|(_, (path, problem))| conflicts.add(path, problem));
        draft.settle_links()?;
        apply::files_in_use(&draft, &disk, |path| conflicts.add(path, Problem::InUse))?;
        let mut conflicts = conflicts.into_list(request.force);
        match is_whole {
            Err(Error::Conflicts(gone)) if !request.force => conflicts.extend(gone),
            checked => checked?,
        }
        if !request.force && !conflicts.is_empty() {
            return Err(Error::Conflicts(conflicts));
        }
        apply::verify(&draft, &disk)?;
        let mut outputs = mtimes::Outputs::of(&library, &ledger, &entries)?;
        let now = (!request.keep_mtimes).then(|| archive.now().into());
        mtimes::refresh(&mut draft, &mut disk, &mut outputs, now)?;
        if let Some(now) = now {
            mtimes::refresh_returning(&mut draft, &mut disk, &outputs, (&library, &ledger, oldest), now)?;
        }
        let attached = Attached::of(&draft)?;
        let (counts, changes) = apply::changes(&draft, &attached, request.limit.unwrap_or(MAX_LISTED))?;
        let is_idle = counts == Counts::default() && rescues.is_empty();
        if is_idle && conflicts.iter().any(|conflict| conflict.problem == Problem::NotRestorable) {
            return Err(Error::Conflicts(conflicts));
        }
        let tag =
            Tag { was_forced: !conflicts.is_empty(), origin, ..tag_for(&ledger, oldest, direction, request, effects)? };
        if !request.dry_run {
            rescues.carry_out(&disk)?;
            // A forced undo does not commit without an entry, since what it displaces may be the only copy of someone's
            // work.
            let (keep, tag) = (if tag.was_forced { Keep::Required } else { Keep::IfCommitted }, tag.encode()?);
            disk.transaction().into_iter().for_each(|txn| txn.keep(keep, tag.clone()));
            apply::apply(&draft, &attached, &mut disk, lock, archive.user())?;
            disk.transaction().map_or(Ok(()), |txn| outputs.mark(txn))?;
        }
        let kind = if tag.role == Role::Undo { Kind::Undo } else { Kind::Redo };
        let (cwd, (outside, unrecorded)) =
            (ledger.row(oldest)?.tag.origin.cwd(self.store.root()), left_out(&ledger, &entries)?);
        Ok(Report { entries, kind, label: tag.label, counts, changes, cwd, outside, unrecorded, conflicts })
    }
}

/// Takes back each entry in the draft. Returns those that had anything to take back, and the effects.
fn take_back(
    bench: &mut Workbench,
    ledger: &mut Ledger,
    entries: &[u64],
    paths: &[PathBuf],
) -> Result<(Vec<u64>, Vec<Effect>)> {
    let (mut taken, mut effects) = (Vec::new(), Vec::new());
    for &id in entries {
        if let Some(items) = bench.take_back(ledger, id, paths)? {
            effects.extend(ledger.take_back(id, items)?);
            taken.push(id);
        }
    }
    Ok((taken, ledger::condense(effects)))
}

/// The paths that the commands of `entries` changed unrecorded, and the processes that may have changed others.
fn left_out(ledger: &Ledger, entries: &[u64]) -> Result<(Vec<PathBuf>, Vec<String>)> {
    let (mut paths, mut processes) = (BTreeSet::new(), BTreeSet::new());
    for &id in entries {
        let epilogue = Epilogue::decode(&ledger.row(id)?.summary.epilogue);
        paths.extend(epilogue.outside);
        processes.extend(epilogue.unrecorded);
    }
    Ok((paths.into_iter().collect(), processes.into_iter().collect()))
}

/// The tag of the undo's or the redo's own entry. `oldest` is the oldest entry that is taken back.
fn tag_for(ledger: &Ledger, oldest: u64, direction: Direction, request: &Request, effects: Vec<Effect>) -> Result<Tag> {
    let row = ledger.row(oldest)?;
    let restores_a_commit = effects.iter().any(|effect| effect.entry != oldest && !effect.is_undone);
    let role = match direction {
        Direction::Undo if row.kind() != Kind::Undo || matches!(request.target, Target::Since(_)) => Role::Undo,
        _ if restores_a_commit => Role::Redo,
        _ => Role::RedoAsWork,
    };
    let part = if request.paths.is_empty() && request.exclude.is_empty() { "" } else { "part of " };
    let label = match (request.target, row.kind()) {
        (Target::Since(id), _) => format!("{part}all since @{id}"),
        // The label of an undo or a redo already names the original work, so the new entry reuses that label.
        (_, Kind::Undo | Kind::Redo) => {
            format!("{}{}", if row.tag.label.starts_with(part) { "" } else { part }, row.tag.label)
        }
        _ => format!("{part}@{oldest} {}", row.tag.label),
    };
    Ok(Tag { role, label, effects, ..Tag::default() })
}
