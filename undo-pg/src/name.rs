//! The name that files are prepared under, and whether this cluster can tell their fate by it.

use std::fmt;

/// `postgres:CLUSTER:TIMELINE:START:POSITION:ID`, all in decimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    pub(crate) cluster: u64,
    pub(crate) timeline: u32,
    /// The [start](Start) of the server in which the transaction ran.
    pub(crate) start: u64,
    /// The WAL was durable up to here, and had the transaction's id.
    pub(crate) position: u64,
    /// The transaction's id, with its epoch.
    pub(crate) id: u64,
}

/// One start of the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Start {
    pub(crate) time: u64,
    /// Where the WAL of the earlier starts had ended.
    pub(crate) position: u64,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Name { cluster, timeline, start, position, id } = self;
        write!(f, "postgres:{cluster}:{timeline}:{start}:{position}:{id}")
    }
}

impl Name {
    /// `None` for the name of a transaction that some other program has held.
    pub(crate) fn parse(gid: &str) -> Option<Name> {
        let numbers: Option<Vec<u64>> = gid.strip_prefix("postgres:")?.split(':').map(|it| it.parse().ok()).collect();
        let [cluster, timeline, start, position, id] = numbers?.try_into().ok()?;
        Some(Name { cluster, timeline: timeline.try_into().ok()?, start, position, id })
    }

    /// Why the id may mean another transaction in a cluster with this past, if it may. `starts` ends with the present one.
    pub(crate) fn doubt(&self, (cluster, timeline): (u64, u32), starts: &[Start]) -> Option<&'static str> {
        let own = starts.iter().rposition(|start| start.time == self.start);
        let is_in_this_wal =
            own.is_some_and(|own| starts[own + 1..].iter().all(|later| self.position <= later.position));
        if self.cluster != cluster {
            Some("another cluster has prepared it")
        } else if self.timeline != timeline {
            Some("the cluster has been promoted or restored since, to another timeline")
        } else {
            (!is_in_this_wal).then_some("the cluster has been restored to a state from before it")
        }
    }
}
