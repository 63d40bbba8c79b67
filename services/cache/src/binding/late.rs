//! Binds that take effect after their pod was forgotten, or after their term ended.
//!
//! A Lease does not fence: a leader that froze while it was sending a bind can deliver it in another leader's term.
//! Such a pod is counted like any other, and is evicted if it overcommits its node, passes its queue's limit or splits its
//! gang.

use std::collections::BTreeMap;

use ullage_k8s::{Condition, Pod};
use ullage_model::{Cluster, Name, derived_labels};

use crate::{context::Context, key::UnitKey, writes::PodRef};

/// The pods that are to be evicted because their binds were late.
#[derive(Debug, Default)]
pub(crate) struct LateBinds(BTreeMap<Name, (PodRef, Condition)>);

impl LateBinds {
    /// What the bound pod breaks, if anything, as in "took the node past its cpu".
    pub(crate) fn violation_by(&self, uid: &str, cx: &Context) -> Option<String> {
        match self.overcommitted_resource(uid, cx.cluster) {
            Some(resource) => Some(format!("took the node past its {resource}")),
            None if splits_gang(uid, cx) => Some("left its group's topology domain".into()),
            None => self.exceeded_limit(uid, cx.cluster),
        }
    }

    pub(crate) fn add(&mut self, pod: PodRef, why: Condition) {
        self.0.insert(pod.uid.clone(), (pod, why));
    }

    /// Those of `pods` that are not to be evicted.
    pub(crate) fn not_evicted<'a>(
        &self,
        pods: impl Iterator<Item = &'a Pod>,
    ) -> impl Iterator<Item = &'a Pod> {
        pods.filter(|pod| !self.0.contains_key(&pod.uid))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(PodRef, Condition)> {
        self.0.values()
    }

    /// Takes out the pods that have been deleted, and returns their UIDs.
    pub(crate) fn take_deleted(&mut self, cluster: &Cluster) -> Vec<Name> {
        self.0.extract_if(.., |uid, _| cluster.occupant(uid).is_none()).map(|(uid, _)| uid).collect()
    }

    /// Pods that are already to be evicted do not count.
    fn exceeded_limit(&self, uid: &str, cluster: &Cluster) -> Option<String> {
        let queues = cluster.queues();
        let charge = |uid: &str| {
            let pod = cluster.occupant(uid)?;
            let queue = derived_labels::queue_of(&pod.pod_info().filter(|it| !it.is_terminating())?.labels)?;
            Some((queue, queues.charge(&pod.requests, cluster.node_named(&pod.node))))
        };
        let (leaf, own) = charge(uid)?;
        queues.path(leaf).find_map(|key| {
            let evicted = self.0.keys().filter_map(|uid| charge(uid));
            let below = evicted.filter(|(leaf, _)| queues.path(leaf).any(|above| above == key));
            let used = below.fold(queues.usage(key).allocated, |used, (_, charge)| used.minus(&charge));
            let mut limits = queues.get(key)?.limit.iter();
            let (name, _) =
                limits.find(|&(name, limit)| own.get(name) > Some(0) && used.get(name) > Some(limit))?;
            Some(format!("took the queue {key} past its limit of {name}"))
        })
    }

    /// Pods that are already to be evicted do not count.
    fn overcommitted_resource(&self, uid: &str, cluster: &Cluster) -> Option<Name> {
        let pod = cluster.occupant(uid)?;
        let id = cluster.id(&pod.node).filter(|&id| cluster.node(id).is_some())?;
        let evicted =
            self.0.keys().filter_map(|uid| cluster.occupant(uid)).filter(|other| other.node == pod.node);
        let limit = evicted.fold(cluster.allocatable(id), |limit, other| limit.plus(&other.requests));
        let requested = cluster.requested(id);
        let mut resources = pod.requests.iter().map(|(name, _)| name);
        resources.find(|name| requested.get(name).unwrap_or(0) > limit.get(name).unwrap_or(0)).cloned()
    }
}

fn splits_gang(uid: &str, cx: &Context) -> bool {
    let Some(pod) = cx.store.pod(uid) else { return false };
    let pods = cx.pods(&UnitKey::of_pod(pod));
    if pods.splits_subgroup(uid, cx.store, cx.cluster) {
        return true;
    }
    let Ok(affinity) = pods.affinity(cx.store) else { return false };
    let domain = |uid: &str| {
        cx.cluster.node_named(&cx.cluster.occupant(uid)?.node)?.domain(&affinity.required_topology)
    };
    domain(uid)
        .is_some_and(|own| pods.on_nodes().filter_map(|member| domain(&member.uid)).any(|other| other != own))
}
