//! The conflicts that an undo has met.

use std::path::PathBuf;

use foldhash::HashMap;

use crate::{Conflict, Problem};

/// The most paths that are listed for each problem.
const MAX_LISTED: usize = 50_000;

#[derive(Debug, Default)]
pub(crate) struct Conflicts {
    paths: Vec<(Problem, Vec<PathBuf>)>,
    /// Whether a merge would solve each change that has been met at a path.
    mergeable: HashMap<PathBuf, bool>,
}

impl Conflicts {
    pub(crate) fn add(&mut self, path: PathBuf, problem: Problem) {
        match self.paths.iter_mut().find(|(known, _)| *known == problem) {
            Some((_, paths)) if paths.len() < MAX_LISTED => paths.push(path),
            Some(_) => {}
            None => self.paths.push((problem, vec![path])),
        }
    }

    pub(crate) fn note_mergeable(&mut self, path: PathBuf, is_mergeable: bool) {
        if self.mergeable.len() < MAX_LISTED {
            *self.mergeable.entry(path).or_insert(true) &= is_mergeable;
        }
    }

    /// The conflicts, sorted by path. Each path has only its first problem, in the order of [`Problem`], unless the
    /// undo `is_forced`.
    pub(crate) fn into_list(self, is_forced: bool) -> Vec<Conflict> {
        let conflict = |problem, path: PathBuf| Conflict {
            is_mergeable: problem == Problem::Changed && self.mergeable.get(&path) == Some(&true),
            path,
            problem,
        };
        let of_problem = |(problem, paths): (_, Vec<_>)| paths.into_iter().map(move |path| conflict(problem, path));
        let mut all: Vec<Conflict> = self.paths.into_iter().flat_map(of_problem).collect();
        all.sort_by(|a, b| (&a.path, a.problem as u8).cmp(&(&b.path, b.problem as u8)));
        all.dedup_by(|later, first| later.path == first.path && !(is_forced && later.problem != first.problem));
        all
    }
}
