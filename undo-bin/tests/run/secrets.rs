//! What history does not keep is in none of the store's files.

use crate::site::Site;

impl Site {
    /// The files beside and in the root that hold `text`.
    fn holders_of(&self, text: &str) -> String {
        self.bare(&format!("grep -rla {text} .. || test $? = 1"))
    }
}

#[test]
fn old_bytes_are_gone_when_a_command_without_history_exits() {
    for site in Site::alone_and_with_a_daemon() {
        site.bare("echo NEEDED > mapped");
        assert_eq!(site.sh_with("--hold h", "echo new > mapped").0, 0);
        for script in ["echo new > conf", "truncate -s0 conf", "sed -i d conf", "rm conf", "echo new >> conf; rm conf"]
        {
            site.bare("yes SECRET | head -c 100000 > conf");
            assert_eq!(site.sh_with("--no-history", script).0, 0);
            assert_eq!(site.holders_of("SECRET"), "", "{script}");
        }
        let (status, dump, err) = site.call(&["dump"]);
        assert!(status == 0 && dump.contains("now erased"), "{dump}{err}");
        assert_eq!((site.call(&["rollback", "h"]).0, &*site.read("mapped")), (0, "NEEDED\n"));
    }
}

#[test]
fn the_log_holds_old_bytes_no_longer_than_history_does() {
    for deletion in [&["forget", "@1"][..], &["retention", "--days", "0"]] {
        let site = Site::new();
        site.bare("echo SECRET > conf");
        assert_eq!(site.sh("echo new > conf").0, 0);
        assert_eq!(site.call(&["cat", "conf", "--before", "@1"]).1, "SECRET\n");
        assert_eq!((site.call(deletion).0, site.call(&["log"]).0), (0, 0));
        assert_eq!(site.holders_of("SECRET"), "", "{deletion:?}");
    }
}

#[test]
fn bytes_that_an_entry_does_not_hold_are_gone_when_the_command_exits() {
    for script in [
        "cp -p conf copy; cat copy > conf; touch -r copy conf; rm copy; touch new",
        "for f in 1 2 3 4 5 6; do echo > $f; done",
    ] {
        let site = Site::new();
        site.bare("echo SECRET > conf; seq 6 | xargs touch");
        assert_eq!(site.sh(script).0, 0);
        let holders = site.holders_of("SECRET");
        assert!(!holders.contains("/log/") || holders.contains("/manifest"), "{script}: {holders}");
    }
}
