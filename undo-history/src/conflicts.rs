//! The conflicts that an undo has met.

use std::path::PathBuf;

use crate::{Conflict, Problem};

/// The most paths that are listed for each problem.
const MAX_LISTED: usize = 50_000;

#[derive(Debug, Default)]
pub(crate) struct Conflicts(Vec<(Problem, Vec<PathBuf>)>);

impl Conflicts {
    pub(crate) fn add(&mut self, path: PathBuf, problem: Problem) {
        match self.0.iter_mut().find(|(known, _)| *known == problem) {
            Some((_, paths)) if paths.len() < MAX_LISTED => paths.push(path),
            Some(_) => {}
            None => self.0.push((problem, vec![path])),
        }
    }

    /// The conflicts, sorted by path. Each path has only its first problem, in the order of [`Problem`], unless the
    /// undo `is_forced`.
    pub(crate) fn into_list(self, is_forced: bool) -> Vec<Conflict> {
        let of_problem = |(problem, paths): (_, Vec<_>)| paths.into_iter().map(move |path| Conflict { path, problem });
        let mut all: Vec<Conflict> = self.0.into_iter().flat_map(of_problem).collect();
        all.sort_by(|a, b| (&a.path, a.problem as u8).cmp(&(&b.path, b.problem as u8)));
        all.dedup_by(|later, first| later.path == first.path && !(is_forced && later.problem != first.problem));
        all
    }
}
