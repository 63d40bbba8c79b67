//! What nodes report, with reclaimed capacity and load counted only while the reporter's Lease is fresh.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::{Lease, cnr};
use ullage_model::{Change, Details, Name, NodeLoad, Report, Resources, resources::is_reclaimed};

use crate::cluster_state::ClusterState;

const EXPIRY_CHECK: Duration = Duration::from_millis(500);

/// What one CustomNodeResource says.
struct NodeReport {
    allocatable: Resources,
    details: Arc<Details>,
    /// `NAMESPACE/NAME`. Without one the report never expires.
    lease: Option<Name>,
    traceparent: Option<Name>,
    /// The report's reclaimed resources count only while this is true.
    is_lease_fresh: bool,
    seen: Instant,
}

struct Renewal {
    renewed: Option<jiff::Timestamp>,
    /// By this process's clock. `None` once it has passed.
    expires: Option<Instant>,
    /// When it was seen, and how old it was by then.
    seen: (Instant, Duration),
}

/// Merges each node's CustomNodeResource, NodeResourceTopology and Lease into one report for the cluster state.
pub(crate) struct NodeReports {
    /// The wall-clock time, for the age of a Lease that is first seen in a list.
    date: jiff::Timestamp,
    namespace: Name,
    by_node: HashMap<Name, NodeReport>,
    /// What each node's NodeResourceTopology says.
    topologies: HashMap<Name, Details>,
    /// By name, within the namespace.
    leases: HashMap<Name, Renewal>,
    /// A Lease became fresh or expired, and the reports have not been updated yet.
    has_freshness_changed: bool,
    next_expiry_check: Option<Instant>,
}

impl NodeReports {
    pub(crate) fn new(namespace: Name) -> Self {
        let (by_node, topologies, leases) = Default::default();
        Self {
            date: jiff::Timestamp::UNIX_EPOCH,
            namespace,
            by_node,
            topologies,
            leases,
            has_freshness_changed: false,
            next_expiry_check: None,
        }
    }

    pub(crate) fn set_date(&mut self, date: jiff::Timestamp) {
        self.date = date;
    }

    pub(crate) fn traceparent(&self, node: &str) -> Option<&Name> {
        self.by_node.get(node)?.traceparent.as_ref()
    }

    /// The time since the node's reporter was last heard from, and whether its Lease is fresh.
    pub(crate) fn freshness(&self, node: &str, now: Instant) -> Option<(Duration, bool)> {
        let report = self.by_node.get(node)?;
        let name = report.lease.as_ref().and_then(|lease| name_within(&self.namespace, lease));
        let renewal = name.and_then(|name| self.leases.get(name));
        let (at, age) = renewal.map_or((report.seen, Duration::ZERO), |renewal| renewal.seen);
        Some((now - at + age, report.is_lease_fresh))
    }

    pub(crate) fn set_report(&mut self, cnr: &cnr::Observed, cluster: &mut ClusterState, now: Instant) {
        let old = self.by_node.get(&cnr.node);
        if let Some(lease) = &cnr.lease
            && old.is_none_or(|old| old.lease != cnr.lease)
            && name_within(&self.namespace, lease).is_none()
        {
            let (node, lease) = (cnr.node.as_str(), ullage_mesh::clip(lease));
            let namespace = &self.namespace;
            tracing::warn!(
                node,
                lease,
                "ignoring reclaimed capacity whose Lease is not in this cache's namespace, {namespace}"
            );
        }
        let report = NodeReport {
            allocatable: cnr.allocatable(),
            details: cnr.details.clone(),
            lease: cnr.lease.clone(),
            traceparent: cnr.traceparent.clone(),
            is_lease_fresh: is_lease_fresh(&cnr.lease, &self.namespace, &self.leases),
            seen: now,
        };
        cluster.apply(change(&cnr.node, Some(&report), self.topologies.get(&cnr.node)));
        self.by_node.insert(cnr.node.clone(), report);
    }

    pub(crate) fn remove_report(&mut self, node: Name, cluster: &mut ClusterState) {
        self.by_node.remove(&node);
        cluster.apply(change(&node, None, self.topologies.get(&node)));
    }

