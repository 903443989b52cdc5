//! The same two curves for databases, through their command-line clients: an UPDATE of N rows, then ROLLBACK or a crash.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use undo_testing::Cluster;

use super::table::{Samples, Table, millis, validity};
use crate::server::Server;
use crate::shell::{self, Process, Run, cmd, retry};

pub(super) const NAMES: [&str; 3] = ["SQLite", "MariaDB", "PostgreSQL"];

enum Database {
    Sqlite(PathBuf),
    Maria(PathBuf, Option<Server>),
    Postgres(Cluster),
}

struct Session(Process, BufReader<ChildStdout>);

impl Session {
    /// Runs `statements`, and returns the value of `expression` after them.
    fn ask(&mut self, statements: &str, expression: &str) -> Result<String> {
        let (input, mut line) = (self.0.0.stdin.as_mut().context("no input")?, String::new());
        input.write_all(format!("{statements} SELECT {expression};\n").as_bytes())?;
        ensure!(self.1.read_line(&mut line)? > 0, "the client stopped at {statements:?}");
        Ok(line.trim().into())
    }

    fn reads_right(&mut self, n: usize) -> Result<bool> {
        Ok(self.ask("", &format!("sum(mode) FROM bench WHERE id IN (1, {n})"))? == if n == 1 { "644" } else { "1288" })
    }
}

impl Database {
    fn create(name: &str, dir: &Path) -> Result<Option<Database>> {
        Ok(match name {
            "SQLite" => shell::is_installed("sqlite3").then(|| Database::Sqlite(dir.join("sqlite"))),
            "MariaDB" if shell::is_installed("mariadbd") => {
                let dir = dir.join("mariadb");
                cmd!("mariadb-install-db", "--no-defaults", format!("--datadir={}", dir.display())).text()?;
                Some(Database::Maria(dir, None))
            }
            "PostgreSQL" if Cluster::programs().is_ok() => Some(Database::Postgres(Cluster::create(None)?)),
            _ => None,
        })
    }

    fn client(&self) -> Command {
        let mut client = Command::new(if let Database::Sqlite(_) = self { "sqlite3" } else { "mariadb" });
        match self {
            Database::Sqlite(path) => _ = client.arg("-bail").arg(path),
            Database::Maria(dir, _) => {
                _ = client.args(["--no-defaults", "-BNn", "--socket=socket", "mysql"]).current_dir(dir)
            }
            Database::Postgres(cluster) => client = cluster.psql(),
        }
        client
    }

    fn start(&mut self) -> Result<Session> {
        let mut client = self.client();
        let mut connect = || {
            let mut process = client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).start()?;
            let output = BufReader::new(process.0.stdout.take().context("no output")?);
            let mut session = Session(process, output);
            session.ask("", "1").map(|_| session)
        };
        let server = match self {
            Database::Sqlite(_) => return connect(),
            Database::Maria(dir, server) => {
                let mut command = Command::new("mariadbd");
                command.args(["--no-defaults", "--skip-networking", "--skip-grant-tables", "--socket=socket"]);
                command.arg(format!("--datadir={}", dir.display())).args(shell::is_root().then_some("--user=root"));
                server.insert(Server::start(&mut command)?)
            }
            Database::Postgres(cluster) => return cluster.start().map_err(Into::into).and_then(|()| connect()),
        };
        server.wait_for(Duration::from_millis(1), connect)
    }

    fn crash(&mut self, session: Session) -> Result<()> {
        match self {
            Database::Sqlite(_) => {}
            Database::Maria(_, server) => *server = None,
            Database::Postgres(cluster) => cluster.crash()?,
        }
        drop(session);
        Ok(())
    }
}

pub(super) fn sweep(scratch: &Path, sizes: &[usize], trials: usize) -> Result<Table> {
    let title =
        "Databases with default settings: ROLLBACK of an UPDATE of N rows, and the restart after a crash in one";
    let mut table = Table::new(
        "databases",
        title,
        &["database", "N", "rollback_ms", "spread", "first_read_ms", "read_spread", "rows"],
    );
    for name in NAMES {
        let Some(mut database) = Database::create(name, scratch)? else {
            println!("{name} is not installed");
            continue;
        };
        let (mut session, bar) =
            (database.start()?, shell::progress(sizes.iter().sum::<usize>() as u64).with_message(name));
        let mut rows = 1;
        session.ask(
            "CREATE TABLE bench (id INTEGER PRIMARY KEY, mode INTEGER); INSERT INTO bench VALUES (1, 644);",
            "1",
        )?;
        for &n in sizes {
            while rows < n {
                session.ask(&format!("INSERT INTO bench SELECT id + {rows}, mode FROM bench;"), "1")?;
                rows *= 2;
            }
            let update = format!("BEGIN; UPDATE bench SET mode = 400 WHERE id <= {n};");
            let ([mut rollback, mut restart], mut is_valid) = (<[Samples; 2]>::default(), true);
            for _ in 0..trials {
                session.ask(&update, "1")?;
                let started = Instant::now();
                session.ask("ROLLBACK;", "1")?;
                rollback.add(millis(started));
                is_valid &= session.reads_right(n)?;

                session.ask(&update, "1")?;
                database.crash(session)?;
                let started = Instant::now();
                session = database.start()?;
                is_valid &= session.reads_right(n)?;
                restart.add(millis(started));
                if let Database::Maria(..) = database {
                    // It goes on undoing after it has opened.
                    let is_idle = |count: String| (count == "0").then_some(()).context("it is still rolling back");
                    retry(Duration::from_millis(200), || {
                        session.ask("", "count(*) FROM information_schema.innodb_trx").and_then(is_idle)
                    })?;
                }
            }
            table.push([
                name.into(),
                n.to_string(),
                rollback.median(),
                rollback.spread(),
                restart.median(),
                restart.spread(),
                validity(is_valid),
            ]);
            bar.inc(n as u64);
        }
    }
    Ok(table)
}
