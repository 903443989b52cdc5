//! Whether a daemon could undo what a command does.
//!
//! A command changes files with its own rights, and the daemon restores them with the daemon's. So the daemon needs
//! every right over files that the command has, or can give itself.

use std::io;

use rustix::process;
use rustix::thread::{self, CapabilitySet as Caps};
use serde::{Deserialize, Serialize};

/// With all of these, a process can restore the files of any user and group.
const OVER_ANY_USER: Caps = Caps::CHOWN.union(Caps::DAC_OVERRIDE).union(Caps::FOWNER).union(Caps::FSETID);
/// These allow changes that only their holder can take back. The last two guard `security.*` and `trusted.*` xattrs.
const OVER_FILES: Caps = OVER_ANY_USER.union(Caps::SETFCAP).union(Caps::SYS_ADMIN);
/// The map of the first user namespace, in which every user has a number.
const EVERY_USER: &str = "0 0 4294967295";

/// What a process may do to files.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rights {
    uid: u32,
    groups: Vec<u32>,
    capabilities: u64,
    /// Its `uid_map`, which says what its numbers for users mean.
    users: String,
}

impl Rights {
    pub(crate) fn own() -> io::Result<Rights> {
        let users = match std::fs::read_to_string("/proc/self/uid_map") {
            // The kernel has no user namespaces.
            Err(error) if error.kind() == io::ErrorKind::NotFound => EVERY_USER.into(),
            map => map?.split_ascii_whitespace().collect::<Vec<_>>().join(" "),
        };
        Ok(Rights {
            uid: process::geteuid().as_raw(),
            groups: process::getgroups()?.into_iter().chain([process::getegid()]).map(|gid| gid.as_raw()).collect(),
            capabilities: thread::capabilities(None)?.permitted.bits(),
            users,
        })
    }

    /// What a command with these rights has that `daemon` lacks, if anything.
    pub(crate) fn beyond(&self, daemon: &Rights) -> Option<String> {
        let [own, daemons] = [self, daemon].map(|rights| Caps::from_bits_retain(rights.capabilities));
        let acts_for_anyone = daemons.contains(OVER_ANY_USER);
        let guarded =
            if acts_for_anyone { OVER_FILES } else { OVER_FILES | Caps::DAC_READ_SEARCH | Caps::SETUID | Caps::SETGID };
        let missing: Vec<_> = (own & guarded & !daemons).iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
        let group = self.groups.iter().find(|gid| !acts_for_anyone && !daemon.groups.contains(gid));
        if self.users != daemon.users && !(acts_for_anyone && daemon.users == EVERY_USER) {
            Some("it would run in another user namespace than the daemon".into())
        } else if self.uid != daemon.uid && !acts_for_anyone {
            Some(format!("it would run as user {}, and the daemon runs as user {}", self.uid, daemon.uid))
        } else if let Some(gid) = group {
            Some(format!("it would be in group {gid}, and the daemon is not"))
        } else {
            (!missing.is_empty()).then(|| format!("it would have {}, and the daemon does not", missing.join(", ")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rights(uid: u32, groups: &[u32], capabilities: Caps) -> Rights {
        Rights { uid, groups: groups.into(), capabilities: capabilities.bits(), users: EVERY_USER.into() }
    }

    #[test]
    fn a_command_may_have_no_right_that_its_daemon_lacks() {
        let (root, user) = (rights(0, &[0], Caps::all()), rights(7, &[7, 8], Caps::empty()));
        let contained = Rights { users: "0 7 1".into(), ..root.clone() };
        let cases = [
            (&root, &root, None),
            (&user, &root, None),
            (&contained, &root, None),
            (&rights(7, &[8], Caps::NET_ADMIN), &user, None),
            (&root, &user, Some("as user 0")),
            (&root, &contained, Some("user namespace")),
            (&rights(7, &[7, 9], Caps::empty()), &user, Some("group 9")),
            (&rights(7, &[7], Caps::SETUID), &user, Some("CAP_SETUID")),
            (&root, &rights(0, &[0], Caps::all() - Caps::SETFCAP), Some("CAP_SETFCAP")),
        ];
        for (command, daemon, expected) in cases {
            let found = command.beyond(daemon);
            assert_eq!(found.is_some(), expected.is_some(), "{command:?}: {found:?}");
            assert!(found.zip(expected).is_none_or(|(found, expected)| found.contains(expected)));
        }
    }
}
