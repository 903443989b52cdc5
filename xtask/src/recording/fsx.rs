//! fsx writes, maps, truncates and punches one file through one descriptor, across marks. Each undo must give the bytes
//! that the file had at its mark.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};

use super::site::Site;
use crate::shell::{self, Run, retry};

const VERSION: &str = "0.3.2";
const MARKS: usize = 8;

pub(super) fn run(program: &Path) -> Result<()> {
    let built = shell::target_dir().join("fsx");
    shell::cargo().args(["install", "--quiet", "--debug", "fsx", "--version", VERSION, "--root"]).arg(&built).run()?;
    for length in [256 << 10, 12 << 20] {
        let dir = tempfile::tempdir()?;
        let (site, config) = (Site::new(program, dir.path(), 0)?, dir.path().join("fsx.toml"));
        let weights = "posix_fallocate = 1\npunch_hole = 1\ncopy_file_range = 1\nsendfile = 1\nclose_open = 0.1";
        fs::write(&config, format!("flen = {length}\n[weights]\n{weights}\n"))?;
        let mut command =
            site.command(&["record", "--", "sh", "-c", r#"echo $$ > ../pid; exec "$0" -S 1 -P .. -f "$1" file"#]);
        let mut recording = command.arg(built.join("bin/fsx")).arg(&config).stdout(Stdio::null()).start()?;
        let pid =
            retry(Duration::from_millis(10), || Ok(fs::read_to_string(dir.path().join("pid"))?.trim().parse()?))?;
        let (pid, mut states) = (Pid::from_raw(pid).context("fsx has no number")?, Vec::new());
        for mark in 0..MARKS {
            std::thread::sleep(Duration::from_millis([300, 5, 1200, 40][mark % 4]));
            ensure!(recording.0.try_wait()?.is_none(), "fsx has failed");
            rustix::process::kill_process(pid, Signal::STOP)?;
            retry(Duration::from_millis(1), || {
                ensure!(
                    fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid()))?.contains(") T "),
                    "fsx runs on"
                );
                Ok(())
            })?;
            site.command(&["mark"]).run()?;
            states.push((site.newest()?, fs::read(site.root.join("file"))?));
            rustix::process::kill_process(pid, Signal::CONT)?;
        }
        recording.signal(Signal::TERM)?;
        recording.0.wait()?;
        let mut newest = site.newest()?;
        for (entry, bytes) in states.into_iter().rev() {
            for later in (entry + 1..=std::mem::replace(&mut newest, entry)).rev() {
                site.command(&["undo", &format!("@{later}")]).text()?;
            }
            ensure!(fs::read(site.root.join("file"))? == bytes, "the file differs after the undo to @{entry}");
        }
        println!("fsx on up to {length} bytes is undone exactly at each of {MARKS} marks");
    }
    Ok(())
}
