//! Whether a waiting unit fits, by plain arithmetic. Where that is not simple, the answer is no.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    hash::Hash,
    time::Duration,
};

use super::Reserved;
use crate::{
    objects::{Objects, Pod, PodId},
    scenario::{Amounts, Kind},
};

/// Which pods take capacity on which nodes.
#[derive(Clone)]
pub(super) struct Occupancy {
    /// By node.
    nodes: Vec<Load>,
    /// By pod: its workload and its node.
    places: BTreeMap<PodId, (usize, usize)>,
    by_workload: BTreeSet<(usize, PodId)>,
}

#[derive(Clone, Default)]
struct Load {
    used: Amounts,
    used_by_priority: BTreeMap<i32, Amounts>,
    pods: Vec<PodId>,
    is_cordoned: bool,
    /// No unit is tried here, though what is free still counts.
    is_excluded: bool,
}

impl Occupancy {
    pub(super) fn new(objects: &Objects) -> Self {
        Self {
            nodes: vec![Load::default(); objects.nodes.len()],
            places: BTreeMap::new(),
            by_workload: BTreeSet::new(),
        }
    }

    pub(super) fn has(&self, pod: PodId) -> bool {
        self.places.contains_key(&pod)
    }

    /// The pod's workload and node.
    pub(super) fn place_of(&self, pod: PodId) -> Option<(usize, usize)> {
        self.places.get(&pod).copied()
    }

    pub(super) fn free(&self, node: usize, objects: &Objects) -> Amounts {
        objects.nodes[node].spec.allocatable - self.nodes[node].used
    }

    /// Of the uncordoned nodes in one zone, or in all.
    pub(super) fn free_in(&self, zone: Option<u32>, objects: &Objects) -> Amounts {
        let counts =
            |&node: &usize| !self.is_cordoned(node) && zone.is_none_or(|it| it == objects.zone(node));
        (0..self.nodes.len()).filter(counts).map(|node| self.free(node, objects)).sum()
    }

    /// Each with its workload and its node.
    pub(super) fn pods(&self) -> impl Iterator<Item = (PodId, usize, usize)> {
        self.places.iter().map(|(&pod, &(workload, node))| (pod, workload, node))
    }

    pub(super) fn exclude(&mut self, node: usize) {
        self.nodes[node].is_excluded = true;
    }

    /// Each with its node.
    pub(super) fn pods_of(&self, workload: usize) -> impl Iterator<Item = (PodId, usize)> {
        self.by_workload.range((workload, 0)..(workload + 1, 0)).map(|&(_, pod)| (pod, self.places[&pod].1))
    }

    pub(super) fn is_cordoned(&self, node: usize) -> bool {
        self.nodes[node].is_cordoned
    }

    pub(super) fn set_cordoned(&mut self, node: usize, is_cordoned: bool) {
        self.nodes[node].is_cordoned = is_cordoned;
    }

    pub(super) fn add(&mut self, pod: PodId, workload: usize, node: usize, objects: &Objects) {
        let load = &mut self.nodes[node];
        let requests = objects.spec(workload).requests;
        load.used = load.used + requests;
        load.pods.push(pod);
        let part = load.used_by_priority.entry(objects.spec(workload).priority).or_default();
        *part = *part + requests;
        self.places.insert(pod, (workload, node));
        self.by_workload.insert((workload, pod));
    }

    pub(super) fn remove(&mut self, pod: PodId, objects: &Objects) {
        let Some((workload, node)) = self.places.remove(&pod) else { return };
        let load = &mut self.nodes[node];
        let requests = objects.spec(workload).requests;
        load.used = load.used - requests;
        load.pods.retain(|&other| other != pod);
        let part = load.used_by_priority.entry(objects.spec(workload).priority).or_default();
        *part = *part - requests;
        self.by_workload.remove(&(workload, pod));
    }
}

/// Whose capacity counts as free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Victims {
    None,
    /// Lone pods of a lower priority, as far as their budgets allow.
    Lower,
}

/// A lone pod, or the pods that a gang lacks.
pub(super) struct Waiting {
    pub(super) workload: usize,
    /// When the unit's oldest pod was created.
    pub(super) created: Duration,
    /// All of the unit's pods are marked as waiting for capacity or for their queue's limit.
    pub(super) is_marked_unschedulable: bool,
    pub(super) first: PodId,
    /// The unit's gang runs below its minimum.
    is_short: bool,
    needed: usize,
    zone: Option<u32>,
    rack: Option<u32>,
}

