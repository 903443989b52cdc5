//! Trees that are deeper than 256, with paths longer than `PATH_MAX`.

use crate::site::Site;

/// `find` goes to any depth. Its `%p` would make the listing quadratic.
const LISTING: &str =
    r"find . -name .undo -prune -o -type d -printf '%d %f %m %i\n' -o -printf '%d %f %y %m %i %s %T@\n' | sort";

/// Makes a chain of directories at `top`, with a file at its end.
fn chain(top: &str, depth: usize, name_len: usize) -> String {
    let name = "n".repeat(name_len);
    format!(
        "mkdir -p {top}/$(printf '{name}/%.0s' $(seq {depth})) && find {top} -empty -execdir sh -c 'echo old > $0/f' {{}} ';'"
    )
}

fn shapes() -> [(usize, usize); 2] {
    [(300, 1), (280, 60)]
}

#[test]
fn tools_work_at_any_depth_and_are_undone() {
    for site in Site::alone_and_with_a_daemon() {
        for (depth, name_len) in shapes() {
            site.bare(&chain("a", depth, name_len));
            let before = site.bare(LISTING);
            let scripts = [
                "rm -r a".into(),
                "chmod -R g+w a && find a -delete".into(),
                "find a -name f -execdir sh -c 'echo new >> f && touch f && cp -p f g && mv g h && ln h i && mkdir d && mv d e && : > e/x' ';' && find a -name x | grep -q .".into(),
                format!("{} && mv b c && rm -r c", chain("b", depth, name_len)),
                format!("{} && chmod -R g+w ../out && rm -r ../out", chain("../out", depth, name_len)),
            ];
            for script in scripts {
                let (status, _, err) = site.sh(&format!("{script} && exit 7"));
                assert_eq!(status, 7, "{script:.60}: {err:.300}");
                assert!(site.bare(LISTING) == before, "{script:.60}");
            }
            assert_eq!(site.sh("rm -r a").0, 0);
            site.assert_unchanged();
        }
    }
}

#[test]
fn a_deep_file_is_changed_through_a_descriptor() {
    let site = Site::new();
    site.bare(&format!("{}; {}", chain("a", 30, 200), chain("../out", 30, 200)));
    let before = site.bare(LISTING);
    let (status, _, err) = site.sh("find a ../out -name f -execdir sh -c 'chmod 604 /dev/stdin < f' ';'; exit 7");
    assert_eq!((status, site.bare(LISTING)), (7, before), "{err}");
    assert!(
        err.contains("1 modified; 1 path outside the root changed\n")
            && site.bare("find ../out -name f -printf %m") == "604",
        "{err}"
    );
}

#[test]
fn the_removal_of_a_deep_tree_is_shown_as_a_patch() {
    let site = Site::new();
    site.bare(&chain("a", 400, 12));
    assert_eq!(site.call(&["run", "--hold", "h", "rm", "-r", "a"]).0, 0);
    let (status, patch, err) = site.call(&["diff", "--patch", "h"]);
    assert_eq!((status, patch.matches("directory removed").count()), (0, 401), "{err:.300}");
    assert!(patch.contains("\n-old\n"));
    assert_eq!(site.call(&["commit", "h"]).0, 0);
}
