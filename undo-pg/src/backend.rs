//! Safe forms of the calls into PostgreSQL. Only a process's main thread may use them.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use pgrx::pg_sys;

/// `XLOG_NOOP`: a record that replay skips, but for its transaction id.
const NOOP: u8 = 0x20;

pub(crate) fn is_preloading() -> bool {
    // SAFETY: only this thread writes the variable.
    unsafe { pg_sys::process_shared_preload_libraries_in_progress }
}

pub(crate) fn data_directory() -> PathBuf {
    // SAFETY: it is a C string that is set before any library is loaded, and never freed.
    OsStr::from_bytes(unsafe { CStr::from_ptr(pg_sys::DataDir) }.to_bytes()).into()
}

/// The configuration files, and the directory that libraries are loaded from.
pub(crate) fn trusted_paths() -> Vec<PathBuf> {
    // SAFETY: each is a C string that is set before any library is loaded.
    let paths = unsafe {
        let libraries = (&raw const pg_sys::pkglib_path).cast();
        [pg_sys::ConfigFileName.cast_const(), pg_sys::HbaFileName, pg_sys::IdentFileName, libraries]
            .map(|path| CStr::from_ptr(path))
    };
    paths.map(|path| OsStr::from_bytes(path.to_bytes()).into()).into()
}

/// Whether a cancel, a timeout or a termination is waiting to be acted on.
pub(crate) fn is_interrupted() -> bool {
    // SAFETY: signal handlers write these flags, so they are read as volatile.
    unsafe {
        (&raw const pg_sys::QueryCancelPending).read_volatile() | (&raw const pg_sys::ProcDiePending).read_volatile()
            != 0
    }
}

pub(crate) fn statement_timeout() -> Option<Duration> {
    // SAFETY: only this thread writes the variable.
    let millis = unsafe { pg_sys::StatementTimeout };
    (millis > 0).then(|| Duration::from_millis(millis.unsigned_abs().into()))
}

/// Runs `work`, within which PostgreSQL turns no cancel or timeout into an error. [`is_interrupted`] still shows them.
pub(crate) fn holding_interrupts(work: impl FnOnce()) {
    let count = &raw mut pg_sys::InterruptHoldoffCount;
    // SAFETY: only this thread writes the variable, and PostgreSQL resets it if `work` raises an error.
    unsafe { count.write_volatile(count.read_volatile() + 1) };
    work();
    // SAFETY: as above.
    unsafe { count.write_volatile(count.read_volatile() - 1) };
}

pub(crate) fn is_standby() -> bool {
    // SAFETY: it may be called in any process with shared memory.
    unsafe { pg_sys::RecoveryInProgress() }
}

pub(crate) fn is_parallel_worker() -> bool {
    // SAFETY: only this thread writes the variable.
    unsafe { pg_sys::ParallelWorkerNumber >= 0 }
}

pub(crate) fn is_superuser() -> bool {
    // SAFETY: the SQL functions call it, within a transaction.
    unsafe { pg_sys::superuser() }
}

/// Raises an error in a read-only transaction, on a standby, and during a parallel query.
pub(crate) fn must_be_writable() {
    const WHAT: &CStr = c"a change to files";
    // SAFETY: both only read the C string.
    unsafe {
        pg_sys::PreventCommandIfReadOnly(WHAT.as_ptr());
        pg_sys::PreventCommandIfParallelMode(WHAT.as_ptr());
    }
}

pub(crate) fn subtransaction() -> u32 {
    // SAFETY: it reads this process's state.
    unsafe { pg_sys::GetCurrentSubTransactionId() }
}

/// The cluster's identifier, and its timeline. Not for a standby.
pub(crate) fn cluster_and_timeline() -> (u64, u32) {
    // SAFETY: both read shared memory that is fixed once recovery has ended.
    unsafe { (pg_sys::GetSystemIdentifier(), pg_sys::GetWALInsertionTimeLine()) }
}

/// When the postmaster started. It stays the same when that restarts its children after a crash.
pub(crate) fn start_time() -> u64 {
    // SAFETY: it is set before this process is forked.
    unsafe { pg_sys::PgStartTime }.cast_unsigned()
}

/// Where the last checkpoint began. Recovery and a clean stop both end with one.
pub(crate) fn checkpoint_position() -> u64 {
    // SAFETY: it reads shared memory under its own lock.
    unsafe { pg_sys::GetRedoRecPtr() }
}

/// A number that grows whenever a transaction with an id ends.
pub(crate) fn completions() -> u64 {
    // SAFETY: the field is aligned, and lives as long as the process. Taking a snapshot has ordered this read after the
    // increments of all the transactions that it shows.
    unsafe { (&raw const (*pg_sys::ShmemVariableCache).xactCompletionCount).read_volatile() }
}

/// P1 and P2: gives the transaction an id, makes that durable, and has its commit flushed whatever
/// `synchronous_commit` says. Returns the id, and where the WAL has it.
pub(crate) fn claim_id() -> (u64, u64) {
    let mut payload = [0u8];
    // SAFETY: the caller is in a transaction on a primary, and the payload outlives the insertion.
    unsafe {
        let id = pg_sys::GetTopFullTransactionId().value;
        pg_sys::XLogBeginInsert();
        pg_sys::XLogRegisterData(payload.as_mut_ptr().cast(), 1);
        let position = pg_sys::XLogInsert(pg_sys::RmgrIds::RM_XLOG_ID as u8, NOOP);
        pg_sys::XLogFlush(position);
        pg_sys::ForceSyncCommit();
        (id, position)
    }
}

/// What `pg_xact_status` says of `id`. `None` if the id is too old for that, or not yet given out.
pub(crate) fn status_of(id: u64) -> Option<String> {
    // SAFETY: the caller is in a transaction. The function takes an `xid8`, which is passed by value, and returns text.
    unsafe {
        let is_given_out = id < pg_sys::ReadNextFullTransactionId().value;
        is_given_out.then(|| pgrx::direct_function_call(pg_sys::pg_xact_status, &[Some(id.into())])).flatten()
    }
}

/// Which way text is converted.
#[derive(Clone, Copy)]
pub(crate) enum Recode {
    ToUtf8,
    FromUtf8,
}

/// Converts between the database's encoding and UTF-8. It raises an error for a character that has no equivalent.
pub(crate) fn recode(text: &[u8], way: Recode) -> Vec<u8> {
    let convert = match way {
        Recode::ToUtf8 => pg_sys::pg_server_to_any,
        Recode::FromUtf8 => pg_sys::pg_any_to_server,
    };
    // SAFETY: a value holds less than 1 GiB. The call returns its argument, or else a new C string.
    unsafe {
        let converted = convert(text.as_ptr().cast(), text.len() as i32, pg_sys::pg_enc::PG_UTF8 as i32);
        if converted.cast_const() == text.as_ptr().cast() {
            text.into()
        } else {
            CStr::from_ptr(converted).to_bytes().into()
        }
    }
}

/// The text of a `jsonb` argument, in the database's encoding.
pub(crate) fn jsonb_text(value: pgrx::Internal) -> Option<Vec<u8>> {
    let value = value.unwrap()?;
    // SAFETY: `sql/` declares the argument as `jsonb`, and the function returns a C string.
    unsafe { pgrx::direct_function_call::<&CStr>(pg_sys::jsonb_out, &[Some(value)]) }.map(|text| text.to_bytes().into())
}
