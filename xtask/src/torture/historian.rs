//! A client that commits and rolls back labelled work, undoes and redoes it, and lets old entries expire.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use undo_rpc::reply::EntryKind;
use undo_rpc::{Client, Limits, Op, Revert};

use super::writer::{Entry, Tree, compare, on_disk, through};

const DIR: &str = "with-history";
/// So few that entries expire all the time.
const ENTRIES: usize = 20;

/// An action, from its start until its entry has been seen.
#[derive(Clone, Copy, Debug)]
struct Action {
    kind: EntryKind,
    from: u64,
    /// For a rollback, the version that it throws away.
    to: u64,
    is_acknowledged: bool,
}

pub(super) struct Historian {
    /// Undos and redos so far.
    pub(super) reverts: u64,
    version: u64,
    highest_version: u64,
    newest_entry: u64,
    /// The kind of that entry, and the version that taking it back gives.
    reversal: Option<(EntryKind, u64)>,
    pending: Option<Action>,
    rng: Rng,
}

fn bytes(version: u64) -> Vec<u8> {
    format!("{version:9}\n").repeat(1000).into()
}

fn tree(version: u64) -> Tree {
    let (dir, file) = (Path::new(DIR), Entry::File { mode: 0o644, data: bytes(version) });
    let files =
        ["in-place".into(), "replaced".into(), format!("v{version}/file")].map(|name| (dir.join(name), file.clone()));
    files.into_iter().chain([(dir.join(format!("v{version}")), Entry::Dir)]).collect()
}

fn upgrade(from: u64, to: u64) -> Vec<Op> {
    let path = |name: &str| Path::new(DIR).join(name);
    vec![
        Op::Write { path: path("in-place"), data: bytes(to), offset: Some(0) },
        Op::Put { path: path("replaced"), data: bytes(to), mode: None },
        Op::Mkdir { path: path(&format!("v{to}")), mode: None, parents: false },
        Op::Create { path: path(&format!("v{to}/file")), data: bytes(to), mode: None },
        Op::RemoveTree { path: path(&format!("v{from}")) },
    ]
}

impl Historian {
    pub(super) fn new(root: &Path, rng: Rng) -> Result<Historian> {
        std::fs::create_dir_all(root.join(DIR).join("v0"))?;
        for (path, _) in tree(0).into_iter().filter(|(_, entry)| *entry != Entry::Dir) {
            std::fs::write(root.join(&path), bytes(0))?;
            std::fs::set_permissions(root.join(path), std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        }
        let (reverts, version, highest_version, newest_entry, reversal, pending) = Default::default();
        Ok(Historian { reverts, version, highest_version, newest_entry, reversal, pending, rng })
    }

    /// Whether it knows its entries, and so can go on.
    pub(super) fn is_sure(&self) -> bool {
        self.pending.is_none()
    }

    pub(super) fn step(&mut self, client: &mut Client) -> Result<()> {
        let (from, mut what) = (self.version, Revert::default());
        what.id = Some(self.newest_entry);
        let (kind, to) = match self.reversal.take().filter(|_| self.rng.u8(..3) > 0) {
            Some((EntryKind::Committed | EntryKind::Redo, to)) => (EntryKind::Undo, to),
            Some((_, to)) => (EntryKind::Redo, to),
            None => {
                self.highest_version += 1;
                (if self.rng.bool() { EntryKind::Committed } else { EntryKind::RolledBack }, self.highest_version)
            }
        };
        let action = self.pending.insert(Action { kind, from, to, is_acknowledged: false });
        match kind {
            EntryKind::Undo => drop(client.undo(what)?),
            EntryKind::Redo => drop(client.redo(what)?),
            _ => {
                client.begin_labelled(Some("upgrade"), Some(if self.rng.bool() { 0 } else { u64::MAX }), None)?;
                client.apply(upgrade(from, to))?;
                if kind == EntryKind::Committed { client.commit() } else { client.rollback(false).map(drop) }?;
            }
        }
        action.is_acknowledged = true;
        self.reverts += u64::from(matches!(kind, EntryKind::Undo | EntryKind::Redo));
        self.check(client)?;
        self.settle(client, false)
    }

    /// Checks the tree through the daemon, with no wait for pending undo.
    pub(super) fn check(&mut self, client: &mut Client) -> Result<()> {
        let found = through(client, DIR.as_ref(), "")?;
        if let Some(action) = self.pending.as_mut().filter(|action| action.kind != EntryKind::RolledBack) {
            action.is_acknowledged |= found == tree(action.to);
            self.version = if action.is_acknowledged { action.to } else { action.from };
        }
        compare(&tree(self.version), &found).with_context(|| format!("during {:?}", self.pending))
    }

    /// After a crash and a drain.
    pub(super) fn check_entries(&mut self, client: &mut Client, root: &Path) -> Result<()> {
        self.settle(client, true)?;
        let mut limits = Limits::default();
        limits.entries = Some(ENTRIES as u64);
        client.retention(limits)?;
        compare(&tree(self.version), &on_disk(root, DIR.as_ref(), "")?)
    }

    /// Checks that the pending action has left an entry exactly if it has taken effect.
    fn settle(&mut self, client: &mut Client, has_crashed: bool) -> Result<()> {
        let own = client.history(vec![Path::new(DIR).into()], None)?.entries;
        let all = client.history(Vec::new(), None)?.entries;
        ensure!(all.iter().all(|entry| !entry.damaged), "an entry is damaged: {all:?}");
        let new: Vec<_> = own.iter().filter(|entry| entry.id > self.newest_entry).collect();
        let may_have_expired = all.len() >= ENTRIES && all.iter().all(|entry| entry.id > self.newest_entry);
        match (self.pending, &new[..]) {
            (None, []) => {}
            (Some(Action { kind: EntryKind::RolledBack, .. }), []) if has_crashed => {}
            (Some(action), []) if !action.is_acknowledged || may_have_expired => {}
            // Work that a crash has caught is kept as far as it reached the disk.
            (Some(Action { kind: EntryKind::Committed | EntryKind::RolledBack, from, .. }), [entry])
                if has_crashed && entry.kind == EntryKind::RolledBack && self.version == from => {}
            (Some(Action { kind, from, to, is_acknowledged: true }), [entry]) if entry.kind == kind => {
                self.reversal = Some((kind, if kind == EntryKind::RolledBack { to } else { from }));
            }
            (pending, _) => anyhow::bail!("after {pending:?}, history has the new entries {new:?}"),
        }
        self.newest_entry = new.first().map_or(self.newest_entry, |entry| entry.id);
        // An entry that is about to expire cannot be taken back for sure.
        if !all.iter().take(ENTRIES / 2).any(|entry| entry.id == self.newest_entry) {
            self.reversal = None;
        }
        self.pending = None;
        Ok(())
    }
}
