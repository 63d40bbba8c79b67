//! The kubelet's topology manager, and Katalyst's NUMA binding, must admit the pod.

mod available;
#[cfg(test)]
mod tests;

use self::available::available;
use super::{Allocation, Constraint};
use crate::{
    Alignment, Cluster, FilterFailure, Member, Name, NodeId, PodCountCache, Zones, numa::NodeTopology,
};

pub(super) struct Numa<'a>(Option<&'a Alignment>);

impl<'a> Constraint<'a> for Numa<'a> {
    fn pre_filter(_: &Name, member: &'a Member, _: &Cluster, _: &mut PodCountCache) -> Self {
        Self(member.spec().numa_alignment())
    }

    fn can_fail(&self, cluster: &Cluster) -> bool {
        self.0.is_some_and(|alignment| alignment.needs_zones() || cluster.has_strict_numa_nodes())
    }

    fn filter(
        &self,
        id: NodeId,
        cluster: &Cluster,
        allocation: &mut Allocation,
    ) -> Result<(), FilterFailure> {
        if let Some(alignment) = self.0 {
            allocation.zones = predict(alignment, id, cluster)?;
        }
        Ok(())
    }
}

/// What the pod would take in each zone of the node at `id`.
fn predict(alignment: &Alignment, id: NodeId, cluster: &Cluster) -> Result<Zones, FilterFailure> {
    let Some(topology) = cluster.report(id).and_then(|report| NodeTopology::of(&report.details)) else {
        return if alignment.needs_zones() { Err(FilterFailure::Numa) } else { Ok(Zones::new()) };
    };
    let topology = &topology;
    if !alignment.accepts(topology) {
        return Err(FilterFailure::Numa);
    }
    if alignment.total(topology).is_empty() {
        return Ok(Zones::new());
    }
    let before = available(topology, id, cluster);
    let after = alignment.admit(topology, before.clone()).ok_or(FilterFailure::Numa)?;
    let taken =
        topology.zones.iter().zip(before.iter().zip(&after)).map(|(zone, (a, b))| (zone.id, a.minus(b)));
    Ok(taken.filter(|(_, taken)| !taken.is_empty()).collect())
}
