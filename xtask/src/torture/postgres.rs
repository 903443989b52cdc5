//! Kills and power cuts under the PostgreSQL extension.
//!
//! Clients give rows ever higher versions, and write each row's version to the file of its key. After each blow every
//! file must hold its row's version, no acknowledged commit may be lost, and nothing may stay in doubt.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use postgres::error::SqlState;
use postgres::{Client, NoTls};
use rustix::process::{Pid, Signal, kill_process};
use undo_testing::Cluster;

use crate::image::Image;
use crate::shell::{self, retry};

const KEYS: usize = 12;
const WRITERS: usize = 4;
/// A file is its version, padded to so many bytes.
const SIZE: usize = 5000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How often to kill a backend, the worker or the whole server
    #[arg(long, default_value_t = 500)]
    kills: u64,
    /// How often to cut the power of both disks (needs root)
    #[arg(long, default_value_t = 200)]
    cuts: u64,
    /// The seed of the choices. Timing varies all the same
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, Debug)]
enum Blow {
    KillBackend,
    TerminateBackend,
    KillWorker,
    TerminateWorker,
    ImmediateStop,
    FastStop,
    PowerCut,
}

const KILLS: [Blow; 6] = [
    Blow::KillBackend,
    Blow::TerminateBackend,
    Blow::KillWorker,
    Blow::TerminateWorker,
    Blow::ImmediateStop,
    Blow::FastStop,
];

#[derive(Default)]
struct Work {
    address: String,
    /// The highest version of each key whose commit was acknowledged.
    acknowledged: [AtomicI64; KEYS],
    /// The same for each writer's own file, which has no row.
    rowless: [AtomicI64; WRITERS],
    commits: AtomicU64,
    is_over: AtomicBool,
}

fn content(version: impl std::fmt::Display) -> String {
    format!("rpad(({version})::text, {SIZE})")
}

fn version_in(path: &str) -> String {
    format!("trim(convert_from(undo.read({path}), 'utf8'))::bigint")
}

impl Work {
    fn connect(&self) -> Result<Client, postgres::Error> {
        Client::connect(&self.address, NoTls)
    }

    fn transact(&self, client: &mut Client, writer: usize, rng: &mut Rng) -> Result<(), postgres::Error> {
        let synchronous = if rng.bool() { "on" } else { "off" };
        client.batch_execute(&format!("BEGIN; SET LOCAL synchronous_commit = {synchronous}"))?;
        let (mut versions, is_rowless) = (Vec::new(), rng.u8(..8) == 0);
        if is_rowless {
            let version = self.rowless[writer].load(Relaxed) + 1;
            client.batch_execute(&format!("SELECT undo.put('own{writer}', {})", content(version)))?;
            versions.push((&self.rowless[writer], version));
        }
        for key in (0..KEYS).filter(|_| !is_rowless).filter(|_| rng.u8(..5) == 0).collect::<Vec<_>>() {
            let update = format!("UPDATE docs SET version = version + 1 WHERE key = {key} RETURNING version");
            let version: i64 = client.query_one(&update, &[])?.get(0);
            let (path, data) = (format!("'{key}'"), content(version));
            client.batch_execute(&match rng.u8(..4) {
                0 => format!("SELECT undo.put({path}, {data})"),
                1 => format!("SELECT undo.write({path}, {data}, 0)"),
                2 => format!("SELECT undo.unlink({path}); SAVEPOINT s; SELECT undo.create({path}, {data}); RELEASE s"),
                _ => format!(
                    "SELECT undo.put({path}, {data}); SAVEPOINT s; SELECT undo.write({path}, 'wrong', 0); ROLLBACK TO s"
                ),
            })?;
            versions.push((&self.acknowledged[key], version));
        }
        let (commits, gid) = (rng.u8(..5) > 0, rng.u64(..));
        let verb = if commits { "COMMIT" } else { "ROLLBACK" };
        if rng.u8(..4) == 0 {
            client.batch_execute(&format!("PREPARE TRANSACTION '{gid}'"))?;
            client.batch_execute(&format!("{verb} PREPARED '{gid}'"))?;
        } else {
            client.batch_execute(verb)?;
        }
        versions.into_iter().filter(|_| commits).for_each(|(known, version)| _ = known.fetch_max(version, Relaxed));
        self.commits.fetch_add(commits.into(), Relaxed);
        Ok(())
    }

    /// Runs `step` until a blow ends it. Any other error is a fault.
    fn repeat(&self, mut step: impl FnMut(&mut Client) -> Result<()>) -> Result<()> {
        let outcome = self.connect().map_err(Into::into).and_then(|mut client| {
            client.batch_execute("SET lock_timeout = 500; SET undo.lock_timeout = 500")?;
            (0..).take_while(|_| !self.is_over.load(Relaxed)).try_for_each(|_| step(&mut client))
        });
        let Err(error) = outcome else { return Ok(()) };
        let is_expected = |error: &postgres::Error| {
            let is_blow =
                |code: &SqlState| ["08", "40", "55", "57", "58030"].iter().any(|it| code.code().starts_with(it));
            error.code().is_none_or(is_blow)
        };
        if error.downcast_ref().is_some_and(is_expected) { Ok(()) } else { Err(error) }
    }

