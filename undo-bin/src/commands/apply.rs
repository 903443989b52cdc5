//! `apply`: a plan as one transaction.
//!
//! The plan is streamed, so it may be of any size. A plan in a regular file is also read through once beforehand, so
//! that a mistake in it is reported before anything changes.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use serde_json::json;
use undo_rpc::Plan;
use undo_screen::{count, shown};

use crate::args::{Global, Keeping};
use crate::hints;
use crate::output::{self, Usage, say};
use crate::root::{self, OnDisk, Root, roll_back_quietly};
use crate::signals::{self, Interruptible, Phase};

pub(crate) fn apply(global: &Global, path: &Path, hold: Option<&str>, keeping: &Keeping) -> Result<u8> {
    let label = keeping.label(&[Path::new("apply"), path]);
    let chosen = root::choose(global)?;
    if global.root.is_none() && chosen != std::env::current_dir()? {
        let advice = format!("this directory is below the root {chosen:?}; pass --root to say that paths start there");
        return Err(Usage(advice).into());
    }
    // Where there is no store yet, the plan is checked first, so that a bad one leaves no store behind.
    let early = root::with_store(global).is_err().then(|| Input::open(path)).transpose()?;
    let root = Root::open(global)?;
    let work = || {
        // The plan and its sources are read directly, and may lie in the tree.
        let is_current = matches!(root.drain_before_reading()?, OnDisk::Current);
        let may_read = |file: &Path| match is_current || !file.canonicalize()?.starts_with(&root.path) {
            true => Ok(()),
            false => Err(io::Error::other("it may hold aborted changes, since an earlier undo is still pending")),
        };
        if path != "-" {
            may_read(path).with_context(|| name(path))?;
        }
        let Input { file, checked } = early.map_or_else(|| Input::open(path), Ok)?;
        let mut client = root.client()?;
        client.cancel_when(|| signals::caught().is_some())?;
        signals::try_enter(Phase::Working)?;
        crate::root::begin(&mut client, label.as_deref(), None)?;
        let open_source = |source: &Path| {
            may_read(source)?;
            // Opening a FIFO would wait for its writer, and no signal would stop that.
            let file = rustix::fs::open(source, OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
            rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
            Ok(Interruptible(file.into()))
        };
        let bar = output::progress_bar("applying");
        checked.inspect(|&operations| bar.set_length(operations as u64));
        let plan = Plan::new(Interruptible(file));
        let applied = plan.apply_with(&mut client, &root.path, open_source, |done| bar.set_position(done as u64));
        drop(bar);
        let decided =
            signals::check().map_err(Into::into).and(applied.with_context(|| name(path))).and_then(|applied| {
                ensure!(
                    checked.is_none_or(|checked| checked == applied),
                    "{}: it changed while it was read",
                    name(path)
                );
                signals::try_enter(Phase::Deciding)?;
                hold.map_or_else(|| Ok(()), |id| client.prepare(id))?;
                Ok(applied)
            });
        let applied = decided.inspect_err(|_| roll_back_quietly(&mut client))?;
        let operations = count(applied as u64, "operation");
        if hold.is_none() {
            client.commit()?;
        }
        root.note_kept();
        if let Some(id) = hold {
            say(root.json, json!({ "applied": applied, "held": id }), format_args!("holding {operations} as {id:?}"));
        } else {
            say(root.json, json!({ "applied": applied }), format_args!("committed {operations}"));
        }
        Ok(())
    };
    let newest = label.as_ref().map(|_| hints::newest(&root));
    let status = root.conclude(work())?;
    let own = newest.and_then(|newest| hints::own_entry(&root, newest, |entry| Some(&entry.label) == label.as_ref()));
    own.inspect(hints::tell);
    Ok(status)
}

fn name(plan: &Path) -> String {
    if plan == "-" { "the plan".into() } else { shown(plan.as_os_str().as_encoded_bytes()) }
}

struct Input {
    file: File,
    /// How many operations the plan has, if it has been read through.
    checked: Option<usize>,
}

impl Input {
    /// Opens the plan, and checks all of it if it can be read twice.
    fn open(path: &Path) -> Result<Input> {
        if path == "-" {
            return Ok(Input { file: io::stdin().as_fd().try_clone_to_owned()?.into(), checked: None });
        }
        let mut file = File::open(path).with_context(|| name(path))?;
        let mut checked = None;
        if file.metadata()?.is_file() {
            checked = Some(Plan::new(&file).check().with_context(|| name(path))?);
            file.rewind()?;
        }
        Ok(Input { file, checked })
    }
}
