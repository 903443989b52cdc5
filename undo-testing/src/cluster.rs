//! A temporary PostgreSQL cluster, which listens only on a socket of its own.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};

/// The server refuses to run as root.
const NOBODY: u32 = 65534;

/// Dropping it is an immediate stop.
#[derive(Debug)]
pub struct Cluster {
    server: Option<Child>,
    /// It has the socket and the server's log.
    dir: tempfile::TempDir,
    data: PathBuf,
    programs: PathBuf,
}

fn run(command: &mut Command) -> io::Result<String> {
    let output = command.output().map_err(|error| io::Error::other(format!("{command:?}: {error}")))?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).trim().into()),
        false => Err(io::Error::other(format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr)))),
    }
}

impl Cluster {
    /// The programs of the server that `PG_CONFIG`, or else `pg_config`, describes.
    pub fn programs() -> io::Result<PathBuf> {
        let config = std::env::var_os("PG_CONFIG").unwrap_or("pg_config".into());
        let programs = PathBuf::from(run(Command::new(config).arg("--bindir"))?);
        fs::metadata(programs.join("initdb")).map(|_| programs)
    }

    /// Makes the directory `path` for the user that the server runs as.
    pub fn make_dir(path: &Path) -> io::Result<()> {
        fs::create_dir_all(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
        if geteuid().is_root() { std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)) } else { Ok(()) }
    }

    /// Has `command` run as the user that the server runs as.
    pub fn as_its_user(mut command: Command) -> Command {
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Makes a cluster in the directory `data`, or else in a temporary one. Its superuser is `postgres`.
    pub fn create(data: Option<&Path>) -> io::Result<Cluster> {
        let dir = tempfile::tempdir()?;
        let data = data.map_or(dir.path().join("data"), Into::into);
        [dir.path(), &data].into_iter().try_for_each(Cluster::make_dir)?;
        let cluster = Cluster { server: None, dir, data, programs: Cluster::programs()? };
        let flags = ["--auth=trust", "--username=postgres", "--no-locale", "--encoding=UTF8", "--no-sync"];
        run(cluster.command("initdb").args(flags).arg(&cluster.data))?;
        cluster
            .configure(&format!("listen_addresses = ''\nunix_socket_directories = '{}'", cluster.dir().display()))?;
        Ok(cluster)
    }

    /// Adds lines to `postgresql.conf`.
    pub fn configure(&self, lines: &str) -> io::Result<()> {
        writeln!(File::options().append(true).open(self.data.join("postgresql.conf"))?, "{lines}")
    }

    /// Has the next start load the extension, with `root` as its root.
    pub fn load_undo(&self, root: &Path) -> io::Result<()> {
        let lines = "shared_preload_libraries = 'undo'\nundo.metrics = 'off'\nmax_prepared_transactions = 32";
        self.configure(&format!("{lines}\nundo.root = '{}'", root.display()))
    }

    /// The directory of the socket. The server's user may make others in it.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The data directory.
    pub fn data(&self) -> &Path {
        &self.data
    }

    /// What the server has logged.
    pub fn log(&self) -> String {
        fs::read(self.dir().join("log")).map(|log| String::from_utf8_lossy(&log).into()).unwrap_or_default()
    }

    /// A connection string.
    pub fn address(&self) -> String {
        format!("host={} user=postgres", self.dir().display())
    }

    /// One of the server's programs, as its user. A client connects to this cluster.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Cluster::as_its_user(Command::new(self.programs.join(program)));
        command.current_dir(self.dir()).env("PGHOST", self.dir()).env("PGUSER", "postgres").env_remove("PGPORT");
        command
    }

    /// A psql that prints only results, and stops at an error.
    pub fn psql(&self) -> Command {
        let mut command = self.command("psql");
        command.args(["-XqAt", "-v", "ON_ERROR_STOP=1"]);
        command
    }

    /// What psql prints for `sql`.
    pub fn query(&self, sql: &str) -> io::Result<String> {
        run(self.psql().args(["-c", sql]))
    }

    /// Starts the server, and does not wait for it.
    pub fn spawn(&mut self) -> io::Result<()> {
        let log = File::options().append(true).create(true).open(self.dir().join("log"))?;
        let mut command = self.command("postgres");
        self.server = Some(command.arg("-D").arg(&self.data).stdin(Stdio::null()).stderr(log).spawn()?);
        Ok(())
    }

    /// Starts the server, and waits until it takes connections.
    pub fn start(&mut self) -> io::Result<()> {
        self.spawn()?;
        let (began, file) = (Instant::now(), self.data.join("postmaster.pid"));
        while let Some(server) = &mut self.server {
            let (text, pid) = (fs::read_to_string(&file).unwrap_or_default(), server.id().to_string());
            let lines: Vec<&str> = text.lines().map(str::trim).collect();
            if lines.first() == Some(&&*pid) && matches!(lines.last(), Some(&"ready")) {
                return Ok(());
            } else if server.try_wait()?.is_some() || began.elapsed() > Duration::from_secs(600) {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Err(io::Error::other(format!("the server does not start: {}", self.log())))
    }

    /// The postmaster, and then its children.
    pub fn processes(&self) -> io::Result<Vec<Pid>> {
        let Some(postmaster) = self.server.as_ref().map(Child::id) else { return Ok(Vec::new()) };
        let children = fs::read_to_string(format!("/proc/{postmaster}/task/{postmaster}/children"))?;
        let children = children.split_ascii_whitespace().filter_map(|pid| pid.parse().ok());
        Ok([postmaster as i32].into_iter().chain(children).filter_map(Pid::from_raw).collect())
    }

    /// Signals one of [`Cluster::processes`].
    pub fn signal(&self, pid: i32, signal: Signal) -> io::Result<()> {
        let own = self.processes()?.into_iter().find(|own| own.as_raw_pid() == pid);
        Ok(kill_process(own.ok_or(io::ErrorKind::NotFound)?, signal)?)
    }

    /// Signals the postmaster, and waits for its end. `INT` is a fast stop, and `QUIT` an immediate one.
    pub fn stop(&mut self, signal: Signal) -> io::Result<()> {
        let Some(mut server) = self.server.take() else { return Ok(()) };
        // Once a server has been found to have ended, its number may be another process's.
        if server.try_wait()?.is_none() {
            kill_process(Pid::from_child(&server), signal)?;
        }
        server.wait().map(drop)
    }

    /// An immediate stop takes no checkpoint, so the next start is a crash recovery.
    pub fn crash(&mut self) -> io::Result<()> {
        self.stop(Signal::QUIT)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Err(error) = self.crash() {
            eprintln!("the cluster cannot be stopped: {error}");
        }
    }
}
