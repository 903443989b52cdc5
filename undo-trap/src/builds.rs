//! Whether a caller is part of a build: a tool that decides by mtimes has started it, within the command.

use foldhash::HashMap;
use rustix::io::Result;

use crate::caller::Caller;
use crate::credentials::Proc;
use crate::processes::Facts;

/// The kernel's names for programs that build what is older than its sources. See also [`role`], for cargo.
const BUILD_TOOLS: [&str; 11] =
    ["make", "gmake", "bmake", "pmake", "remake", "kati", "ckati", "ninja", "ninja-build", "samu", "n2"];

/// Programs that rewrite sources, also when a build tool starts them, as in `make format`.
const EDITORS: [&str; 10] =
    ["rustfmt", "cargo-fmt", "clang-format", "clang-tidy", "gofmt", "indent", "astyle", "uncrustify", "patch", "git"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Builds,
    Edits,
}

#[derive(Debug, Default)]
pub struct Builds {
    /// The answer for each recent thread, with its name then. A thread that starts another program gets another name.
    known: HashMap<u32, ([u8; 16], bool)>,
}

impl Builds {
    pub fn include(&mut self, caller: &Caller) -> Result<bool> {
        let name = caller.proc.name(caller.thread)?;
        if let Some(&(_, is_build)) = self.known.get(&caller.thread).filter(|(known, _)| *known == name) {
            return Ok(is_build);
        }
        let is_build = nearest_role(caller.proc, caller.status()?.process)? == Some(Role::Builds);
        self.known.insert(caller.thread, (name, is_build));
        Ok(is_build)
    }

    /// Clears the cached answers. Call it a few times a second, since the numbers of threads are reused.
    pub fn forget(&mut self) {
        self.known.clear();
    }
}

/// `None` if the process has gone, is hidden, or is the supervisor, whose ancestors are no part of the command.
fn facts(proc: &Proc, pid: u32) -> Result<Option<Facts>> {
    if pid == std::process::id() {
        return Ok(None);
    }
    Ok(proc.read_of_thread(pid, "stat")?.and_then(|text| Facts::parse(pid, &text)))
}

/// The role of process `pid`, or else of its nearest ancestor that has one.
fn nearest_role(proc: &Proc, mut pid: u32) -> Result<Option<Role>> {
    while let Some(facts) = facts(proc, pid)? {
        if let Some(role) = role(proc, &facts)? {
            return Ok(Some(role));
        }
        pid = facts.parent;
    }
    Ok(None)
}

fn role(proc: &Proc, facts: &Facts) -> Result<Option<Role>> {
    Ok(match &*facts.process.name {
        // `cargo fix` rewrites sources from a second cargo, which it starts in place of the compiler.
        "cargo" if is_cargo_fix(proc, facts.process.pid)? || is_cargo_fix(proc, facts.parent)? => Some(Role::Edits),
        name if name == "cargo" || BUILD_TOOLS.contains(&name) => Some(Role::Builds),
        name => EDITORS.contains(&name).then_some(Role::Edits),
    })
}

fn is_cargo_fix(proc: &Proc, pid: u32) -> Result<bool> {
    let line = proc.read_of_thread(pid, "cmdline")?.unwrap_or_default();
    let mut words = line.split('\0');
    let is_cargo = words.next().is_some_and(|program| program.rsplit('/').next() == Some("cargo"));
    Ok(is_cargo && words.find(|word| !word.starts_with(['-', '+'])) == Some("fix"))
}
