//! A client that upgrades a directory from version to version with `undo-bin run`.

use std::path::Path;
use std::process::Output;

use anyhow::{Result, ensure};
use undo_rpc::Client;

use super::large_file;
use super::writer::{Entry, Tree, compare, on_disk, through};
use crate::shell::{Run, cmd};

const DIR: &str = "by-command";
/// Its arguments are the old version, the new one, and its exit status.
const UPGRADE: &str = r#"umask 022; cd by-command
    echo $2 > in-place; sed -i "s/$1/$2/" replaced; mkdir v$2; echo $2 > v$2/file; rm -r v$1; exit $3"#;

pub(super) struct Runner {
    pub(super) version: u64,
    attempts: u64,
    is_in_doubt: bool,
}

fn tree(version: u64) -> Tree {
    let (dir, file) = (Path::new(DIR), Entry::File { mode: 0o644, data: format!("{version}\n").into() });
    let files =
        ["in-place".into(), "replaced".into(), format!("v{version}/file")].map(|name| (dir.join(name), file.clone()));
    files.into_iter().chain([(dir.join(format!("v{version}")), Entry::Dir)]).collect()
}

/// Checks how a `run` has ended. One that rolls back exits with 125 if the undo of the last crash has rescued something
/// meanwhile. The next round judges each rescued file.
pub(super) fn expect_status(output: &Output, status: i32) -> Result<()> {
    let said = String::from_utf8_lossy(&output.stderr);
    let names_a_rescue = said.contains("undo-bin: rescued ") && said.contains("rolled back, but see above");
    let wanted = if status != 0 && names_a_rescue && !said.contains("pending") { 125 } else { status };
    ensure!(output.status.code() == Some(wanted), "run: {said}");
    Ok(())
}

impl Runner {
    pub(super) fn new(root: &Path) -> Result<Runner> {
        let set_up = "umask 022; mkdir -p by-command/v0; cd by-command; echo 0 | tee in-place replaced > v0/file";
        cmd!("sh", "-c", set_up).current_dir(root).run()?;
        large_file::make(root)?;
        Ok(Runner { version: 0, attempts: 0, is_in_doubt: false })
    }

    pub(super) fn upgrade(&mut self, program: &Path, root: &Path) -> Result<()> {
        self.attempts += 1;
        self.is_in_doubt = !self.attempts.is_multiple_of(3);
        let status = if self.is_in_doubt { 0 } else { 7 };
        let args = [self.version, self.version + 1, status].map(|number| number.to_string());
        let script = format!("{}\n{UPGRADE}", large_file::UPGRADE);
        let output = cmd!(program, "run", "--root", root, "--", "sh", "-ec", script, "sh")
            .args(args)
            .current_dir(root)
            .output()?;
        expect_status(&output, status as i32)?;
        self.version += u64::from(std::mem::take(&mut self.is_in_doubt));
        Ok(())
    }

    pub(super) fn check(&mut self, client: &mut Client) -> Result<()> {
        let found = through(client, DIR.as_ref(), "")?;
        self.version += u64::from(std::mem::take(&mut self.is_in_doubt) && found == tree(self.version + 1));
        compare(&tree(self.version), &found)?;
        large_file::check(client, self.version)
    }

    pub(super) fn check_directory(&self, root: &Path) -> Result<()> {
        compare(&tree(self.version), &on_disk(root, DIR.as_ref(), "")?)?;
        large_file::check_directory(root, self.version)
    }
}
