//! Short sequences that an undo easily gets wrong, spelt out so that no seed has to find them.

use crate::judge::Judge;
use crate::project::{Project, has_programs};
use crate::revert;
use crate::steps::{BUILDS, GIT};

/// If the old output got the present time, it would look newer than the edited source.
#[test]
fn an_undone_build_is_built_again() {
    if has_programs() {
        let mut project = Project::new("an undone build".into(), &[&BUILDS]);
        let judge = Judge::new(&project);
        assert!(project.outside("echo edit >> a.src") && project.run("make -s"));
        assert!(revert(&mut project, &judge, "undo"));
    }
}

/// The undo may be refused, or may bring the commit back too.
#[test]
fn a_branch_does_not_come_back_without_its_commit() {
    if has_programs() {
        let mut project = Project::new("a pruned branch".into(), &[&GIT]);
        let judge = Judge::new(&project);
        assert!(project.outside("git branch side $(git commit-tree -p HEAD -m side HEAD^{tree})"));
        assert!(project.run("git branch -qD side") && project.run("git gc -q --prune=now"));
        revert(&mut project, &judge, "undo @1");
    }
}
