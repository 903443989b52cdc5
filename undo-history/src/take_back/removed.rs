//! What the steps of an undo have taken out of the draft. An older entry may want it back.

use foldhash::HashMap;
use undo_fs::external::Identity;
use undo_table::{Cursor, Scratch, Table};

use crate::Result;
use crate::draft::{Draft, NodeId};
use crate::flags::Flags;
use crate::pool::MANY_LINKS;

pub(super) struct Removed {
    nodes: Table<(Identity, NodeId), ()>,
    /// For a file with many links: the node to search from, since all earlier ones are back in the draft.
    used_up_to: HashMap<Identity, NodeId>,
    /// The nodes that were last detached in order to be moved. They have no place for a moment, and are not spare.
    moved: Flags,
}

impl Removed {
    pub(super) fn new(scratch: &Scratch) -> Removed {
        Removed { nodes: Table::new(scratch), used_up_to: HashMap::default(), moved: Flags::default() }
    }

    pub(super) fn add(&mut self, identity: Identity, node: NodeId) -> Result<()> {
        self.used_up_to.remove(&identity);
        self.moved.remove(node);
        Ok(self.nodes.insert(&(identity, node), &())?)
    }

    pub(super) fn note_move(&mut self, node: NodeId) {
        self.moved.insert(node);
    }

    /// A link to the object that is still out of the draft.
    pub(super) fn spare(&mut self, draft: &Draft, identity: Identity) -> Result<Option<NodeId>> {
        let first = self.used_up_to.get(&identity).copied().unwrap_or(0);
        let (mut cursor, mut passed) = (Cursor::new(&identity).starting_at(&(identity, first)), 0);
        while let Some(((_, node), ())) = cursor.next(&self.nodes)? {
            if passed >= MANY_LINKS {
                self.used_up_to.insert(identity, node);
            }
            if draft.node(node)?.place.is_none() && !self.moved.has(node) {
                return Ok(Some(node));
            }
            passed += 1;
        }
        Ok(None)
    }
}
