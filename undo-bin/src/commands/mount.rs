//! `mount`: serving the committed state at a directory, in the foreground.
//!
//! Only the process that has the store open can serve it. If that is a daemon, this command has it mount, and keeps the
//! connection that the mount lasts as long as. Otherwise this command is the daemon meanwhile, so that others can work.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use undo_fs::Options;
use undo_rpc::{Bytes, Client};
use undo_screen::shown_path;
use undo_serve::{Mounter, default_socket, listen, tend};

use super::daemon;
use crate::args::Global;
use crate::exit;
use crate::output::say;
use crate::root::{self, Access};
use crate::signals::{self, Phase, Program};

/// How often the command checks that the daemon and its mount are still there.
const POLL: Duration = Duration::from_millis(200);

pub(crate) fn mount(global: &Global, dir: &Path, held: Option<&str>, allow_other: bool) -> Result<u8> {
    let root = if held.is_some() { root::with_store(global) } else { root::choose_to_serve(global) }?;
    let root = root.canonicalize().with_context(|| format!("{root:?}"))?;
    let announce = || {
        let state = held.map_or("the committed state".into(), |id| format!("what is held as {id:?}"));
        let text = format_args!("serving {state} at {}; Ctrl-C unmounts", shown_path(dir));
        say(global.json, json!({ "mounted": Bytes::from(dir), "held": held }), text);
    };
    // Unlike a daemon, this command also unmounts when its terminal closes.
    daemon::prepare_process(Program::Other)?;
    let access = root::reach(&root, &global.placing(Options::default().drain_on_close(false).store_in_state_home()))?;
    signals::enter(Phase::Serving);
    if let Access::Opened(store) = access {
        let mount = Mounter(store.clone()).at(dir, held, allow_other)?;
        let server = listen(&store, &default_socket(&store))?;
        announce();
        tend(&store, || signals::caught().is_none() && mount.is_serving());
        drop((server, mount));
        return Ok(exit::DONE);
    }

    let mut client = Client::find(&root)?.context("the daemon has stopped")?;
    client.mount(dir, held, allow_other)?;
    ensure!(
        undo_mount::is_mounted(dir)?,
        "the daemon's mounts cannot be seen from here, since it runs in another mount namespace"
    );
    announce();
    let mut attend = || {
        while signals::caught().is_none() && undo_mount::is_mounted(dir)? {
            client.stat(".", None)?;
            std::thread::park_timeout(POLL);
        }
        client.unmount()
    };
    let outcome = attend();
    undo_mount::clear_dead(dir).with_context(|| format!("cannot unmount {dir:?}"))?;
    outcome.map(|()| exit::DONE).context("the mount has ended")
}
