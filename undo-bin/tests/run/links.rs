//! What a command has made itself is really removed.

use crate::site::Site;

#[test]
fn link_counts_are_true_for_what_the_command_has_made() {
    for (script, counted, wanted) in [
        ("touch t; ln t probe; rm probe; ln t lock", "t", 2),
        ("touch t u; ln t lock; mv u lock", "t", 1),
        ("ln -s conf t; ln -P t u; rm t", "u", 1),
        ("mkdir d; touch d/t; ln d/t u; rm -r d", "u", 1),
        ("touch t; exec 3< t; rm t", "-L /dev/fd/3", 0),
        ("ln conf lock; rm lock", "conf", 1),
        ("ln conf a; mv a b; ln b c; rm b; mv log c", "conf", 1),
        ("touch t; ln t u; mv conf u", "t", 1),
    ] {
        for site in Site::alone_and_with_a_daemon() {
            for (flags, end, status) in [("--no-history", "exit 7", 7), ("", "exit 7", 7), ("", "touch new", 0)] {
                let outcome = site.sh_with(flags, &format!("set -e; {script}; stat -c %h {counted}; {end}"));
                assert_eq!((outcome.0, outcome.1), (status, format!("{wanted}\n")), "{script}: {}", outcome.2);
            }
            assert_eq!(site.call(&["undo", "--keep-mtimes"]).0, 0, "{script}");
            assert_eq!(site.call(&["forget", "--all"]).0, 0);
            site.assert_unchanged();
        }
    }
}

#[test]
fn an_older_file_outlives_the_links_that_it_was_changed_through() {
    for (script, changes) in [
        ("ln conf a; echo new > a; rm a", "modified conf\n"),
        ("ln conf a; chmod 600 a; touch b; mv b a; rm a", "metadata conf\n"),
        ("ln conf a; echo new > a; rm conf a", "removed  conf\n"),
        ("ln conf a; rm conf; mv a conf; rm conf", "removed  conf\n"),
        ("ln conf a; mv conf b; rm a b", "removed  conf\n"),
    ] {
        let site = Site::new();
        assert_eq!(site.sh_with("--hold h", script).0, 0);
        assert_eq!(site.call(&["diff", "h"]).1, changes, "{script}");
        assert_eq!(site.call(&["rollback", "--keep-mtimes", "h"]).0, 0, "{script}");
        assert_eq!(site.sh(script).0, 0);
        assert_eq!(site.call(&["undo", "--keep-mtimes"]).0, 0, "{script}");
        assert_eq!(site.call(&["forget", "--all"]).0, 0);
        assert_eq!(site.bare("ls | xargs; cat conf; stat -c '%h' conf"), "conf log mapped\nold\n1\n", "{script}");
        assert_eq!(site.bare("stat -c %a conf"), site.bare("stat -c %a log"), "{script}");
    }
}

#[test]
fn a_change_through_the_descriptor_of_a_deleted_link_is_undone() {
    let changes = ["syswrite F, q(X)", "truncate F, 1", "chmod 0600, \\*F"];
    for (link, removal) in [("a", "unlink $a"), ("build/a", "unlink $a"), ("a", "rename q(log), $a")] {
        for change in changes {
            let site = Site::new();
            site.bare("mkdir build; echo build/ > .undoignore");
            let state = || site.bare("ls . build; cat conf log; stat -c '%a %h' conf");
            let steps =
                ["link q(conf), $a", "open F, q(+<), $a", removal, change].map(|step| format!("{step} or die $!"));
            let (old, script) = (state(), format!("perl -e '$a = q({link}); {}; exit 7'", steps.join("; ")));
            let (status, _, err) = site.sh(&script);
            assert_eq!((status, state()), (7, old), "{script}: {err}");
        }
    }
}

#[test]
fn temporary_files_take_no_space_and_never_share_an_identity() {
    let site = Site::new();
    let churn =
        r#"perl -e 'for (1..500) { open F, ">t" or die; print F "scratch"; close F; mkdir "d$_"; unlink "t" or die }'"#;
    let (status, out, err) = site.sh(&format!("{churn}; grep -rl scratch .undo/stash/; exit 7"));
    assert!(status == 7 && out.is_empty() && err.contains("500 added"), "{out}{err}");
    site.assert_unchanged();
}
