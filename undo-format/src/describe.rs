//! Keys and images as text, for people.

use undo_disk::Id;

use crate::attributes::Attributes;
use crate::image::{BlockImage, Image, ObjectImage, Seal, SlotImage, SpanImage, State};
use crate::key::{Key, Mtimes};

/// One line that says what a record of a store's log holds. The wording may change.
pub fn describe(key: &[u8], image: &[u8]) -> String {
    let known = Key::decode(key).and_then(|key| describe_known(key, image));
    known.unwrap_or_else(|| format!("key \"{}\", image of {} bytes", key.escape_ascii(), image.len()))
}

fn describe_known(key: Key, image: &[u8]) -> Option<String> {
    Some(match key {
        Key::Intention { id, role, place, .. } => format!("{id} is {role:?} at {place}"),
        Key::Arrival { id, place, .. } => format!("{id} arrives at {place}"),
        Key::Sought { id, by, .. } => format!("{id} holds something that transaction {by} has used"),
        Key::Obsolete(..) => "a note that only an earlier format needed".into(),
        Key::Command(_) => "a command makes or writes files in the transaction".into(),
        Key::HasAttributes(_) => "some object has a later image of its attributes".into(),
        Key::WatchedName(_, place) => format!("{} is written under the name {place}", Id::decode(image).ok()?),
        Key::Verdict(id, _, verdict) => format!("{id} has the verdict {verdict:?}"),
        Key::Mtimes(_, Mtimes::Old) => "a rollback gives files their old mtimes".into(),
        Key::Mtimes(_, Mtimes::Present) => "a rollback gives the present time to files whose bytes it changes".into(),
        Key::Stamp(_, time) => format!("undo gives files the mtime {}.{:09}", time.sec, time.nsec),
        Key::Built(_, file) => format!("{} is the output of a build", Id::new(file.ino, file.born)),
        Key::Cover(..) => format!("a cover of {} bytes", image.len()),
        Key::Redo(_) => format!("how to redo its changes, in {} bytes", image.len()),
        Key::Applied(_) => "its changes are made".into(),
        Key::HasSuspects(_) => "a cover has shown changes of which no record is left".into(),
        Key::Tag(_) => "the transaction is kept in history".into(),
        Key::Numbered { number, .. } => format!("its entry in history is @{number}"),
        Key::Epilogue(_) => "the epilogue of its entry in history".into(),
        Key::Unchanged(_) => "the transaction has changed nothing in the end".into(),
        Key::Unkept(_) => "no copy of the transaction's work is kept".into(),
        Key::Attributes { id, .. } => format!("{id} later had {}", Attributes::decode(image).ok()?),
        Key::Origin(_) => {
            crate::origin::Origin::decode(image).map(|it| format!("begun by process {}, {:?}", it.pid, it.command))?
        }
        Key::Seal(id, _) => format!("{id} is left with {}", Seal::decode(image).ok()?.attributes),
        Key::Slot(place) if image.is_empty() => format!("name {place}"),
        Key::Object(id) | Key::Block(id, _) | Key::Span(id, _) if image.is_empty() => format!("object {id}"),
        Key::Span(id, end) => match SpanImage::decode(image).ok()? {
            SpanImage { start, is_copied: true } => format!("{id} had the bytes of its copy from {start} to {end}"),
            SpanImage { start, .. } => format!("{id} had a hole from {start} to {end}"),
        },
        Key::Slot(place) => match SlotImage::decode(image).ok()?.occupant {
            Some(id) => format!("name {place} held {id}"),
            None => format!("name {place} was free"),
        },
        Key::Block(id, offset) if image.len() > 1 && image[0] == 0 => format!("{id} had bytes at {offset}, now erased"),
        Key::Block(id, offset) => match BlockImage::decode(image).ok()?.0 {
            Some(bytes) => format!("{id} had {} bytes at {offset}", bytes.len()),
            None => format!("{id} had a hole at {offset}"),
        },
        Key::Object(id) => match ObjectImage::decode(image).ok()? {
            ObjectImage { place, state: State::Made { .. } } => format!("{id} is made at {place}"),
            ObjectImage { place, state: State::Was(was, _) } => format!("{id} at {place} had {was}"),
        },
    })
}
