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
fn an_entry_of_history_holds_the_only_copy() {
    let site = Site::new();
    site.bare("echo SECRET > conf");
    assert_eq!(site.sh("echo new > conf").0, 0);
    assert!(!site.holders_of("SECRET").contains("/log/"));
    assert_eq!((site.call(&["undo"]).0, &*site.read("conf")), (0, "SECRET\n"));
}