impl Waiting {
    /// The units of the workload's pods that have no place in `occupancy`.
    pub(super) fn of(workload: usize, occupancy: &Occupancy, objects: &Objects) -> Vec<Self> {
        let controller = &objects.controllers[workload];
        let pods = Vec::from_iter(
            objects.pods_of(workload).filter(|pod| pod.node.is_none() && !occupancy.has(pod.id)),
        );
        let Kind::Gang { min_member, one_rack } = controller.spec.kind else {
            return pods.into_iter().filter_map(|pod| Self::new(&[pod], 1, None, objects)).collect();
        };
        let is_live = |(id, _): &(PodId, usize)| objects.pods.get(id).is_some_and(Pod::is_live);
        let live = Vec::from_iter(occupancy.pods_of(workload).filter(is_live));
        let rack = if one_rack { live.first().map(|&(_, node)| objects.nodes[node].spec.rack) } else { None };
        // A retry whose siblings have all finished goes where one of them ran.
        if one_rack && rack.is_none() && !controller.succeeded.is_empty() {
            return Vec::new();
        }
        let missing = min_member.saturating_sub(live.len() + controller.succeeded.len());
        // A gang that Ullage has started takes its replacements one at a time.
        let has_started = live.iter().any(|(id, _)| objects.pods[id].term.is_some());
        let needed = if has_started { 1 } else { missing.max(1) };
        let is_short = !live.is_empty() && missing > 0;
        Vec::from_iter(Self::new(&pods, needed, rack, objects).map(|unit| Self { is_short, ..unit }))
    }

    fn new(pods: &[&Pod], needed: usize, rack: Option<u32>, objects: &Objects) -> Option<Self> {
        if pods.len() < needed {
            return None;
        }
        let first = pods.first()?;
        let controller = &objects.controllers[first.workload];
        let claims = Vec::from_iter(pods.iter().filter_map(|pod| controller.claims.get(pod.ordinal)));
        let zones =
            BTreeSet::from_iter(claims.iter().filter_map(|claim| claim.zone).chain(controller.spec.zone));
        let is_being_made = claims.iter().any(|claim| claim.selected_node.is_some() && claim.zone.is_none());
        let is_marked_unschedulable = pods.iter().all(|pod| {
            pod.unscheduled.as_ref().is_some_and(|it| matches!(&*it.0, "Unschedulable" | "QueueLimit"))
        });
        let workload = first.workload;
        let created = first.created;
        let zone = zones.first().copied();
        (zones.len() < 2 && !is_being_made).then_some(Self {
            workload,
            created,
            is_marked_unschedulable,
            first: first.id,
            is_short: false,
            needed,
            zone,
            rack,
        })
    }

    /// Equal for units that fit alike, but for a reservation of their own.
    pub(super) fn equivalence_key(&self, objects: &Objects) -> Option<impl Eq + Hash + use<>> {
        let spec = objects.spec(self.workload);
        let terms =
            (spec.requests, spec.priority, spec.never_preempts, spec.kind, self.needed, self.zone, self.rack);
        spec.anti_affinity.is_none().then(|| (terms, spec.queue.clone()))
    }

    /// Lower is more urgent.
    pub(super) fn urgency(&self, objects: &Objects) -> (Reverse<i32>, bool, u64) {
        (Reverse(objects.spec(self.workload).priority), !self.is_short, self.created.as_secs())
    }

    /// The other scheduler has taken what the unit's victims freed, or has won races with its pods, too often. Or pods like
    /// it have too often lost what they took back.
    pub(super) fn has_given_up_preempting(&self, objects: &Objects) -> bool {
        let condition = objects.pods.get(&self.first).and_then(|pod| pod.unscheduled.as_ref());
        let says = |text| condition.is_some_and(|(_, message)| message.contains(text));
        says("no more pods are preempted")
            || says("it preempts nobody")
            || says("it takes nothing back for now")
    }

    pub(super) fn is_one_pod(&self) -> bool {
        self.needed == 1
    }

    /// What the unit's minimum asks for.
    pub(super) fn total(&self, objects: &Objects) -> Amounts {
        objects.spec(self.workload).requests.times(self.needed as i64)
    }

    pub(super) fn describe(&self, objects: &Objects) -> String {
        format!("pod {} of {}", self.first, objects.spec(self.workload).name)
    }

    pub(super) fn fits(
        &self,
        occupancy: &Occupancy,
        reserved: &[&Reserved],
        victims: Victims,
        objects: &Objects,
    ) -> bool {
        self.fits_in(|_| true, occupancy, reserved, victims, objects)
    }

