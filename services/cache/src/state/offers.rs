//! What nodes report, with reclaimed capacity counted only while the reporter's Lease is live.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;
use ullage_k8s::{Lease, cnr};
use ullage_model::{Change, Details, Name, Report, Resources, resources::is_reclaimed};

use super::ClusterState;

const EXPIRY_CHECK: Duration = Duration::from_millis(500);

struct Offer {
    allocatable: Resources,
    details: Arc<Details>,
    /// `NAMESPACE/NAME`. Without one the offer is taken as it is.
    lease: Option<Name>,
    traceparent: Option<Name>,
    /// Whether the picture has its reclaimed resources.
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

pub(super) struct NodeReports {
    namespace: Name,
    by_node: HashMap<Name, Offer>,
    /// What each node's NodeResourceTopology says.
    topologies: HashMap<Name, Details>,
    /// By name, within the namespace.
    leases: HashMap<Name, Renewal>,
    /// A Lease came to life or lapsed, and the offers have not yet followed.
    leases_flipped: bool,
    next_expiry_check: Option<Instant>,
}

impl NodeReports {
    pub(super) fn new(namespace: Name) -> Self {
        let (by_node, topologies, leases) = Default::default();
        Self { namespace, by_node, topologies, leases, leases_flipped: false, next_expiry_check: None }
    }

    pub(super) fn traceparent(&self, node: &str) -> Option<&Name> {
        self.by_node.get(node)?.traceparent.as_ref()
    }

    /// The time since the node's reporter was last heard from, and whether its Lease still vouches for it.
    pub(super) fn freshness(&self, node: &str, now: Instant) -> Option<(Duration, bool)> {
        let offer = self.by_node.get(node)?;
        let name = offer.lease.as_ref().and_then(|lease| name_within(&self.namespace, lease));
        let renewal = name.and_then(|name| self.leases.get(name));
        let (at, age) = renewal.map_or((offer.seen, Duration::ZERO), |renewal| renewal.seen);
        Some((now - at + age, offer.is_lease_fresh))
    }

    pub(super) fn set_report(&mut self, cnr: &cnr::Observed, cluster_state: &mut ClusterState, now: Instant) {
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
        let offer = Offer {
            allocatable: cnr.allocatable(),
            details: cnr.details.clone(),
            lease: cnr.lease.clone(),
            traceparent: cnr.traceparent.clone(),
            is_lease_fresh: is_lease_fresh(&cnr.lease, &self.namespace, &self.leases),
            seen: now,
        };
        cluster_state.apply(change(&cnr.node, Some(&offer), self.topologies.get(&cnr.node)));
        self.by_node.insert(cnr.node.clone(), offer);
    }

    pub(super) fn remove_report(&mut self, node: Name, cluster_state: &mut ClusterState) {
        self.by_node.remove(&node);
        cluster_state.apply(change(&node, None, self.topologies.get(&node)));
    }

    pub(super) fn set_topology(
        &mut self,
        node: Name,
        topology: Option<Details>,
        cluster_state: &mut ClusterState,
    ) {
        cluster_state.apply(change(&node, self.by_node.get(&node), topology.as_ref()));
        self.topologies.remove(&node);
        self.topologies.extend(topology.map(|topology| (node, topology)));
    }

    /// A renewal seen live counts from now, whatever its writer's clock says. One from the first list may be
    /// long dead, so its age is taken off: a skewed clock then costs at most the wait for the next renewal.
    pub(super) fn set_lease(&mut self, lease: Lease, is_live: bool, now: Instant) {
        let old = self.leases.get(&lease.name);
        if old.is_some_and(|old| old.renewed == lease.renewed) {
            return;
        }
        let age =
            |renewed| Duration::try_from(jiff::Timestamp::now().duration_since(renewed)).unwrap_or_default();
        let age = lease.renewed.filter(|_| !is_live).map_or(Duration::ZERO, age);
        let left = lease.renewed.and(lease.duration.checked_sub(age));
        let expires = left.map(|left| now + left);
        self.leases_flipped |= old.and_then(|old| old.expires).is_some() != expires.is_some();
        self.leases.insert(lease.name, Renewal { renewed: lease.renewed, expires, seen: (now, age) });
    }

    pub(super) fn remove_lease(&mut self, name: &str) {
        self.leases_flipped |= self.leases.remove(name).is_some();
    }

    pub(super) fn settle(&mut self, now: Instant, cluster_state: &mut ClusterState) {
        if self.next_expiry_check.is_none_or(|due| due <= now) {
            self.next_expiry_check = Some(now + EXPIRY_CHECK);
            for lease in self.leases.values_mut() {
                self.leases_flipped |= lease.expires.take_if(|expires| *expires <= now).is_some();
            }
        }
        if std::mem::take(&mut self.leases_flipped) {
            for (node, offer) in &mut self.by_node {
                if offer.is_lease_fresh != is_lease_fresh(&offer.lease, &self.namespace, &self.leases) {
                    offer.is_lease_fresh = !offer.is_lease_fresh;
                    cluster_state.apply(change(node, Some(offer), self.topologies.get(node)));
                }
            }
        }
    }
}

/// A CustomNodeResource names the pods in its zones, so it is preferred unless it lacks the zones or the policy.
fn change(node: &Name, offer: Option<&Offer>, topology: Option<&Details>) -> Change {
    let mut report = Report { node: node.clone(), ..Report::default() };
    match (offer, topology) {
        (None, None) => return Change::ReportRemoved(node.clone()),
        (None, Some(_)) => {}
        (Some(offer), _) => {
            (report.allocatable, report.details) = (offer.allocatable.clone(), offer.details.clone())
        }
    }
    let own = &report.details;
    if let Some(topology) = topology
        .filter(|it| own.zones.is_empty() || own.topology_policy.is_empty() && !it.topology_policy.is_empty())
    {
        report.details =
            Details { properties: own.properties.clone(), taints: own.taints.clone(), ..topology.clone() }
                .into();
    }
    if offer.is_some_and(|offer| !offer.is_lease_fresh) {
        let zones = Arc::make_mut(&mut report.details).zones.iter_mut().map(|zone| &mut zone.allocatable);
        zones
            .chain([&mut report.allocatable])
            .for_each(|offer| *offer = offer.filter(|resource, _| !is_reclaimed(resource)));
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
