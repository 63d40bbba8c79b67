//! Adds to a plan the victims that bring its unit within its queue's limits. They may be on any node.

use std::cmp::Reverse;

use ullage_model::{
    Cluster, Horizon, Name, NodePool, OverLimit, QueueRequest, Resources, Transaction, derived_labels,
};

use super::victims::{Cost, Loss, VictimSet, Victims};
use crate::{cycle::Cycle, effort};

/// `victims`, and those that must go too for the queues to take `request`. `cluster` is left as it was.
pub(crate) fn with_victims_for_limits(
    cycle: &Cycle,
    request: &QueueRequest,
    mut victims: Vec<Name>,
    cluster: &mut Transaction,
) -> Option<Vec<Name>> {
    let check = |cluster: &Cluster| cycle.unit.check_limits(request, Horizon::AfterTermination, cluster);
    let mut cluster = cluster.nested();
    let mut plan = Victims::new(cycle, None);
    plan.remove_all(&victims, &mut cluster);
    let mut added = Vec::new();
    while let Err(over) = check(&cluster) {
        let is_still_over = |cluster: &Cluster| {
            check(cluster).is_err_and(|it| (&it.queue, &it.resource) == (&over.queue, &over.resource))
        };
        // Of one priority, all pods that can go alone are tried before any gang.
        let candidates = candidates(cycle, &over, &cluster);
        for alike in candidates.chunk_by(|(a, _), (b, _)| a == b) {
            for loss in [Loss::Members, Loss::Subgroups, Loss::Gangs] {
                for (_, uid) in alike {
                    if !is_still_over(&cluster) || !cycle.effort.may_continue() {
                        break;
                    }
                    if let Some(set) = set_with(uid, loss, &over, &mut plan, &cluster) {
                        plan.remove(std::slice::from_ref(&set), &mut cluster);
                        added.push(set);
                    }
                }
            }
        }
        if is_still_over(&cluster) {
            return None;
        }
    }
    // A later victim may be so large that earlier ones are not needed.
    let gang_of = |uid: &Name| plan.evicted.iter().find(|it| it.uid == *uid).map(|it| it.pod.gang.clone());
    let mut needed = Vec::new();
    for set in added.iter().rev() {
        let gang = gang_of(&set.uids[0]).unwrap_or_default();
        let lost = plan.evicted.iter().filter(|it| it.pod.gang == gang).count();
        if gang.is_empty() || lost == set.uids.len() || cluster.gang_members(&gang).next().is_some() {
            set.uids.iter().for_each(|uid| cluster.put_back(uid));
            if check(&cluster).is_ok() {
                continue;
            }
            set.uids.iter().for_each(|uid| cluster.remove(uid));
        }
        needed.push(set);
    }
    victims.extend(needed.iter().rev().flat_map(|set| set.uids.iter().cloned()));
    Some(victims)
}

/// The cost and the UID of each pod that counts against the amount that is short. The cheapest and youngest come first.
fn candidates(cycle: &Cycle, over: &OverLimit, cluster: &Cluster) -> Vec<(Cost, Name)> {
    let queues = cluster.queues();
    let mut pods = Vec::new();
    cycle.effort.spend(cluster.node_count() * effort::TO_CONSIDER);
    for occupant in cluster.occupants() {
        if let Some(pod) = occupant.pod_info().filter(|pod| !pod.is_terminating())
            && let Some(queue) = derived_labels::queue_of(&pod.labels)
            && (over.queue.is_empty() || queues.path(queue).any(|key| *key == over.queue))
            && let Some(cost) = Cost::of_victim(occupant, cycle.preemptor(), cluster)
            && queues.charge(&occupant.requests, cluster.node_named(&occupant.node)).get(&over.resource)
                > Some(0)
        {
            pods.push((cost, pod.is_head, Reverse(pod.created), &occupant.uid));
        }
    }
    pods.sort_unstable();
    pods.into_iter().map(|(cost, .., uid)| (cost, uid.clone())).collect()
}

/// The pods that go with this one, if its gang can have such a `loss`.
fn set_with(
    uid: &Name,
    loss: Loss,
    over: &OverLimit,
    plan: &mut Victims,
    cluster: &Cluster,
) -> Option<VictimSet> {
    let occupant =
        cluster.occupant(uid).filter(|&it| Loss::kinds_for(std::iter::once(it)).contains(&loss))?;
    let resource = NodePool::resource_of(&over.resource);
    let usefulness = |frees: &Resources| f64::from(frees.get(resource) > Some(0));
    let sets = plan.evictable_on(cluster.id(&occupant.node)?, Some(i32::MAX), loss, usefulness, cluster);
    sets.into_iter().find(|set| set.uids.contains(uid))
}
