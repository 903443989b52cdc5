//! Finding the functions that commands run, for `undo-bin/startup.ld`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{self, Run, cmd};

/// Most of its functions run once and briefly, so it takes this many commands for a sample to fall in each.
const SHORT: &str = r#"for _ in $(seq 8000); do "$0" run -- true; done"#;
/// Commands that replace, remove and make many files.
const BUSY: &str = r#"
    for dir in $(seq 60); do mkdir -p tree/$dir; for file in $(seq 30); do seq $file > tree/$dir/$file; done; done
    tar cf ../tree.tar tree
    for _ in $(seq 4); do
        "$0" run -- tar xf ../tree.tar; "$0" run -- rm -r tree; "$0" run -- tar xf ../tree.tar
    done"#;
const CLOCK: &str = "cpu-clock/freq=20000/u";
/// How the standard library's symbols start. They have another mangling, with hashes throughout.
const STANDARD_LIBRARY: &str = "_R";

/// The symbol of a Rust function, without any suffix that the optimiser has added.
fn symbol(word: &str) -> Option<&str> {
    match stem(word) {
        STANDARD_LIBRARY => word.split('.').next().filter(|it| it.starts_with(STANDARD_LIBRARY)),
        stem => word.get(..stem.len() + "0123456789abcdef".len()),
    }
}

/// A symbol up to its first hash. It fits any build, but also every other instance of a generic function.
fn stem(symbol: &str) -> &str {
    symbol.strip_prefix("_ZN").and(symbol.rfind("17h")).map_or(STANDARD_LIBRARY, |hash| &symbol[..hash + 3])
}

/// The functions of `program` in which `events` fall while `script` runs it, as its `$0`.
fn sample(program: &Path, script: &str, events: &str) -> Result<BTreeSet<String>> {
    let scratch = tempfile::tempdir_in(shell::target_dir())?;
    let [root, samples] = ["root", "samples"].map(|name| scratch.path().join(name));
    std::fs::create_dir(&root)?;
    cmd!(program, "run", "--root", ".", "--store", root.with_extension("store"), "--", "touch", "used")
        .current_dir(&root)
        .text()?;
    cmd!("perf", "record", "-q", "-e", events, "-o", &samples, "sh", "-ec", script, program)
        .current_dir(&root)
        .text()?;
    let sampled = cmd!("perf", "script", "-i", &samples, "-F", "ip,sym", "--no-demangle").text()?;
    let symbols: BTreeSet<_> = sampled.split_whitespace().filter_map(symbol).map(String::from).collect();
    ensure!(!symbols.is_empty(), "perf has named no function of {}", program.display());
    Ok(symbols)
}

/// The linker keeps the functions of one group together, and the groups in order. A function goes to the first that fits.
fn group(prefixes: BTreeSet<String>) -> String {
    format!("*(\n{})\n", String::from_iter(prefixes.iter().map(|prefix| format!(".text*.{prefix}*\n"))))
}

pub(crate) fn run() -> Result<()> {
    let program = shell::undo_bin()?;
    let short = sample(&program, SHORT, &format!("{CLOCK},page-faults/period=1/u"))?;
    let busy = sample(&program, BUSY, CLOCK)?;
    let stems = |symbols: &BTreeSet<String>| symbols.iter().map(|symbol| stem(symbol).into()).collect::<BTreeSet<_>>();
    // What both kinds of command run lies between what only one does. Another compiler or other dependencies give other
    // hashes, and only the last two groups serve such a build.
    let groups = [&short - &busy, &short & &busy, &busy - &short, stems(&short), &stems(&busy) - &stems(&short)];
    let text = format!(
        "/* Written by `cargo xtask startup`. build.rs says what it is for. */\n\
         SECTIONS {{ .text.startup : {{\n{}}} }} INSERT BEFORE .text;\n",
        groups.map(group).concat()
    );
    std::fs::write(shell::workspace().join("undo-bin/startup.ld"), text)?;
    println!("undo-bin/startup.ld lists {} functions", short.union(&busy).count());
    Ok(())
}
