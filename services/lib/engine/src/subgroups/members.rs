//! A unit's members by their index in it, which is how a tree of subgroups refers to them.

use foldhash::HashMap;
use ullage_model::{Cluster, Member, Name, NodeId, Resources, Unit};

use crate::{cycle::Cycle, gang::Assignment};

/// The weight of the unit's largest request for one resource.
const FULL_WEIGHT: u64 = 1000;
/// Added for a member that can only join another pod, so that it is chosen after any pod that it might join.
const FOLLOWER_WEIGHT: u64 = 1 << 32;

#[derive(Default)]
pub(super) struct Members<'a> {
    /// By UID.
    indices: HashMap<&'a Name, usize>,
    /// By member: its pod class, and its index in that.
    slots: Vec<(usize, usize)>,
    /// By pod class.
    weights: Vec<u64>,
}

impl<'a> Members<'a> {
    pub(super) fn new(cycle: &Cycle<'a>, cluster: &Cluster) -> Self {
        let unit = cycle.unit;
        let indices: HashMap<_, _> = unit.members.iter().enumerate().map(|(at, it)| (&it.uid, at)).collect();
        let largest = cycle.classes.iter().fold(Resources::default(), |most, it| most.max(&it.spec.requests));
        let mut slots = vec![(0, 0); unit.members.len()];
        let mut weights = Vec::new();
        for (class, pods) in cycle.classes.iter().enumerate() {
            for (at, member) in pods.members.iter().enumerate() {
                slots[indices[&member.uid]] = (class, at);
            }
            let mut weight = 1;
            for (name, amount) in pods.spec.requests.iter() {
                let share = amount as f64 / largest.get(name).unwrap_or(0).max(1) as f64;
                weight += (share * FULL_WEIGHT as f64) as u64;
            }
            let mut terms = pods.spec.affinity_terms().iter().filter(|term| term.is_required_affinity());
            if terms.any(|term| !term.pods.matches(&unit.namespace, &pods.members[0].labels, cluster)) {
                weight += FOLLOWER_WEIGHT;
            }
            weights.push(weight);
        }
        Self { indices, slots, weights }
    }

    pub(super) fn index_of(&self, member: &Member) -> usize {
        self.indices[&member.uid]
    }

    pub(super) fn class(&self, member: usize) -> usize {
        self.slots[member].0
    }

    /// The pod classes of `members`, ascending and with repeats. Equal lists fit the same nodes.
    pub(super) fn classes(&self, members: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut classes = Vec::from_iter(members.map(|member| self.class(member)));
        classes.sort_unstable();
        classes
    }

    /// A measure of how hard the member is to place.
    pub(super) fn weight(&self, member: usize) -> u64 {
        self.weights[self.class(member)]
    }

    pub(super) fn total_weight(&self, members: &[usize]) -> u64 {
        members.iter().map(|&member| self.weight(member)).sum()
    }

    pub(super) fn assignments(&self, nodes: &[(usize, NodeId)]) -> Vec<Assignment> {
        let assignment = |&(index, node): &(usize, NodeId)| {
            let (class, member) = self.slots[index];
            Assignment { class, member, node }
        };
        nodes.iter().map(assignment).collect()
    }
}

/// A plain gang that needs all of these members of `unit`, and has no topology.
pub(super) fn part_of(unit: &Unit, members: &[usize]) -> Unit {
    Unit {
        key: unit.key.clone(),
        namespace: unit.namespace.clone(),
        name: unit.name.clone(),
        labels: unit.labels.clone(),
        priority: unit.priority,
        precedence: unit.precedence,
        preemption: unit.preemption,
        spared: unit.spared.clone(),
        members: members.iter().map(|&member| unit.members[member].clone()).collect(),
        needed: members.len().into(),
        ..Unit::default()
    }
}

pub(super) fn requests_of(unit: &Unit, members: impl Iterator<Item = usize>) -> Resources {
    Resources::total(members.map(|member| &unit.members[member].spec().requests))
}
