//! The changes that git's format cannot express, in words.

use undo_state::{FileType, Metadata};

use crate::compare::{self, Aspect, Content};
use crate::pair::Pair;
use undo_screen::shown_path;

/// What the diff of `pair` leaves out. A new mtime goes without saying.
pub(super) fn about(pair: &Pair, content: &Content) -> Vec<String> {
    let stat = &pair.latest().stat;
    let unknown_to_git = match stat.kind {
        FileType::Dir => Some("directory"),
        FileType::Other => Some("special file"),
        FileType::File | FileType::Symlink => None,
    };
    let mut remarks = Vec::new();
    match pair {
        Pair::Removed(_) => remarks.extend(unknown_to_git.map(|noun| format!("{noun} removed"))),
        Pair::Added(_) => {
            if let Some(noun) = unknown_to_git {
                remarks.push(format!("new {noun}, mode {:04o}", stat.mode));
            } else if !git_knows_mode(stat) {
                remarks.push(format!("mode {:04o}", stat.mode));
            }
            // Where SELinux is on, every file has its label.
            if stat.xattrs.keys().any(|name| name != b"security.selinux") {
                remarks.push("has extended attributes".into());
            }
        }
        Pair::Changed { old, new, .. } => {
            if let Some(noun) = unknown_to_git {
                if let Some(from) = pair.moved_from() {
                    remarks.push(format!("{noun} renamed from {}", shown_path(from)));
                } else if !old.is_same_object(new) {
                    remarks.push(format!("{noun} replaced"));
                }
            }
            let aspects = compare::metadata_aspects(&old.stat, stat);
            remarks.extend(aspects.into_iter().filter_map(|aspect| about_metadata(aspect, &old.stat, stat)));
            if stat.nlink > 1 && old.is_same_object(new) && !matches!(content, Content::Same) {
                remarks.push(format!("the edit shows under all {} hard links to this file", stat.nlink));
            }
        }
    }
    remarks
}

fn about_metadata(aspect: Aspect, old: &Metadata, new: &Metadata) -> Option<String> {
    match aspect {
        Aspect::Mode if git_knows_mode(old) && git_knows_mode(new) => None,
        Aspect::Mode => Some(format!("mode {:04o} -> {:04o}", old.mode, new.mode)),
        Aspect::Owner => Some(format!("owner {}:{} -> {}:{}", old.uid, old.gid, new.uid, new.gid)),
        Aspect::Xattrs => Some("extended attributes changed".into()),
        _ => None,
    }
}

fn git_knows_mode(stat: &Metadata) -> bool {
    matches!((stat.kind, stat.mode), (FileType::Symlink, _) | (FileType::File, 0o644 | 0o755))
}
