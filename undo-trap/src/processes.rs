//! Naming processes, from what `/proc` shows to anyone.

use std::ffi::CStr;
use std::fmt;

use foldhash::HashMap;

/// How many processes a message names.
const MAX_NAMED: usize = 5;

/// A process of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// Its number.
    pub pid: u32,
    /// The kernel's short name for it. It may hold control characters.
    pub name: String,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name.escape_debug(), self.pid)
    }
}

pub struct Facts {
    pub process: Process,
    state: char,
    pub parent: u32,
}

impl Facts {
    /// `stat` is "PID (NAME) STATE PARENT …", where the name may hold anything.
    pub fn parse(pid: u32, stat: &str) -> Option<Facts> {
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let mut fields = rest.split_ascii_whitespace();
        let (state, parent) = (fields.next()?.chars().next()?, fields.next()?.parse().ok()?);
        Some(Facts { process: Process { pid, name: name.into() }, state, parent })
    }
}

/// `None` if the process has gone, or is hidden.
fn facts(pid: u32) -> Option<Facts> {
    let text = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    Facts::parse(pid, &String::from_utf8_lossy(&text))
}

impl Process {
    pub fn of(pid: u32) -> Process {
        facts(pid).map_or_else(|| Process { pid, name: "a process".into() }, |facts| facts.process)
    }
}

/// Whether a signal has stopped the process `pid`, as Ctrl-Z does.
pub fn is_stopped(pid: u32) -> bool {
    facts(pid).is_some_and(|facts| facts.state == 'T')
}

/// Whether `thread` is in a wait that a signal would end.
pub fn is_asleep(thread: u32) -> bool {
    facts(thread).is_some_and(|facts| facts.state == 'S')
}

/// The living descendants of `ancestor`, parents first.
pub fn descendants(ancestor: u32) -> Vec<Process> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut children = HashMap::<u32, Vec<Process>>::default();
    for facts in entries.filter_map(|entry| facts(entry.file_name().to_str()?.parse().ok()?)) {
        children.entry(facts.parent).or_default().extend((facts.state != 'Z').then_some(facts.process));
    }
    let (mut found, mut next) = (children.remove(&ancestor).unwrap_or_default(), 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.pid).unwrap_or_default());
        next += 1;
    }
    found
}

pub fn has_ancestor_named(name: &CStr) -> bool {
    let mut ancestors = std::iter::successors(facts(std::process::id()), |child| facts(child.parent));
    ancestors.any(|facts| facts.process.name.as_bytes() == name.to_bytes())
}

impl Process {
    /// The first few of `processes`, and how many more there are, for a message.
    pub fn list(processes: &[Process]) -> String {
        let named: Vec<_> = processes.iter().take(MAX_NAMED).map(Process::to_string).collect();
        match processes.len() - named.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }
}
