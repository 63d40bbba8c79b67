//! The kubelet's topology manager, and Katalyst's NUMA binding, must admit the pod.

use super::{Allocation, Constraint};
use crate::{Alignment, Cluster, FilterFailure, Member, Name, NodeId, NumaBinding, PodCountCache, numa};

pub(super) struct Numa<'a>(Option<&'a Alignment>);

impl<'a> Constraint<'a> for Numa<'a> {
    fn pre_filter(_: &Name, member: &'a Member, _: &Cluster, _: &mut PodCountCache) -> Self {
        Self(member.spec().numa_alignment())
    }

    fn can_fail(&self, cluster: &Cluster) -> bool {
        self.0.is_some_and(|alignment| {
            alignment.binding != NumaBinding::None || cluster.has_strict_numa_nodes()
        })
    }

    fn filter(
        &self,
        id: NodeId,
        cluster: &Cluster,
        allocation: &mut Allocation,
    ) -> Result<(), FilterFailure> {
        if let Some(alignment) = self.0 {
            allocation.zones = numa::predict(alignment, id, cluster)?;
        }
        Ok(())
    }
}
