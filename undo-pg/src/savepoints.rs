//! Which savepoints of the files stand for which subtransactions.
//!
//! A subtransaction gets a *level* when it first changes a file. Level 0 is the beginning of the files' transaction, and
//! each further one is a savepoint that is named by its number. Going back to one takes time, and `ROLLBACK` aborts each
//! subtransaction first. So the store is told only when the files are next used.

/// What the store has yet to be told, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Debt {
    /// The level to go back to.
    pub(crate) rollback: Option<usize>,
    /// The lowest level that no longer stands.
    pub(crate) release: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Savepoints {
    /// The subtransaction of each level.
    owners: Vec<u32>,
    debt: Debt,
}

impl Savepoints {
    /// For a transaction over files that `subtransaction` has begun.
    pub(crate) fn new(subtransaction: u32) -> Savepoints {
        Savepoints { owners: vec![subtransaction], debt: Debt::default() }
    }

    /// The level that `subtransaction` needs before it changes a file, unless it has one.
    pub(crate) fn missing(&self, subtransaction: u32) -> Option<usize> {
        (self.owners.last() != Some(&subtransaction)).then_some(self.owners.len())
    }

    /// Call it when the [missing](Savepoints::missing) savepoint is made.
    pub(crate) fn add(&mut self, subtransaction: u32) {
        self.owners.push(subtransaction);
    }

    /// Takes the level of `subtransaction` away, if it has one.
    fn pop(&mut self, subtransaction: u32) -> Option<usize> {
        self.owners.pop_if(|owner| *owner == subtransaction)?;
        self.debt.release = Some(self.owners.len());
        self.debt.release
    }

    /// A subtransaction has committed. Its level passes to its `parent`, if that has none.
    pub(crate) fn commit(&mut self, subtransaction: u32, parent: u32) {
        match &mut self.owners[..] {
            [.., below, _] if *below == parent => _ = self.pop(subtransaction),
            [.., own] if *own == subtransaction => *own = parent,
            _ => {}
        }
    }

    /// A subtransaction has aborted. Returns whether that takes back all changes to files.
    pub(crate) fn abort(&mut self, subtransaction: u32) -> bool {
        self.debt.rollback = self.pop(subtransaction).or(self.debt.rollback);
        self.owners.is_empty()
    }

    /// The caller must pay it, or give the transaction up.
    pub(crate) fn take_debt(&mut self) -> Debt {
        std::mem::take(&mut self.debt)
    }
}
