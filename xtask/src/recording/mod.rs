//! The long tests of `undo-bin record`: a model, with kills and power cuts, and fsx.

mod changes;
mod cuts;
mod fsx;
mod site;
mod walk;

use anyhow::{Context, Result};

use crate::shell;

pub(crate) use changes::{Worker, work};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Walks of random changes, marks, undos and kills
    #[arg(long, default_value_t = 100)]
    walks: u64,
    /// Power cuts on each filesystem that can be shut down (needs root)
    #[arg(long, default_value_t = 0)]
    cuts: u64,
    /// Also undo fsx at each of several marks; it is built at first use
    #[arg(long)]
    fsx: bool,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (program, mut tally) = (shell::undo_bin()?, walk::Tally::default());
    for seed in args.seed..args.seed + args.walks {
        walk::walk(&program, seed, &mut tally).with_context(|| format!("seed {seed}"))?;
    }
    println!("{} walks: {tally:?}", args.walks);
    if args.cuts > 0 {
        cuts::run(&program, args.seed..args.seed + args.cuts)?;
    }
    if args.fsx { fsx::run(&program) } else { Ok(()) }
}
