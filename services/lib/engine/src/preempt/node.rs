//! The cheapest victims that make one member fit one node.

use std::{cmp::Reverse, collections::BTreeSet};

use ullage_model::{Cluster, Member, Name, NodeId, Resources, Transaction};

use super::victims::{Cost, Loss, VictimSet, Victims};
use crate::{cycle::Cycle, effort};

/// The evictions that one node needs, and their cost.
pub(super) struct Choice {
    pub(super) evictions: Vec<VictimSet>,
    pub(super) cost: Cost,
}

/// Says whether the member would fit the node as pods are removed and put back.
trait NodeSimulator {
    fn cluster(&self) -> &Cluster;
    fn remove(&mut self, eviction: &VictimSet);
    fn put_back(&mut self, eviction: &VictimSet);
    fn fits(&mut self) -> bool;
}

/// Only adds up resources, and leaves the cluster alone.
struct ResourceSums<'a> {
    cluster: &'a Cluster,
    lacking: Vec<(&'a Name, i128)>,
}

impl NodeSimulator for ResourceSums<'_> {
    fn cluster(&self) -> &Cluster {
        self.cluster
    }

    fn remove(&mut self, eviction: &VictimSet) {
        for (name, amount) in &mut self.lacking {
            *amount -= i128::from(eviction.frees.get(name).unwrap_or(0));
        }
    }

    fn put_back(&mut self, eviction: &VictimSet) {
        for (name, amount) in &mut self.lacking {
            *amount += i128::from(eviction.frees.get(name).unwrap_or(0));
        }
    }

    fn fits(&mut self) -> bool {
        self.lacking.iter().all(|&(_, amount)| amount <= 0)
    }
}

/// Removes the pods from the cluster, so that every constraint sees them gone.
struct DryRun<'a, 'b> {
    cluster: Transaction<'b>,
    cycle: &'b mut Cycle<'a>,
    pod: &'a Member,
    id: NodeId,
}

impl NodeSimulator for DryRun<'_, '_> {
    fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    fn remove(&mut self, eviction: &VictimSet) {
        self.cycle.effort.spend(eviction.uids.len() * effort::TO_MOVE);
        for uid in eviction.uids.iter() {
            self.cluster.remove(uid);
        }
    }

    fn put_back(&mut self, eviction: &VictimSet) {
        for uid in eviction.uids.iter() {
            self.cluster.put_back(uid);
        }
    }

    fn fits(&mut self) -> bool {
        self.cycle.filter(self.pod, self.id, &self.cluster).is_ok()
    }
}

/// How much more of each resource the node would need to have free for `pod`.
pub(super) fn lacking<'a>(pod: &'a Member, id: NodeId, cluster: &Cluster) -> Vec<(&'a Name, i128)> {
    let requests = pod.spec().requests.iter().filter(|&(_, amount)| amount > 0);
    requests
        .map(|(name, amount)| (name, i128::from(amount) - cluster.signed_free(id, name)))
        .filter(|&(_, amount)| amount > 0)
        .collect()
}

/// The cheapest evictions that free the pod's requests. Its constraints may need more.
pub(super) fn by_resources(
    pod: &Member,
    id: NodeId,
    victims: &mut Victims,
    cluster: &Cluster,
) -> Option<Choice> {
    if pod.spec().requests.iter().any(|(name, amount)| amount > cluster.column(name).capacity(id)) {
        return None;
    }
    victims.effort.spend(1);
    let lacking = lacking(pod, id, cluster);
    let threshold = victims.preemptor().victims_below();
    if lacking.iter().any(|&(name, amount)| amount > cluster.requested_below(id, name, threshold)) {
        return None;
    }
    cheapest(&mut ResourceSums { cluster, lacking }, pod, id, victims)
}

/// The cheapest evictions that free the pod's requests and satisfy its constraints.
pub(super) fn by_all_filters<'a>(
    pod: &'a Member,
    id: NodeId,
    cycle: &mut Cycle<'a>,
    victims: &mut Victims,
    cluster: &mut Transaction,
) -> Option<Choice> {
    cheapest(&mut DryRun { cluster: cluster.nested(), cycle, pod, id }, pod, id, victims)
}

fn cheapest(
    simulator: &mut impl NodeSimulator,
    pod: &Member,
    id: NodeId,
    victims: &mut Victims,
) -> Option<Choice> {
    if simulator.fits() {
        return Some(Choice { evictions: Vec::new(), cost: Cost::default() });
    }
    let cluster = simulator.cluster();
    let lacking = lacking(pod, id, cluster);
    let usefulness = |frees: &Resources| {
        lacking
            .iter()
            .map(|&(name, amount)| (frees.get(name).unwrap_or(0) as f64 / amount as f64).min(1.0))
            .sum::<f64>()
    };
    let mut priorities = BTreeSet::new();
    let mut has_gangs = false;
    for occupant in cluster.occupants_on(id) {
        if let Some(cost) = Cost::of_victim(occupant, victims.preemptor(), cluster) {
            priorities.insert(cost.raised_to(victims.base_priority).priority);
            has_gangs |= occupant.pod_info().is_some_and(|pod| !pod.gang.is_empty());
        }
    }
    if has_gangs {
        // A gang may have members of a higher priority on other nodes.
        priorities.insert(Some(i32::MAX));
    }
    let losses = if has_gangs { Loss::kinds_for(cluster.occupants_on(id)) } else { &[Loss::Members] };
    for max_priority in priorities {
        let mut best: Option<Choice> = None;
        for &loss in losses {
            let evictable = victims.evictable_on(id, max_priority, loss, usefulness, simulator.cluster());
            let Some(evictions) = fewest(simulator, evictable, usefulness) else { continue };
            let cost = Cost::total(evictions.iter().map(|it| it.cost)).raised_to(victims.base_priority);
            if best.as_ref().is_none_or(|best| cost < best.cost) {
                best = Some(Choice { evictions, cost });
            }
        }
        if best.is_some() {
            return best;
        }
    }
    None
}

/// Those of `evictions` that the member cannot do without. `None` if even all of them are not enough.
fn fewest(
    simulator: &mut impl NodeSimulator,
    mut evictions: Vec<VictimSet>,
    usefulness: impl Fn(&Resources) -> f64,
) -> Option<Vec<VictimSet>> {
    for eviction in &evictions {
        simulator.remove(eviction);
    }
    let is_enough = simulator.fits();
    if is_enough {
        // Heads are reprieved first, and then those that free the least for what they cost.
        let per_cost = |eviction: &VictimSet| match eviction.cost.amount() {
            0 => f64::MAX,
            amount => usefulness(&eviction.frees) / amount as f64,
        };
        evictions.sort_by(|a, b| {
            (b.is_head.cmp(&a.is_head).then(per_cost(a).total_cmp(&per_cost(b))))
                .then((Reverse(a.cost), a.created).cmp(&(Reverse(b.cost), b.created)))
        });
        evictions.retain(|eviction| {
            simulator.put_back(eviction);
            let is_needed = !simulator.fits();
            if is_needed {
                simulator.remove(eviction);
            }
            is_needed
        });
    }
    for eviction in &evictions {
        simulator.put_back(eviction);
    }
    is_enough.then_some(evictions)
}
