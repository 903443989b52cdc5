//! The extension, from psql: the three experiments that a reviewer made of the PostgreSQL patch series, and what the
//! extension costs. Each trial checks the files afterwards.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use undo_rpc::{Client, Op};
use undo_testing::Cluster;

use super::table::{Samples, Table, figure, millis, validity};
use crate::shell::{Process, Run};

/// The reviewer's figures for the patch series, from other hardware: N, its ROLLBACK, and its undo before opening, in ms.
const PUBLISHED: [(usize, &str, &str); 4] =
    [(200, "0.37", "-"), (2000, "2.59", "1.5"), (32_000, "37.6", "17.5"), (128_000, "-", "72.0")];
const THRESHOLDS: [u32; 3] = [65_536, 1_000_000_000, 1];
const KNEE: [usize; 6] = [300, 400, 500, 600, 700, 800];
/// Above this, a size gets one trial, and only the default threshold.
const LARGE: usize = 32_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Files {
    /// The reviewer's workload. Only its first change is logged here.
    One,
    Distinct,
}

impl Files {
    fn name(self) -> String {
        if self == Files::One { "one file" } else { "distinct files" }.into()
    }

    /// The number of the file that the `n`th call changes.
    fn nth(self, n: usize) -> usize {
        if self == Files::One { 0 } else { n }
    }

    fn chmods(self, n: usize) -> String {
        let path = if self == Files::One { "'d0/f0'" } else { "format('d%s/f%s', n / 1000, n)" };
        format!("SELECT count(undo.chmod({path}, '0600')) FROM generate_series(0, {n} - 1) n;")
    }
}

fn path(file: usize) -> String {
    format!("d{}/f{file}", file / 1000)
}

pub(super) struct Site {
    cluster: Cluster,
    root: PathBuf,
    trials: usize,
}

/// A psql that stays open.
struct Session(Process, BufReader<std::process::ChildStdout>);

impl Session {
    /// Runs one statement, and returns the time that psql gives for it, in ms.
    fn time(&mut self, sql: &str) -> Result<f64> {
        writeln!(self.0.0.stdin.as_mut().context("psql has no input")?, "{sql}")?;
        let time = |line: String| line.strip_prefix("Time: ")?.split(' ').next()?.parse().ok();
        (&mut self.1).lines().map_while(Result::ok).find_map(time).with_context(|| format!("psql has failed at {sql}"))
    }
}

impl Site {
    /// The server's user must be able to reach its files, so they lie in the temporary directory.
    pub(super) fn new(files: usize, trials: usize) -> Result<Site> {
        let mut cluster = Cluster::create(None)?;
        let root = cluster.dir().join("root");
        Cluster::make_dir(&root)?;
        let owner = root.metadata()?;
        for file in 0..files.max(KNEE[KNEE.len() - 1]) {
            if file % 1000 == 0 {
                Cluster::make_dir(&root.join(path(file)).with_file_name(""))?;
            }
            let made = File::create(root.join(path(file)))?;
            made.set_permissions(fs::Permissions::from_mode(0o644))?;
            std::os::unix::fs::fchown(&made, Some(owner.uid()), Some(owner.gid()))?;
        }
        rustix::fs::syncfs(File::open(&root)?)?;
        cluster.load_undo(&root)?;
        cluster.start()?;
        cluster.query("CREATE EXTENSION undo").context("run `cargo xtask pg-install` first")?;
        Ok(Site { cluster, root, trials })
    }

