//! Reads whatever can be read of a log, without changing it.

use std::ops::ControlFlow;
use std::sync::Arc;

use crate::Position;
use crate::error::{Error, Result};
use crate::frame::{self, Frame, Kind};
use crate::scan::{Scanner, Survey};
use crate::segment::{self, Segment};
use crate::storage::Storage;

/// Shows `visit` every entry in `storage` and every damaged place, in order, and goes on past damage.
///
/// A torn tail is not shown. Nothing is written, so `storage` may be read-only or in use.
pub fn inspect(
    storage: &dyn Storage,
    mut visit: impl FnMut(Result<(Position, &[u8])>) -> ControlFlow<()>,
) -> Result<()> {
    for number in segment::numbers(storage)? {
        let flow = Segment::open(storage, number, false).and_then(|segment| walk(Arc::new(segment), &mut visit));
        if flow.unwrap_or_else(|error| visit(Err(error))).is_break() {
            break;
        }
    }
    Ok(())
}

fn walk(
    segment: Arc<Segment>,
    visit: &mut impl FnMut(Result<(Position, &[u8])>) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let durable = Survey::of(&segment, segment::HEADER)?.durable;
    let mut scanner = Scanner::new(segment, segment::HEADER);
    loop {
        let at = scanner.position();
        let flow = match scanner.next()? {
            Some((Frame { kind: Kind::Entry { .. }, .. }, entry)) => visit(Ok((at, entry))),
            _ if at.offset() >= durable => return Ok(ControlFlow::Continue(())),
            _ => {
                scanner.offset += frame::HEADER as u32;
                scanner.seek_header(&mut 0)?;
                visit(Err(Error::Damaged(at)))
            }
        };
        if flow.is_break() {
            return Ok(flow);
        }
    }
}
