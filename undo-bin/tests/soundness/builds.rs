//! Sources get the present time and outputs keep theirs, whichever of the two history or a rollback has.

use crate::judge::Judge;
use crate::project::{Project, has_programs};
use crate::revert;
use crate::steps::BUILDS;

/// Ways in which a recipe writes its output: in place, as a new file, by a rename, and from outside the root.
const RECIPES: [&str; 4] =
    ["cp $< $@", "rm -f $@; cp $< $@", "cp $< $@.tmp; mv $@.tmp $@", "cp -p $< ../made; mv ../made $@"];

/// Runs `scene` on a built project for each recipe. `out/` is excluded.
fn for_each_recipe(scene: impl Fn(&mut Project, &Judge)) {
    for recipe in RECIPES.into_iter().filter(|_| has_programs()) {
        let mut project = Project::new(recipe.into(), &[&BUILDS]);
        assert!(project.outside(&format!("sed -i '$s|cp.*|{recipe}|' Makefile; mkdir out; echo out/ > .undoignore")));
        let judge = Judge::new(&project);
        scene(&mut project, &judge);
    }
}

/// Each must succeed, and leave nothing stale.
fn revert_all(project: &mut Project, judge: &Judge, steps: &[&str]) {
    steps.iter().for_each(|args| assert!(revert(project, judge, args), "{args}"));
}

fn mtime(project: &Project, path: &str) -> String {
    project.check(&format!("stat -c %y {path}"))
}

#[test]
fn an_edit_is_taken_back_and_built_outside() {
    for_each_recipe(|project, judge| {
        assert!(project.run("sed -i s/0/1/ a.src"));
        for args in ["undo", "redo", "undo"] {
            assert!(project.outside("make -s") && revert(project, judge, args));
        }
    });
}

#[test]
fn a_build_is_taken_back_with_its_mtimes() {
    for_each_recipe(|project, judge| {
        let old = mtime(project, "a.out");
        assert!(project.outside("echo 1 >> a.src") && project.run("make -s"));
        let new = mtime(project, "a.out");
        // Only after a further edit would the present time make the redone output look up to date.
        assert!(project.outside("echo 2 >> a.src"));
        for (args, expected) in [("undo", &old), ("redo", &new), ("undo", &old), ("redo", &new)] {
            assert!(revert(project, judge, args));
            assert_eq!(mtime(project, "a.out"), *expected, "{args}");
        }
    });
}

#[test]
fn one_command_edits_and_builds() {
    for script in ["sed -i s/0/1/ a.src && make -s", "echo 1 >> a.src; exec make -s"] {
        for_each_recipe(|project, judge| {
            let old = mtime(project, "a.out");
            assert!(project.outside("echo 1 >> b.src") && project.run(script));
            for args in ["undo", "redo", "undo"] {
                assert!(project.outside("touch ../before") && revert(project, judge, args));
                assert_eq!(project.check("find a.src ?.out -newer ../before"), "a.src\n", "{args}");
            }
            assert_eq!(mtime(project, "a.out"), old);
        });
    }
}

#[test]
fn outputs_stay_known_through_keep_mtimes_and_several_entries() {
    for_each_recipe(|project, judge| {
        assert!(project.outside("echo 1 >> a.src") && project.run("make -s"));
        assert!(project.outside("echo 2 >> a.src") && project.run("make -s") && project.outside("echo 3 >> a.src"));
        revert_all(project, judge, &["undo --keep-mtimes", "redo", "undo --since @1", "redo"]);
    });
}

#[test]
fn a_held_build_is_rolled_back() {
    for_each_recipe(|project, judge| {
        assert!(project.outside("echo 1 >> a.src") && project.hold("echo 1 >> b.src; make -s"));
        assert!(project.outside("touch ../before") && revert(project, judge, "rollback h"));
        assert_eq!(project.check("find ?.src ?.out -newer ../before"), "b.src\n");
        assert!(project.outside("echo 2 >> a.src"));
        revert_all(project, judge, &["redo", "undo"]);
    });
}

#[test]
fn a_failed_build_that_leaves_something_behind_is_rolled_back() {
    for_each_recipe(|project, judge| {
        assert!(project.outside("echo 1 >> a.src; touch ../before"));
        assert!(!project.run("echo 1 >> b.src; make -s; cp b.out out; false"));
        judge.assert_sound(project);
        assert_eq!(project.check("find ?.src ?.out -newer ../before"), "b.src\n");
    });
}

#[test]
fn a_source_that_make_has_patched_is_no_output() {
    if has_programs() {
        let mut project = Project::new("make patch".into(), &[&BUILDS]);
        let judge = Judge::new(&project);
        let set_up = r"printf -- '--- a/a.src\n+++ b/a.src\n@@ -1 +1 @@\n-0\n+1\n' > ../fix
                       printf 'patch:\n\tgit apply ../fix\n' >> Makefile";
        assert!(project.outside(set_up) && project.run("make -s patch") && project.outside("make -s"));
        assert_eq!(project.check("cat a.out"), "1\n");
        revert_all(&mut project, &judge, &["undo"]);
    }
}
