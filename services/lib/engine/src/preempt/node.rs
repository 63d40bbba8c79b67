//! The cheapest victims that let one member onto one node.

use std::{cmp::Reverse, collections::BTreeSet};

use ullage_model::{Change, Cluster, Member, Name, NodeId, Occupant, Resources};

use super::victims::{Cost, Item, Victims};
use crate::{cycle::Cycle, effort};

pub(super) struct Choice {
    pub(super) items: Vec<Item>,
    pub(super) cost: Cost,
}

/// A node from which pods can be taken and put back.
trait NodeSimulator {
    fn cluster(&self) -> &Cluster;
    fn remove(&mut self, item: &Item);
    fn restore(&mut self, item: &Item);
    fn fits(&mut self) -> bool;
}

/// Only does the sums, and leaves the cluster alone.
struct ResourceSums<'a> {
    cluster: &'a Cluster,
    lacking: Vec<(&'a Name, i128)>,
}

impl NodeSimulator for ResourceSums<'_> {
    fn cluster(&self) -> &Cluster {
        self.cluster
    }

    fn remove(&mut self, item: &Item) {
        self.lacking
            .iter_mut()
            .for_each(|(name, amount)| *amount -= i128::from(item.frees.get(name).unwrap_or(0)));
    }

    fn restore(&mut self, item: &Item) {
        self.lacking
            .iter_mut()
            .for_each(|(name, amount)| *amount += i128::from(item.frees.get(name).unwrap_or(0)));
    }

    fn fits(&mut self) -> bool {
        self.lacking.iter().all(|&(_, amount)| amount <= 0)
    }
}

/// Really takes the pods out, so that every rule sees it.
struct DryRun<'a, 'b> {
    cluster: &'b mut Cluster,
    cycle: &'b mut Cycle<'a>,
    pod: &'a Member,
    id: NodeId,
    absent: foldhash::HashMap<Name, Occupant>,
}

impl NodeSimulator for DryRun<'_, '_> {
    fn cluster(&self) -> &Cluster {
        self.cluster
    }

    fn remove(&mut self, item: &Item) {
        self.cycle.effort.spend(item.uids.len() * effort::TO_MOVE);
        self.absent.extend(item.uids.iter().filter_map(|uid| Some((uid.clone(), self.cluster.take(uid)?))));
    }

    fn restore(&mut self, item: &Item) {
        let absent = item.uids.iter().filter_map(|uid| self.absent.remove(uid));
        absent.for_each(|occupant| _ = self.cluster.apply(Change::Occupant(occupant)));
    }

    fn fits(&mut self) -> bool {
        self.cluster.check_free(self.id, &self.pod.spec().requests, |_| false).is_ok()
            && self.cycle.pre_filter(self.pod, self.cluster).check(self.id, self.cluster).is_ok()
    }
}

fn lacking<'a>(pod: &'a Member, id: NodeId, cluster: &Cluster) -> Vec<(&'a Name, i128)> {
    let asked = pod.spec().requests.iter().filter(|&(_, amount)| amount > 0);
    asked
        .map(|(name, amount)| (name, i128::from(amount) - cluster.slack(id, name)))
        .filter(|it| it.1 > 0)
        .collect()
}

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
    let (lacking, priority) = (lacking(pod, id, cluster), victims.unit.priority);
    if lacking.iter().any(|&(name, amount)| amount > cluster.requested_below(id, name, priority)) {
        return None;
    }
    cheapest(&mut ResourceSums { cluster, lacking }, pod, id, victims)
}

pub(super) fn by_all_rules<'a>(
    pod: &'a Member,
    id: NodeId,
    cycle: &mut Cycle<'a>,
    victims: &mut Victims,
    cluster: &mut Cluster,
) -> Option<Choice> {
    cheapest(&mut DryRun { cluster, cycle, pod, id, absent: Default::default() }, pod, id, victims)
}

fn cheapest(
    simulator: &mut impl NodeSimulator,
    pod: &Member,
    id: NodeId,
    victims: &mut Victims,
) -> Option<Choice> {
    let base_priority = victims.base_priority;
    if simulator.fits() {
        return Some(Choice { items: Vec::new(), cost: Cost::default() });
    }
    let cluster = simulator.cluster();
    let lacking = lacking(pod, id, cluster);
    let use_of = |frees: &Resources| {
        lacking
            .iter()
            .map(|&(name, amount)| (frees.get(name).unwrap_or(0) as f64 / amount as f64).min(1.0))
            .sum::<f64>()
    };
    let (mut levels, mut has_gangs) = (BTreeSet::new(), false);
    for (occupant, cost) in
        cluster.occupants_on(id).filter_map(|it| Some((it, victims.cost_of(it, cluster)?)))
    {
        levels.insert(
            cost.priority
                .map(|priority| base_priority.map_or(priority, |base_priority| priority.max(base_priority))),
        );
        has_gangs |= occupant.pod_info().is_some_and(|pod| !pod.gang.is_empty());
    }
    // A gang may have members of a higher priority on other nodes.
    levels.extend(has_gangs.then_some(Some(i32::MAX)));
    levels.into_iter().find_map(|level| {
        let choices = [false, true].into_iter().filter(|&takes_gangs| has_gangs || !takes_gangs).filter_map(
            |takes_gangs| {
                let items = victims.evictable_on(id, level, takes_gangs, use_of, simulator.cluster());
                let items = fewest(simulator, items, use_of)?;
                let cost = items.iter().map(|item| item.cost).fold(Cost::default(), Cost::and);
                Some(Choice {
                    items,
                    cost: Cost { priority: cost.priority.max(cost.priority.and(base_priority)), ..cost },
                })
            },
        );
        choices.min_by_key(|choice| choice.cost)
    })
}

/// Those of `items` that the member cannot do without, if they are enough at all.
fn fewest(
    simulator: &mut impl NodeSimulator,
    mut items: Vec<Item>,
    use_of: impl Fn(&Resources) -> f64,
) -> Option<Vec<Item>> {
    items.iter().for_each(|item| simulator.remove(item));
    let is_enough = simulator.fits();
    if is_enough {
        // The first to be spared are heads, and then those that free the least for each eviction.
        let worth = |item: &Item| {
            if item.cost.count == 0 { f64::MAX } else { use_of(&item.frees) / item.cost.count as f64 }
        };
        items.sort_by(|a, b| {
            (b.is_head.cmp(&a.is_head).then(worth(a).total_cmp(&worth(b))))
                .then((Reverse(a.cost), a.created).cmp(&(Reverse(b.cost), b.created)))
        });
        items.retain(|item| {
            simulator.restore(item);
            let is_needed = !simulator.fits();
            if is_needed {
                simulator.remove(item);
            }
            is_needed
        });
    }
    items.iter().for_each(|item| simulator.restore(item));
    is_enough.then_some(items)
}
