//! Runs real programs natively and under `undo-bin run`, and compares the trees that they leave.

#[path = "../../undo-exec/tests/common/tree.rs"]
pub(crate) mod tree;

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::DirEntryExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tree::Tree;

const NOBODY: u32 = 65534;

struct Case {
    name: &'static str,
    tool: &'static str,
    /// Fills `start/`, which each run gets a copy of. `../files/` has nine directories of a thousand files.
    setup: &'static str,
    command: &'static str,
    /// The ends of the paths whose bytes differ even between two native runs.
    volatile: &'static [&'static str],
}

const CASES: [Case; 7] = [
    Case {
        name: "tar x",
        tool: "tar",
        setup: "tar cf files.tar -C ../files . && cp -R ../files/p0/d0 start/p0 && mkdir start/p1 && cp -R ../files/p1/d1 start/p1",
        command: "tar xf ../files.tar",
        volatile: &[],
    },
    Case {
        name: "rm -rf",
        tool: "rm",
        setup: "cp -a ../files/p[0-2] start",
        command: "rm -rf p0 p1 p2",
        volatile: &[],
    },
    Case {
        name: "rsync --delete",
        tool: "rsync",
        setup: "cp -a ../files/p0 ../files/p1 start && mkdir new && cp -a ../files/p2 new && cp -a ../files/p3 new/p1",
        command: "rsync -aH --checksum --delete ../new/ .",
        volatile: &[],
    },
    Case {
        name: "git checkout",
        tool: "git",
        setup: "cd start && git init -qb old && git config user.name x && git config user.email x@example.com
            git config core.logAllRefUpdates false && git config gc.auto 0
            cp -R ../../files/p0 ../../files/p1 . && git add . && git commit -qm old && git checkout -qb new
            rm -r p0 p1 && cp -R ../../files/p2 . && cp -R ../../files/p3 p1 && git add -A && git commit -qm new
            git checkout -q old",
        command: "git checkout -q new",
        volatile: &[".git/index"],
    },
    Case {
        name: "pip install",
        tool: "pip",
        setup: r#"for p in p0 p1; do
                mkdir -p $p/$p-1.dist-info && cp -R ../files/$p $p && echo "NAME = '$p'" > $p/$p/__init__.py
                cd $p/$p-1.dist-info && : > RECORD && printf 'Metadata-Version: 2.1\nName: %s\nVersion: 1\n' $p > METADATA
                printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > WHEEL
                cd .. && python3 -m zipfile -c ../$p-1-py3-none-any.whl * && cd ..
            done"#,
        command: "pip install -q --disable-pip-version-check --no-index --find-links .. --target lib p0 p1",
        volatile: &[".pyc"],
    },
    Case {
        name: "npm install",
        tool: "npm",
        setup: r#"for p in p0 p1; do
                cp -R ../files/$p package && echo '#!/bin/sh' > package/cli
                printf '{"name": "%s", "version": "1.0.0", "bin": "cli"}' $p > package/package.json
                tar czf $p.tgz package && rm -r package
            done
            echo '{"name": "app", "version": "1.0.0"}' > start/package.json"#,
        command: "npm install --silent --offline --no-audit --no-fund --no-update-notifier ../p0.tgz ../p1.tgz",
        volatile: &[],
    },
    Case {
        name: "cargo build",
        tool: "cargo",
        setup: r#"cd start && printf '[workspace]\nresolver = "2"\nmembers = ["c*"]\n' > Cargo.toml
            for c in c0 c1 c2; do
                mkdir -p $c/src && printf '[package]\nname = "%s"\nversion = "1.0.0"\nedition = "2021"\n' $c > $c/Cargo.toml
                echo 'pub fn hello() { println!("hello") }' > $c/src/lib.rs && echo "fn main() { $c::hello() }" > $c/src/main.rs
            done"#,
        command: "CARGO_INCREMENTAL=0 cargo build -q --offline --target-dir target && target/debug/c2",
        volatile: &[".rustc_info.json"],
    },
];

/// Checks every case, as this user and, if that is root, as an ordinary one too.
pub(crate) fn run(undo_bin: &Path) -> Result<()> {
    let users = if rustix::process::geteuid().is_root() { &[None, Some(NOBODY)][..] } else { &[None] };
    let mut failures = 0;
    for &user in users {
        let dir = tempfile::tempdir()?;
        // The build directory may be closed to the other user.
        fs::copy(undo_bin, dir.path().join("undo-bin"))?;
        generate_files(&dir.path().join("files"))?;
        if user.is_some() {
            Site { dir: dir.path().into(), user: None }.sh(".", &format!("chown -R {NOBODY}:{NOBODY} ."))?;
        }
        let (top, uid) = (Site { dir: dir.path().into(), user }, user.unwrap_or(rustix::process::geteuid().as_raw()));
        for case in &CASES {
            let outcome = if top.sh(".", &format!("command -v {}", case.tool)).is_ok() {
                top.sh(".", &format!("mkdir -p {}/start", case.tool))?;
                Site { dir: top.dir.join(case.tool), user }.check(case)
            } else {
                Ok(format!("SKIPPED: this user has no {} in PATH", case.tool))
            };
            failures += usize::from(outcome.is_err());
            println!("uid {uid:<6}{:<16}{}", case.name, outcome.unwrap_or_else(|error| format!("FAILED: {error:#}")));
        }
        dir.close()?;
    }
    ensure!(failures == 0, "{failures} of the commands failed");
    Ok(())
}

