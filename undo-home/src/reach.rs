//! Which objects a store can keep the past of.
//!
//! The log holds names and old bytes, so it must be encrypted as they are. And undo moves objects between the tree and
//! the stash, which the kernel allows only within one encryption policy and one quota project.

use std::io;
use std::path::Path;

use undo_disk::{Obj, Realm};
use undo_state::FileType;

use crate::Result;

/// The realms of a root and of its store. They differ only if the store is older than the root's policy or project,
/// was moved, or was made by an earlier release.
#[derive(Debug, Default)]
pub struct Reach {
    root: Realm,
    store: Realm,
}

/// Why a store in the realm `store` cannot serve a root in the realm `root`, if it cannot.
pub(super) fn mismatch(root: &Realm, store: &Realm) -> Option<&'static str> {
    if root.policy != store.policy {
        Some("a store must have its root's encryption policy, since it holds the root's old files and bytes")
    } else if root.project != store.project {
        Some("a store must be in its root's quota project, since files move there by rename")
    } else {
        None
    }
}

fn refuse(reason: String) -> Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, reason).into())
}

impl Reach {
    /// Reads the realms of a root and of its store.
    pub fn of(root: &Path, store: &Path) -> io::Result<Reach> {
        Ok(Reach { root: Realm::at(root)?, store: Realm::at(store)? })
    }

    /// Refuses a change to `obj`, or to anything beneath it, whose images or whose undo the store is unfit for.
    pub fn must_cover(&self, obj: &Obj) -> Result<()> {
        // A store in no quota project can take files of any project and give them back, so it counts as in the root's.
        let project = if self.store.project == 0 { self.root.project } else { self.store.project };
        if let Some(reason) = mismatch(&self.root, &Realm { project, ..self.store.clone() }) {
            return refuse(format!("{reason}; finish any held work, and run `undo-bin detach` to get a new store"));
        }
        // The kernel keeps all that lies beneath an encrypted directory in that directory's policy.
        if self.store.policy.is_none() && obj.node.flags()?.is_encrypted {
            return refuse(format!(
                "{:?} is encrypted and the store is not, so its past would be kept in plain text; exclude it, or work \
                 in a root that is encrypted",
                obj.trail.path()
            ));
        }
        let project = if obj.is_dir() { obj.node.project()? } else { None };
        project.map_or(Ok(()), |project| self.must_share_project(obj, project.of_new_entries()))
    }

    /// Refuses to take `obj` from its name, unless it could enter the stash and come back.
    pub fn must_take(&self, obj: &Obj) -> Result<()> {
        self.must_cover(obj)?;
        // Where no project is inherited, an object of any project moves freely.
        let is_confined = self.root.project != 0 && matches!(obj.stat.kind, FileType::File | FileType::Dir);
        let project = if is_confined { obj.node.project()? } else { None };
        project.map_or(Ok(()), |project| self.must_share_project(obj, project.id))
    }

    fn must_share_project(&self, obj: &Obj, project: u32) -> Result<()> {
        if project == self.root.project || !obj.trail.is_in_tree() {
            return Ok(());
        }
        refuse(format!(
            "{:?} is in quota project {project} and the root in project {}, so undo could not move files between \
             them; exclude it, or work in a root of that project",
            obj.trail.path(),
            self.root.project
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_fits_only_in_its_roots_policy_and_project() {
        let realms = [(None, 0), (None, 1), (None, 2), (Some(1), 0), (Some(2), 0), (Some(1), 1)];
        let realms = realms.map(|(key, project)| Realm { policy: key.map(|key| vec![2, key]), project });
        for (root, store) in realms.iter().flat_map(|root| realms.iter().map(move |store| (root, store))) {
            let reason = mismatch(root, store);
            assert_eq!(reason.is_none(), root == store);
            assert_eq!(reason.is_some_and(|reason| reason.contains("encryption")), root.policy != store.policy);
        }
    }
}
