//! The cheapest victims that let one member onto one node.

use std::{cmp::Reverse, collections::BTreeSet};

use ullage_model::{Change, Cluster, Member, Name, NodeId, Occupant, Resources};

use super::victims::{Cost, Item, Victims};
use crate::{effort, trial::Trial};

pub(super) struct Choice {
    pub(super) items: Vec<Item>,
    pub(super) cost: Cost,
}

/// A node from which pods can be taken and put back.
trait Bench {
    fn cluster(&self) -> &Cluster;
    fn remove(&mut self, item: &Item);
    fn restore(&mut self, item: &Item);
    fn fits(&mut self) -> bool;
}

/// Only does the sums, and leaves the cluster alone.
struct Sums<'a> {
    cluster: &'a Cluster,
    lacking: Vec<(&'a Name, i128)>,
}

impl Bench for Sums<'_> {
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
struct Rehearsal<'a, 'b> {
    cluster: &'b mut Cluster,
    trial: &'b mut Trial<'a>,
    pod: &'a Member,
    id: NodeId,
    absent: foldhash::HashMap<Name, Occupant>,
}

impl Bench for Rehearsal<'_, '_> {
    fn cluster(&self) -> &Cluster {
        self.cluster
    }

    fn remove(&mut self, item: &Item) {
        self.trial.effort.spend(item.uids.len() * effort::TO_MOVE);
        self.absent.extend(item.uids.iter().filter_map(|uid| Some((uid.clone(), self.cluster.take(uid)?))));
    }

    fn restore(&mut self, item: &Item) {
        let absent = item.uids.iter().filter_map(|uid| self.absent.remove(uid));
        absent.for_each(|occupant| _ = self.cluster.apply(Change::Occupant(occupant)));
    }

    fn fits(&mut self) -> bool {
        self.cluster.check_free(self.id, &self.pod.template.requests, |_| false).is_ok()
            && self.trial.needs(self.pod, self.cluster).check(self.id, self.cluster).is_ok()
    }
}

fn lacking<'a>(pod: &'a Member, id: NodeId, cluster: &Cluster) -> Vec<(&'a Name, i128)> {
    let asked = pod.template.requests.iter().filter(|&(_, amount)| amount > 0);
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
    if pod.template.requests.iter().any(|(name, amount)| amount > cluster.column(name).capacity(id)) {
        return None;
    }
    victims.effort.spend(1);
    let (lacking, priority) = (lacking(pod, id, cluster), victims.unit.priority);
    if lacking.iter().any(|&(name, amount)| amount > cluster.requested_below(id, name, priority)) {
        return None;
    }
    cheapest(&mut Sums { cluster, lacking }, pod, id, victims)
}

pub(super) fn by_all_rules<'a>(
    pod: &'a Member,
    id: NodeId,
    trial: &mut Trial<'a>,
    victims: &mut Victims,
    cluster: &mut Cluster,
) -> Option<Choice> {
    cheapest(&mut Rehearsal { cluster, trial, pod, id, absent: Default::default() }, pod, id, victims)
}

fn cheapest(bench: &mut impl Bench, pod: &Member, id: NodeId, victims: &mut Victims) -> Option<Choice> {
    let floor = victims.floor;
    if bench.fits() {
        return Some(Choice { items: Vec::new(), cost: Cost::default() });
    }
    let cluster = bench.cluster();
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
        levels.insert(cost.priority.map(|priority| floor.map_or(priority, |floor| priority.max(floor))));
        has_gangs |= occupant.pod_info().is_some_and(|pod| !pod.gang.is_empty());
    }
    // A gang may have members of a higher priority on other nodes.
    levels.extend(has_gangs.then_some(Some(i32::MAX)));
    levels.into_iter().find_map(|level| {
        let choices = [false, true].into_iter().filter(|&takes_gangs| has_gangs || !takes_gangs).filter_map(
            |takes_gangs| {
                let items = victims.lawful_on(id, level, takes_gangs, use_of, bench.cluster());
                let items = fewest(bench, items, use_of)?;
                let cost = items.iter().map(|item| item.cost).fold(Cost::default(), Cost::and);
                Some(Choice {
                    items,
                    cost: Cost { priority: cost.priority.max(cost.priority.and(floor)), ..cost },
                })
            },
        );
        choices.min_by_key(|choice| choice.cost)
    })
}

/// Those of `items` that the member cannot do without, if they are enough at all.
fn fewest(
    bench: &mut impl Bench,
    mut items: Vec<Item>,
    use_of: impl Fn(&Resources) -> f64,
) -> Option<Vec<Item>> {
    items.iter().for_each(|item| bench.remove(item));
    let is_enough = bench.fits();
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
            bench.restore(item);
            let is_needed = !bench.fits();
            if is_needed {
                bench.remove(item);
            }
            is_needed
        });
    }
    items.iter().for_each(|item| bench.restore(item));
    is_enough.then_some(items)
}
