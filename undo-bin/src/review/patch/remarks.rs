//! The changes that git's format cannot express, in words.

use undo_rpc::reply::{FileType, Stat};

use crate::output::shown_path;
use crate::review::compare::{self, Aspect, Content};
use crate::review::pair::Pair;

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
                remarks.push(format!("new {noun}, mode {:04o}", stat.mode.0));
            } else if !git_knows_mode(stat) {
                remarks.push(format!("mode {:04o}", stat.mode.0));
            }
            // Where SELinux is on, every file has its label.
            if stat.xattrs.iter().any(|xattr| xattr.name.0 != b"security.selinux") {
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

fn about_metadata(aspect: Aspect, old: &Stat, new: &Stat) -> Option<String> {
    match aspect {
        Aspect::Mode if git_knows_mode(old) && git_knows_mode(new) => None,
        Aspect::Mode => Some(format!("mode {:04o} -> {:04o}", old.mode.0, new.mode.0)),
        Aspect::Owner => Some(format!("owner {}:{} -> {}:{}", old.uid, old.gid, new.uid, new.gid)),
        Aspect::Xattrs => Some("extended attributes changed".into()),
        _ => None,
    }
}

fn git_knows_mode(stat: &Stat) -> bool {
    matches!((stat.kind, stat.mode.0), (FileType::Symlink, _) | (FileType::File, 0o644 | 0o755))
}
