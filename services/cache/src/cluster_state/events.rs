//! What a change to the cluster means for the units that wait, as kube-scheduler's cluster events do.

use std::sync::Arc;

use ullage_model::{
    Change, Cluster, LifetimeClass, Log, Name, Node, NodeId, NodeLoad, Occupant, PodInfo, QueueChange,
    Report,
    devices::{AllocatedClaim, DeviceChange},
};

/// So many events are kept for the decisions that are under way.
const LOG_LEN: usize = 8192;

/// A reason to wake unschedulable units. `queue::hints` says which units each variant may help.
#[derive(Debug, PartialEq)]
pub(crate) enum ClusterEvent {
    /// This node may fit more than it did.
    Freed(Name),
    /// Pods on these nodes may have become easier to evict.
    Preemptible(Vec<Name>),
    /// This node, or its report, changed in any way, or a reservation there did.
    NodeChanged(Name),
    /// Some node gained, lost or changed this label.
    Label(Name),
    /// Some node came, went or changed its taints.
    Taints,
    /// This pod came to this node, left it or changed.
    Pod(Name, Arc<PodInfo>),
    /// A volume became available.
    Volume,
    /// A pod stopped using this PersistentVolumeClaim, or the ResourceClaim with this key got or lost its devices.
    Claim(Name),
    /// A ResourceClaim has let go of devices.
    DevicesFreed { is_network_attached: bool },
    /// A namespace came, went or changed its labels.
    Namespace,
    /// A PodDisruptionBudget changed.
    Budget,
    /// A node would fit more than before if it were drained.
    AllocatableIncreased,
    /// A queue's share changed.
    Shares,
    /// A queue came, went or changed.
    Queues,
}

impl ClusterEvent {
    /// The node on which something changed.
    pub(crate) fn node(&self) -> Option<&Name> {
        match self {
            Self::NodeChanged(node) | Self::Pod(node, _) => Some(node),
            Self::Freed(_)
            | Self::Preemptible(_)
            | Self::Label(_)
            | Self::Taints
            | Self::Volume
            | Self::Claim(_)
            | Self::DevicesFreed { .. }
            | Self::Namespace
            | Self::Budget
            | Self::Shares
            | Self::Queues
            | Self::AllocatableIncreased => None,
        }
    }

    pub(crate) fn of_queues(changes: &[QueueChange]) -> Vec<Self> {
        let has_shares = changes.iter().any(|change| matches!(change, QueueChange::Share(..)));
        let has_queues = changes.iter().any(|change| matches!(change, QueueChange::Queue(..)));
        has_shares.then_some(Self::Shares).into_iter().chain(has_queues.then_some(Self::Queues)).collect()
    }

    /// The events of a change that has been applied to the devices of the nodes `ids`. `before` is a changed claim's
    /// earlier allocation.
    pub(crate) fn of_devices(
        change: &DeviceChange,
        before: Option<&AllocatedClaim>,
        ids: &[NodeId],
        cluster: &Cluster,
    ) -> Vec<Self> {
        let nodes = ids.iter().filter_map(|&id| Some(cluster.node(id)?.name.clone()));
        match change {
            DeviceChange::Claim(_, after)
                if before.map(|it| &it.devices) == after.as_ref().map(|it| &it.devices) =>
            {
                Vec::new()
            }
            DeviceChange::Claim(key, _) => {
                let mut events = vec![Self::Claim(key.clone())];
                if let Some(before) = before {
                    let mut devices =
                        before.devices.iter().filter_map(|it| cluster.devices().device(&it.device));
                    events.push(Self::DevicesFreed {
                        is_network_attached: devices.any(|it| it.node.is_empty()),
                    });
                    events.extend(nodes.map(Self::Freed));
                }
                events
            }
            _ if ids.is_empty() => Vec::new(),
            _ => nodes
                .flat_map(|it| [Self::NodeChanged(it.clone()), Self::Freed(it)])
                .chain([Self::AllocatableIncreased])
                .collect(),
        }
    }

    /// The events of a change that is about to be applied to `cluster`.
    pub(crate) fn of(change: &Change, cluster: &Cluster) -> Vec<Self> {
        let report = |name| cluster.report(cluster.id(name)?);
        match change {
            Change::Node(node) => of_node(&node.name, cluster.node_named(&node.name), Some(node)),
            Change::NodeRemoved(name) => of_node(name, cluster.node_named(name), None),
            Change::Report(new) => of_report(&new.node, report(&new.node), Some(new)),
            Change::ReportRemoved(name) => of_report(name, report(name), None),
            Change::Occupant(new) => of_occupant(cluster.occupant(&new.uid), Some(new)),
            Change::OccupantRemoved(uid) => of_occupant(cluster.occupant(uid), None),
            Change::Volume(_, Some(_)) => vec![Self::Volume],
            Change::Namespace(..) => vec![Self::Namespace],
            Change::Budget(..) => vec![Self::Budget],
            Change::Volume(_, None) | Change::Gang(..) => Vec::new(),
        }
    }
}