/// Text files of assorted sizes, and in each directory a symlink and a hard link.
fn generate_files(top: &Path) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    for dir in (0..9 * 50).map(|n| top.join(format!("p{}/d{}", n / 50, n % 50))) {
        fs::create_dir_all(&dir)?;
        for n in 0..18 {
            fs::write(dir.join(format!("f{n}")), format!("{}\n", rng.u64(..)).repeat(rng.usize(..400)))?;
        }
        std::os::unix::fs::symlink("f0", dir.join("symlink"))?;
        fs::hard_link(dir.join("f1"), dir.join("link"))?;
    }
    Ok(())
}

/// One case's directory. Every run is in its `root/`, since programs write their own path into files.
struct Site {
    dir: PathBuf,
    user: Option<u32>,
}

impl Site {
    fn command(&self, dir: &str, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(self.dir.join(dir)).stdin(Stdio::null());
        command.env("XDG_CACHE_HOME", &self.dir).env("npm_config_cache", self.dir.join("npm-cache"));
        if let Some(user) = self.user {
            let environment = std::env::var_os("PATH").map(|path| ("PATH", path));
            command.uid(user).gid(user).env_clear().envs(environment).env("HOME", &self.dir);
        }
        command
    }

    /// Its standard output.
    fn sh(&self, dir: &str, script: &str) -> Result<Vec<u8>> {
        let output = self.command(dir, script).output()?;
        ensure!(output.status.success(), "{script}: {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    }

    fn fresh_root(&self) -> Result<Tree> {
        self.sh(".", "rm -rf root && cp -a start root")?;
        Ok(Tree::read(&self.dir.join("root"))?)
    }

    fn check(&self, case: &Case) -> Result<String> {
        let (root, command) = (self.dir.join("root"), case.command);
        let under_run = |rest: &str| format!("../../undo-bin --root . run -- sh -c '{command}{rest}'");
        let result = || -> Result<Tree> {
            let mut tree = Tree::read(&root)?.reproducible();
            let is_volatile = |path: &Path| case.volatile.iter().any(|end| path.to_string_lossy().ends_with(end));
            tree.0.iter_mut().filter(|(path, _)| is_volatile(path)).for_each(|(_, node)| node.content = 0);
            Ok(tree)
        };
        self.sh(".", case.setup)?;

        self.fresh_root()?;
        let start = names(&root);
        let native_output = self.sh("root", command)?;
        let (native, changes) = (result()?, start.symmetric_difference(&names(&root)).count());

        let before = self.fresh_root()?;
        self.sh("root", &format!("{} || test $? = 42", under_run(" && exit 42")))?;
        same(&before, &Tree::read(&root)?).context("after a failure")?;

        let reached = self.kill_halfway(&format!("exec {}", under_run(" && sleep 600")), changes)?;
        self.sh("root", "../../undo-bin --root . recover")?;
        same(&before, &Tree::read(&root)?).context("after SIGKILL")?;

        ensure!(self.sh("root", &under_run(""))? == native_output, "its output differs from the native run's");
        same(&native, &result()?).context("after a commit")?;
        Ok(format!("as native; undone after a failure, and after SIGKILL at {reached} of {changes} changed names"))
    }

    /// Kills `undo-bin` once half of `changes` names are seen to have changed. Returns how many had.
    fn kill_halfway(&self, script: &str, changes: usize) -> Result<usize> {
        let root = self.dir.join("root");
        let start = names(&root);
        let mut child = self.command("root", script).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        loop {
            ensure!(child.try_wait()?.is_none(), "the run ended before it could be killed");
            let reached = start.symmetric_difference(&names(&root)).count();
            if 2 * reached >= changes {
                child.kill()?;
                child.wait()?;
                return Ok(reached);
            }
        }
    }
}

fn same(expected: &Tree, found: &Tree) -> Result<()> {
    let differences = expected.differences(found);
    ensure!(differences.is_empty(), "the trees differ:\n{differences}");
    Ok(())
}

/// A glance at a tree that is changing, so what cannot be listed has just gone.
fn names(root: &Path) -> HashSet<(PathBuf, u64)> {
    let (mut names, mut dirs) = (HashSet::new(), vec![root.to_path_buf()]);
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten().filter(|entry| entry.file_name() != ".undo") {
            dirs.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()));
            names.insert((entry.path(), entry.ino()));
        }
    }
    names
}
