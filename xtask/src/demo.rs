//! A tour in a temporary directory. Each step is checked against the files themselves, and a wrong one ends the tour.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use undo_rpc::Op;

use crate::daemon::Daemon;
use crate::shell::{self, MountPoint, Run, cmd};

const SMALL: usize = 2000;
const OLD_MODE: u32 = 0o644;
const NEW_MODE: u32 = 0o600;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The files that the large transaction changes
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(SMALL as i64..))]
    files: u32,
    /// Where to make the temporary directory [default: target]
    #[arg(long)]
    dir: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (program, parent) = (shell::undo_bin()?, args.dir.clone().unwrap_or(shell::target_dir()));
    // /tmp is often in memory, where the times would mean nothing.
    let scratch =
        fs::create_dir_all(&parent).and_then(|()| tempfile::Builder::new().prefix("demo-").tempdir_in(parent))?;
    let top = scratch.path().canonicalize()?;
    commands(&program, &top)?;
    constant_time(&program, &top, args.files as usize)?;
    println!("\nEvery result was right. To install the program: cargo install --locked --path undo-bin");
    Ok(())
}

/// Prints `line` as if it were typed in `dir`, runs it, and returns its exit status.
fn type_in(program: &Path, dir: &Path, line: &str) -> Result<Option<i32>> {
    println!("   $ {line}");
    let script = format!(
        "exec 2>&1; program=$0; undo_bin() {{ \"$program\" \"$@\"; }}; {}",
        line.replacen("undo-bin", "undo_bin", 1)
    );
    let mut shell = std::process::Command::new("sh");
    shell
        .args(["-c", &script])
        .arg(program)
        .current_dir(dir)
        .env("UNDO_ROOT", dir)
        .env("UNDO_STORE", dir.with_extension("store"));
    let output = shell.output()?;
    String::from_utf8_lossy(&output.stdout).lines().for_each(|line| println!("   {line}"));
    Ok(output.status.code())
}

/// Each path with its mode, its inode and, for a file, its mtime and bytes.
fn snapshot(root: &Path) -> Result<Vec<String>> {
    let (mut facts, mut pending) = (Vec::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        let meta = path.symlink_metadata()?;
        let contents =
            meta.is_file().then(|| Ok::<_, std::io::Error>((meta.modified()?, fs::read(&path)?))).transpose()?;
        facts.push(format!("{path:?} {:o} {} {contents:?}", meta.mode(), meta.ino()));
        for entry in meta.is_dir().then(|| path.read_dir()).transpose()?.into_iter().flatten() {
            pending.extend(Some(entry?.path()).filter(|path| !path.ends_with(".undo")));
        }
    }
    facts.sort();
    Ok(facts)
}

fn commands(program: &Path, top: &Path) -> Result<()> {
    let app = top.join("app");
    fs::create_dir_all(app.join("data"))?;
    for (path, text) in [("app.conf", "port = 80\n"), ("data/orders", "1: tea\n"), ("data/users", "1: root\n")] {
        fs::write(app.join(path), text)?;
    }
    let (before, type_in) = (snapshot(&app)?, |line| type_in(program, &app, line));
    let is_as_before = || {
        ensure!(snapshot(&app)? == before, "the directory is not as it was");
        println!("   Checked: every name, byte, mode, mtime and inode number is as it was.");
        Ok(())
    };

    println!("\n1. An upgrade fails halfway.\n");
    let status = type_in("undo-bin run -- sh -c 'sed -i s/80/8080/ app.conf; rm -r data; mkdir cache; exit 7'")?;
    ensure!(status == Some(7), "the upgrade did not fail in its own way");
    type_in("cat app.conf data/orders")?;
    is_as_before()?;

    println!("\n2. A command succeeds, and was a mistake.\n");
    ensure!(type_in("undo-bin run -- rm -r data")? == Some(0) && !app.join("data").exists(), "nothing was removed");
    type_in("ls")?;
    ensure!(type_in("undo-bin undo")? == Some(0), "the undo failed");
    type_in("cat data/orders")?;
    is_as_before()
}

fn file(number: usize) -> PathBuf {
    format!("{}/{number}", number / 1000).into()
}

fn mode(dir: &Path, number: usize) -> Result<u32> {
    Ok(dir.join(file(number)).metadata()?.mode() & 0o777)
}

fn constant_time(program: &Path, top: &Path, large: usize) -> Result<()> {
    println!(
        "\n3. A transaction changes the mode of N files. It is rolled back, or its daemon is killed with SIGKILL.\n"
    );
    let (root, view) = (top.join("tree"), MountPoint::new(top.join("view"))?);
    for number in shell::progress(large as u64).with_message("making files").wrap_iter(0..large) {
        fs::create_dir_all(root.join(file(number)).with_file_name(""))?;
        fs::File::create(root.join(file(number)))?.set_permissions(fs::Permissions::from_mode(OLD_MODE))?;
    }
    cmd!("sync", "-f", &root).run()?;

    let mut flags = vec!["--mount", view.0.to_str().context("the directory's name is not UTF-8")?];
    match Daemon::start(program, &root, &flags) {
        Ok(daemon) => {
            daemon.stop().map(|_| println!("   The reader is a plain `stat`, through the daemon's mount.\n"))?
        }
        Err(error) => {
            println!("   The reader asks over the socket, since with a mount {}\n", error.to_string().trim_end());
            flags.clear();
        }
    }
    println!("   {:>9}  {:<20}{:>22}{:>24}", "N", "", "first right read", "directory restored");
    for (crashes, what) in [(false, "rollback"), (true, "crash and restart")] {
        for n in [SMALL, large] {
            let mut daemon = Daemon::start(program, &root, &flags)?;
            daemon.client.begin()?;
            for start in shell::progress(n.div_ceil(SMALL) as u64)
                .with_message("changing files")
                .wrap_iter((0..n).step_by(SMALL))
            {
                let chmod = |number| Op::Chmod { path: file(number), mode: NEW_MODE };
                daemon.client.apply(Vec::from_iter((start..n.min(start + SMALL)).map(chmod)))?;
            }
            ensure!([mode(&root, 0)?, mode(&root, n - 1)?] == [NEW_MODE; 2], "the files were not changed in place");
            let mut started = Instant::now();
            if crashes {
                drop(daemon);
                // The kernel takes a moment to free a dead process's files.
                std::thread::sleep(Duration::from_millis(100));
                daemon = Daemon::start(program, &root, &flags)?;
                started = daemon.spawned;
            } else {
                daemon.client.rollback(false)?;
            }
            // Undo comes to the first file last.
            let seen = if flags.is_empty() { daemon.client.stat(file(0), None)?.mode.0 } else { mode(&view.0, 0)? };
            let read = started.elapsed();
            ensure!(seen == OLD_MODE, "the reader saw mode {seen:o}");
            daemon.client.drain()?;
            let [read, undone] = [read, started.elapsed()].map(|time| time.as_secs_f64() * 1e3);
            println!("   {n:>9}  {what:<20}{read:>19.1} ms{undone:>21.0} ms");
            (0..n).try_for_each(|number| {
                ensure!(mode(&root, number)? == OLD_MODE, "{:?} was not restored", file(number));
                Ok(())
            })?;
            daemon.stop()?;
        }
    }
    println!("   Checked: the reader saw the old mode, and in the end every file had it.");
    Ok(())
}
