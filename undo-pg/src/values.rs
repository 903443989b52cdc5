//! SQL values as the store's, and back. Text comes as its bytes, in the database's encoding. The store gets UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use pgrx::PgSqlErrorCode as Code;
use undo_rpc::Timestamp;

use crate::backend::{Recode, recode};
use crate::error::{Error, Result};

/// An argument of type `text` or `bytea`.
pub(crate) type Given<'a> = Option<&'a [u8]>;

/// PostgreSQL counts microseconds from the year 2000, which is so many seconds after 1970.
const EPOCH: i64 = 946_684_800;
const MICROS: i64 = 1_000_000;

pub(crate) fn needed<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| {
        Error::new(Code::ERRCODE_NULL_VALUE_NOT_ALLOWED, format!("the argument {name:?} must not be null"))
    })
}

pub(crate) fn text(name: &str, value: Given) -> Result<Vec<u8>> {
    needed(name, value).map(|text| recode(text, Recode::ToUtf8))
}

pub(crate) fn path(name: &str, value: Given) -> Result<PathBuf> {
    text(name, value).map(|bytes| OsString::from_vec(bytes).into())
}

pub(crate) fn mode(value: Given) -> Result<Option<u32>> {
    let parse = |text| serde_json::from_value(String::from_utf8_lossy(text).into()).map_err(Error::invalid);
    Ok(value.map(parse).transpose()?.map(|undo_rpc::Mode(mode)| mode))
}

pub(crate) fn number<T: TryFrom<i64>>(name: &str, value: Option<i64>) -> Result<Option<T>> {
    let out_of_range =
        |value| Error::new(Code::ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE, format!("the {name} {value} is out of range"));
    value.map(|value| T::try_from(value).map_err(|_| out_of_range(value))).transpose()
}

pub(crate) fn time(micros: i64) -> Result<Timestamp> {
    if [i64::MIN, i64::MAX].contains(&micros) {
        return Err(Error::invalid("an mtime must be finite"));
    }
    Ok(Timestamp { sec: micros.div_euclid(MICROS) + EPOCH, nsec: micros.rem_euclid(MICROS) as u32 * 1000 })
}

/// A `timestamptz`. `None` outside its range, from 4714 BC to the year 294276.
pub(crate) fn timestamptz(sec: i64, nsec: u32) -> Option<i64> {
    let micros = sec.checked_sub(EPOCH)?.checked_mul(MICROS)?.checked_add(i64::from(nsec / 1000))?;
    (-211_813_488_000_000_000..9_223_371_331_200_000_000).contains(&micros).then_some(micros)
}

/// A `text`. Bytes that are not UTF-8 are escaped.
pub(crate) fn sql_text(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let bytes = bytes.as_ref();
    let escaped = str::from_utf8(bytes).is_err().then(|| undo_screen::shown(bytes).to_string());
    recode(escaped.as_ref().map_or(bytes, String::as_bytes), Recode::FromUtf8)
}
