//! Finding the functions that a short command runs, for `undo-bin/startup.ld`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::shell::{self, Run, cmd};

/// Most of the functions run once and briefly, so it takes this many commands for a sample to fall in each.
const COMMANDS: usize = 3000;
/// Its symbols have another mangling, with hashes throughout. It is small, so all of it is taken.
const STANDARD_LIBRARY: &str = ".text*._R*";

/// A symbol without the hash at its end, which differs from build to build.
fn stem(symbol: &str) -> Option<&str> {
    symbol.starts_with("_ZN").then(|| symbol.rsplit_once("17h"))?.map(|(stem, _)| stem)
}

pub(crate) fn run() -> Result<()> {
    let (program, scratch) = (shell::undo_bin()?, tempfile::tempdir_in(shell::target_dir())?);
    let [root, samples] = ["root", "samples"].map(|name| scratch.path().join(name));
    std::fs::create_dir(&root)?;
    cmd!(&program, "run", "--store", root.with_extension("store"), "--", "touch", "used").current_dir(&root).text()?;
    let script = format!("for _ in $(seq {COMMANDS}); do \"$0\" run -- true || exit; done");
    cmd!("perf", "record", "-q", "-e", "cpu-clock/freq=20000/u", "-e", "page-faults/period=1/u", "-o", &samples)
        .args(["sh", "-c", &script])
        .arg(&program)
        .current_dir(&root)
        .text()?;
    let sampled = cmd!("perf", "script", "-i", &samples, "-F", "ip,sym", "--no-demangle").text()?;
    let stems: BTreeSet<_> = sampled.split_whitespace().filter_map(stem).collect();
    ensure!(!stems.is_empty(), "perf has named no function of {}", program.display());

    let patterns: String = stems.iter().map(|stem| format!(".text*.{stem}17h*\n")).collect();
    let text = format!(
        "/* Written by `cargo xtask startup`. build.rs says what it is for. */\n\
         SECTIONS {{ .text.startup : {{ *(\n{STANDARD_LIBRARY}\n{patterns}) }} }} INSERT BEFORE .text;\n"
    );
    std::fs::write(shell::workspace().join("undo-bin/startup.ld"), text)?;
    println!("undo-bin/startup.ld lists {} functions", stems.len());
    Ok(())
}
