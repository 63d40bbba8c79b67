//! Which running pods are beyond their queue's guarantee, so that others could take them back, or over a limit.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
};

use serde::Serialize;
use ullage_model::{
    Cluster, Name, NodePool, Occupant, OccupantKind, PodInfo, QueuePreemption, Queues, Resources, Standing,
    Transaction, derived_labels,
};

use crate::output::{Table, counted, some_of};

/// The exposed pods, by UID.
#[derive(Default)]
pub(super) struct Exposure(HashMap<Name, Exposed>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Exposed {
    queue: Name,
    why: Why,
    /// `NAMESPACE/NAME`.
    pod: String,
    node: Name,
}

/// The later is the worse.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Why {
    BeyondGuarantee,
    OverLimit,
}

impl Exposure {
    /// Takes pods out of each queue until it is within its amounts: the lowest priority first, and then the youngest.
    /// Without `may_preempt`, only limits count.
    pub(super) fn of(cluster: &mut Cluster, may_preempt: bool) -> Self {
        let pods = cluster.occupants().filter_map(|occupant| {
            let pod = occupant.pod_info().filter(|pod| !pod.is_terminating() && !pod.is_nominated)?;
            let queue = derived_labels::queue_of(&pod.labels)?.clone();
            let age = (!occupant.is_assumed(), Reverse(pod.created), Reverse(pod.name.clone()));
            Some((queue, is_protected(pod), pod.priority, age, occupant.uid.clone()))
        });
        let mut pods = Vec::from_iter(pods);
        pods.sort_unstable();

        let mut exposed = HashMap::new();
        let mut cluster = Transaction::new(cluster);
        for of_queue in pods.chunk_by(|a, b| a.0 == b.0) {
            let queue = &of_queue[0].0;
            let rivals = if may_preempt { Rivals::of(queue, cluster.queues()) } else { None };
            for (.., uid) in of_queue {
                let Some(occupant) = cluster.occupant(uid) else { continue };
                let Some(why) = why_exposed(queue, occupant, rivals.as_ref(), &cluster) else { continue };
                let mut lost = Vec::new();
                for occupant in goes_with(occupant, &cluster) {
                    if let OccupantKind::BoundPod(pod) = occupant.kind() {
                        let (pod, node) = (format!("{}/{}", pod.namespace, pod.name), occupant.node.clone());
                        exposed
                            .insert(occupant.uid.clone(), Exposed { queue: queue.clone(), why, pod, node });
                    }
                    lost.push(occupant.uid.clone());
                }
                for uid in lost {
                    cluster.remove(&uid);
                }
            }
        }
        Self(exposed)
    }

    /// The pods that were not exposed `before`, or not as badly, by queue and name.
    pub(super) fn since(self, before: &Self) -> Vec<Exposed> {
        let is_new = |(uid, now): &(Name, Exposed)| before.0.get(uid).is_none_or(|then| then.why < now.why);
        let mut new = Vec::from_iter(self.0.into_iter().filter(is_new).map(|(_, exposed)| exposed));
        new.sort_unstable();
        new
    }
}

/// What other queues could take one queue's pods back for.
struct Rivals {
    /// The pools on which they have guarantees, which come before one on the whole cluster.
    pools: Vec<NodePool>,
}

impl Rivals {
    /// `None` if no other queue could take anything from the queue `key`.
    fn of(key: &str, queues: &Queues) -> Option<Self> {
        let own =
            queues.get(key).filter(|it| !it.is_unreclaimable && it.preemption != QueuePreemption::Off)?;
        let path = HashSet::<&Name>::from_iter(queues.path(key));
        let (mut has_any, mut pools) = (own.preemption == QueuePreemption::Share, Vec::<NodePool>::new());
        for (_, other) in queues.iter().filter(|(other, _)| !path.contains(other)) {
            let promised = other.guaranteed.iter().chain(other.reserved.iter());
            for (name, _) in promised.filter(|&(_, amount)| amount > 0) {
                has_any = true;
                let pool = other.pools.iter().find(|it| it.amount_name(NodePool::resource_of(name)) == *name);
                let is_new = |pool: &&NodePool| pools.iter().all(|it| it.node_selector != pool.node_selector);
                pools.extend(pool.filter(is_new).cloned());
            }
        }
        has_any.then_some(Self { pools })
    }
}

fn why_exposed(queue: &str, occupant: &Occupant, rivals: Option<&Rivals>, cluster: &Cluster) -> Option<Why> {
    let (queues, node) = (cluster.queues(), cluster.node_named(&occupant.node));
    let charge = queues.charge(&occupant.requests, node);
    let is_over = |key: &Name, limit: &Resources| {
        let mut limits = limit.iter().filter(|(name, _)| charge.get(name) > Some(0));
        limits.any(|(name, limit)| queues.usage(key).allocated.get(name) > Some(limit))
    };
    if queues.path(queue).any(|key| queues.get(key).is_some_and(|it| is_over(key, &it.limit))) {
        return Some(Why::OverLimit);
    }
    let is_on_pool = rivals?.pools.iter().any(|pool| node.is_some_and(|node| pool.contains(node)));
    let covered = if is_on_pool { Standing::PoolGuaranteed } else { Standing::Guaranteed };
    let may_go =
        goes_with(occupant, cluster).iter().filter_map(|it| it.pod_info()).all(|it| !is_protected(it));
    (may_go && queues.standing_of_running(queue, &charge)? > covered).then_some(Why::BeyondGuarantee)
}

/// The pod, or its whole gang if that cannot go on without it.
fn goes_with<'a>(occupant: &'a Occupant, cluster: &'a Cluster) -> Vec<&'a Occupant> {
    match occupant.pod_info() {
        Some(pod) if !cluster.can_lose(&pod.gang, |uid| *uid == occupant.uid) => {
            cluster.gang_members(&pod.gang).map(|(member, _)| member).collect()
        }
        _ => vec![occupant],
    }
}

/// Whether the pod opts out of preemption for as long as it runs.
fn is_protected(pod: &PodInfo) -> bool {
    pod.labels.contains_key(derived_labels::NON_PREEMPTIBLE)
}

/// `exposed` is in order.
pub(super) fn write(f: &mut fmt::Formatter<'_>, exposed: &[Exposed]) -> fmt::Result {
    if exposed.is_empty() {
        return writeln!(f, "\nNo further running pod would be exposed.");
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for it in exposed {
        groups.entry((&it.queue, it.why)).or_default().push(&it.pod);
    }
    let rows = groups.into_iter().map(|((queue, why), pods)| {
        let why = match why {
            Why::BeyondGuarantee => "beyond the guarantee",
            Why::OverLimit => "over a limit",
        };
        [queue.to_string(), why.into(), some_of(&pods)]
    });
    let table = Table::new(["QUEUE", "WHY", "PODS"], rows);
    write!(f, "\n{} would become exposed:\n{table}", counted(exposed.len(), "running pod"))
}
