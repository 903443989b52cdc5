//! A replaced file outlives a power cut that follows a sync of its replacement. On btrfs that takes care.

use std::path::Path;

use anyhow::{Result, ensure};
use undo_rpc::Op;

use crate::daemon::Daemon;
use crate::image::Image;

pub(super) fn check(program: &Path, image: &Image) -> Result<()> {
    let root = image.mount_point().join("moved-file");
    let put = |data: &str| [Op::Put { path: "f".into(), data: data.into(), mode: None }];
    let mut daemon = Daemon::start(program, &root, &["--workers", "0"])?;
    daemon.client.apply(put("old"))?;
    rustix::fs::syncfs(std::fs::File::open(&root)?)?;
    daemon.client.begin().and_then(|_| daemon.client.apply(put("new")))?;
    std::fs::File::open(root.join("f"))?.sync_all()?;
    image.cut_power(&daemon.process, false)?;
    drop(daemon);
    image.remount()?;
    ensure!(
        Daemon::start(program, &root, &[])?.client.read("f", 0, None)?.data.0 == b"old",
        "the replaced file is not back"
    );
    Ok(())
}
