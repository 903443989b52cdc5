//! Runs the examples of the last release's manual against today's code. That is the promise to users' programs.
//!
//! The release's `examples` crate has the manual's Rust blocks as its doctests, and the programs that the manual links to.
//! It is built in a workspace of its own, whose `undo-*` dependencies are those of the working tree.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run, cmd, workspace};

/// The commit of the last release.
const RELEASE: &str = "5101760";
/// The changelog's upgrade steps that those examples need: a page, what it has, and what takes that place.
const UPGRADES: [(&str, &str, &str); 1] =
    [("docs/run.md", "--root . --dry-run --", "--root . --dry-run --outside allow --")];

pub(crate) fn run() -> Result<()> {
    let release = unpack_release(&shell::target_dir().join("api"))?;
    for (page, old, new) in UPGRADES {
        let text = fs::read_to_string(release.join(page))?;
        ensure!(text.contains(old), "the released {page} does not have {old:?}");
        fs::write(release.join(page), text.replace(old, new))?;
    }
    try_rust(&release)?;

    // The tests of today's manual take another one from `UNDO_MANUAL`.
    let env = [("UNDO_MANUAL", release), ("UNDO_BIN", shell::undo_bin()?)];
    shell::cargo().args(["test", "--quiet", "--workspace", "--test", "manual"]).envs(env.clone()).run()?;
    cmd!("python3", "-B", "-m", "unittest", "discover", "tests", "-k", "manual")
        .current_dir(workspace().join("python"))
        .env("PYTHONPATH", workspace().join("python"))
        .envs(env)
        .run()?;
    println!("The examples of release {RELEASE} work");
    Ok(())
}

fn try_rust(release: &Path) -> Result<()> {
    let today = fs::read_to_string(workspace().join("Cargo.toml"))?;
    let members = r#"members = ["undo-*", "examples", "xtask"]
default-members = ["undo-*"]"#;
    ensure!(today.contains(members), "the workspace's members are not as this task expects");
    let (manifest, _profiles) = today.split_once("\n[profile").context("the workspace has no profiles")?;
    let manifest = manifest
        .replace(members, r#"members = ["examples"]"#)
        .replace("path = \"", &format!("path = \"{}/", workspace().display()));
    fs::write(release.join("Cargo.toml"), manifest)?;
    fs::copy(workspace().join("Cargo.lock"), release.join("Cargo.lock"))?;
    shell::cargo().current_dir(release).args(["test", "--quiet", "--target-dir", "../target"]).run()
}

/// Puts the release's source under `out`, and returns where.
fn unpack_release(out: &Path) -> Result<PathBuf> {
    let (source, archive) = (out.join(RELEASE), out.join("release.tar"));
    cmd!("git", "-C", workspace(), "cat-file", "-e", format!("{RELEASE}^{{commit}}")).text().with_context(|| {
        format!(
            "the released commit {RELEASE} is not in this repository; in a shallow clone, run `git fetch --unshallow`"
        )
    })?;
    fs::create_dir_all(&source)?;
    cmd!("git", "-C", workspace(), "archive", "--output", &archive, RELEASE).run()?;
    cmd!("tar", "-xf", &archive, "-C", &source).run()?;
    fs::remove_file(archive)?;
    Ok(source)
}
