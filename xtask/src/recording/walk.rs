//! One walk: two recordings change a tree, with marks, undos and kills in between.
//!
//! While one process is at work, a twin of the tree gets the same changes bare, and must stay the same. Each undo must
//! give exactly an earlier state. It may be refused only for a file that is open.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::changes::Changer;
use super::site::{Recording, Site, must_be, tree};
use crate::real_commands::tree::Tree;
use crate::shell::{Run, cmd};

#[derive(Debug, Default)]
pub(super) struct Tally {
    bursts_like_bare: u64,
    racing_bursts: u64,
    kills: u64,
    exact_undos: u64,
    refused_undos: u64,
}

struct Walk<'a> {
    site: Site<'a>,
    recordings: [Recording; 2],
    rng: Rng,
    /// Earlier states, each with the newest entry at the time.
    states: Vec<(u64, Tree)>,
    /// The recording that was last at work, and may have files open.
    last: usize,
    /// Whether one recording may have changed a file while the other had it open. Their entries then conflict.
    is_tangled: bool,
    tally: &'a mut Tally,
}

pub(super) fn walk(program: &Path, seed: u64, tally: &mut Tally) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let site = Site::new(program, dir.path(), seed)?;
    let (recordings, states) = ([site.record("")?, site.record("")?], vec![(0, tree(&site.root)?)]);
    let mut walk = Walk { site, recordings, rng: Rng::with_seed(!seed), states, last: 0, is_tangled: false, tally };
    let walked = (0..16).try_for_each(|_| walk.step()).and_then(|()| {
        let Walk { site, recordings, states, tally, is_tangled, .. } = walk;
        recordings.into_iter().try_for_each(Recording::finish)?;
        states.iter().rev().try_for_each(|state| undo_to(&site, state, is_tangled, tally).map(drop))
    });
    walked.map_err(|error| error.context(format!("the root is kept in {:?}", dir.keep())))
}

/// Takes back all since `state`. Returns whether there was anything, and it was not refused.
fn undo_to(site: &Site, (entry, state): &(u64, Tree), may_be_refused: bool, tally: &mut Tally) -> Result<bool> {
    let (before, newest) = (tree(&site.root)?, site.newest()?);
    if newest == *entry {
        return must_be(state, &before, "a change has left no entry").map(|()| false);
    }
    let (status, said) = site.call(&["undo", "--keep-mtimes", "--since", &format!("@{}", entry + 1)])?;
    if status == Some(1) && may_be_refused && said.contains("nothing was changed") {
        tally.refused_undos += 1;
        return must_be(&before, &tree(&site.root)?, "a refused undo has changed the tree").map(|()| false);
    }
    // A file that was moved in just after a cut counts as older than its entry, and is rescued.
    ensure!(status == Some(0) || status == Some(3) && said.contains("moved in"), "undo since @{}: {said}", entry + 1);
    tally.exact_undos += 1;
    must_be(state, &tree(&site.root)?, &format!("the undo since @{} is not exact", entry + 1))?;
    Ok(site.newest()? > newest)
}

impl Walk<'_> {
    fn close_files(&mut self) -> Result<()> {
        self.recordings.iter_mut().try_for_each(|recording| recording.ask("close"))
    }

    fn step(&mut self) -> Result<()> {
        let (which, seed, count) = (self.rng.usize(..2), self.rng.u64(..), self.rng.choice([3, 10, 40]).unwrap_or(3));
        if std::mem::replace(&mut self.last, which) != which {
            self.is_tangled |= self.rng.u8(..24) == 0;
            if !self.is_tangled {
                self.close_files()?;
            }
        }
        match self.rng.u8(..20) {
            0..=6 => self.recordings[which].ask(&format!("{seed} {count}"))?,
            7..=9 => self.beside_a_twin(which, seed, count, |_| Ok(()))?,
            10..=12 => {
                self.recordings[which].ask(&format!("{seed} {count} racing"))?;
                self.tally.racing_bursts += 1;
            }
            13 => self.recordings[which].kill_and_replace(&self.site).map(|()| self.tally.kills += 1)?,
            14 => self.kill_recorder(which, seed)?,
            // What has been sealed in the background is touched again.
            15 if self.rng.u8(..4) == 0 => std::thread::sleep(Duration::from_millis(1100)),
            _ => return self.there_and_back(),
        }
        if self.rng.bool() {
            self.site.command(&["mark", "next"]).run()?;
            self.states.push((self.site.newest()?, tree(&self.site.root)?));
        }
        Ok(())
    }

    fn beside_a_twin(
        &mut self,
        which: usize,
        seed: u64,
        count: usize,
        meanwhile: impl FnOnce(&Recording) -> Result<()>,
    ) -> Result<()> {
        self.close_files()?;
        let twin = tempfile::tempdir()?;
        cmd!(
            "sh",
            "-ec",
            r#"tar c --xattrs --sparse --format=posix --exclude=./.undo . | tar xp --xattrs -C "$0""#,
            twin.path()
        )
        .current_dir(&self.site.root)
        .run()?;
        let outside = tempfile::tempdir()?;
        Changer { top: twin.path().canonicalize()?, outside: outside.path().into(), open: Vec::new() }
            .burst(seed, count);
        self.recordings[which].send(&format!("{seed} {count}"))?;
        meanwhile(&self.recordings[which])?;
        self.recordings[which].await_answer()?;
        self.tally.bursts_like_bare += 1;
        must_be(&tree(twin.path())?.reproducible(), &tree(&self.site.root)?.reproducible(), "it differs from bare")
    }

    /// The worker goes on unrecorded, so no earlier state can be reached exactly.
    fn kill_recorder(&mut self, which: usize, seed: u64) -> Result<()> {
        let pause = Duration::from_micros(self.rng.u64(..5000));
        self.beside_a_twin(which, seed, 60, |recording| {
            std::thread::sleep(pause);
            recording.kill_recorder()
        })?;
        std::mem::replace(&mut self.recordings[which], self.site.record("")?).finish()?;
        self.close_files()?;
        // What the recorder had saved for its last call, and not yet noted, is rescued.
        let (status, said) = self.site.call(&["log"])?;
        ensure!(status == Some(0) || status == Some(3) && said.contains("no entry holds"), "log: {said}");
        self.states = vec![(self.site.newest()?, tree(&self.site.root)?)];
        self.tally.kills += 1;
        Ok(())
    }

    fn there_and_back(&mut self) -> Result<()> {
        let (may_be_open, state) = (self.rng.u8(..4) == 0, self.rng.usize(..self.states.len()));
        if !may_be_open {
            self.close_files()?;
        }
        let present = tree(&self.site.root)?;
        if undo_to(&self.site, &self.states[state], may_be_open || self.is_tangled, self.tally)? && self.rng.bool() {
            let (status, said) = self.site.call(&["redo", "--keep-mtimes"])?;
            // The undo may have put back a file that is still open.
            if may_be_open && status == Some(1) && said.contains("is in use") {
                return must_be(&self.states[state].1, &tree(&self.site.root)?, "a refused redo has changed the tree");
            }
            ensure!(status == Some(0), "redo: {said}");
            must_be(&present, &tree(&self.site.root)?, "the redo is not exact")?;
        }
        Ok(())
    }
}

impl Recording {
    fn kill_and_replace(&mut self, site: &Site) -> Result<()> {
        std::mem::replace(self, site.record("")?).kill()
    }
}
