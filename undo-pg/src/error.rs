//! Errors, with their SQLSTATE.

use nix::errno::Errno;
use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode as Code};
use undo_rpc::ErrorKind as Kind;

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) code: Code,
    pub(crate) message: String,
    hint: Option<&'static str>,
}

impl Error {
    pub(crate) fn new(code: Code, message: impl ToString) -> Error {
        Error { code, message: message.to_string(), hint: None }
    }

    pub(crate) fn invalid(message: impl ToString) -> Error {
        Error::new(Code::ERRCODE_INVALID_PARAMETER_VALUE, message)
    }

    /// The files cannot be used at all, for now.
    pub(crate) fn unavailable(message: impl ToString) -> Error {
        Error::new(Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
    }

    pub(crate) fn hint(self, hint: &'static str) -> Error {
        Error { hint: Some(hint), ..self }
    }

    fn report(self, level: PgLogLevel) {
        // A message must be in the database's encoding, and converting it can fail. All encodings have ASCII.
        // SAFETY: it reads this process's state.
        let is_utf8 = unsafe { pgrx::pg_sys::GetDatabaseEncoding() } == pgrx::pg_sys::pg_enc::PG_UTF8 as i32;
        let is_safe = |c: char| c != '\0' && (is_utf8 || c.is_ascii());
        let escaped = self.message.chars().map(|c| if is_safe(c) { c.into() } else { c.escape_default().to_string() });
        let report = ErrorReport::new(self.code, escaped.collect::<String>(), "undo");
        self.hint.into_iter().fold(report, ErrorReport::set_hint).report(level);
    }

    /// For where no error may be raised, as after the commit record.
    pub(crate) fn warn(self) {
        self.report(PgLogLevel::WARNING);
    }

    pub(crate) fn raise(self) -> ! {
        // A wait that was given up ends with PostgreSQL's own error, which says whether it was a cancel or a timeout.
        pgrx::check_for_interrupts!();
        self.report(PgLogLevel::ERROR);
        unreachable!("an error does not return")
    }
}

/// As `errcode_for_file_access` has it, where that knows the error.
fn code_of_errno(errno: Errno) -> Code {
    match errno {
        Errno::ENOENT => Code::ERRCODE_UNDEFINED_FILE,
        Errno::EEXIST => Code::ERRCODE_DUPLICATE_FILE,
        Errno::EPERM | Errno::EACCES | Errno::EROFS => Code::ERRCODE_INSUFFICIENT_PRIVILEGE,
        Errno::ENOTDIR | Errno::EISDIR | Errno::ENOTEMPTY | Errno::ELOOP => Code::ERRCODE_WRONG_OBJECT_TYPE,
        Errno::ENOSPC | Errno::EDQUOT => Code::ERRCODE_DISK_FULL,
        Errno::ENFILE | Errno::EMFILE => Code::ERRCODE_INSUFFICIENT_RESOURCES,
        Errno::ENAMETOOLONG => Code::ERRCODE_NAME_TOO_LONG,
        Errno::EFBIG | Errno::E2BIG | Errno::ERANGE | Errno::EMLINK => Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
        Errno::ENODATA => Code::ERRCODE_UNDEFINED_OBJECT,
        Errno::EINVAL => Code::ERRCODE_INVALID_PARAMETER_VALUE,
        Errno::EBUSY => Code::ERRCODE_OBJECT_IN_USE,
        Errno::EXDEV | Errno::EOPNOTSUPP => Code::ERRCODE_FEATURE_NOT_SUPPORTED,
        _ => Code::ERRCODE_IO_ERROR,
    }
}

impl From<undo_rpc::Error> for Error {
    fn from(error: undo_rpc::Error) -> Error {
        let code = match error.kind {
            Kind::Invalid => Code::ERRCODE_INVALID_PARAMETER_VALUE,
            Kind::OutsideRoot => Code::ERRCODE_INSUFFICIENT_PRIVILEGE,
            Kind::LockTimeout => Code::ERRCODE_LOCK_NOT_AVAILABLE,
            Kind::Deadlock => Code::ERRCODE_T_R_DEADLOCK_DETECTED,
            Kind::Conflict | Kind::ExpectationFailed => Code::ERRCODE_T_R_SERIALIZATION_FAILURE,
            Kind::Cancelled => Code::ERRCODE_QUERY_CANCELED,
            Kind::Limit => Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            Kind::TransactionFailed => Code::ERRCODE_IN_FAILED_SQL_TRANSACTION,
            _ => error.errno.map_or(Code::ERRCODE_IO_ERROR, |errno| code_of_errno(Errno::from_raw(errno))),
        };
        Error::new(code, error)
    }
}
