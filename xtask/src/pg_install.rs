//! Building the PostgreSQL extension, and putting it where the server looks.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run, cmd};

const MAJOR: &str = "15";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The `pg_config` of the server
    #[arg(long, value_name = "PATH", default_value = "pg_config", env = "PG_CONFIG")]
    pg_config: PathBuf,
    /// Build it quickly, and not for speed, as the extension's tests do
    #[arg(long)]
    debug: bool,
}

fn needs(what: &str, package: &str) -> String {
    format!("the extension needs {what}; on Debian, run `apt-get install {package}`")
}

/// The library is replaced by a rename, since a server that runs has the old one mapped.
fn install(from: &Path, dir: &Path, name: &str, mode: u32) -> Result<()> {
    let replace = || {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        io::copy(&mut File::open(from)?, &mut file)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(dir.join(name)).map(drop).map_err(io::Error::from)
    };
    match replace() {
        // The build stays the user's own.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !shell::is_root() => {
            println!("{} belongs to another user, so sudo installs {name}", dir.display());
            cmd!("sudo", "install", format!("--mode={mode:o}"), from, dir.join(name)).run()
        }
        replaced => replaced.with_context(|| format!("cannot install {:?}", dir.join(name))),
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let headers = || needs(&format!("the headers of PostgreSQL {MAJOR}"), &format!("postgresql-server-dev-{MAJOR}"));
    let ask = |flag: &str| cmd!(&args.pg_config, flag).text().map(|text| text.trim().to_owned()).with_context(headers);
    let version = ask("--version")?;
    ensure!(
        version.split([' ', '.']).nth(1) == Some(MAJOR),
        "the extension is for PostgreSQL {MAJOR}, and {:?} is of {version}; name another with --pg-config",
        args.pg_config
    );
    ensure!(Path::new(&ask("--includedir-server")?).join("postgres.h").exists(), headers());

    let source = shell::workspace().join("undo-pg");
    let mut cargo = shell::cargo();
    cargo.args(["build", "--locked", "--manifest-path"]).arg(source.join("Cargo.toml"));
    cargo.arg("--target-dir").arg(shell::target_dir()).args((!args.debug).then_some("--release"));
    // Debian's `pg_config` on the path is a script that chooses a version. The server's own is beside its programs.
    cargo.env("PGRX_PG_CONFIG_PATH", Path::new(&ask("--bindir")?).join("pg_config"));
    cargo.run().with_context(|| needs("a C compiler and libclang", "gcc libclang-dev"))?;

    let library = shell::target_dir().join(if args.debug { "debug" } else { "release" }).join("libundo.so");
    install(&library, ask("--pkglibdir")?.as_ref(), "undo.so", 0o755)?;
    let scripts = fs::read_dir(source.join("sql"))?.map(|entry| entry.map(|entry| entry.path()));
    let shared = Path::new(&ask("--sharedir")?).join("extension");
    for file in scripts.chain([Ok(source.join("undo.control"))]) {
        let file = file?;
        install(&file, &shared, &file.file_name().context("a script has no name")?.to_string_lossy(), 0o644)?;
    }
    println!("The extension undo is installed for {version}. docs/postgresql.md says how to go on.");
    Ok(())
}
