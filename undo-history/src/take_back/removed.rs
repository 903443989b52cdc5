//! What the steps of an undo have taken out of the draft. An older entry may want it back.

use foldhash::HashMap;
use undo_fs::external::Identity;
use undo_table::{Cursor, Scratch, Table};

use crate::Result;
use crate::draft::{Draft, NodeId};
use crate::pool::MANY_LINKS;

pub(super) struct Removed {
    nodes: Table<(Identity, NodeId), ()>,
    /// For a file with many links: the node to search from, since all earlier ones are back in the draft.
    used_up_to: HashMap<Identity, NodeId>,
}

impl Removed {
    pub(super) fn new(scratch: &Scratch) -> Removed {
        Removed { nodes: Table::new(scratch), used_up_to: HashMap::default() }
    }

    pub(super) fn add(&mut self, identity: Identity, node: NodeId) -> Result<()> {
        self.used_up_to.remove(&identity);
        Ok(self.nodes.insert(&(identity, node), &())?)
    }

    /// A link to the object that is still out of the draft.
    pub(super) fn spare(&mut self, draft: &Draft, identity: Identity) -> Result<Option<NodeId>> {
        let first = self.used_up_to.get(&identity).copied().unwrap_or(0);
        let (mut cursor, mut passed) = (Cursor::new(&identity).starting_at(&(identity, first)), 0);
        while let Some(((_, node), ())) = cursor.next(&self.nodes)? {
            if passed >= MANY_LINKS {
                self.used_up_to.insert(identity, node);
            }
            if draft.node(node)?.place.is_none() {
                return Ok(Some(node));
            }
            passed += 1;
        }
        Ok(None)
    }
}