    /// Whether it fits the nodes of the zones that `is_allowed` accepts.
    pub(super) fn fits_in(
        &self,
        is_allowed: impl Fn(u32) -> bool,
        occupancy: &Occupancy,
        reserved: &[&Reserved],
        victims: Victims,
        objects: &Objects,
    ) -> bool {
        let spec = objects.spec(self.workload);
        let mut reserved_by_node = BTreeMap::<usize, Amounts>::new();
        // Priorities count only within a queue.
        let is_of_own_queue =
            |it: &Reserved| it.workload.is_none_or(|it| objects.spec(it).queue == spec.queue);
        for other in reserved.iter().filter(|it| it.priority >= spec.priority || !is_of_own_queue(it)) {
            if !other.is_for(self.first, spec) {
                // A nominated sibling counts for anti-affinity, so no node with any reservation is counted on.
                let amounts = if spec.anti_affinity.is_some() {
                    objects.nodes[other.node].spec.allocatable
                } else {
                    other.amounts
                };
                let sum = reserved_by_node.entry(other.node).or_default();
                *sum = *sum + amounts;
            }
        }
        let domain = |node: usize| spec.anti_affinity.map(|it| objects.nodes[node].spec.domain(node, it));
        let taken =
            BTreeSet::from_iter(occupancy.pods_of(self.workload).filter_map(|(_, node)| domain(node)));
        let mut by_rack = BTreeMap::<Option<u32>, i64>::new();
        for (index, (node, load)) in objects.nodes.iter().map(|it| &it.spec).zip(&occupancy.nodes).enumerate()
        {
            if load.is_cordoned
                || load.is_excluded
                || !is_allowed(node.zone)
                || !spec.requests.fits_in(node.allocatable)
                || self.zone.is_some_and(|zone| zone != node.zone)
                || self.rack.is_some_and(|rack| rack != node.rack)
                || domain(index).is_some_and(|domain| taken.contains(&domain))
            {
                continue;
            }
            let mut free =
                node.allocatable - load.used - reserved_by_node.get(&index).copied().unwrap_or_default();
            let lower = || load.used_by_priority.range(..spec.priority).map(|(_, &part)| part).sum();
            if victims == Victims::Lower && !spec.never_preempts && spec.requests.fits_in(free + lower()) {
                free = free + self.evictable(load, occupancy, objects);
            }
            if !spec.requests.fits_in(free) {
                continue;
            }
            let most = if spec.anti_affinity.is_some() { 1 } else { i64::MAX };
            let rack = matches!(spec.kind, Kind::Gang { one_rack: true, .. }).then_some(node.rack);
            let found = by_rack.entry(rack).or_default();
            *found += times(spec.requests, free).min(most);
            if *found >= self.needed as i64 {
                return true;
            }
        }
        false
    }

    fn evictable(&self, load: &Load, occupancy: &Occupancy, objects: &Objects) -> Amounts {
        let (mut sum, mut spent) = (Amounts::default(), BTreeMap::<usize, usize>::new());
        for pod in &load.pods {
            let (workload, _) = occupancy.places[pod];
            let victim = &objects.controllers[workload];
            let spent = spent.entry(workload).or_default();
            // A gang's members would share a budget over several nodes.
            let is_allowed = victim.allowed.is_none_or(|allowed| self.needed == 1 && *spent < allowed);
            let is_lone = !matches!(victim.spec.kind, Kind::Gang { .. });
            if is_lone && is_allowed && victim.spec.priority < objects.spec(self.workload).priority {
                sum = sum + victim.spec.requests;
                *spent += 1;
            }
        }
        sum
    }
}

/// How many times `requests` fit in `free`.
fn times(requests: Amounts, free: Amounts) -> i64 {
    let pairs = [
        (requests.millicpu, free.millicpu),
        (requests.memory_mib, free.memory_mib),
        (requests.gpus, free.gpus),
    ];
    pairs.iter().filter(|(each, _)| *each > 0).map(|(each, free)| free.max(&0) / each).min().unwrap_or(1)
}

/// Whether the pods that the gang lacks would fit on empty nodes. If in doubt, yes.
pub(super) fn could_ever_start(gang: usize, occupancy: &Occupancy, objects: &Objects) -> bool {
    let mut empty = Occupancy::new(objects);
    for (node, load) in occupancy.nodes.iter().enumerate() {
        empty.set_cordoned(node, load.is_cordoned);
    }
    let is_simple = objects.controllers[gang].claims.iter().all(|claim| claim.zone.is_none());
    let units = Waiting::of(gang, occupancy, objects);
    !is_simple || units.first().is_none_or(|unit| unit.fits(&empty, &[], Victims::None, objects))
}