fn of_node(name: &Name, old: Option<&Node>, new: Option<&Node>) -> Vec<ClusterEvent> {
    let mut events = vec![ClusterEvent::NodeChanged(name.clone())];
    for (one, other) in [(old, new), (new, old)] {
        for (key, value) in one.iter().flat_map(|node| node.labels.iter()) {
            if other.and_then(|node| node.labels.get(key)) != Some(value) {
                events.push(ClusterEvent::Label(key.clone()));
            }
        }
    }
    if old.map(|node| &node.taints) != new.map(|node| &node.taints) {
        events.push(ClusterEvent::Taints);
    }
    if new.is_some() {
        events.extend([ClusterEvent::Freed(name.clone()), ClusterEvent::AllocatableIncreased]);
    }
    events
}

fn of_report(node: &Name, old: Option<&Report>, new: Option<&Report>) -> Vec<ClusterEvent> {
    // A pod that waits for a node's load to fall is retried on a timer.
    let alike = old.zip(new).filter(|(old, new)| {
        old.details == new.details
            || NodeLoad::remove_from(&old.details) == NodeLoad::remove_from(&new.details)
    });
    if alike.is_some_and(|(old, new)| old.allocatable == new.allocatable) {
        return Vec::new();
    }
    let is_only_lower = alike.is_some_and(|(old, new)| new.allocatable.minus(&old.allocatable).is_empty());
    let mut events = vec![ClusterEvent::NodeChanged(node.clone())];
    if !is_only_lower {
        events.extend([ClusterEvent::Freed(node.clone()), ClusterEvent::AllocatableIncreased]);
    }
    events
}

fn of_occupant(old: Option<&Occupant>, new: Option<&Occupant>) -> Vec<ClusterEvent> {
    let mut events = Vec::new();
    let differs = |is_same: fn(&Occupant, &Occupant) -> bool| {
        old.zip(new).is_none_or(|(old, new)| old.node != new.node || !is_same(old, new))
    };
    if let Some(old) = old {
        if differs(|a, b| {
            (&a.requests, &a.tenure, &a.mounts, &a.zones) == (&b.requests, &b.tenure, &b.mounts, &b.zones)
                // An assumed pod is counted beside the node's report of NUMA zones, and a bound pod within it.
                && (a.is_assumed() == b.is_assumed() || a.zones.is_empty())
        }) {
            events.push(ClusterEvent::Freed(old.node.clone()));
            if old.tenure == LifetimeClass::Resident {
                events.push(ClusterEvent::AllocatableIncreased);
            }
        }
        if differs(|a, b| a.mounts == b.mounts) {
            for mount in &old.mounts {
                events.push(ClusterEvent::Claim(mount.claim.clone()));
                if !mount.chosen.is_empty() {
                    events.push(ClusterEvent::Volume);
                }
            }
        }
    }
    if differs(|a, b| (&a.pod, &a.requests) == (&b.pod, &b.requests) || b.is_bind_of(a)) {
        for Occupant { node, pod, .. } in old.into_iter().chain(new) {
            events.push(match pod {
                Some(pod) => ClusterEvent::Pod(node.clone(), pod.clone()),
                None => ClusterEvent::NodeChanged(node.clone()),
            });
        }
    }
    events
}

/// The latest events. A position is the number of events before it.
#[derive(Default)]
pub(crate) struct EventLog {
    log: Log<ClusterEvent>,
    capacity_changes: u64,
}

impl EventLog {
    pub(crate) fn position(&self) -> u64 {
        self.log.end()
    }

    /// How many events could have helped a gang that would not fit even on drained nodes.
    pub(crate) fn capacity_changes(&self) -> u64 {
        self.capacity_changes
    }

    pub(crate) fn extend(&mut self, events: Vec<ClusterEvent>) {
        for event in events {
            self.capacity_changes += u64::from(matches!(
                event,
                ClusterEvent::AllocatableIncreased | ClusterEvent::Volume | ClusterEvent::Queues
            ));
            self.log.push(event);
        }
    }

    /// Each with the position after it. `None` if some of them have been dropped.
    pub(crate) fn since(&self, position: u64) -> Option<impl Iterator<Item = (u64, &ClusterEvent)>> {
        Some((position + 1..).zip(self.log.since(position)?))
    }

    /// Drops the oldest events.
    pub(crate) fn trim(&mut self) {
        self.log.trim(LOG_LEN);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_load_alone_is_no_event() {
        let report = |properties: &[(&str, &str)]| {
            let property = |&(name, quantity): &(&str, &str)| ullage_model::Property {
                name: name.into(),
                quantity: Some(quantity.into()),
                values: Vec::new(),
            };
            let properties = properties.iter().map(property).collect();
            Report {
                details: ullage_model::Details { properties, ..Default::default() }.into(),
                ..Report::default()
            }
        };
        let events = |after| {
            of_report(&"a".into(), Some(&report(&[("ullage.dev/cpu-usage", "3")])), Some(&report(after)))
        };
        assert_eq!(events(&[("ullage.dev/cpu-usage", "1")]), []);
        assert_eq!(events(&[]), []);
        assert!(
            events(&[("ullage.dev/cpu-usage", "1"), ("ssd", "1")]).contains(&ClusterEvent::Freed("a".into()))
        );
    }

    #[test]
    fn a_bind_frees_nothing_unless_its_assumed_pod_had_numa_zones() {
        for (zones, frees) in [(vec![], false), (vec![(0, [("cpu", 1)].into())], true)] {
            let bound = Occupant { node: "a".into(), zones, ..Occupant::default() };
            let events = of_occupant(Some(&Occupant { held: true, ..bound.clone() }), Some(&bound));
            assert_eq!(events.contains(&ClusterEvent::Freed("a".into())), frees);
        }
    }
}