    /// Nobody sees a row without its file.
    fn read(&self, client: &mut Client) -> Result<()> {
        for row in client.query(&format!("SELECT key, version, {} FROM docs", version_in("key::text")), &[])? {
            let (key, version, file): (i32, i64, i64) = (row.get(0), row.get(1), row.get(2));
            ensure!(file >= version, "row {key} is seen at version {version}, and its file at {file}");
        }
        Ok(())
    }

    /// Decides what waits for `COMMIT PREPARED`, and compares rows and files, as the extension and as the disk has them.
    fn check(&self, root: &Path, rng: &mut Rng) -> Result<()> {
        let mut client = retry(Duration::from_millis(5), || {
            let mut client = self.connect()?;
            let others =
                "SELECT FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
            ensure!(client.query(others, &[])?.is_empty(), "a backend is still at work");
            Ok(client.batch_execute("SELECT undo.exists('.')").map(|()| client)?)
        })?;
        for row in client.query("SELECT gid FROM pg_prepared_xacts", &[])? {
            let verb = if rng.bool() { "COMMIT" } else { "ROLLBACK" };
            client.batch_execute(&format!("{verb} PREPARED '{}'", row.get::<_, &str>(0)))?;
        }
        let mut wanted = BTreeMap::new();
        for row in client.query(&format!("SELECT key, version, {} FROM docs", version_in("key::text")), &[])? {
            let (key, version, file): (i32, i64, i64) = (row.get(0), row.get(1), row.get(2));
            let least = self.acknowledged[key as usize].swap(version, Relaxed);
            ensure!(file == version && version >= least, "key {key}: row {version}, file {file}, acknowledged {least}");
            wanted.insert(key.to_string(), version);
        }
        for (writer, acknowledged) in self.rowless.iter().enumerate() {
            let file: i64 = client.query_one(&format!("SELECT {}", version_in(&format!("'own{writer}'"))), &[])?.get(0);
            let least = acknowledged.swap(file, Relaxed);
            ensure!((least..=least + 1).contains(&file), "own{writer} holds {file}, and {least} was acknowledged");
            wanted.insert(format!("own{writer}"), file);
        }

        client.batch_execute("SELECT undo.drain()")?;
        if let Some(left) = client.query("SELECT t::text FROM undo.transactions t", &[])?.first() {
            bail!("a transaction is left: {}", left.get::<_, &str>(0));
        }
        let mut found = BTreeMap::new();
        for entry in std::fs::read_dir(root)? {
            let (name, path) = entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))?;
            if name != undo_home::STORE_DIR {
                found
                    .insert(name, std::fs::read_to_string(&path)?.trim().parse().with_context(|| format!("{path:?}"))?);
            }
        }
        ensure!(found == wanted, "the disk has {found:?}, and should have {wanted:?}");
        Ok(())
    }
}

/// A cluster and its root, each on a disk of its own if the power is to be cut.
struct Site {
    cluster: Cluster,
    root: PathBuf,
    disks: Vec<Image>,
}

impl Site {
    fn new(has_disks: bool) -> Result<Site> {
        let disks = (0..if has_disks { 2 } else { 0 }).map(|_| Image::for_any_user("ext4", 600 << 20));
        let disks = disks.collect::<Result<Vec<_>>>()?;
        let mut cluster = Cluster::create(disks.first().map(|disk| disk.mount_point().join("data")).as_deref())?;
        let root = disks.last().map_or(cluster.dir().into(), Image::mount_point).join("root");
        Cluster::make_dir(&root)?;
        cluster.load_undo(&root)?;
        cluster.configure("recovery_init_sync_method = syncfs\nshared_buffers = 16MB\nmax_wal_size = 64MB")?;
        disks.iter().try_for_each(Image::remount)?;
        cluster.start()?;
        cluster.query(&format!(
            "CREATE EXTENSION undo; CREATE TABLE docs AS SELECT generate_series(0, {KEYS} - 1) AS key, 0::bigint AS version;
             SELECT undo.put(key::text, {zero}) FROM docs;
             SELECT undo.put('own' || writer, {zero}) FROM generate_series(0, {WRITERS} - 1) writer",
            zero = content(0)
        ))?;
        Ok(Site { cluster, root, disks })
    }

