//! Checks that a program written against the release still compiles.
//!
//! rustdoc describes each published library as JSON, once for the release and once for the working tree, and
//! cargo-semver-checks compares the two. Left to itself the tool builds the dependencies again for every crate.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::dist::CRATES;
use crate::shell::{self, Run, cmd, workspace};

/// The commit of the last release.
const RELEASE: &str = "5101760";
const TOOL: &str = "cargo-semver-checks";
/// What the tool itself gives rustdoc. It needs the hidden items in order to know that they were not promised.
const RUSTDOC_FLAGS: &str =
    "-Z unstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow";

pub(crate) fn run() -> Result<()> {
    ensure!(shell::is_installed(TOOL), "{TOOL} is not installed; run `cargo install --locked {TOOL}`");
    let out = shell::target_dir().join("api");
    let release = unpack_release(&out)?;
    let libraries: Vec<&str> =
        CRATES.into_iter().filter(|name| release.join(name).join("src/lib.rs").exists()).collect();
    ensure!(!libraries.is_empty(), "commit {RELEASE} has none of the published libraries");
    let released = describe(&release, &libraries, &out.join(format!("{RELEASE}-target")))?;
    let current = describe(workspace(), &libraries, &out.join("current-target"))?;

    let mut failed = Vec::new();
    for name in &libraries {
        println!("== {name}");
        let file = format!("{}.json", name.replace('-', "_"));
        // As a minor release, it may add to the API, and may not break it.
        let status = cmd!(TOOL, "semver-checks", "--release-type", "minor")
            .arg("--baseline-rustdoc")
            .arg(released.join(&file))
            .arg("--current-rustdoc")
            .arg(current.join(&file))
            .status()?;
        if !status.success() {
            failed.push(*name);
        }
    }
    ensure!(failed.is_empty(), "the check against release {RELEASE} fails for {}", failed.join(", "));
    println!("{} libraries keep the API of release {RELEASE}", libraries.len());
    Ok(())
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

/// Has rustdoc describe `libraries` of the workspace at `source`. Returns the directory of the JSON files.
fn describe(source: &Path, libraries: &[&str], target: &Path) -> Result<PathBuf> {
    shell::cargo()
        .current_dir(source)
        .args(["doc", "--quiet", "--locked", "--no-deps", "--lib", "--all-features", "--target-dir"])
        .arg(target)
        .args(libraries.iter().flat_map(|name| ["-p", name]))
        // JSON output is unstable, and this lets a stable rustdoc give it.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", RUSTDOC_FLAGS)
        .run()?;
    Ok(target.join("doc"))
}
