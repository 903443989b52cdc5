//! A root, and the recordings at work in it.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Output, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};

use super::changes::Changer;
use crate::real_commands::tree::Tree;
use crate::shell::{Process, Run};

pub(super) struct Site<'a> {
    pub(super) program: &'a Path,
    pub(super) root: PathBuf,
    pub(super) outside: PathBuf,
}

/// A worker under `undo-bin record`.
pub(super) struct Recording {
    process: Process,
    answers: BufReader<ChildStdout>,
    recorder: Pid,
}

/// The tree at `root`, without what history does not restore: it holds links, and makes directories anew.
pub(super) fn tree(root: &Path) -> Result<Tree> {
    let mut tree = Tree::read(root)?;
    for node in tree.0.values_mut() {
        (node.ino, node.links) = (0, 0);
    }
    Ok(tree)
}

pub(super) fn must_be(wanted: &Tree, found: &Tree, what: &str) -> Result<()> {
    let differences = wanted.differences(found);
    ensure!(differences.is_empty(), "{what}:\n{differences}");
    Ok(())
}

impl<'a> Site<'a> {
    /// A root in `dir` that has some files, and a store.
    pub(super) fn new(program: &'a Path, dir: &Path, seed: u64) -> Result<Site<'a>> {
        let site = Site { program, root: dir.join("root"), outside: dir.join("outside") };
        [&site.root, &site.outside].into_iter().try_for_each(std::fs::create_dir_all)?;
        Changer { top: site.root.clone(), outside: site.outside.clone(), open: Vec::new() }.burst(seed, 60);
        site.command(&["retention", "--store", ".undo"]).text()?;
        Ok(site)
    }

    pub(super) fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(self.program);
        command.arg("--root").arg(&self.root).args(args).current_dir(&self.root);
        command
    }

    pub(super) fn call(&self, args: &[&str]) -> Result<(Option<i32>, String)> {
        let Output { status, stderr, .. } = self.command(args).output()?;
        Ok((status.code(), String::from_utf8_lossy(&stderr).into()))
    }

    /// The newest entry's number, or 0. It ends the recordings' present entries.
    pub(super) fn newest(&self) -> Result<u64> {
        let line = self.command(&["log", "-n", "1"]).text()?;
        Ok(line.strip_prefix('@').and_then(|rest| rest.split(' ').next()).map_or(Ok(0), str::parse)?)
    }

    /// Starts a worker in the directory `within` of the root.
    pub(super) fn record(&self, within: &str) -> Result<Recording> {
        let mut command = self.command(&["record", "--"]);
        command
            .arg(std::env::current_exe()?)
            .arg("record-worker")
            .arg(&self.outside)
            .current_dir(self.root.join(within));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).start()?;
        let (mut answers, mut line) = (BufReader::new(process.0.stdout.take().context("no output")?), String::new());
        answers.read_line(&mut line)?;
        Ok(Recording { process, answers, recorder: Pid::from_raw(line.trim().parse()?).context("no recorder")? })
    }
}

impl Recording {
    pub(super) fn send(&mut self, order: &str) -> Result<()> {
        Ok(writeln!(self.process.0.stdin.as_mut().context("no input")?, "{order}")?)
    }

    pub(super) fn await_answer(&mut self) -> Result<()> {
        ensure!(self.answers.read_line(&mut String::new())? > 0, "the worker has died");
        Ok(())
    }

    pub(super) fn ask(&mut self, order: &str) -> Result<()> {
        self.send(order).and_then(|()| self.await_answer())
    }

    pub(super) fn kill_recorder(&self) -> Result<()> {
        Ok(rustix::process::kill_process(self.recorder, Signal::KILL)?)
    }

    /// Kills the job, and waits until the recorder has ended its entry.
    pub(super) fn kill(self) -> Result<()> {
        let recorder = rustix::process::pidfd_open(self.recorder, rustix::process::PidfdFlags::empty())?;
        drop(self);
        rustix::event::poll(&mut [rustix::event::PollFd::new(&recorder, rustix::event::PollFlags::IN)], None)?;
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        ensure!(self.process.0.wait()?.success(), "the recording has failed");
        Ok(())
    }
}
