//! A large file that each upgrade of the runner changes in place: by ranges, by its length, and now and then whole.

use std::path::Path;

use anyhow::{Result, ensure};
use undo_rpc::Client;

const NAME: &str = "large-by-command";
const MIB: usize = 1 << 20;

/// `$2` is the new version. The long run of writes is copied, and so is the whole file for `dd`, which hides its
/// descriptor.
pub(super) const UPGRADE: &str = r#"stamp=$(printf %08d $2)
    perl -e 'open F, "+<", "large-by-command" or die; syswrite F, $ARGV[0] or die; sysseek F, 1 << 20, 0;
        syswrite F, $ARGV[0] x 32768 or die for 1..8' $stamp
    truncate -s 5M large-by-command; printf "%$(($2 % 9000))s" $stamp >> large-by-command
    if [ $(($2 % 4)) = 0 ]; then printf $stamp | dd of=large-by-command bs=4M seek=1 conv=notrunc status=none; fi"#;

fn contents(version: u64) -> Vec<u8> {
    let stamp = |version: u64| format!("{version:08}").into_bytes();
    let mut bytes: Vec<u8> = (0..5 * MIB as u32 / 4).flat_map(u32::to_le_bytes).collect();
    bytes[..8].copy_from_slice(&stamp(version));
    bytes[MIB..3 * MIB].copy_from_slice(&stamp(version).repeat(2 * MIB / 8));
    bytes[4 * MIB..][..8].copy_from_slice(&stamp(version / 4 * 4));
    bytes.resize(bytes.len() + (version as usize % 9000).saturating_sub(8), b' ');
    [bytes, stamp(version)].concat()
}

pub(super) fn make(root: &Path) -> Result<()> {
    Ok(std::fs::write(root.join(NAME), contents(0))?)
}

fn compare(found: &[u8], version: u64) -> Result<()> {
    let wanted = contents(version);
    let same = || found.iter().zip(&wanted).take_while(|(found, wanted)| found == wanted).count();
    ensure!(found == wanted, "{NAME:?} differs from version {version} at byte {}", same());
    Ok(())
}

pub(super) fn check(client: &mut Client, version: u64) -> Result<()> {
    let mut found = Vec::new();
    loop {
        let part = client.read(NAME, found.len() as u64, None)?;
        found.extend(part.data.0);
        if part.eof {
            return compare(&found, version);
        }
    }
}

pub(super) fn check_directory(root: &Path, version: u64) -> Result<()> {
    compare(&std::fs::read(root.join(NAME))?, version)
}
