//! Packs the program and the crates, and tries the crates as a new user would.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run, cmd, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The crates that are published.
const CRATES: [&str; 26] = [
    "undo-record",
    "undo-wal",
    "undo-txn",
    "undo-worker",
    "undo-recovery",
    "undo-state",
    "undo-disk",
    "undo-table",
    "undo-home",
    "undo-format",
    "undo-entry",
    "undo-ignore",
    "undo-cover",
    "undo-journal",
    "undo-tree",
    "undo-fs",
    "undo-screen",
    "undo-diff",
    "undo-history",
    "undo-mount",
    "undo-rpc",
    "undo-serve",
    "undo-trap",
    "undo-exec",
    "undo-recorder",
    "undo-bin",
];

pub(crate) fn run() -> Result<()> {
    let out = shell::target_dir().join("dist");
    fs::create_dir_all(&out)?;
    pack_program(&out)?;
    shell::cargo()
        .args(["package", "--quiet", "--allow-dirty", "--no-verify"])
        .args(CRATES.iter().flat_map(|name| ["-p", name]))
        .run()?;

    // Outside the checkout, where the packages stand in for the registry.
    let (outside, mut config) = (tempfile::tempdir()?, "[patch.crates-io]\n".to_owned());
    for name in CRATES {
        let file = format!("{name}-{VERSION}.crate");
        fs::copy(shell::target_dir().join("package").join(&file), out.join(&file))?;
        cmd!("tar", "xmf", out.join(file), "-C", outside.path()).run()?;
        config += &format!("{name} = {{ path = \"{name}-{VERSION}\" }}\n");
    }
    fs::create_dir(outside.path().join(".cargo"))?;
    fs::write(outside.path().join(".cargo/config.toml"), config)?;
    try_program(outside.path())?;
    ["undo-wal", "undo-fs"].into_iter().try_for_each(|name| try_library(outside.path(), name))?;
    println!("The packages work by themselves, and are in {}", out.display());
    Ok(())
}

fn pack_program(out: &Path) -> Result<()> {
    let (program, stage) = (shell::undo_bin()?, tempfile::tempdir()?);
    let name = format!("undo-bin-{VERSION}-{}-linux", std::env::consts::ARCH);
    let dir = stage.path().join(&name);
    fs::create_dir_all(dir.join("completions"))?;
    cmd!("cp", "-r", &program, "LICENSE-APACHE", "LICENSE-MIT", "deploy", &dir).current_dir(workspace()).run()?;
    // The manual links to each crate's notes, and one crate has the program's name, so it gets a directory of its own.
    let (manual, pages) = (dir.join("manual"), ["README.md", "ARCHITECTURE.md", "CHANGELOG.md", "deploy", "docs"]);
    fs::create_dir(&manual)?;
    let notes = CRATES.iter().chain(&["xtask"]).map(|name| Path::new(name).join("NOTES.md"));
    let notes = notes.filter(|file| workspace().join(file).exists());
    cmd!("cp", "-r", "--parents").args(pages).args(notes).arg(&manual).current_dir(workspace()).run()?;
    fs::write(dir.join("undo-bin.1"), cmd!(&program, "man").text()?)?;
    for (shell, file) in [("bash", "undo-bin.bash"), ("fish", "undo-bin.fish"), ("zsh", "_undo-bin")] {
        fs::write(dir.join("completions").join(file), cmd!(&program, "completions", shell).text()?)?;
    }
    cmd!("tar", "czf", out.join(format!("{name}.tar.gz")), "-C", stage.path(), name).run()
}

fn cargo_in(dir: &Path) -> std::process::Command {
    let mut command = shell::cargo();
    command.current_dir(dir).env("CARGO_TARGET_DIR", shell::target_dir().join("dist-check"));
    command
}

fn try_program(outside: &Path) -> Result<()> {
    let install = ["install", "--quiet", "--debug", "--root", ".", "--path", &format!("undo-bin-{VERSION}")];
    cargo_in(outside).args(install).run()?;
    let examples = ["test", "--quiet", "--workspace", "--test", "manual"];
    shell::cargo().args(examples).env("UNDO_BIN", outside.join("bin/undo-bin")).run()
}

/// Runs the manual's example for `name` in a project that depends on nothing else.
fn try_library(outside: &Path, name: &str) -> Result<()> {
    let manual = fs::read_to_string(workspace().join("docs/embedding.md"))?;
    let blocks = manual.split("```rust\n").skip(1).filter_map(|block| block.split("```").next());
    let example =
        { blocks }.find(|block| block.contains(&name.replace('-', "_"))).context("the manual has no example")?;
    ensure!(example.lines().count() < 20, "the example for {name} is too long");
    let project = outside.join(format!("uses-{name}"));
    fs::create_dir_all(project.join("src"))?;
    fs::write(
        project.join("Cargo.toml"),
        format!("[package]\nname = \"new\"\nedition = \"2024\"\n[dependencies]\n{name} = \"{VERSION}\"\n"),
    )?;
    fs::write(project.join("src/main.rs"), example)?;
    cargo_in(&project).arg("run").text()?;
    let tree = cargo_in(&project).args(["tree", "--prefix", "none"]).text()?;
    let unwanted = tree
        .lines()
        .find(|line| ["serde_json", "clap", "metrics-exporter", "tokio"].iter().any(|name| line.starts_with(name)));
    ensure!(unwanted.is_none(), "{name} pulls in {unwanted:?}");
    Ok(())
}
