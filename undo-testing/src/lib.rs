//! How a test says that it cannot run on this machine, keeps out of the developer's home, gets a port, and opens
//! a packed store.
//!
//! Rust's test harness cannot skip a test once it has started, and it hides what a passing test prints with `println!`
//! or `eprintln!`. [`skip`] writes to standard error directly, so the notice shows in the output of plain `cargo test`.

mod cluster;
mod port;
#[cfg(feature = "transplant")]
pub mod transplant;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

pub use cluster::Cluster;
pub use port::ReservedPort;
pub use rustix::process::Signal;

/// Says that the calling test, or the part of it that `reason` names, did not run. The caller then leaves that out.
pub fn skip(reason: impl Display) {
    // The harness names each test's thread after the test. One write keeps the notice whole among other tests' output.
    let notice = format!("\nSKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    io::stderr().write_all(notice.as_bytes()).expect("standard error cannot be written");
}

/// Whether `program` is installed. With `UNDO_TESTS_NEED_PROGRAMS` set, as in CI, a missing one fails the test.
pub fn has_program(program: &str) -> bool {
    let search = Command::new("sh").args(["-c", r#"command -v "$0""#, program]).output();
    let is_found = search.expect("sh cannot be run").status.success();
    assert!(is_found || std::env::var_os("UNDO_TESTS_NEED_PROGRAMS").is_none(), "{program} is not installed");
    is_found
}

/// A value for `XDG_STATE_HOME`, on the same mount as other temporary directories. It is deleted when the test ends.
pub fn state_home() -> PathBuf {
    thread_local!(static DIR: TempDir = tempfile::tempdir().expect("a temporary directory cannot be made"));
    DIR.with(|dir| dir.path().into())
}

/// Runs the calling test's `body` without root: here, or in a child that runs the same test.
pub fn as_ordinary_user(body: impl FnOnce()) {
    if std::fs::metadata("/proc/self").expect("/proc is not mounted").uid() != 0 {
        return body();
    }
    let name = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let output = Command::new("/proc/self/exe").args([&name, "--exact"]).uid(65534).gid(65534).output();
    let output = output.expect("the test cannot be run again");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Whether this process can mount a FUSE filesystem. If not, it calls [`skip`] with the reason.
pub fn can_mount() -> bool {
    use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
    let probe = || -> Result<(), Box<dyn std::error::Error>> {
        let device = std::fs::File::options().read(true).write(true).open("/dev/fuse");
        let device = device.map_err(|error| format!("/dev/fuse: {error}"))?;
        if !rustix::process::geteuid().is_root() {
            return has_program("fusermount3").then_some(()).ok_or("fusermount3 is not installed".into());
        }
        // In a container even root may be refused.
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", std::os::fd::AsRawFd::as_raw_fd(&device));
        let (dir, options) = (tempfile::tempdir()?, std::ffi::CString::new(options)?);
        mount("probe", dir.path(), "fuse", MountFlags::RDONLY, &*options).map_err(|error| format!("mount: {error}"))?;
        Ok(unmount(dir.path(), UnmountFlags::DETACH)?)
    };
    probe().inspect_err(|reason| skip(format_args!("it needs FUSE: {reason}"))).is_ok()
}
