//! Power cuts under a recording.
//!
//! The early work lies over a second back, so history must have it all, and take it back exactly. The late work is under
//! way at the cut. Opening the store must not change the tree, and no older file that it has removed may be lost. The
//! exception is btrfs, which can save a removal of the last second without the link that came before it.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::site::{Site, must_be, tree};
use crate::image::Image;
use crate::shell::{Run, cmd};

const OLDER_FILES: usize = 300;
const A_GOOD_SECOND: Duration = Duration::from_millis(1100);

pub(super) fn run(program: &Path, seeds: Range<u64>) -> Result<()> {
    for filesystem in ["ext4", "xfs", "btrfs"] {
        let image = Image::new(filesystem, 512 << 20)?;
        let mut incomplete = 0;
        for seed in seeds.clone() {
            let outcome =
                cut(program, &image, seed, filesystem == "btrfs").with_context(|| format!("{filesystem}, seed {seed}"));
            incomplete += u64::from(outcome.map_err(|error| image.keep_for(error))?);
        }
        println!(
            "{filesystem}: {} power cuts, of which {incomplete} left an incomplete entry",
            seeds.end - seeds.start
        );
    }
    Ok(())
}

/// Returns whether it has left an incomplete entry.
fn cut(program: &Path, image: &Image, seed: u64, reorders: bool) -> Result<bool> {
    let (dir, mut rng) = (image.mount_point().join("site"), Rng::with_seed(seed));
    let site = Site::new(program, &dir, seed)?;
    let [early, late] = ["early", "late"].map(|name| site.root.join(name));
    [&early, &late].into_iter().try_for_each(fs::create_dir)?;
    (0..OLDER_FILES).try_for_each(|file| fs::write(late.join(file.to_string()), format!("older file {file}\n")))?;
    let (mut recording, mut states) = (site.record("early")?, vec![tree(&early)?]);
    for turn in 0..3 {
        site.command(&["mark", &format!("early {turn}")]).run()?;
        recording.ask(&format!("{} 30", rng.u64(..)))?;
        states.push(tree(&early)?);
        // The tree's own bytes are no business of the recording's.
        cmd!("sh", "-c", "sync . $(find . -type f -o -type d)").current_dir(&early).run()?;
    }
    cmd!("sh", "-c", "sync . *").current_dir(&late).run()?;
    site.command(&["mark", "late"]).run()?;
    std::thread::sleep(A_GOOD_SECOND);

    let script = r#"for f in *; do case $f in *1) sed -i s/older/newer/ $f;; *2) mv $f moved$f;; *) rm $f;; esac; sleep .003; done"#;
    let remover = site
        .command(&["record", "--label", "late", "--", "sh", "-c", script])
        .current_dir(&late)
        .stderr(std::process::Stdio::null())
        .start()?;
    let until_cut = Duration::from_millis(rng.u64(..1500));
    std::thread::sleep(until_cut.saturating_sub(A_GOOD_SECOND));
    let is_at_risk =
        |file: &usize| reorders && file % 10 != 1 && file % 10 != 2 && late.join(file.to_string()).exists();
    let at_risk: Vec<_> = (0..OLDER_FILES).filter(is_at_risk).collect();
    std::thread::sleep(until_cut.min(A_GOOD_SECOND));
    if rng.bool() {
        // This commits the filesystem's journal, and with it changes whose notes are not yet durable.
        fs::File::create(dir.join("neighbour"))?.sync_all()?;
    }
    image.shut_down()?;
    drop(remover);
    recording.kill()?;
    image.remount()?;

    let found = tree(&site.root)?;
    site.call(&["recover"])?;
    let log = site.command(&["log"]).output().map(|output| String::from_utf8_lossy(&output.stdout).into_owned())?;
    must_be(&found, &tree(&site.root)?, "opening the store has changed the tree")?;
    for line in log.lines() {
        let (entry, is_incomplete) = (line.split(' ').next().unwrap_or_default(), line.contains("; incomplete"));
        let Some(turn) = (0..3).find(|turn| line.contains(&format!("early {turn}"))) else {
            let (status, said) = site.call(&["undo", entry])?;
            ensure!(!is_incomplete || status == Some(1), "the incomplete {entry} needs no --force");
            let (status, said) =
                if status == Some(1) { site.call(&["undo", "--force", entry])? } else { (status, said) };
            ensure!(matches!(status, Some(0 | 3)), "{entry}: {said}");
            continue;
        };
        let (status, said) = site.call(&["undo", "--keep-mtimes", entry])?;
        ensure!(status == Some(0) || status == Some(3) && said.contains("moved in"), "{entry}: {said}");
        if !log.lines().skip_while(|newer| *newer != line).skip(1).any(|older| older.contains(&format!("early {turn}")))
        {
            must_be(&states[turn], &tree(&early)?, &format!("the undo of {entry} is not exact"))?;
        }
    }
    must_be(&states[0], &tree(&early)?, "history lacks some of the early work")?;
    let kept = cmd!("sh", "-c", "grep -rhs 'older file' late .undo/rescued; true").current_dir(&site.root).text()?;
    let lost = (0..OLDER_FILES).find(|file| !at_risk.contains(file) && !kept.contains(&format!("older file {file}\n")));
    ensure!(lost.is_none(), "the older file {lost:?} is lost");
    fs::remove_dir_all(dir)?;
    Ok(log.contains("; incomplete"))
}
