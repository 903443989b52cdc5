//! The settings, and which directories may be the root.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};
use undo_serve::Metrics;

use crate::backend;
use crate::error::{Error, Result};

static ROOT: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(None);
static METRICS: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(None);
static THRESHOLD: GucSetting<i32> = GucSetting::<i32>::new(65536);
static LOCK_TIMEOUT: GucSetting<i32> = GucSetting::<i32>::new(10_000);

pub(crate) fn define() {
    let fixed = |name, text, setting| {
        GucRegistry::define_string_guc(name, text, c"", setting, GucContext::Postmaster, GucFlags::SUPERUSER_ONLY);
    };
    let number = |name, text, setting, unit| {
        GucRegistry::define_int_guc(name, text, c"", setting, 0, i32::MAX, GucContext::Userset, unit);
    };
    fixed(c"undo.root", c"The directory whose files take part in transactions.", &ROOT);
    fixed(c"undo.metrics", c"Where Prometheus metrics are served: HOST:PORT, or off.", &METRICS);
    let text = c"With this much undo or more, a rollback leaves restoring the files to the background.";
    number(c"undo.instant_abort_threshold", text, &THRESHOLD, GucFlags::UNIT_BYTE);
    let text = c"How long a change waits for another transaction's files. Zero means for ever.";
    number(c"undo.lock_timeout", text, &LOCK_TIMEOUT, GucFlags::UNIT_MS);
    // SAFETY: it copies the C string.
    unsafe { pgrx::pg_sys::MarkGUCPrefixReserved(c"undo".as_ptr()) };
}

/// The settings that a session can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub(crate) threshold: u64,
    pub(crate) lock_timeout: Duration,
}

pub(crate) fn limits() -> Limits {
    let lock_timeout = match LOCK_TIMEOUT.get() {
        0 => Duration::MAX,
        millis => Duration::from_millis(millis.unsigned_abs().into()),
    };
    Limits { threshold: THRESHOLD.get().unsigned_abs().into(), lock_timeout }
}

pub(crate) fn metrics() -> Result<Option<Metrics>> {
    let choice = METRICS.get().filter(|text| !text.is_empty()).map(|text| text.to_string_lossy().parse());
    choice.transpose().map_err(|problem| Error::invalid(format!("undo.metrics: {problem}")))
}

/// The root, free of symlinks. Whoever may write to it must not reach what the server trusts.
pub(crate) fn root() -> Result<PathBuf> {
    const HINT: &str =
        "Set shared_preload_libraries = 'undo' and undo.root in postgresql.conf, and restart the server.";
    let given =
        ROOT.get().filter(|root| !root.is_empty()).ok_or(Error::unavailable("undo.root is not set").hint(HINT))?;
    let given = PathBuf::from(OsString::from_vec(given.into_bytes()));
    let refusal =
        |reason: &dyn std::fmt::Display| Error::unavailable(format!("undo.root {given:?} is refused: {reason}"));
    if given.is_relative() {
        return Err(refusal(&"it is not an absolute path"));
    }
    let root = given.canonicalize().map_err(|error| refusal(&error))?;

    let data = backend::data_directory();
    let tablespaces = data.join("pg_tblspc").read_dir().and_then(|all| all.map(|it| Ok(it?.path())).collect());
    let tablespaces: Vec<PathBuf> = tablespaces.map_err(|error| refusal(&format_args!("pg_tblspc: {error}")))?;
    let named = |what: &'static str| move |path: PathBuf| (what, path);
    let guarded = [("the data directory", data.clone()), ("the WAL", data.join("pg_wal"))].into_iter();
    let guarded = guarded.chain(tablespaces.into_iter().map(named("the tablespace")));
    for (what, path) in guarded.chain(backend::trusted_paths().into_iter().map(named("the server's own"))) {
        // What does not exist is judged by its name. So is a symlink, which could be replaced.
        let real = path.canonicalize().unwrap_or_else(|_| path.clone());
        if [&path, &real].map(AsRef::<Path>::as_ref).iter().any(|path| path.starts_with(&root)) {
            return Err(refusal(&format_args!("it holds {what} {path:?}")));
        } else if root.starts_with(&real) {
            return Err(refusal(&format_args!("it lies in {what} {path:?}")));
        }
    }
    Ok(root)
}