    pub(crate) fn set_topology(&mut self, node: Name, topology: Option<Details>, cluster: &mut ClusterState) {
        cluster.apply(change(&node, self.by_node.get(&node), topology.as_ref()));
        match topology {
            Some(topology) => self.topologies.insert(node, topology),
            None => self.topologies.remove(&node),
        };
    }

    /// A renewal that the watch delivers counts from now, whatever its writer's clock says. One from the first list may be
    /// long expired, so its age is taken off: a skewed clock then costs at most the wait for the next renewal.
    pub(crate) fn set_lease(&mut self, lease: Lease, is_from_watch: bool, now: Instant) {
        let old = self.leases.get(&lease.name);
        if old.is_some_and(|old| old.renewed == lease.renewed) {
            return;
        }
        let age = match lease.renewed {
            Some(renewed) if !is_from_watch => {
                Duration::try_from(self.date.duration_since(renewed)).unwrap_or_default()
            }
            _ => Duration::ZERO,
        };
        let left = lease.renewed.and(lease.duration.checked_sub(age));
        let expires = left.map(|left| now + left);
        self.has_freshness_changed |= old.and_then(|old| old.expires).is_some() != expires.is_some();
        self.leases.insert(lease.name, Renewal { renewed: lease.renewed, expires, seen: (now, age) });
    }

    pub(crate) fn remove_lease(&mut self, name: &str) {
        self.has_freshness_changed |= self.leases.remove(name).is_some();
    }

    pub(crate) fn expire_leases(&mut self, cluster: &mut ClusterState, now: Instant) {
        if self.next_expiry_check.is_none_or(|due| due <= now) {
            self.next_expiry_check = Some(now + EXPIRY_CHECK);
            for lease in self.leases.values_mut() {
                self.has_freshness_changed |= lease.expires.take_if(|expires| *expires <= now).is_some();
            }
        }
        if std::mem::take(&mut self.has_freshness_changed) {
            for (node, report) in &mut self.by_node {
                if report.is_lease_fresh != is_lease_fresh(&report.lease, &self.namespace, &self.leases) {
                    report.is_lease_fresh = !report.is_lease_fresh;
                    cluster.apply(change(node, Some(report), self.topologies.get(node)));
                }
            }
        }
    }
}

/// A CustomNodeResource names the pods in its zones, so it is preferred unless it lacks the zones or the policy.
fn change(node: &Name, cnr: Option<&NodeReport>, topology: Option<&Details>) -> Change {
    if cnr.is_none() && topology.is_none() {
        return Change::ReportRemoved(node.clone());
    }
    let mut report = Report { node: node.clone(), ..Report::default() };
    if let Some(cnr) = cnr {
        report.allocatable = cnr.allocatable.clone();
        report.details = cnr.details.clone();
    }
    let own = &report.details;
    if let Some(topology) = topology
        && (own.zones.is_empty() || own.topology_policy.is_empty() && !topology.topology_policy.is_empty())
    {
        report.details =
            Details { properties: own.properties.clone(), taints: own.taints.clone(), ..topology.clone() }
                .into();
    }
    if cnr.is_some_and(|cnr| !cnr.is_lease_fresh) {
        report.details = NodeLoad::remove_from(&report.details).into();
        let zones = Arc::make_mut(&mut report.details).zones.iter_mut().map(|zone| &mut zone.allocatable);
        for allocatable in zones.chain([&mut report.allocatable]) {
            *allocatable = allocatable.filter(|resource, _| !is_reclaimed(resource));
        }
    }
    Change::Report(report)
}

fn is_lease_fresh(lease: &Option<Name>, namespace: &str, leases: &HashMap<Name, Renewal>) -> bool {
    let is_live = |name| leases.get(name).is_some_and(|renewal: &Renewal| renewal.expires.is_some());
    lease.as_ref().is_none_or(|lease| name_within(namespace, lease).is_some_and(is_live))
}

fn name_within<'a>(namespace: &str, lease: &'a str) -> Option<&'a str> {
    lease.strip_prefix(namespace)?.strip_prefix('/')
}
