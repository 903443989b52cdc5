//! What a run leaves alone: excluded paths, and the files that its output goes to.

use crate::site::{Site, outcome};

#[test]
fn excluded_paths_pass_through_and_the_rest_is_undone() {
    for site in Site::alone_and_with_a_daemon() {
        site.bare(r"mkdir data; echo 1 > data/gone; printf '\357\273\277data/\r\n# logs\r\n*.log\r\n!kept.log\r\n' > .undoignore");
        let script =
            "rm data/gone; mkdir data/d; echo 2 > data/d/f; for f in a.log kept.log log conf; do echo new > $f; done";
        let (status, _, err) = site.sh_with("--exclude /log", &format!("{script}; exit 1"));
        assert!(status == 1 && err.contains("rolled back: 1 added, 1 modified\n"), "{err}");
        assert_eq!(site.bare("grep -r new * | sort; find data"), "a.log:new\nlog:new\ndata\ndata/d\ndata/d/f\n");
    }
}

#[test]
fn an_excluded_name_cannot_swallow_an_included_file() {
    for script in [
        "mv conf conf.tmp; echo new > conf.tmp; rm conf.tmp",
        "ln conf conf.tmp; echo new > conf.tmp",
        "mv conf cache/conf; rm cache/conf",
        "mv dir cache/dir; echo new > cache/dir/f; rm -r cache/dir",
        "mkdir new; echo new > new/f.tmp",
        "mv conf cache/d; mv cache/d cache/e; echo new > cache/e/conf",
        "mv conf cache/d; mv cache/d cache/e; rm -r cache/e",
        "ln conf cache/d; mv cache/d cache/e; echo new > cache/e/conf",
        "mv conf cache/d; mv cache ../away; echo new > ../away/d/conf",
        "mv conf cache/d; rm -r cache; mkdir -p cache/d",
        "mv conf cache/d; mv cache/d/conf conf; rmdir cache/d",
    ] {
        let mut site = Site::new();
        site.bare("mkdir cache cache/d dir; echo old > dir/f");
        site.settle();
        let (status, _, err) =
            site.sh_with("--no-history --exclude *.tmp --exclude cache/", &format!("set -e; {script}; exit 7"));
        assert_eq!(status, 7, "{script}: {err}");
        site.assert_unchanged();
    }
}

#[test]
fn a_file_that_is_replaced_by_an_excluded_one_comes_back() {
    let site = Site::new();
    let script = "echo new > conf.tmp; mv conf.tmp conf";
    assert_eq!(site.sh_with("--exclude *.tmp", &format!("{script}; exit 1")).0, 1);
    assert_eq!(site.bare("cat conf conf.tmp"), "old\nnew\n");
    assert_eq!(site.sh_with("--exclude *.tmp", script).0, 0);
    assert_eq!(site.bare("cat conf*"), "new\n");
}

#[test]
fn an_excluded_name_that_a_rollback_needs_is_kept_for_it() {
    for script in [
        "mv a.log a.log.1; echo new > a.log",
        "mv a.log conf; echo new > a.log; mv a.log log",
        "mv cache old; mkdir cache; echo new > cache/f",
        "mv cache/d/f f; rm -r cache",
    ] {
        let mut site = Site::new();
        site.bare("mkdir -p cache/d; echo old | tee a.log cache/d/f");
        site.settle();
        let (status, _, err) = site.sh_with("--exclude *.log --exclude cache/", &format!("set -e; {script}; exit 7"));
        assert_eq!(status, 7, "{script}: {err}");
        site.assert_unchanged();
    }
}

#[test]
fn an_excluded_file_stays_so_when_it_is_linked() {
    let site = Site::new();
    assert_eq!(site.sh_with("--exclude log", "ln log snapshot; echo new >> log; exit 7").0, 7);
    assert_eq!(site.bare("ls; cat log"), "conf\nlog\nmapped\nold\nnew\n");
}

#[test]
fn a_bad_pattern_is_named_before_the_command_runs() {
    let site = Site::new();
    let (status, out, err) = site.sh_with("--exclude a/../b", "echo ran");
    assert!(status == 125 && out.is_empty() && err.contains("a/../b"), "{err}");
    for line in ["../data", "a/./b", "./"] {
        site.bare(&format!(r"printf '# caf\351\n{line}\n' > .undoignore"));
        let (status, out, err) = site.sh("echo ran");
        assert!(status == 125 && out.is_empty() && err.contains(".undoignore, line 2"), "{line}: {err}");
    }
}

#[test]
fn braces_and_odd_bytes_are_literal_as_in_git() {
    let site = Site::new();
    site.bare(r"printf '{conf}\n{log,mapped}\na{b\ncaf\351\n' > .undoignore");
    let script = r"for f in conf log '{conf}' 'a{b' $(printf 'caf\351'); do echo new > $f; done";
    assert_eq!(site.sh_with("--hold h", script).0, 0);
    assert_eq!(site.call(&["diff", "h", "--exclude", "{conf,x}", "--exclude", "l?g"]).1, "modified conf\n");
    assert_eq!(site.call(&["rollback", "h"]).0, 0);
    assert_eq!(site.bare(r"cat conf log '{conf}' 'a{b' $(printf 'caf\351') | xargs"), "old old new new new\n");
}

#[test]
fn a_path_is_excluded_as_a_shell_would_give_it() {
    let site = Site::new();
    site.bare("mkdir -p '[sub]/data' data; ln -s root ../link");
    let passed = |dir: &str, pattern: &str| {
        let mut run = site.undo(&["run", "--exclude", pattern, "sh", "-c"]);
        run.arg("cd $UNDO_ROOT; touch data/f '[sub]/data/f'; exit 7").current_dir(site.root.join(dir));
        let (status, _, err) = outcome(run.output().unwrap());
        assert_eq!(status, 7, "{pattern}: {err}");
        site.bare("find . -name f -print -delete")
    };
    let [direct, linked] = ["root", "link"].map(|name| format!("{}/{name}/data", site.dir.path().display()));
    for (dir, pattern) in [
        (".", "./data"),
        ("[sub]", "../data/"),
        ("..", "./root/data"),
        (".", &direct),
        (".", &linked),
        ("..", "./data"),
    ] {
        assert_eq!(passed(dir, pattern), "./data/f\n", "{pattern}");
    }
    assert_eq!(passed("[sub]", "./d*"), "./[sub]/data/f\n");
    site.bare("echo ./data/ > .undoignore");
    assert_eq!(passed("[sub]", "none"), "./data/f\n");
}

#[test]
fn redirected_output_is_kept_however_it_is_reopened() {
    for site in Site::alone_and_with_a_daemon() {
        let script = "echo 1; echo 2 >> /dev/stderr; echo 3 >> log; echo 4 >> /dev/fd/3; rm conf; exit 1";
        site.bare(&format!("! \"$UNDO_BIN\" run -- sh -c '{script}' >> log 2>&1 3>> mapped < conf"));
        assert!(site.read("log").starts_with("old\n1\n2\n3\nundo-bin: "), "{}", site.read("log"));
        assert_eq!(site.read("mapped") + &site.read("conf"), "old\n4\nold\n");
    }
}

#[test]
fn redirected_input_is_undone_like_any_file() {
    let site = Site::new();
    site.bare("! \"$UNDO_BIN\" run -- sh -c 'echo new > conf; echo new > log; exit 1' < conf 3< log");
    site.assert_unchanged();
}
