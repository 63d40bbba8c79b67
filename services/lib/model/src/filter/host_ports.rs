//! No two pods on a node use the same host port.

use super::{Allocation, Constraint};
use crate::{Cluster, FilterFailure, HostPort, Member, Name, NodeId, PodCountCache};

pub(super) struct HostPorts<'a>(&'a [HostPort]);

impl<'a> Constraint<'a> for HostPorts<'a> {
    fn pre_filter(_: &Name, member: &'a Member, _: &Cluster, _: &mut PodCountCache) -> Self {
        Self(member.spec().host_ports())
    }

    fn can_fail(&self, _: &Cluster) -> bool {
        !self.0.is_empty()
    }

    fn filter(&self, id: NodeId, cluster: &Cluster, _: &mut Allocation) -> Result<(), FilterFailure> {
        for port in self.0 {
            if cluster.ports(id).iter().any(|used| conflict(port, used)) {
                return Err(FilterFailure::PortTaken);
            }
        }
        Ok(())
    }

    fn is_one_per_node(_: &Name, member: &Member, _: &Cluster) -> bool {
        !member.spec().host_ports().is_empty()
    }
}

fn conflict(a: &HostPort, b: &HostPort) -> bool {
    a.port == b.port && a.protocol == b.protocol && (a.ip == b.ip || a.ip.is_empty() || b.ip.is_empty())
}
