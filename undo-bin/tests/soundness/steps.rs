//! What the programs do, as shell scripts.
//!
//! In a script, `$N` is the number of the step, `$SOURCE` a source file and `$DB` a database. git may refuse a step, as
//! when there is no stash to pop.

use fastrand::Rng;

const SOURCES: [&str; 2] = ["a.src", "b.src"];
const DATABASE_FILES: [&str; 4] = ["small-journal.db", "small-wal.db", "large-journal.db", "large-wal.db"];

/// One program's part in a walk.
pub(crate) struct Topic {
    pub(crate) set_up: &'static str,
    pub(crate) under_run: &'static [&'static str],
    pub(crate) outside: &'static [&'static str],
}

/// One of `scripts`, with its variables set.
pub(crate) fn script(rng: &mut Rng, scripts: &[&str], step: usize) -> String {
    let [source, db, script] = [&SOURCES[..], &DATABASE_FILES, scripts].map(|all| all[rng.usize(..all.len())]);
    format!("N={step} SOURCE={source} DB={db}; {script}")
}

const COMMIT: &str = "echo $N >> $SOURCE; git commit -qam $N";

pub(crate) const GIT: Topic = Topic {
    set_up: r"git init -qb main; printf '%s\n' '*.out' '*.db*' /trees > .git/info/exclude
              for n in 1 2 3; do echo $n >> a.src; echo $n >> b.src; git add '*.src'; git commit -qm $n; done",
    under_run: &[
        COMMIT,
        COMMIT,
        "echo $N > new$N; git add new$N; git commit -qm $N",
        "echo $N >> $SOURCE; git add $SOURCE",
        "echo $N >> $SOURCE; git commit -qa --amend -m $N",
        "git branch branch$N",
        "git checkout -qb branch$N HEAD~; echo $N >> $SOURCE; git commit -qam $N",
        "git checkout -q main; git branch --format='%(refname:short)' --list 'branch*' | xargs -r git branch -qD",
        "git reset -q --hard HEAD~",
        "echo $N >> $SOURCE; git stash -q",
        "git stash pop -q",
        "git gc -q",
        "git reflog expire --expire=now --all; git gc -q --prune=now",
        "git worktree add -qb tree$N trees/$N",
    ],
    outside: &[
        "git branch backup$N",
        "git branch backup$N",
        "git tag light$N",
        "git tag -am $N tag$N",
        COMMIT,
        "echo $N > staged$N; git add staged$N",
        "touch $SOURCE; git status -s",
        "echo $N >> $SOURCE; git stash -q",
        "for tree in trees/*; do [ ! -d $tree ] || git -C $tree checkout -q --detach main; done",
    ],
};

const INSERT: &str = r#"sqlite3 $DB "insert into t select printf('%d %.900c', $N, 'i') from t limit 20""#;
const UPDATE: &str = r#"sqlite3 $DB "update t set x = '$N' || x where rowid % 7 = $N % 7""#;
/// In WAL mode it leaves its commit in the `-wal` file.
const NO_CHECKPOINT: &str =
    r#"sqlite3 $DB '.dbconfig no_ckpt_on_close on' "update t set x = '$N' || x where rowid % 90 = $N""#;
/// With so small a cache it has written pages by the time that it is killed, so the next reader needs its journal.
const KILLED: &str = r#"! sqlite3 $DB 'pragma cache_size = 2' begin "update t set x = '$N' || x where rowid < 150" \
                        '.shell kill -KILL $PPID'"#;

pub(crate) const DATABASES: Topic = Topic {
    // The large ones are over 4 MiB.
    set_up: r#"for size in small:200 large:2500; do for mode in journal:delete wal:wal; do
                   sqlite3 ${size%:*}-${mode%:*}.db "pragma journal_mode = ${mode#*:}; create table t(x);
                       create index i on t(x); insert into t select printf('%d %.900c', value, 's')
                       from generate_series(1, ${size#*:})"
               done; done
               [ $(stat -c %s large-wal.db) -gt 4194304 ]"#,
    under_run: &[
        INSERT,
        UPDATE,
        NO_CHECKPOINT,
        r#"sqlite3 $DB "delete from t where rowid % 30 = $N; vacuum""#,
        r#"sqlite3 $DB "create table t$N as select * from t limit 50; create index i$N on t$N(x)""#,
        r#"for db in *.db; do sqlite3 $db "update t set x = '$N' || x where rowid % 40 = $N"; done"#,
    ],
    outside: &[INSERT, NO_CHECKPOINT, NO_CHECKPOINT, KILLED, "sqlite3 $DB 'select count(*) from t'"],
};

const MAKEFILE: &str = r"printf 'all: a.out b.out\n%%.out: %%.src\n\tcp $< $@\n' > Makefile
                         echo 0 >> a.src; echo 0 >> b.src; make -s";
const APPEND: &str = "echo $N >> $SOURCE";
const REPLACE: &str = "sed -i 1s/^/$N/ $SOURCE";

/// History has only the edits, and make runs outside it.
pub(crate) const EDITS: Topic = Topic {
    set_up: MAKEFILE,
    under_run: &[APPEND, REPLACE, "echo $N | tee a.src b.src"],
    outside: &["make -s", "make -s", "make -s", APPEND],
};

/// History has make's outputs too.
pub(crate) const BUILDS: Topic = Topic {
    set_up: MAKEFILE,
    under_run: &[APPEND, REPLACE, "make -s", "echo $N >> $SOURCE; make -s", "rm -f *.out"],
    outside: &["make -s", "make -s", APPEND],
};
