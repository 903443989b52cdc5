//! Asking each program whether its files are sound.
//!
//! SQLite and make work on copies, since opening a database or building would mend what the walk has left.

use std::collections::HashSet;

use crate::project::Project;

/// Starts a script that goes on in an empty directory beside the root.
const IN_SCRATCH: &str = "rm -rf ../scratch; mkdir ../scratch; cd ../scratch";

pub(crate) struct Judge {
    /// Each line that [`databases`] has given after a step of real work.
    known_rows: HashSet<String>,
}

/// A line for each database: its name, what `integrity_check` says, and a hash of its schema and rows.
fn databases(project: &Project) -> Vec<String> {
    if !project.root().join("small-wal.db").exists() {
        return Vec::new();
    }
    let script = format!(
        "{IN_SCRATCH}; cp ../root/*.db* .
         for db in *.db; do
             set -f
             echo $db $(sqlite3 $db 'pragma synchronous = off; pragma integrity_check(3)' '.sha3sum --schema' 2>&1)
         done"
    );
    project.check(&script).lines().map(String::from).collect()
}

fn is_intact(line: &str) -> bool {
    matches!(line.split(' ').collect::<Vec<_>>()[..], [_name, "ok", _hash])
}

impl Judge {
    pub(crate) fn new(project: &Project) -> Judge {
        let mut judge = Judge { known_rows: HashSet::new() };
        judge.note_rows(project);
        judge.assert_sound(project);
        judge
    }

    /// Records what the databases hold now, as states that they have really had.
    pub(crate) fn note_rows(&mut self, project: &Project) {
        for line in databases(project) {
            assert!(is_intact(&line), "a database is corrupt: {line}");
            self.known_rows.insert(line);
        }
    }

    pub(crate) fn assert_sound(&self, project: &Project) {
        if project.root().join(".git").exists() {
            project.check("git fsck --full --no-dangling");
        }
        for line in databases(project) {
            assert!(is_intact(&line), "a database is corrupt: {line}");
            assert!(self.known_rows.contains(&line), "a database has rows that it never had: {line}");
        }
        if project.root().join("Makefile").exists() {
            let stale = project.check(&format!(
                "{IN_SCRATCH}; find ../root -maxdepth 1 -type f ! -name '*.db*' -exec cp -p -t . {{}} +; make -s
                 for name in a b; do cmp -s $name.src $name.out || echo $name.out; done"
            ));
            assert!(stale.is_empty(), "make takes a stale output as up to date: {stale}");
        }
    }
}
