//! Runs the fuzz targets with libFuzzer, on the stable toolchain. `cargo fuzz` works on them too.

use anyhow::Result;

use crate::shell::{self, Run, cmd, workspace};

const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions -Ccodegen-units=1";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The targets
    #[arg(default_values = ["record", "segment", "protocol"], value_parser = ["record", "segment", "protocol"])]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 60)]
    seconds: u64,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (fuzz, host) = (workspace().join("fuzz"), cmd!("rustc", "--print", "host-tuple").text()?);
    // Naming the target keeps the flags off build scripts.
    let build = ["build", "--release", "--target-dir", "target", "--target", host.trim()];
    shell::cargo().args(build).env("RUSTFLAGS", COVERAGE).current_dir(&fuzz).run()?;
    for target in &args.targets {
        let [corpus, artifacts] = ["corpus", "artifacts"].map(|dir| fuzz.join(dir).join(target));
        std::fs::create_dir_all(&corpus).and_then(|()| std::fs::create_dir_all(&artifacts))?;
        let program = fuzz.join("target").join(host.trim()).join("release").join(target);
        let flags = [format!("-max_total_time={}", args.seconds), "-verbosity=0".into(), "-print_final_stats=1".into()];
        let seeds = Some(fuzz.join("seeds").join(target)).filter(|dir| dir.exists());
        println!("fuzzing {target}");
        cmd!(program, corpus).args(seeds).args(flags).current_dir(artifacts).run()?;
    }
    Ok(())
}
