//! The memory that history takes for a command that changes very many paths.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::table::{Table, figure, validity};
use super::workload::{Bench, path, write_files};
use crate::shell::{self, Run, cmd};

const OLD: &str = "old\n";
const NEW: &str = "new\n";

/// What the command does to N files.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    New,
    Modified,
    Removed,
    OneDirectory,
}

impl Shape {
    const ALL: [Shape; 4] = [Shape::New, Shape::Modified, Shape::Removed, Shape::OneDirectory];

    fn name(self) -> &'static str {
        match self {
            Shape::New => "new, in directories of 1,000",
            Shape::Modified => "modified in place",
            Shape::Removed => "removed",
            Shape::OneDirectory => "new, in one directory",
        }
    }

    /// What each file holds before the command, and after it.
    fn contents(self) -> [Option<&'static str>; 2] {
        match self {
            Shape::New | Shape::OneDirectory => [None, Some(NEW)],
            Shape::Modified => [Some(OLD), Some(NEW)],
            Shape::Removed => [Some(OLD), None],
        }
    }

    /// The command's own memory counts in the figure, so the script holds no list of the files.
    fn script(self, n: usize) -> String {
        let for_each = |work: &str| format!("i=0; while [ $i -lt {n} ]; do {work}; i=$((i + 1)); done");
        match self {
            Shape::New => for_each("d=d$((i / 1000)); [ -d $d ] || mkdir $d; echo new > $d/f$i"),
            Shape::Modified => for_each("echo new 1<> d$((i / 1000))/f$i"),
            Shape::Removed => "rm -r d*".into(),
            Shape::OneDirectory => for_each("echo new > f$i"),
        }
    }

    /// Whether each of the `n` files holds `content`, or with `None` is missing.
    fn holds(self, root: &Path, n: usize, content: Option<&str>) -> bool {
        let name = |file| if self == Shape::OneDirectory { format!("f{file}").into() } else { path(file) };
        (0..n).all(|file| fs::read_to_string(root.join(name(file))).ok().as_deref() == content)
    }
}

/// One run of `undo-bin`.
struct Usage {
    peak_mib: f64,
    seconds: f64,
    last_line: String,
}

/// GNU time does the measuring, since the peak of a direct child would start at that of this process.
fn run(bench: &Bench, root: &Path, args: &[&str]) -> Result<Usage> {
    let (report, started) = (root.with_extension("peak"), Instant::now());
    let printed = cmd!("time", "--format=%M", "--output", &report, &bench.program)
        .args(args)
        .env("UNDO_STORE", root.join(".undo"))
        .current_dir(root)
        .text()?;
    let seconds = started.elapsed().as_secs_f64();
    let kib: f64 = fs::read_to_string(report)?.trim().parse().context("`time` gave no number")?;
    Ok(Usage { peak_mib: kib / 1024., seconds, last_line: printed.lines().last().unwrap_or("").into() })
}

pub(super) fn measure(bench: &Bench, scratch: &Path, n: usize) -> Result<Table> {
    ensure!(shell::is_installed("time"), "GNU time is not installed");
    let header = ["shape", "N", "command", "peak_mib", "target", "seconds", "files"];
    let mut table = Table::new("memory", "The peak resident memory of one-shot commands, from one trial", &header);
    for shape in Shape::ALL {
        let (root, [before, after]) = (scratch.join("memory"), shape.contents());
        fs::create_dir(&root)?;
        if let Some(content) = before {
            write_files(&root, n, content.as_bytes())?;
        }
        let mut row = |command: &str, usage: Usage, is_valid: bool| {
            let [name, command, target] = [shape.name(), command, "under 128"].map(String::from);
            let [peak, seconds] = [usage.peak_mib, usage.seconds].map(figure);
            table.push([name, n.to_string(), command, peak, target, seconds, validity(is_valid)]);
        };
        let command = run(bench, &root, &["run", "--root", ".", "--", "sh", "-ec", &shape.script(n)])?;
        row("run", command, shape.holds(&root, n, after));

        let diff = run(bench, &root, &["diff", "--stat", "@1"])?;
        let [insertions, deletions] = [after, before].map(|content| if content.is_some() { n } else { 0 });
        let totals = diff.last_line.split(' ').filter_map(|word| word.parse::<usize>().ok());
        let is_complete = totals.eq([n, insertions, deletions]);
        row("diff --stat @1", diff, is_complete);

        row("undo", run(bench, &root, &["undo"])?, shape.holds(&root, n, before));
        fs::remove_dir_all(root)?;
    }
    Ok(table)
}
