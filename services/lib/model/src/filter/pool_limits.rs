//! A pod takes its queue past no limit on the node's pools. Limits on the whole cluster are checked once for a unit.

use super::{Allocation, Constraint};
use crate::{Cluster, FilterFailure, Member, Name, NodeId, PodCountCache, queue_rules::PoolLimits};

impl Constraint<'_> for PoolLimits {
    fn pre_filter(_: &Name, member: &Member, cluster: &Cluster, _: &mut PodCountCache) -> Self {
        Self::of(member, cluster.queues())
    }

    fn can_fail(&self, _: &Cluster) -> bool {
        self.has_limits
    }

    fn filter(&self, id: NodeId, cluster: &Cluster, _: &mut Allocation) -> Result<(), FilterFailure> {
        if self.has_limits
            && let Some(over) = cluster.node(id).and_then(|node| self.on(node))
        {
            return Err(FilterFailure::Insufficient(over.lacking()));
        }
        Ok(())
    }
}
