//! Keys and images as text, for people.

use crate::image::{BlockImage, Image, ObjectImage, SlotImage, State};
use crate::key::Key;

/// One line that says what a record of a store's log holds. The wording may change.
#[doc(hidden)]
pub fn describe(key: &[u8], image: &[u8]) -> String {
    let known = Key::decode(key).and_then(|key| describe_known(key, image));
    known.unwrap_or_else(|| format!("key \"{}\", image of {} bytes", key.escape_ascii(), image.len()))
}

fn describe_known(key: Key, image: &[u8]) -> Option<String> {
    Some(match key {
        Key::Note { id, role, place, .. } => format!("{id} is {role:?} at {place}"),
        Key::Slot(place) if image.is_empty() => format!("name {place}"),
        Key::Object(id) | Key::Block(id, _) if image.is_empty() => format!("object {id}"),
        Key::Slot(place) => match SlotImage::decode(image).ok()?.occupant {
            Some(id) => format!("name {place} held {id}"),
            None => format!("name {place} was free"),
        },
        Key::Block(id, offset) => match BlockImage::decode(image).ok()?.0 {
            Some(bytes) => format!("{id} had {} bytes at {offset}", bytes.len()),
            None => format!("{id} had a hole at {offset}"),
        },
        Key::Object(id) => match ObjectImage::decode(image).ok()? {
            ObjectImage { place, state: State::Made { .. } } => format!("{id} is made at {place}"),
            ObjectImage { place, state: State::Was(was) } => {
                let xattrs = was
                    .xattrs
                    .iter()
                    .map(|(name, value)| format!(", {}=\"{}\"", name.escape_ascii(), value.escape_ascii()));
                format!(
                    "{id} at {place} had mode {:04o}, owner {}:{}, size {}, mtime {}.{:09}{}",
                    was.mode,
                    was.uid,
                    was.gid,
                    was.size,
                    was.mtime.sec,
                    was.mtime.nsec,
                    xattrs.collect::<String>()
                )
            }
        },
    })
}
