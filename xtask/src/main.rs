//! Benchmarks, long tests and packaging.

mod api;
mod bench;
mod daemon;
mod demo;
mod dist;
mod fuzz;
mod image;
mod pg_install;
mod pjdfstest;
mod prometheus;
mod real_commands;
mod recording;
mod server;
mod shell;
mod sim;
mod slow_disk;
mod startup;
mod torture;

use clap::Parser;

/// The simulator spends a fifth of its time in the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Benchmarks, long tests and packaging.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show what the program does, in a temporary directory, and check each result
    Demo(demo::Args),
    /// Measure rollback and recovery against the size of the transaction, and more if asked
    Bench(bench::Args),
    /// Crash the engine on a simulated disk
    Sim(sim::Args),
    /// Cut the power under a working daemon, on loop images (needs root)
    PowerCut(torture::PowerCut),
    /// Kill a working daemon every few seconds, and check that its use of resources stays level
    Soak(torture::Soak),
    /// Run tar, git, pip and others natively and under `undo-bin run`, and compare what they leave
    RealCommands,
    /// Make random changes under `undo-bin record`, with marks, undos, kills and power cuts among them
    Record(recording::Args),
    #[command(hide = true)]
    RecordWorker(recording::Worker),
    /// Run the pjdfstest suite natively, under `undo-bin run` and under `undo-bin record`, and compare the results (needs root)
    Pjdfstest,
    /// Fuzz the record codec, the segment reader and the protocol
    Fuzz(fuzz::Args),
    /// Build the PostgreSQL extension `undo`, and install it
    PgInstall(pg_install::Args),
    /// Kill a temporary PostgreSQL cluster and cut its power, and check that rows and files agree (after `pg-install`)
    Postgres(torture::postgres::Args),
    /// Check the metrics and the alert rules with promtool and a real Prometheus
    Prometheus,
    /// Run the examples of the last release's manual against today's code
    Api,
    /// List anew the functions of `run` that the linker puts side by side (needs perf)
    Startup,
    /// Pack the program and the crates into target/dist, and check that the crates work by themselves
    Dist,
}

fn main() -> anyhow::Result<()> {
    let task = match Task::parse() {
        // It is killed, and would leave the directory below behind.
        Task::RecordWorker(worker) => return recording::work(worker),
        task => task,
    };
    let state = tempfile::tempdir()?;
    #[allow(unsafe_code, reason = "every program that a task starts must keep its stores out of the developer's home")]
    // SAFETY: no other thread has been started.
    unsafe {
        std::env::set_var("XDG_STATE_HOME", state.path());
        // Roots in the target directory must not be taken for parts of this work tree.
        std::env::set_var("GIT_CEILING_DIRECTORIES", shell::target_dir());
        // Tasks undo and forget, and the developer's settings would aim that at their own files.
        for name in ["UNDO_ROOT", "UNDO_STORE", "UNDO_SOCKET", "UNDO_MOUNT", "UNDO_HISTORY"] {
            std::env::remove_var(name);
        }
    }
    match task {
        Task::Demo(args) => demo::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::Sim(args) => sim::run(&args),
        Task::PowerCut(args) => torture::power_cut(&args),
        Task::Soak(args) => torture::soak(&args),
        Task::RealCommands => real_commands::run(&shell::undo_bin()?),
        Task::Record(args) => recording::run(&args),
        Task::RecordWorker(worker) => recording::work(worker),
        Task::Pjdfstest => pjdfstest::run(),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::PgInstall(args) => pg_install::run(&args),
        Task::Postgres(args) => torture::postgres::run(&args),
        Task::Prometheus => prometheus::run(),
        Task::Api => api::run(),
        Task::Startup => startup::run(),
        Task::Dist => dist::run(),
    }
}
