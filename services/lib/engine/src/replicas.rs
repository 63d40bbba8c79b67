//! The default spread of one owner's replicas, with the skews and the formula of kube-scheduler's default constraints.

use std::sync::Arc;

use ullage_model::{Cluster, Domains, Name, NodeId, PodCountCache, ReplicaHost};

const HOST_MAX_SKEW: f64 = 3.0;
const ZONE_MAX_SKEW: f64 = 5.0;

/// Where an owner's replicas are. Valid only until the cluster changes.
pub(crate) struct Replicas<'a> {
    pub(crate) owner: &'a Name,
    /// In the order of the nodes.
    pub(crate) hosts: &'a [ReplicaHost],
    /// `None` unless the cluster has several zones.
    pub(crate) zones: Option<Arc<Domains>>,
    weight_on_host: f64,
    weight_in_zone: f64,
}

impl<'a> Replicas<'a> {
    /// `None` if no node has a replica, so that all would score alike.
    pub(crate) fn new(owner: &'a Name, cluster: &'a Cluster, counter: &mut PodCountCache) -> Option<Self> {
        let hosts = cluster.replica_hosts(owner);
        if hosts.is_empty() {
            return None;
        }
        let zones = counter.zones(cluster);
        // So that a few large domains do not outweigh many small ones.
        let weight = |domains: usize| (domains as f64 + 2.0).ln();
        Some(Self {
            owner,
            hosts,
            weight_on_host: weight(cluster.node_count()),
            weight_in_zone: weight(zones.domain_count()),
            zones: (zones.domain_count() > 1).then_some(zones),
        })
    }

    pub(crate) fn on_host(&self, id: NodeId) -> u32 {
        self.hosts.binary_search_by_key(&id, |host| host.id()).map_or(0, |at| self.hosts[at].replicas())
    }

    pub(crate) fn zone_of(&self, id: NodeId) -> Option<usize> {
        Some(self.zones.as_ref()?.class_of(id)? as usize)
    }

    pub(crate) fn zone_count(&self) -> usize {
        self.zones.as_ref().map_or(0, |zones| zones.domain_count())
    }

    /// How many replicas each zone has.
    pub(crate) fn count_by_zone(&self) -> Vec<u32> {
        let mut by_zone = vec![0; self.zone_count()];
        for host in self.hosts {
            if let Some(zone) = self.zone_of(host.id()) {
                by_zone[zone] += host.replicas();
            }
        }
        by_zone
    }

    /// The weighted number of replicas on the node and in its zone. Lower is better.
    pub(crate) fn topology_spread(&self, id: NodeId, by_zone: &[u32]) -> f64 {
        let host = f64::from(self.on_host(id)) * self.weight_on_host + (HOST_MAX_SKEW - 1.0);
        match self.zone_of(id) {
            Some(zone) => host + f64::from(by_zone[zone]) * self.weight_in_zone + (ZONE_MAX_SKEW - 1.0),
            None => host,
        }
    }
}
