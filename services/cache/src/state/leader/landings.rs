//! Pods that the watch shows newly bound.
//!
//! A Lease does not fence: a leader that froze while it was sending a bind can deliver it in another's term.
//! Such a bind is counted, and undone if it overfills its node or splits its gang.

use tokio::time::Instant;
use ullage_k8s::{Condition, Pod};
use ullage_model::{Cluster, Name};

use super::{Leader, PodRef};
use crate::state::{
    ClusterState, PodStore,
    store::{LATE_BIND, condition, unit_key},
};

pub(in crate::state) struct ObservedBind {
    pod: PodRef,
    node: Name,
    term: u64,
    /// Where this leader was holding room for it.
    held_on: Option<Name>,
}

impl ObservedBind {
    /// `None` unless a cache bound it.
    pub(in crate::state) fn of(pod: &Pod, held_on: Option<Name>) -> Option<Self> {
        Some(Self { node: pod.node.clone()?, term: pod.term?, pod: pod.into(), held_on })
    }
}

impl Leader {
    pub(in crate::state) fn landed(
        &mut self,
        observed: ObservedBind,
        cluster_state: &ClusterState,
        store: &PodStore,
        now: Instant,
    ) {
        let ObservedBind { pod, node, term, held_on } = observed;
        let is_held = held_on.as_ref() == Some(&node);
        if is_held && term == self.term {
            store.pod(&pod.uid).into_iter().for_each(|pod| self.queue.reset_backoff(&unit_key(pod)));
            return self.notices.announce(pod, node, now, &self.metrics);
        }
        let cluster = cluster_state.cluster();
        let harm = self
            .excess_of(&pod.uid, cluster)
            .or_else(|| split_by(&pod.uid, cluster, store))
            .filter(|_| !is_held);
        tracing::warn!(%pod, node = node.as_str(), term, harm, "a bind landed late");
        self.metrics.late_binds.count(if harm.is_some() { "undone" } else { "harmless" });
        let gang = store.pod(&pod.uid).map(unit_key);
        let Some(harm) = harm else {
            // The pod that it names as next may have been evicted by now, and then nothing else shows the gap.
            if let Some(key) = gang.filter(|key| store.census(key, cluster).is_short()) {
                self.begin_repair(&key, now);
            }
            return self.notices.announce(pod, node, now, &self.metrics);
        };
        let why = condition(
            LATE_BIND,
            &format!("the bind of {} to {node} landed after it was given up, and {harm}", pod.name),
        );
        if let Some(key) = gang {
            let census = store.census(&key, cluster);
            let staying = census
                .live()
                .filter(|member| member.uid != pod.uid && !self.excess.contains_key(&member.uid));
            if !census.missing_beside(staying).is_met() {
                self.doom(&key, why.clone(), now);
            }
        }
        self.excess.insert(pod.uid.clone(), (pod, why));
    }

    /// Pods that are already being undone do not count.
    fn excess_of(&self, uid: &str, cluster: &Cluster) -> Option<String> {
        let occupant = cluster.occupant(uid)?;
        let id = cluster.id(&occupant.node).filter(|&id| cluster.node(id).is_some())?;
        let leaving = self
            .excess
            .keys()
            .filter_map(|uid| cluster.occupant(uid))
            .filter(|other| other.node == occupant.node);
        let room = leaving.fold(cluster.allocatable(id), |room, other| room.plus(&other.requests));
        let requested = cluster.requested(id);
        let (resource, _) =
            occupant.requests.iter().find(|(name, _)| requested.get(name) > room.get(name).or(Some(0)))?;
        Some(format!("took the node past its {resource}"))
    }

    pub(super) fn evict_excess(&mut self, cluster_state: &ClusterState, store: &PodStore, now: Instant) {
        self.excess.retain(|uid, (pod, why): &mut (PodRef, Condition)| {
            let is_there = cluster_state.cluster().occupant(uid).is_some();
            // A gang that goes as a whole goes in its own order.
            let goes_with_gang = || {
                store
                    .pod(uid)
                    .and_then(|pod| self.repairs.get(&unit_key(pod)))
                    .is_some_and(|r| r.verdict().is_some())
            };
            if !is_there {
                self.disruption.forget(uid);
            } else if !goes_with_gang() {
                self.disruption.request(uid, vec![pod.clone()], why, now);
            }
            is_there
        });
    }
}

fn split_by(uid: &str, cluster: &Cluster, store: &PodStore) -> Option<String> {
    let census = store.census(&unit_key(store.pod(uid)?), cluster);
    let keys = census.affinity().ok()?.required_topology;
    let domain = |uid: &str| cluster.node_named(&cluster.occupant(uid)?.node)?.domain(&keys);
    let own = domain(uid)?;
    let mut others = census.live().filter_map(|member| domain(&member.uid));
    others.any(|other| other != own).then(|| "left its group's topology domain".into())
}
