//! `mark` and `hook`: ending a recording's entry, and labelling the next.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::args::Global;
use crate::{exit, root};

/// How long a hook outside any recording waits for its event.
const EVENT_WITHIN: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// What the agents' events have in common.
#[derive(Default, serde::Deserialize)]
struct Event {
    /// Bytes, since JavaScript can send half of a surrogate pair.
    prompt: Option<serde_bytes::ByteBuf>,
    cwd: Option<PathBuf>,
}

/// Marks all the recordings of the root that `cwd` lies in. Returns false if there is none.
fn mark_all(global: &Global, label: Option<&str>, cwd: &Path) -> Result<bool> {
    let Some(root) = global.root.clone().or_else(|| undo_home::find_root(cwd)) else { return Ok(false) };
    Ok(undo_home::has_store(&root)? && undo_recorder::mark_all(&root, label, cwd)?)
}

pub(crate) fn mark(global: &Global, label: Option<&OsStr>, if_inside: bool) -> Result<u8> {
    let label = label.map(OsStr::to_string_lossy);
    if !undo_recorder::mark_inside(label.as_deref())? && !if_inside {
        let has_marked = mark_all(global, label.as_deref(), &std::env::current_dir()?)?;
        ensure!(has_marked, "nothing is recording {:?}; `undo-bin record` starts that", root::locate(global)?);
    }
    Ok(exit::DONE)
}

/// An agent shows a hook's output to its model, and may take a failure for a veto. So there is neither.
pub(crate) fn hook(global: &Global) -> u8 {
    let mark = || {
        let input = io::stdin();
        if !undo_recorder::is_inside() && poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&EVENT_WITHIN))? == 0 {
            return Ok(());
        }
        // An event that cannot be read still stands for a prompt.
        let event = serde_json::Deserializer::from_reader(input.lock()).into_iter().next().and_then(Result::ok);
        let Event { prompt, cwd } = event.unwrap_or_default();
        let prompt = prompt.as_ref().map(|bytes| String::from_utf8_lossy(bytes));
        let prompt = prompt.as_deref().map(str::trim);
        if !undo_recorder::mark_inside(prompt)? {
            let cwd = cwd.filter(|cwd| cwd.is_absolute());
            mark_all(global, prompt, &cwd.map_or_else(std::env::current_dir, Ok)?)?;
        }
        anyhow::Ok(())
    };
    if let Err(error) = mark() {
        tracing::debug!(%error, "the prompt is not marked");
    }
    exit::DONE
}
