//! What `undo-bin record` adds to a command, and what a mark costs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result};

use super::commands::{BRANCHES, Case, Way, make_tree, time};
use super::table::{Samples, Table, figure, millis};
use super::workload::Bench;
use crate::shell::{self, Run, cmd};

/// Forty packages of a hundred files each, as tarballs, which the first install puts in npm's cache.
const PACKAGES: &str = r#"for p in $(seq 40); do
        mkdir -p package; cp -R source/d$p source/d1$p source/d2$p package
        printf '{"name": "p%s", "version": "1.0.0"}' $p > package/package.json; tar czf p$p.tgz package; rm -r package
    done"#;
const NPM_INSTALL: &str = "mkdir app$1 && cd app$1 && echo {} > package.json &&
    npm install --silent --offline --no-audit --no-fund --no-update-notifier --cache ../../npm-cache ../p*.tgz";

pub(super) fn commands(bench: &Bench, scratch: &Path) -> Result<Table> {
    let [work, repository] = ["recorded", "recorded-repository"].map(|name| scratch.join(name));
    make_tree(&work.join("source"), 9000, |file| file * 7919 % 16_000)?;
    make_tree(&work.join("small"), 2000, |file| 100 + file * 7919 % 4000)?;
    make_tree(&repository, 2000, |file| 100 + file * 7919 % 4000)?;
    cmd!("sh", "-ec", "tar cf source.tar source").current_dir(&work).run()?;
    cmd!("sh", "-ec", BRANCHES).current_dir(&repository).run()?;
    cmd!("sh", "-ec", format!("for turn in $(seq 0 {}); do cp -R small old$turn; done", 2 * bench.trials))
        .current_dir(&work)
        .run()?;

    let build = format!(
        "{} build -q --offline -p undo-record --manifest-path \"$0/Cargo.toml\" --target-dir built$1",
        env!("CARGO")
    );
    let bare = |name, root, script, target| Case { name, root, script, beside: Way::Bare, target };
    let mut cases = vec![
        bare("git checkout of 2,000 files", &repository, "git checkout -q turn$(($1 % 2))", "at most 1.5"),
        bare("rm -r of 2,000 files", &work, "rm -r old$1", "at most 1.3"),
        Case {
            beside: Way::Run,
            ..bare("unpack 9,000 files", &work, "mkdir out$1 && tar xf source.tar -C out$1", "at most 1")
        },
        bare("cargo build", &work, &build, "at most 1.1"),
    ];
    if shell::is_installed("npm") {
        cmd!("sh", "-ec", format!("{PACKAGES}\n{NPM_INSTALL}"), "sh", "-first").current_dir(&work).run()?;
        cases.push(bare("npm install", &work, NPM_INSTALL, "at most 1.5"));
    }
    let header = ["work", "beside", "beside_ms", "record_ms", "spread", "ratio", "target", "next_log_ms"];
    let mut table =
        Table::new("record", "Commands under `record` and a sync, and the `log` that then makes the entry", &header);
    for case in &cases {
        let [mut theirs, mut ours, mut log] = <[Samples; 3]>::default();
        cmd!(&bench.program, "retention", "--root", case.root).text()?;
        for trial in 0..bench.trials {
            theirs.add(time(bench, case, case.beside, 2 * trial)?);
            ours.add(time(bench, case, Way::Record, 2 * trial + 1)?);
            let started = Instant::now();
            log.add(cmd!(&bench.program, "log").current_dir(case.root).text().map(|_| millis(started))?);
        }
        let beside = if case.beside == Way::Run { "run" } else { "bare" };
        let figures = [theirs.median(), ours.median(), ours.spread(), figure(ours.middle() / theirs.middle())];
        table.push(
            [case.name, beside].map(String::from).into_iter().chain(figures).chain([case.target.into(), log.median()]),
        );
    }
    Ok(table)
}

/// The time of a mark after one edit, in a tree of 500,000 files, and whether the recorder grows.
pub(super) fn marks(bench: &Bench, scratch: &Path) -> Result<Table> {
    const COMMIT: &str = "export GIT_DIR=../shadow.git GIT_WORK_TREE=.; git init -q
        git add -A -- . ':!.undo'; git -c user.name=x -c user.email=x@example.com -c gc.auto=0 commit -qm edit";
    let root = scratch.join("marks/root");
    make_tree(&root, 500_000, |_| 0)?;
    let mut git = Samples::default();
    for trial in 0..=bench.trials {
        let started = fs::write(root.join("d0/f0"), trial.to_string()).map(|()| Instant::now())?;
        cmd!("sh", "-ec", COMMIT).current_dir(&root).text()?;
        (trial > 0).then(|| git.add(millis(started)));
    }

    let mut shell = cmd!(&bench.program, "record", "--root", ".", "--", "sh")
        .current_dir(&root)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .start()?;
    let mut answers = BufReader::new(shell.0.stdout.take().context("no output")?).lines();
    let mut say = |line: String| {
        writeln!(shell.0.stdin.as_mut().context("no input")?, "{line}; echo $PPID")?;
        anyhow::Ok(answers.next().context("the shell has ended")??)
    };
    let title = "A mark after one edit, in 500,000 files";
    let mut table = Table::new(
        "marks",
        title,
        &["after_marks", "mark_ms", "spread", "git_ms", "times_as_fast", "recorder_mib", "descriptors"],
    );
    let mut times = Samples::default();
    for mark in 1..=10_000 {
        let (recorder, started) = (say(format!("echo {mark} > d0/f0"))?, Instant::now());
        say(format!("{:?} mark {mark}", bench.program))?;
        if mark <= 100 || mark > 9900 {
            times.add(millis(started));
        }
        if mark == 100 || mark == 10_000 {
            let (times, status) = (std::mem::take(&mut times), fs::read_to_string(format!("/proc/{recorder}/status"))?);
            let memory = status
                .lines()
                .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
            let descriptors = fs::read_dir(format!("/proc/{recorder}/fd"))?.count();
            let figures = [times.median(), times.spread(), git.median(), figure(git.middle() / times.middle())];
            table.push(
                [mark.to_string()]
                    .into_iter()
                    .chain(figures)
                    .chain([figure(memory.context("no memory")? / 1024.0), descriptors.to_string()]),
            );
        }
    }
    shell.0.wait()?;
    Ok(table)
}
