//! A root in a temporary directory, and running programs in it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::steps::Topic;

const UNDO_BIN: &str = env!("CARGO_BIN_EXE_undo-bin");

/// Whether the programs are installed. If not, it says that the test is skipped.
pub(crate) fn has_programs() -> bool {
    let missing = ["git", "make", "sqlite3"].into_iter().find(|program| !undo_testing::has_program(program));
    missing.inspect(|program| undo_testing::skip(format_args!("it needs {program}"))).is_none()
}

fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

/// If it is dropped in a panic, it prints what has been done to it.
pub(crate) struct Project {
    /// It holds the root, the home directory and scratch files.
    dir: TempDir,
    diary: Vec<String>,
}

impl Project {
    pub(crate) fn new(name: String, topics: &[&Topic]) -> Project {
        let project = Project { dir: tempfile::tempdir().unwrap(), diary: vec![name] };
        fs::create_dir(project.root()).unwrap();
        let settings = "[user]\nname = Test\nemail = test@example.com\n[maintenance]\nauto = false\n";
        fs::write(project.dir.path().join(".gitconfig"), settings).unwrap();
        topics.iter().for_each(|topic| drop(project.check(topic.set_up)));
        project.wait_for_the_clock();
        project
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.dir.path().join("root")
    }

    /// None of the developer's settings reach it. Commits have a fixed date, so a seed always gives the same objects.
    fn output(&self, program: &str, args: &[&str]) -> Output {
        let mut command = Command::new(program);
        command.args(args).current_dir(self.root()).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("HOME", self.dir.path()).env("UNDO_ROOT", self.root()).env("GIT_CONFIG_NOSYSTEM", "1");
        command.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, "2020-01-01T00:00:00Z")));
        command.output().unwrap()
    }

    /// What a script prints, which must succeed. It is not a step, so it must not change the root once the walk is on.
    #[track_caller]
    pub(crate) fn check(&self, script: &str) -> String {
        let output = self.output("sh", &["-ec", script]);
        assert!(output.status.success(), "{script}\n{}", printed(&output));
        String::from_utf8(output.stdout).unwrap()
    }

    /// File times come from a clock that ticks every few milliseconds, and make cannot order two changes in one tick.
    fn wait_for_the_clock(&self) {
        let now = || tempfile::tempfile_in(&self.dir).unwrap().metadata().unwrap().modified().unwrap();
        let started = now();
        while now() <= started + Duration::from_millis(10) {
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Returns whether it exited with 0. The only other status allowed is 1.
    fn step(&mut self, what: String, program: &str, args: &[&str]) -> bool {
        let output = self.output(program, args);
        self.diary.push(format!("{what}\n    {}: {}", output.status, printed(&output).trim().replace('\n', "\n    ")));
        assert!(matches!(output.status.code(), Some(0 | 1)), "{what}: {}", output.status);
        self.wait_for_the_clock();
        output.status.success()
    }

    /// Runs a script under `run`. Returns whether it succeeded.
    pub(crate) fn run(&mut self, script: &str) -> bool {
        let args = ["run", "--label", "work", "--", "sh", "-c", r#"sh -ec "$0" || exit 1"#, script];
        self.step(format!("run: {script}"), UNDO_BIN, &args)
    }

    /// Runs a script under `run`, and holds its transaction as `h`. Returns whether it succeeded.
    pub(crate) fn hold(&mut self, script: &str) -> bool {
        self.step(format!("hold: {script}"), UNDO_BIN, &["run", "--hold", "h", "--", "sh", "-ec", script])
    }

    /// Runs a script that history knows nothing of. Returns whether it succeeded.
    pub(crate) fn outside(&mut self, script: &str) -> bool {
        self.step(format!("outside: {script}"), "sh", &["-c", r#"sh -ec "$0" || exit 1"#, script])
    }

    /// Runs an undo or a redo, whose arguments are split at spaces. Returns whether it succeeded.
    pub(crate) fn revert(&mut self, args: &str) -> bool {
        self.step(args.into(), UNDO_BIN, &args.split(' ').collect::<Vec<_>>())
    }

    /// The numbers of the entries, newest first.
    pub(crate) fn entries(&self) -> Vec<u64> {
        if !self.root().join(".undo").exists() {
            return Vec::new();
        }
        let output = self.output(UNDO_BIN, &["log", "--json"]);
        assert!(output.status.success(), "{}", printed(&output));
        let log: Value = serde_json::from_slice(&output.stdout).unwrap();
        log["entries"].as_array().unwrap().iter().map(|entry| entry["id"].as_u64().unwrap()).collect()
    }

    /// Every name, with its type, mode and inode, and each file's mtime and checksum.
    pub(crate) fn snapshot(&self) -> String {
        self.check(
            r"find . -name .undo -prune -o -type d -printf '%p %m %i\n' -o -printf '%p %y %m %i %T@\n' | sort
              find . -name .undo -prune -o -type f -exec cksum {} + | sort",
        )
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.diary.join("\n"));
        }
    }
}