    /// Signals one of this cluster's processes of that type.
    fn signal(&self, work: &Work, backend_type: &str, signal: Signal) -> Result<()> {
        let query =
            "SELECT pid FROM pg_stat_activity WHERE backend_type = $1 AND pid <> pg_backend_pid() ORDER BY random()";
        let pids = work.connect()?.query(query, &[&backend_type])?;
        let own = self.cluster.processes()?;
        let Some(pid) = pids.iter().filter_map(|row| Pid::from_raw(row.get(0))).find(|pid| own.contains(pid)) else {
            return Ok(());
        };
        send(pid, signal)?;
        retry(Duration::from_millis(1), || {
            ensure!(!self.cluster.processes()?.contains(&pid), "it is still there");
            Ok(())
        })
    }

    /// Stops every process first, so that none acknowledges anything afterwards.
    fn cut_power(&mut self) -> Result<()> {
        let state = |pid: Pid| {
            let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("stat")).ok());
            stats.filter_map(|stat| stat.rsplit(") ").next()?.chars().next()).collect::<String>()
        };
        let reach = |pids: &[Pid], signal, states: &str| {
            pids.iter().try_for_each(|&pid| send(pid, signal))?;
            let began = Instant::now();
            // A thread that is exiting waits for its io_uring worker, and so never stops. It acknowledges nothing either.
            while pids.iter().any(|&pid| !state(pid).chars().all(|it| states.contains(it)))
                && began.elapsed().as_secs() < 5
            {
                std::thread::sleep(Duration::from_micros(200));
            }
            Ok::<_, anyhow::Error>(())
        };
        reach(&self.cluster.processes()?[..1], Signal::STOP, "T")?;
        let all = self.cluster.processes()?;
        reach(&all, Signal::STOP, "TZ")?;
        self.disks.iter().try_for_each(Image::shut_down)?;
        reach(&all[1..], Signal::KILL, "Z")?;
        self.cluster.stop(Signal::KILL)?;
        self.disks.iter().try_for_each(Image::remount)
    }

    fn strike(&mut self, work: &Work, blow: Blow) -> Result<()> {
        match blow {
            Blow::KillBackend => self.signal(work, "client backend", Signal::KILL),
            Blow::TerminateBackend => self.signal(work, "client backend", Signal::TERM),
            Blow::KillWorker => self.signal(work, "undo worker", Signal::KILL),
            Blow::TerminateWorker => self.signal(work, "undo worker", Signal::TERM),
            Blow::ImmediateStop => Ok(self.cluster.crash()?),
            Blow::FastStop => Ok(self.cluster.stop(Signal::INT)?),
            Blow::PowerCut => self.cut_power(),
        }
    }

    fn round(&mut self, work: &Work, blow: Blow, rng: &mut Rng) -> Result<()> {
        work.is_over.store(false, Relaxed);
        std::thread::scope(|scope| {
            let write = |writer, mut rng: Rng| {
                scope.spawn(move || work.repeat(|client| Ok(work.transact(client, writer, &mut rng)?)))
            };
            let mut clients: Vec<_> = (0..WRITERS).map(|writer| write(writer, rng.fork())).collect();
            clients.push(scope.spawn(|| work.repeat(|client| work.read(client))));
            std::thread::sleep(Duration::from_micros(rng.u64(60_000..250_000)));
            let struck = self.strike(work, blow);
            work.is_over.store(true, Relaxed);
            let join = |client: std::thread::ScopedJoinHandle<_>| {
                client.join().unwrap_or_else(|it| std::panic::resume_unwind(it))
            };
            clients.into_iter().try_for_each(join).and(struck)
        })?;
        if self.cluster.processes()?.is_empty() {
            self.cluster.start()?;
        }
        work.check(&self.root, rng)
    }
}

/// A process that has just ended by itself is no error.
fn send(pid: Pid, signal: Signal) -> Result<()> {
    Ok(kill_process(pid, signal).or_else(|errno| if errno == rustix::io::Errno::SRCH { Ok(()) } else { Err(errno) })?)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let cuts = if shell::is_root() { args.cuts } else { 0 };
    if cuts < args.cuts {
        println!("SKIPPED: the power cuts need root");
    }
    let mut rng = Rng::with_seed(args.seed);
    for (rounds, blows, name) in [(args.kills, &KILLS[..], "kills"), (cuts, &[Blow::PowerCut], "power cuts")] {
        if rounds == 0 {
            continue;
        }
        let (mut site, bar) = (Site::new(blows.len() == 1)?, shell::progress(rounds));
        let work = Work { address: site.cluster.address(), ..Work::default() };
        for (round, &blow) in (0..rounds).zip(blows.iter().cycle()) {
            let log = site.cluster.log().len();
            let tell = |site: &Site| {
                format!("round {round}, {blow:?}:\n{}", site.cluster.log().get(log..).unwrap_or_default())
            };
            site.round(&work, blow, &mut rng).map_err(|error| error.context(tell(&site)))?;
            bar.inc(1);
        }
        let commits = work.commits.into_inner();
        ensure!(commits >= rounds, "only {commits} transactions have committed");
        println!("{rounds} {name}, among {commits} commits: rows and files agree, and nothing is in doubt");
    }
    Ok(())
}
