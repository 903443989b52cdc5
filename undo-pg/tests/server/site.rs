//! A cluster with the extension, and its root.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use postgres::{Client, NoTls, SimpleQueryMessage};
use undo_testing::{Cluster, Signal};

pub(crate) struct Site {
    pub(crate) cluster: Cluster,
    pub(crate) root: PathBuf,
}

pub(crate) struct Session(pub(crate) Client);

impl Session {
    /// The last statement's rows, with `|` between columns and a space between rows; or the SQLSTATE and message.
    pub(crate) fn attempt(&mut self, sql: &str) -> Result<String, String> {
        let error = |error: postgres::Error| {
            error.as_db_error().map_or(error.to_string(), |it| format!("{} {}", it.code().code(), it.message()))
        };
        let mut rows = Vec::new();
        for message in self.0.simple_query(sql).map_err(error)? {
            match message {
                SimpleQueryMessage::RowDescription(_) => rows.clear(),
                SimpleQueryMessage::Row(row) => {
                    rows.push(Vec::from_iter((0..row.len()).map(|it| row.get(it).unwrap_or("null"))).join("|"))
                }
                _ => {}
            }
        }
        Ok(rows.join(" "))
    }

    #[track_caller]
    pub(crate) fn sql(&mut self, sql: &str) -> String {
        self.attempt(sql).map_err(|error| format!("{sql}: {error}")).unwrap()
    }

    /// `wanted` is a SQLSTATE, and may go on with a part of the message.
    #[track_caller]
    pub(crate) fn fails(&mut self, sql: &str, wanted: &str) {
        let ((code, words), error) = (wanted.split_at(5), self.attempt(sql).expect_err(sql));
        assert!(error.starts_with(code) && error.contains(words.trim()), "{sql}: {error}");
    }

    #[track_caller]
    pub(crate) fn text(&mut self, path: &str) -> String {
        self.sql(&format!("SELECT convert_from(undo.read('{path}'), 'utf8')"))
    }
}

#[track_caller]
pub(crate) fn eventually(mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < Duration::from_secs(120), "it has not come about");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Site {
    /// It has a table `t` whose unique constraint is checked at commit, and a file `f` that holds "old".
    pub(crate) fn new() -> Site {
        let mut cluster = Cluster::create(None).unwrap();
        let root = cluster.dir().join("root");
        Cluster::make_dir(&root).and_then(|()| cluster.load_undo(&root)).unwrap();
        cluster.configure("recovery_init_sync_method = syncfs").and_then(|()| cluster.start()).unwrap();
        let site = Site { cluster, root };
        site.session().sql("CREATE EXTENSION undo; CREATE TABLE t (x int UNIQUE DEFERRABLE INITIALLY DEFERRED); SELECT undo.put('f', 'old')");
        site
    }

    pub(crate) fn session(&self) -> Session {
        self.session_with("")
    }

    /// It waits for a server that is recovering.
    pub(crate) fn session_with(&self, settings: &str) -> Session {
        let (address, mut client) = (format!("{} {settings}", self.cluster.address()), None);
        eventually(|| Client::connect(&address, NoTls).map(|it| client = Some(it)).is_ok());
        Session(client.unwrap())
    }

    /// What a program finds that reads the directory.
    pub(crate) fn on_disk(&self, path: &str) -> String {
        std::fs::read_to_string(self.root.join(path)).unwrap()
    }

    pub(crate) fn crash(&mut self) {
        self.cluster.crash().and_then(|()| self.cluster.start()).unwrap();
    }

    /// Runs a shell script in the cluster's directory, while the server is stopped.
    pub(crate) fn while_stopped(&mut self, script: &str) {
        self.cluster.stop(Signal::INT).unwrap();
        let mut shell = Cluster::as_its_user(std::process::Command::new("sh"));
        assert!(shell.args(["-ec", script]).current_dir(self.cluster.dir()).status().unwrap().success());
        self.cluster.start().unwrap();
    }

    pub(crate) fn signal_worker(&self, signal: Signal) {
        let pid = self.session().sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'undo worker'");
        self.cluster.signal(pid.parse().unwrap(), signal).unwrap();
        // The other threads go on until one of them has taken the signal.
        let is_stopped = |task: std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("status")).is_ok_and(|status| status.contains("(stopped)"))
        };
        eventually(|| {
            signal != Signal::STOP || std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().all(is_stopped)
        });
    }
}