    fn session(&self) -> Result<Session> {
        let mut psql = self
            .cluster
            .psql()
            .args(["-c", "\\timing on", "-f", "-"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .start()?;
        let output = BufReader::new(psql.0.stdout.take().context("psql has no output")?);
        Ok(Session(psql, output))
    }

    fn trials_of(&self, n: usize) -> usize {
        if n > 4 * LARGE { 1 } else { self.trials }
    }

    fn reads_right(&self, file: usize) -> Result<bool> {
        Ok(self.cluster.query(&format!("SELECT mode FROM undo.stat('{}')", path(file)))? == "0644")
    }

    fn is_restored(&self, files: usize) -> Result<bool> {
        self.cluster.query("SELECT undo.drain()")?;
        (0..=files)
            .try_fold(true, |so_far, file| Ok(so_far && self.root.join(path(file)).metadata()?.mode() & 0o777 == 0o644))
    }

    /// An open transaction that has made `n` chmods.
    fn in_flight(&self, files: Files, n: usize, threshold: u32) -> Result<Session> {
        let mut session = self.session()?;
        for sql in [&format!("SET undo.instant_abort_threshold = {threshold};"), "BEGIN;", &files.chmods(n)] {
            session.time(sql)?;
        }
        ensure!(
            n == 0 || self.root.join(path(files.nth(n - 1))).metadata()?.mode() & 0o777 == 0o600,
            "nothing has changed"
        );
        Ok(session)
    }

    fn rollback_row(&self, files: Files, threshold: u32, n: usize) -> Result<[String; 7]> {
        let (mut times, mut is_valid) = (Samples::default(), true);
        for _ in 0..self.trials_of(n) {
            times.add(self.in_flight(files, n, threshold)?.time("ROLLBACK;")?);
            is_valid &= self.reads_right(0)? && self.is_restored(files.nth(n - 1))?;
        }
        let published = PUBLISHED.iter().find(|row| row.0 == n && files == Files::One).map_or("-", |row| row.1);
        Ok([
            files.name(),
            threshold.to_string(),
            n.to_string(),
            times.median(),
            times.spread(),
            published.into(),
            validity(is_valid),
        ])
    }

    fn rollback_table(name: &'static str, title: &'static str) -> Table {
        Table::new(
            name,
            title,
            &["workload", "threshold", "N", "rollback_ms", "spread", "patch_on_other_hardware_ms", "files"],
        )
    }

    pub(super) fn rollbacks(&self, sizes: &[usize]) -> Result<Table> {
        let mut table = Site::rollback_table("postgres-rollback", "ROLLBACK from psql, after N calls of undo.chmod");
        for files in [Files::One, Files::Distinct] {
            for threshold in THRESHOLDS {
                let is_wanted = |n: usize| n <= LARGE || threshold == THRESHOLDS[0] && files == Files::Distinct;
                for &n in sizes.iter().filter(|&&n| is_wanted(n)) {
                    table.push(self.rollback_row(files, threshold, n)?);
                }
            }
        }
        Ok(table)
    }

    pub(super) fn knee(&self) -> Result<Table> {
        let mut table = Site::rollback_table("postgres-knee", "The same around the default threshold");
        for n in KNEE {
            table.push(self.rollback_row(Files::Distinct, THRESHOLDS[0], n)?);
        }
        Ok(table)
    }

    pub(super) fn restarts(&mut self, sizes: &[usize]) -> Result<Table> {
        let header =
            ["workload", "N", "first_read_ms", "spread", "over_nothing", "patch_undo_on_other_hardware_ms", "files"];
        let mut table =
            Table::new("postgres-restart", "From the start after an immediate stop to the first right read", &header);
        let of_one_file = sizes.iter().filter(|&&n| PUBLISHED.iter().any(|row| row.0 == n && row.2 != "-"));
        let distinct = [&0].into_iter().chain(sizes).map(|&n| (Files::Distinct, n));
        let mut base = None;
        for (files, n) in distinct.chain(of_one_file.map(|&n| (Files::One, n))) {
            let (mut times, mut is_valid) = (Samples::default(), true);
            for _ in 0..self.trials_of(n) {
                let session = self.in_flight(files, n, THRESHOLDS[0])?;
                self.cluster.crash()?;
                drop(session);
                let began = Instant::now();
                self.cluster.start()?;
                is_valid &= self.reads_right(0)?;
                times.add(millis(began));
                is_valid &= self.is_restored(files.nth(n.saturating_sub(1)))?;
            }
            let ratio = figure(times.middle() / *base.get_or_insert(times.middle()));
            let published = PUBLISHED.iter().find(|row| row.0 == n && files == Files::One).map_or("-", |row| row.2);
            table.push([
                files.name(),
                n.to_string(),
                times.median(),
                times.spread(),
                ratio,
                published.into(),
                validity(is_valid),
            ]);
        }
        Ok(table)
    }

    /// So many single calls, from psql and through the protocol, in ms.
    fn single_calls(&self, n: usize) -> Result<[f64; 2]> {
        let mut session = self.session()?;
        session.time("BEGIN;")?;
        let ours = session.time(&Files::One.chmods(n))?;
        session.time("ROLLBACK;")?;
        let mut client = Client::find(&self.root)?.context("the root is not served")?;
        client.begin()?;
        let began = Instant::now();
        (0..n).try_for_each(|_| client.apply([Op::Chmod { path: path(0).into(), mode: 0o600 }]))?;
        let theirs = millis(began);
        Ok(client.rollback(true).map(|_| [ours, theirs])?)
    }

    /// A row and a file in one transaction, and a row and then a durable replace, in ms for each.
    fn rows_and_files(&self) -> Result<[f64; 2]> {
        const COMMITS: u32 = 300;
        let (mut client, data) =
            (postgres::Client::connect(&self.cluster.address(), postgres::NoTls)?, vec![1u8; 4096]);
        client.batch_execute("CREATE TABLE IF NOT EXISTS documents (name text)")?;
        let row = client.prepare("INSERT INTO documents VALUES ('report')")?;
        let both = client
            .prepare("WITH row AS (INSERT INTO documents VALUES ('report')) SELECT undo.put('report', $1::bytea)")?;
        let began = Instant::now();
        (0..COMMITS).try_for_each(|_| client.execute(&both, &[&data]).map(drop))?;
        client.batch_execute("SELECT undo.drain()")?;
        let (ours, began) = (millis(began), Instant::now());
        for _ in 0..COMMITS {
            client.execute(&row, &[])?;
            replace(self.cluster.dir(), &data)?;
        }
        Ok([ours, millis(began)].map(|time| time / f64::from(COMMITS)))
    }

    pub(super) fn costs(&self) -> Result<Table> {
        let mut plain = Cluster::create(None)?;
        plain.start()?;
        let clusters = [&self.cluster, &plain];
        clusters.iter().try_for_each(|cluster| cluster.command("pgbench").args(["-iq"]).text().map(drop))?;
        let pgbench = || Ok([latency(clusters[0])?, latency(clusters[1])?]);

        let header = ["work", "ours_ms", "spread", "beside", "beside_ms", "ratio", "target"];
        let mut table = Table::new("postgres-costs", "What the extension costs", &header);
        let mut race = |[work, beside, target]: [&str; 3], trials, trial: &dyn Fn() -> Result<[f64; 2]>| {
            let [mut ours, mut theirs, mut ratios] = <[Samples; 3]>::default();
            for _ in 0..trials {
                let [own, other] = trial()?;
                [(&mut ours, own), (&mut theirs, other), (&mut ratios, own / other)]
                    .into_iter()
                    .for_each(|(all, it)| all.add(it));
            }
            table.push([
                work.into(),
                ours.median(),
                ours.spread(),
                beside.into(),
                theirs.median(),
                ratios.median(),
                target.into(),
            ]);
            Ok::<_, anyhow::Error>(())
        };
        race(["32,000 chmods of one file", "through the protocol", "at most 1.5"], self.trials, &|| {
            self.single_calls(LARGE)
        })?;
        race(["a row and a 4 KiB file", "a row, then a durable replace", "at most 2.5"], self.trials, &|| {
            self.rows_and_files()
        })?;
        race(["pgbench, select only", "without the extension", "at most 1.02"], 20 * self.trials, &pgbench)?;
        Ok(table)
    }
}

fn replace(dir: &Path, data: &[u8]) -> std::io::Result<()> {
    let mut file = File::create(dir.join("report.new"))?;
    file.write_all(data).and_then(|()| file.sync_all())?;
    fs::rename(dir.join("report.new"), dir.join("report"))?;
    File::open(dir)?.sync_all()
}

/// The time of the cheapest transaction that pgbench has, in ms. Many short trials in turn even out the machine's moods.
fn latency(cluster: &Cluster) -> Result<f64> {
    let report = cluster.command("pgbench").args(["--select-only", "--no-vacuum", "--transactions=1500"]).text()?;
    let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse::<f64>().ok());
    rate.map(|rate| 1e3 / rate).context("pgbench gives no rate")
}
