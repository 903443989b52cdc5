//! Which Landlock rules bind which of the command's threads.
//!
//! The kernel judges a change by whoever makes it, and beneath the root that is the supervisor or the store. It offers
//! no way to ask about another thread's rights, and shows neither a ruleset nor a thread's domain. So the supervisor
//! follows the calls that build them, and [`rules`] decides as the kernel would. Two marks stand in for what is hidden:
//!
//! - A ruleset's descriptor bears an open file description lock, whose offset is the ruleset's number. The lock shows in
//!   `/proc`, and goes wherever the descriptor does.
//! - A process bears the number of its domain in its hard `RLIMIT_LOCKS`, which Linux does not otherwise use. Children
//!   inherit the limit as they do the domain.
//!
//! A doubt is decided against the command. A process's mark stands for the rules of all its threads together, and a
//! ruleset without a mark allows nothing.

pub(crate) mod rules;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use foldhash::HashMap;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{self, Pid, Resource, Rlimit};

use crate::caller::Caller;
use crate::credentials::Proc;
use crate::sys;
use rules::{Domain, Rights, Ruleset};

/// The marks count down from here, since a hard limit can only be lowered. Nobody sets a limit this high.
const HIGHEST_MARK: u64 = 1 << 40;
/// The flags of `landlock_restrict_self` that only concern the audit log. Another may bind all threads.
const AUDIT_FLAGS: u32 = 0b111;

/// A thread's start time and the address of its process's stack, which tell it from a later thread and a later program.
type Incarnation = (String, String);

pub(crate) struct Landlock {
    rulesets: Vec<Ruleset>,
    first_mark: u64,
    /// The domains, indexed by how far their marks lie below `first_mark`.
    domains: Vec<Domain>,
    /// The threads that were there when one of their process took on rules. Each has a domain of its own.
    threads: HashMap<u32, (Incarnation, Domain)>,
}

fn incarnation(proc: &Proc, thread: u32) -> Result<Option<Incarnation>> {
    // The start time and the stack's address are fields 22 and 28 of proc_pid_stat(5), in which the name is field 2.
    Ok(proc.read_of_thread(thread, "stat")?.and_then(|stat| {
        let mut fields = stat.rsplit(')').next()?.split_ascii_whitespace();
        Some((fields.nth(19)?.into(), fields.nth(5)?.into()))
    }))
}

fn threads_of(proc: &Proc, thread: u32) -> Result<Vec<u32>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let dir = rustix::fs::openat(&proc.dir, format!("{thread}/task"), flags, Mode::empty())?;
    let number = |entry: rustix::fs::DirEntry| entry.file_name().to_str().ok()?.parse().ok();
    rustix::fs::Dir::new(dir)?.filter_map(|entry| entry.map(number).transpose()).collect()
}

/// The hard limit on locks, or `None` for no limit. Unlike `prlimit`, `/proc` tells it of any user's process.
fn mark_of(proc: &Proc, thread: u32) -> Result<Option<u64>> {
    let limits = proc.read_of_thread(thread, "limits")?.ok_or(Errno::SRCH)?;
    let limits = limits.lines().find_map(|line| line.strip_prefix("Max file locks")).ok_or(Errno::SRCH)?;
    Ok(limits.split_ascii_whitespace().nth(1).ok_or(Errno::IO)?.parse().ok())
}

impl Landlock {
    pub(crate) fn new() -> Landlock {
        let highest = process::getrlimit(Resource::Locks).maximum.map_or(HIGHEST_MARK, |own| own.min(HIGHEST_MARK));
        let first_mark = highest.saturating_sub(1);
        Landlock { rulesets: Vec::new(), first_mark, domains: Vec::new(), threads: HashMap::default() }
    }

    /// Whether some process has taken on rules for files.
    pub(crate) fn is_in_use(&self) -> bool {
        !self.domains.is_empty()
    }

    /// Makes a ruleset from the bytes of a `struct landlock_ruleset_attr`.
    pub(crate) fn create_ruleset(&mut self, attributes: &[u8]) -> Result<OwnedFd> {
        let ruleset = sys::create_ruleset(attributes)?;
        let handled = attributes.first_chunk().ok_or(Errno::INVAL)?;
        sys::share_lock_at(&ruleset, self.rulesets.len() as i64)?;
        self.rulesets.push(Ruleset::new(Rights::from_ne_bytes(*handled)));
        Ok(ruleset)
    }

