//! Savepoints, as in SQL: a name may be used again, and then means its newest use.
//!
//! A rollback to one restores every image since, newest first, and logs a `Rewound` record so that a later one skips
//! them. Each key keeps its lock and its oldest image, so a crash halfway is an ordinary abort.

use undo_record::{Body, Lsn};

use crate::transaction::Health;
use crate::view::BURST;
use crate::{Error, ResourceManager, Transaction, Undo};

const MAX_SAVEPOINTS: usize = 1000;
const MAX_NAME: usize = 1024;

impl<R: ResourceManager> Transaction<R> {
    /// Marks the present state. At most 1,000 savepoints can stand at once.
    pub fn savepoint(&mut self, name: &str) -> Result<(), R::Error> {
        self.guarded(|this| {
            let chain = this.chain.get_mut();
            if chain.savepoints.len() == MAX_SAVEPOINTS {
                return Err(Error::Limit { what: "the number of savepoints", limit: MAX_SAVEPOINTS as u64 }.into());
            }
            if name.len() > MAX_NAME {
                return Err(Error::Limit { what: "the savepoint's name, in bytes,", limit: MAX_NAME as u64 }.into());
            }
            chain.savepoints.push((name.into(), chain.head));
            chain.mark = chain.head;
            chain.saved_again.clear();
            Ok(())
        })
    }

    /// Forgets a savepoint and those after it. The changes stay.
    pub fn release(&mut self, name: &str) -> Result<(), R::Error> {
        self.guarded(|this| {
            let depth = this.find_savepoint(name)?;
            this.chain.get_mut().savepoints.truncate(depth);
            Ok(())
        })
    }

    /// Undoes the changes since a savepoint, and lets a failed transaction go on. The savepoint and all locks stay.
    ///
    /// Its time grows with the number of those changes.
    pub fn rollback_to(&mut self, name: &str) -> Result<(), R::Error> {
        let depth = self.find_savepoint(name).inspect_err(|error| self.fail(error))?;
        if let Health::Failed(_) = self.health {
            self.health = Health::Working;
        }
        self.guarded(|this| {
            let to = this.chain.get_mut().savepoints[depth].1;
            // A rewind that stops halfway leaves a state from which no savepoint can be reached.
            this.rewind(to).inspect_err(|error| this.health = Health::Doomed(error.to_string()))?;
            let chain = this.chain.get_mut();
            chain.savepoints.truncate(depth + 1);
            chain.mark = chain.head;
            chain.saved_again.clear();
            Ok(())
        })
    }

    fn find_savepoint(&self, name: &str) -> Result<usize, Error> {
        let found = self.chain.borrow().savepoints.iter().rposition(|(candidate, _)| candidate == name);
        found.ok_or_else(|| Error::UnknownSavepoint(name.into()))
    }

    /// Restores every image newer than `to`. The restores are ordinary changes to keys whose oldest images stand, so
    /// the commit forces them.
    fn rewind(&mut self, to: Option<Lsn>) -> Result<(), R::Error> {
        let (core, xid, head) = (self.core.clone(), self.xid, self.chain.get_mut().head);
        let mut next = head;
        while next > to {
            self.flush()?;
            let is_deferred = core.exclusively(xid, |view| {
                for _ in 0..BURST {
                    let Some(lsn) = next.filter(|_| next > to) else { break };
                    next = match core.journal.read_link(xid, lsn)? {
                        (Body::Rewound { to, .. }, _) => to,
                        (Body::Change(change), prev) if !change.bare => {
                            let undo = Undo { xid, key: change.key, image: change.image, unattended: None };
                            match view.with_room(|| core.resource.restore(view, &undo, &mut self.dirty)) {
                                Err(_) if view.has_deferred.get() => return Ok(true),
                                restored => restored.map(|()| prev)?,
                            }
                        }
                        (_, prev) => prev,
                    };
                }
                Ok(false)
            })?;
            if is_deferred {
                core.with_room(|| core.resource.run_deferred(&mut self.dirty, &|| true))?;
            }
        }
        if head != to {
            self.chain.get_mut().head = Some(core.append_urgently(xid, Body::Rewound { prev: head, to })?);
            self.tick()?;
        }
        Ok(())
    }
}
