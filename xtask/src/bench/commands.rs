//! What `undo-bin run` adds to a command.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use super::table::{Samples, Table, figure, millis};
use super::workload::Bench;
use crate::shell::{Run, cmd, workspace};

pub(super) fn make_tree(dir: &Path, files: usize, size: impl Fn(usize) -> usize) -> Result<()> {
    for file in 0..files {
        let sub = dir.join(format!("d{}", file / 30));
        if file % 30 == 0 {
            fs::create_dir_all(&sub)?;
        }
        fs::write(sub.join(format!("f{file}")), vec![b'x'; size(file)])?;
    }
    Ok(())
}

pub(super) fn measure(bench: &Bench, scratch: &Path) -> Result<Table> {
    let title = "Commands under `run`, beside the bare command followed by a sync";
    let mut table = Table::new("commands", title, &["work", "bare_ms", "run_ms", "spread", "ratio", "target"]);
    let [work, small, large] = ["work", "small", "large"].map(|name| scratch.join(name));
    make_tree(&work.join("source"), 9000, |file| file * 7919 % 16_000)?;
    make_tree(&small, 100, |_| 0)?;
    make_tree(&large, 500_000, |_| 0)?;
    cmd!("tar", "cf", "source.tar", "source").current_dir(&work).run()?;
    let build = format!(
        "{} build -q --offline -p undo-record --manifest-path \"$0/Cargo.toml\" --target-dir out$1",
        env!("CARGO")
    );
    let cases = [
        ("unpack 9,000 files", &work, "mkdir out$1 && tar xf source.tar -C out$1", "at most 2"),
        // Each trial removes what one of the row before has unpacked.
        ("rm -r of them", &work, "rm -r out$1", "at most 2"),
        ("cargo build", &work, &build, "at most 1.15"),
        (
            "read 9,000 files ten times",
            &work,
            "for i in 0 1 2 3 4 5 6 7 8 9; do grep -rc y source; done | wc -l",
            "at most 1.1",
        ),
        (
            "a million writes to a pipe",
            &work,
            "dd if=/dev/zero bs=512 count=1000000 status=none | wc -c",
            "at most 1.15",
        ),
        ("true, in 100 files (no sync)", &small, "true", "at most 4"),
        ("true, in 500,000 files (no sync)", &large, "true", "at most 4"),
    ];
    for (name, root, script, target) in cases {
        cmd!(&bench.program, "retention").current_dir(root).text()?;
        let [mut bare, mut wrapped] = <[Samples; 2]>::default();
        let turns = [false, true].repeat(bench.trials * if script == "true" { 20 } else { 1 });
        for (number, is_wrapped) in turns.into_iter().enumerate() {
            let mut command =
                std::process::Command::new(if is_wrapped { bench.program.as_path() } else { Path::new("sh") });
            command.args(if is_wrapped { &["run", "--", "sh", "-c"][..] } else { &["-c"] });
            command.arg(script).arg(workspace()).arg(number.to_string()).current_dir(root);
            let sync = || Ok::<_, anyhow::Error>(rustix::fs::syncfs(fs::File::open(root)?)?);
            sync()?;
            let started = Instant::now();
            command.text()?;
            if !is_wrapped && script != "true" {
                sync()?;
            }
            if is_wrapped { &mut wrapped } else { &mut bare }.add(millis(started));
        }
        table.push([
            name.into(),
            bare.median(),
            wrapped.median(),
            wrapped.spread(),
            figure(wrapped.middle() / bare.middle()),
            target.into(),
        ]);
    }
    Ok(table)
}
