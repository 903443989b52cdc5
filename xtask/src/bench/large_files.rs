//! What `undo-bin run` costs on a large file: little for a small change, and not much more than the work for a rewrite.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::table::{Samples, Table, figure, millis};
use super::workload::Bench;
use crate::image::Image;
use crate::shell::{self, Run, cmd};

/// Each row has a page of 4 KiB to itself.
const ROWS_PER_MB: u64 = 244;
const SMALL_CHANGES: [(&str, &str); 3] = [
    ("append a line", "echo line >> db"),
    ("query one row", "sqlite3 db 'select n from t where id = 200'"),
    ("update one row", "sqlite3 db 'update t set n = n + 1 where id = 200'"),
];
const REWRITE: &str = "sqlite3 db 'update t set n = n + 1'";

fn make_database(root: &Path, megabytes: u64) -> Result<()> {
    std::fs::create_dir_all(root)?;
    let rows = megabytes * ROWS_PER_MB;
    let fill = format!(
        "pragma journal_mode = off; create table t(id integer primary key, n, data);
         insert into t select value, 1000, randomblob(3900) from generate_series(1, {rows})"
    );
    cmd!("sqlite3", "db", fill).current_dir(root).text().map(drop)
}

fn under_run(bench: &Bench, root: &Path, script: &str) -> Command {
    let mut command = Command::new(&bench.program);
    command.args(["run", "--root", ".", "--store", "../store", "--", "sh", "-c", script]).current_dir(root);
    command
}

fn time(mut command: Command, root: &Path) -> Result<f64> {
    rustix::fs::syncfs(File::open(root)?)?;
    let started = Instant::now();
    command.text().map(|_| millis(started))
}

/// The MiB that history has kept. It then forgets them.
fn take_kept(bench: &Bench, root: &Path) -> Result<f64> {
    let size = || -> Result<f64> {
        let text = cmd!("du", "-sk", "../store").current_dir(root).text()?;
        Ok(text.split('\t').next().context("du has printed nothing")?.parse::<f64>()? / 1024.)
    };
    let before = size()?;
    cmd!(&bench.program, "forget", "--all", "--root", root).text()?;
    Ok(before - size()?)
}

fn set_up(bench: &Bench, top: &Path, megabytes: u64) -> Result<std::path::PathBuf> {
    let root = top.join("root");
    make_database(&root, megabytes)?;
    under_run(bench, &root, "true").text().map(|_| root)
}

fn row(work: String, [base, ours]: &[Samples; 2], kept: f64, target: &str) -> [String; 7] {
    [
        work,
        base.median(),
        ours.median(),
        ours.spread(),
        figure(ours.middle() / base.middle()),
        format!("{kept:.2}"),
        target.into(),
    ]
}

fn rewrite(bench: &Bench, root: &Path, place: &str, target: &str) -> Result<[String; 7]> {
    let (mut times, mut kept) = (<[Samples; 2]>::default(), 0.);
    for _ in 0..bench.trials {
        let mut bare = Command::new("sh");
        bare.args(["-c", REWRITE]).current_dir(root);
        times[0].add(time(bare, root)?);
        times[1].add(time(under_run(bench, root, REWRITE), root)?);
        kept = take_kept(bench, root)?;
    }
    Ok(row(format!("rewrite all, over bare, {place}"), &times, kept, target))
}

pub(super) fn measure(bench: &Bench, scratch: &Path, megabytes: u64) -> Result<Table> {
    ensure!(shell::is_installed("sqlite3"), "this benchmark needs sqlite3");
    let header = ["work", "base_ms", "run_ms", "spread", "ratio", "kept_mib", "target"];
    let mut table = Table::new("large-files", "A large SQLite database under `run`, with history", &header);
    let top = tempfile::tempdir_in(scratch)?;
    let roots = [set_up(bench, &top.path().join("small"), 1)?, set_up(bench, &top.path().join("large"), megabytes)?];
    for (name, script) in SMALL_CHANGES {
        let (mut times, mut kept) = (<[Samples; 2]>::default(), 0f64);
        for size in [0, 1].repeat(5 * bench.trials) {
            times[size].add(time(under_run(bench, &roots[size], script), &roots[size])?);
            let taken = take_kept(bench, &roots[size])?;
            kept = kept.max(if size == 1 { taken } else { 0. });
        }
        table.push(row(format!("{name}, {megabytes} MB over 1 MB"), &times, kept, "at most 2; under 16 MiB"));
    }
    table.push(rewrite(bench, &roots[1], "in --dir", "at most 1.6 on ext4")?);
    drop(top);
    if !shell::is_root() {
        println!("large-files: XFS and btrfs are skipped, since loop images need root");
        return Ok(table);
    }
    for filesystem in ["xfs", "btrfs"] {
        let image = Image::new(filesystem, (6 * megabytes + 1000) << 20)?;
        let root = set_up(bench, &image.mount_point(), megabytes)?;
        table.push(rewrite(bench, &root, &format!("in an image of {filesystem}"), "at most 1.4")?);
    }
    Ok(table)
}
