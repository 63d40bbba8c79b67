//! The filters that depend on what else runs in the cluster, with kube-scheduler's meanings.
//!
//! Each is a [`Constraint`] in a module of its own. The engine's search, preemption and the cache's check all apply
//! them through [`FilterState`], and name none of them.

mod devices;
mod host_ports;
mod numa;
mod pod_affinity;
mod pool_limits;
mod topology_spread;
mod volumes;

use std::sync::Arc;

pub use self::devices::{DeviceAllocator, PodDevices};
use crate::{Allocation, Cluster, Domains, FilterFailure, Member, Name, NodeId, PodCountCache, PodInfo};

/// One filter's state for one pod, like a kube-scheduler plugin with its `PreFilter` and `Filter`.
///
/// To add a constraint, implement this trait in a module under `filter/` and list the type in `constraints!` below.
///
/// The model's released types cannot gain fields or variants. So a new constraint:
///
/// - fails with [`FilterFailure::Insufficient`] and the name of what is lacking, which counts as cured by pods
///   leaving that node;
/// - reads what a pod asks for from its requests or labels, what a node has from its labels, allocatable or reported
///   properties, and what is in use from [`Cluster::occupants_on`];
/// - keeps an index over all pods in a private part of [`Cluster`], and a cache between pods in [`PodCountCache`].
trait Constraint<'a> {
    /// Does the work that is the same for every node.
    fn pre_filter(
        namespace: &Name,
        member: &'a Member,
        cluster: &Cluster,
        counter: &mut PodCountCache,
    ) -> Self;

    /// False only if [`filter`](Self::filter) passes on every node, so that callers can skip it.
    fn can_fail(&self, cluster: &Cluster) -> bool;

    /// Checks one node, and adds what the pod would get there to `allocation`.
    fn filter(&self, id: NodeId, cluster: &Cluster, allocation: &mut Allocation)
    -> Result<(), FilterFailure>;

    /// False only if `failure` is this constraint's, and evicting `victim` could not cure it.
    fn could_eviction_help(&self, _failure: &FilterFailure, _victim: &PodInfo, _cluster: &Cluster) -> bool {
        true
    }

    /// Whether the member may come to fit, or to prefer other nodes, as the rest of its gang is placed.
    fn has_peer_rules(_member: &Member) -> bool {
        false
    }

    /// Whether two pods like the member can never share a node. A starving gang's reservation is planned on a drained
    /// cluster, where [`filter`](Self::filter) cannot be applied, so it needs this to spread its pods.
    fn is_one_per_node(_namespace: &Name, _member: &Member, _cluster: &Cluster) -> bool {
        false
    }

    /// Whether `pod` may restrict a pod for which [`can_fail`](Self::can_fail) was false without it.
    fn restricts_others(_pod: &PodInfo) -> bool {
        false
    }

    /// The topology tables that divide the nodes into classes for [`rules_out_class_of`](Self::rules_out_class_of).
    fn domains(&self) -> impl Iterator<Item = &Arc<Domains>> {
        std::iter::empty()
    }

    /// True only if the filter fails on every node of this node's class, so that the search can skip them all.
    fn rules_out_class_of(&self, _id: NodeId) -> bool {
        false
    }

    /// The only nodes that could pass, if they are known to be few.
    fn only_nodes(&self) -> Option<Vec<NodeId>> {
        None
    }
}

/// Defines `Constraints`, which applies each of the listed constraints in turn without dynamic dispatch.
macro_rules! constraints {
    ($($name:ident: $kind:ty,)*) => {
        struct Constraints<'a> {
            $($name: $kind,)*
        }

        impl<'a> Constraint<'a> for Constraints<'a> {
            fn pre_filter(namespace: &Name, member: &'a Member, cluster: &Cluster, counter: &mut PodCountCache) -> Self {
                Self { $($name: <$kind>::pre_filter(namespace, member, cluster, counter),)* }
            }

            fn can_fail(&self, cluster: &Cluster) -> bool {
                $(self.$name.can_fail(cluster))||*
            }

            fn filter(&self, id: NodeId, cluster: &Cluster, allocation: &mut Allocation) -> Result<(), FilterFailure> {
                $(Constraint::filter(&self.$name, id, cluster, allocation)?;)*
                Ok(())
            }

            fn could_eviction_help(&self, failure: &FilterFailure, victim: &PodInfo, cluster: &Cluster) -> bool {
                $(self.$name.could_eviction_help(failure, victim, cluster))&&*
            }

            fn has_peer_rules(member: &Member) -> bool {
                $(<$kind>::has_peer_rules(member))||*
            }

            fn is_one_per_node(namespace: &Name, member: &Member, cluster: &Cluster) -> bool {
                $(<$kind>::is_one_per_node(namespace, member, cluster))||*
            }

            fn restricts_others(pod: &PodInfo) -> bool {
                $(<$kind>::restricts_others(pod))||*
            }

            fn domains(&self) -> impl Iterator<Item = &Arc<Domains>> {
                std::iter::empty()$(.chain(self.$name.domains()))*
            }

            fn rules_out_class_of(&self, id: NodeId) -> bool {
                $(self.$name.rules_out_class_of(id))||*
            }

            fn only_nodes(&self) -> Option<Vec<NodeId>> {
                None$(.or_else(|| self.$name.only_nodes()))*
            }
        }
    };
}

