//! An undo breaks nothing: a seeded walk through history, with real git, SQLite and make.
//!
//! Each step is a command under `run`, work outside history, or an undo or a redo. An undo may be refused, and must
//! then change nothing. If it succeeds, the programs must find their files sound.
//!
//! `UNDO_SEEDS` asks for more seeds, and `UNDO_FIRST_SEED` for others. A failure prints the steps that led to it.
#![allow(clippy::unwrap_used, reason = "tests")]

mod builds;
mod judge;
mod project;
mod scenes;
mod steps;

use fastrand::Rng;

use judge::Judge;
use project::Project;
use steps::{BUILDS, DATABASES, EDITS, GIT, Topic};

const STEPS: usize = 30;

/// How many of some kind of step were tried, and how many succeeded.
#[derive(Debug, Default)]
struct Tally {
    tried: usize,
    succeeded: usize,
}

impl Tally {
    fn count(&mut self, has_succeeded: bool) {
        self.tried += 1;
        self.succeeded += usize::from(has_succeeded);
    }
}

/// The arguments of an undo or a redo. Old entries nearly always conflict, so it prefers recent ones, and a redo that
/// comes before the next command under `run`.
fn revert_args(rng: &mut Rng, entries: &[u64], has_just_undone: bool) -> String {
    let recent = entries[rng.usize(..entries.len().min(3))];
    match rng.u8(..if has_just_undone { 18 } else { 10 }) {
        0..5 => "undo".into(),
        5..7 => format!("undo @{recent}"),
        7..9 => format!("undo --since @{recent}"),
        _ => "redo".into(),
    }
}

/// Returns whether it succeeded.
fn revert(project: &mut Project, judge: &Judge, args: &str) -> bool {
    let before = (project.snapshot(), project.entries());
    let has_succeeded = project.revert(args);
    if has_succeeded {
        judge.assert_sound(project);
    } else {
        assert!(before == (project.snapshot(), project.entries()), "it was refused, and changed something");
    }
    has_succeeded
}

fn walk(topics: &[&Topic]) {
    if !project::has_programs() {
        return;
    }
    let setting = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let (first, mut work, mut reverts) = (setting("UNDO_FIRST_SEED", 0), Tally::default(), Tally::default());
    for seed in first..first + setting("UNDO_SEEDS", 5) {
        let (mut rng, mut project) = (Rng::with_seed(seed), Project::new(format!("seed {seed}"), topics));
        let (mut judge, mut has_just_undone, mut is_blocked) = (Judge::new(&project), false, true);
        for step in 0..STEPS {
            let topic = topics[rng.usize(..topics.len())];
            match rng.u8(..10) {
                // Until there is a new entry, a further undo would mostly be refused for the same reason as the last.
                0..5 if !is_blocked => {
                    let args = revert_args(&mut rng, &project.entries(), has_just_undone);
                    let has_succeeded = revert(&mut project, &judge, &args);
                    reverts.count(has_succeeded);
                    (has_just_undone, is_blocked) = (has_succeeded && args != "redo", !has_succeeded);
                    continue;
                }
                5..8 => work.count(project.outside(&steps::script(&mut rng, topic.outside, step))),
                _ => {
                    work.count(project.run(&steps::script(&mut rng, topic.under_run, step)));
                    (has_just_undone, is_blocked) = (false, project.entries().is_empty());
                }
            }
            judge.note_rows(&project);
        }
    }
    // A walk in which the programs fail, or every undo is refused, shows nothing.
    assert!(work.succeeded * 3 >= work.tried * 2, "too little of the work succeeded: {work:?}");
    assert!(reverts.succeeded * 4 > reverts.tried, "too few undos and redos succeeded: {reverts:?}");
}

#[test]
fn a_repository_stays_sound() {
    walk(&[&GIT]);
}

#[test]
fn databases_stay_sound() {
    walk(&[&DATABASES]);
}

#[test]
fn make_notices_edits_that_are_taken_back() {
    walk(&[&EDITS]);
}

#[test]
fn make_notices_builds_that_are_taken_back() {
    walk(&[&BUILDS]);
}

#[test]
fn a_project_with_all_three_stays_sound() {
    walk(&[&GIT, &DATABASES, &EDITS]);
}
