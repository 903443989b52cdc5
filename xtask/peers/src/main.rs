//! Measures the log and the store beside their peers, and prints rows of TSV.
//!
//! Usage: `peers SCRATCH_DIR TRIALS LARGEST_N [flushes|log|commits|floors|calls|threads|neighbour|chmods|bulk]`

mod bulk;
mod chmods;
mod commits;
mod floor;
mod flushes;
mod harness;
mod log;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [scratch, trials, largest, only @ ..] = &args[..] else { bail!("run it with `cargo xtask bench peers`") };
    let harness = harness::Harness { scratch: scratch.into(), trials: trials.parse()? };
    let wants = |part: &str| only.is_empty() || only.iter().any(|name| name == part);
    wants("flushes").then(|| flushes::measure(&harness)).transpose()?;
    wants("log").then(|| log::measure(&harness)).transpose()?;
    wants("commits").then(|| commits::measure(&harness)).transpose()?;
    wants("floors").then(|| commits::measure_floors(&harness)).transpose()?;
    wants("calls").then(|| commits::measure_single_calls(&harness)).transpose()?;
    wants("threads").then(|| commits::measure_threads(&harness)).transpose()?;
    wants("neighbour").then(|| commits::measure_beside_a_writer(&harness)).transpose()?;
    wants("chmods").then(|| chmods::measure(&harness)).transpose()?;
    wants("bulk").then(|| bulk::measure(&harness, largest.parse()?)).transpose()?;
    Ok(())
}