// A node's failure is that of the first constraint here that fails.
constraints! {
    host_ports: host_ports::HostPorts<'a>,
    volumes: volumes::Volumes<'a>,
    topology_spread: topology_spread::TopologySpread<'a>,
    pod_affinity: pod_affinity::InterPodAffinity<'a>,
    numa: numa::Numa<'a>,
    pool_limits: crate::queue_rules::PoolLimits,
    devices: Option<DeviceAllocator<'a>>,
}

/// The state of every filter for one pod: host ports, volumes, topology spread, inter-pod affinity, NUMA zones,
/// queues' limits on node pools, and devices.
///
/// The state is valid only until the cluster changes.
pub struct FilterState<'a>(Constraints<'a>);

impl<'a> FilterState<'a> {
    /// Builds the state for a member of a unit in `namespace`.
    pub fn new(namespace: &Name, member: &'a Member, cluster: &Cluster, counter: &mut PodCountCache) -> Self {
        Self(Constraints::pre_filter(namespace, member, cluster, counter))
    }

    /// Whether no node of `cluster` could fail these filters.
    pub fn is_empty(&self, cluster: &Cluster) -> bool {
        !self.0.can_fail(cluster)
    }

    /// Applies the filters to a node that passes the static filters and has enough free capacity.
    pub fn check(&self, id: NodeId, cluster: &Cluster) -> Result<Allocation, FilterFailure> {
        let mut allocation = Allocation::default();
        self.0.filter(id, cluster, &mut allocation)?;
        Ok(allocation)
    }

    /// The pod's allocator, if it needs devices.
    pub fn devices(&self) -> Option<&DeviceAllocator<'a>> {
        self.0.devices.as_ref()
    }

    /// Takes the pod's allocator out, so that the caller can apply it in another way.
    pub(crate) fn take_devices(&mut self) -> Option<DeviceAllocator<'a>> {
        self.0.devices.take()
    }

    /// False only if evicting `victim` could not cure `failure`, which [`check`](Self::check) gave for its node.
    pub fn could_eviction_help(&self, failure: &FilterFailure, victim: &PodInfo, cluster: &Cluster) -> bool {
        // A gang may be evicted whole, and one of its other members may be the pod in the way.
        failure.remedy().eviction_can_help()
            && (!victim.gang.is_empty() || self.0.could_eviction_help(failure, victim, cluster))
    }

    /// The topology tables that divide the nodes for [`rules_out_class_of`](Self::rules_out_class_of).
    pub fn domains(&self) -> Vec<Arc<Domains>> {
        Domains::distinct_with_classes(self.0.domains())
    }

    /// Whether the pod fails on every node that has this node's class in each of the [domains](Self::domains).
    pub fn rules_out_class_of(&self, id: NodeId) -> bool {
        self.0.rules_out_class_of(id)
    }

    /// The only nodes that could pass, if a filter such as required affinity leaves few.
    pub fn only_nodes(&self) -> Option<Vec<NodeId>> {
        self.0.only_nodes()
    }
}

impl Member {
    /// Whether the member may come to fit, or to prefer other nodes, as the rest of its gang is placed.
    pub fn has_peer_rules(&self) -> bool {
        Constraints::has_peer_rules(self)
    }

    /// Whether two pods like this member, of a unit in `namespace`, can never share a node.
    pub fn is_one_per_node(&self, namespace: &Name, cluster: &Cluster) -> bool {
        Constraints::is_one_per_node(namespace, self, cluster)
    }
}

impl PodInfo {
    /// Whether this pod may restrict a pod that has no constraints of its own.
    pub fn restricts_others(&self) -> bool {
        Constraints::restricts_others(self)
    }
}