    fn ruleset(&mut self, caller: &Caller, fd: i32) -> Result<Option<&mut Ruleset>> {
        let info = caller.proc.read_of_thread(caller.thread, &format!("fdinfo/{fd}"))?.unwrap_or_default();
        let lock = info.lines().find(|line| line.starts_with("lock:") && line.contains("OFDLCK"));
        let number = lock.and_then(|lock| lock.rsplit(' ').next()?.parse::<usize>().ok());
        Ok(number.and_then(|number| self.rulesets.get_mut(number)))
    }

    /// The caller is about to allow `rights` beneath its descriptor `beneath`.
    pub(crate) fn add_rule(&mut self, caller: &Caller, ruleset: i32, beneath: i32, rights: Rights) -> Result<()> {
        if let Some(ruleset) = self.ruleset(caller, ruleset)?.filter(|_| beneath >= 0) {
            ruleset.add(&caller.stat(beneath)?, rights);
        }
        Ok(())
    }

    /// The caller is about to take on a ruleset. If this fails, so must its call.
    pub(crate) fn restrict(&mut self, caller: &Caller, fd: i32, flags: u32) -> Result<()> {
        let (proc, thread) = (caller.proc, caller.thread);
        let link = |dir: &OwnedFd, link: &_| rustix::fs::readlinkat(dir, link, Vec::new());
        let ruleset = match (fd >= 0).then(|| proc.follow(thread, fd, link)) {
            Some(Ok(target)) if target.as_bytes() != b"anon_inode:[landlock-ruleset]" => return Ok(()),
            None | Some(Err(Errno::BADF)) => return Ok(()),
            Some(_) => Arc::new(self.ruleset(caller, fd)?.cloned().unwrap_or_else(|| Ruleset::new(Rights::MAX))),
        };
        if !ruleset.governs_files() {
            return Ok(());
        }
        let mut threads = Vec::new();
        for other in threads_of(proc, thread)? {
            let Some(incarnation) = incarnation(proc, other)? else { continue };
            let domain = self.recorded(other, &incarnation).map_or_else(|| self.of_process(proc, thread), Ok)?;
            let is_bound = other == thread || flags & !AUDIT_FLAGS != 0;
            threads.push((other, (incarnation, if is_bound { domain.with(&ruleset) } else { domain })));
        }
        let domain = self.of_process(proc, thread)?.with(&ruleset);
        let mark = self.first_mark.checked_sub(self.domains.len() as u64).ok_or(Errno::PERM)?;
        let process = Pid::from_raw(thread as i32).ok_or(Errno::SRCH)?;
        process::prlimit(Some(process), Resource::Locks, Rlimit { current: Some(mark), maximum: Some(mark) })?;
        self.domains.push(domain);
        // A lone thread's domain is that of its process.
        self.threads.remove(&thread);
        self.threads.extend(threads.into_iter().filter(|_| !caller.is_alone));
        Ok(())
    }

    fn recorded(&self, thread: u32, now: &Incarnation) -> Option<Domain> {
        self.threads.get(&thread).filter(|(then, _)| then == now).map(|(_, domain)| domain.clone())
    }

    /// The rules that any thread of the process of `thread` may have.
    pub(crate) fn of_process(&self, proc: &Proc, thread: u32) -> Result<Domain> {
        let mark = if self.is_in_use() { mark_of(proc, thread)? } else { None };
        let index = mark.and_then(|mark| self.first_mark.checked_sub(mark));
        Ok(index.and_then(|index| self.domains.get(index as usize)).cloned().unwrap_or_default())
    }

    pub(crate) fn of_thread(&self, proc: &Proc, thread: u32) -> Result<Domain> {
        let now = if self.threads.contains_key(&thread) { incarnation(proc, thread)? } else { None };
        now.and_then(|now| self.recorded(thread, &now)).map_or_else(|| self.of_process(proc, thread), Ok)
    }
}
