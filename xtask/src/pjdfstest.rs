//! Runs the pjdfstest suite of POSIX semantics natively, under `undo-bin run` and under `undo-bin record`, and compares the results.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::real_commands::tree::Tree;
use crate::shell::{self, Run, cmd};

const VERSION: &str = "0.2.2";

/// By the test's name: its verdict, and what it said.
type Results = BTreeMap<String, (String, String)>;

pub(crate) fn run() -> Result<()> {
    ensure!(shell::is_root(), "pjdfstest needs root");
    let (undo_bin, suite, top) = (shell::undo_bin()?, install()?, tempfile::tempdir()?);
    let [bare, root, config] = ["bare", "root", "config.toml"].map(|name| top.path().join(name));
    fs::write(&config, configuration()?)?;
    for dir in [top.path(), &bare, &root] {
        fs::create_dir_all(dir)?;
        fs::set_permissions(dir, fs::Permissions::from_mode(0o755))?;
        fs::write(dir.join("older"), "It was here before.\n")?;
    }
    let expected = results(cmd!(&suite, "-c", &config, "-p", &bare))?;

    let (before, started) = (Tree::read(&root)?, Instant::now());
    // The suite removes its files as it goes, and the rollback has to take back each of those steps.
    let script = r#""$0" -c "$1" -p "$2"; exit 7"#;
    let mut under_run = Command::new(&undo_bin);
    under_run.args(["run", "--root"]).arg(&root).args(["--", "sh", "-c", script]).args([&suite, &config, &root]);
    let output = under_run.env("NO_COLOR", "1").output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.code() == Some(7), "the run ended with {}: {said}", output.status);
    let (seen, seconds) = (parse(&output.stdout)?, started.elapsed().as_secs_f64());
    let differences = before.differences(&Tree::read(&root)?);
    ensure!(differences.is_empty(), "the rollback is not exact:\n{differences}");

    println!("the run and its exact rollback took {seconds:.1} s");
    compare(&expected, &seen, "run")?;

    let mut recorded = Command::new(&undo_bin);
    recorded.args(["record", "--root"]).arg(&root).arg("--").arg(&suite).arg("-c").arg(&config).arg("-p").arg(&root);
    compare(&expected, &results(&mut recorded)?, "record")
}

fn compare(expected: &Results, seen: &Results, way: &str) -> Result<()> {
    ensure!(expected.keys().eq(seen.keys()), "the two runs did not have the same tests");
    let passed = |results: &Results| results.values().filter(|result| result.0 == "ok").count();
    println!("{} tests: {} pass natively, and {} under {way}", seen.len(), passed(expected), passed(seen));
    let differing: Vec<_> = seen.iter().filter(|(name, result)| expected[*name].0 != result.0).collect();
    for (name, (verdict, message)) in &differing {
        println!("{name}: {verdict}: {message}");
    }
    ensure!(differing.is_empty(), "{} tests end differently under {way}", differing.len());
    Ok(())
}

fn install() -> Result<PathBuf> {
    let dir = shell::target_dir().join("pjdfstest");
    shell::cargo()
        .args(["install", "--quiet", "--debug", "pjdfstest", "--version", VERSION, "--root"])
        .arg(&dir)
        .run()?;
    Ok(dir.join("bin/pjdfstest"))
}

/// It turns on every feature that Linux has. The suite acts as two users, and most systems have these.
fn configuration() -> Result<String> {
    let entry = |user| Ok(format!("[{user:?}, {:?}]", cmd!("id", "-gn", user).text()?.trim()));
    let entries = ["nobody", "daemon"].map(entry).into_iter().collect::<Result<Vec<_>>>()?.join(", ");
    let features = ["posix_fallocate", "rename_ctime", "utime_now", "utimensat"].map(|name| format!("{name} = {{}}\n"));
    // The nap must outlast a tick of the clock that stamps files.
    Ok(format!("[features]\n{}[settings]\nnaptime = 0.02\n[dummy_auth]\nentries = [{entries}]\n", features.concat()))
}

fn results(suite: &mut Command) -> Result<Results> {
    // It fails if any test does, and some do on Linux.
    parse(&suite.env("NO_COLOR", "1").output()?.stdout)
}

/// A test's line has its name and its verdict. What it said follows.
fn parse(output: &[u8]) -> Result<Results> {
    let (text, mut results) = (String::from_utf8_lossy(output), Vec::<(String, (String, String))>::new());
    let (tests, _) = text.rsplit_once("\nSummary").with_context(|| format!("pjdfstest did not finish:\n{text}"))?;
    for line in tests.lines() {
        match (line.split_once(' ').map(|(name, verdict)| (name, verdict.trim())), results.last_mut()) {
            (Some((name, verdict @ ("ok" | "skipped" | "FAILED"))), _) => {
                results.push((name.into(), (verdict.into(), String::new())));
            }
            (_, Some((_, (_, message)))) => *message += line,
            (_, None) => {}
        }
    }
    Ok(results.into_iter().collect())
}
