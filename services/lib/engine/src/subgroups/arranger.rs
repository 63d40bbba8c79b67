//! Finds nodes for all of some members or for none, with each subgroup in one of its own domains.
//!
//! Subgroups that are alike share one queue of domains, so that a domain which is full is tried only once.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    sync::Arc,
};

use foldhash::HashMap;
use hashlink::LruCache;
use ullage_model::{
    Affinity, Cluster, LifetimeClass, Name, NodeId, Occupant, Resources, SubgroupTree, Transaction, Unit,
};

use super::members::{Members, part_of, requests_of};
use crate::{
    Domain, Refusal,
    cycle::Cycle,
    domain::named,
    gang::Assignment,
    plugins::domains_for,
    preempt::{self, RecentCosts},
    search::SearchLimit,
    starving,
    topology::{Keys, Topology},
};

/// How many trees of domains are cached.
const MAX_TOPOLOGIES: usize = 16;

/// Which capacity members may be given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Free,
    /// That of pods which the unit may evict, too.
    Preempt,
    /// What the nodes would have once drained.
    Reserve {
        services_stay: bool,
    },
}

/// How the parts of an arrangement take turns. Each part is placed without regard to those after it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    HardestFirst,
    EasiestFirst,
    /// The hardest first, on as few nodes as possible, since the best-scoring nodes may leave only fragments.
    Packed,
}

/// The highest priority among the victims. Then the number of victims, or how much has yet to be freed.
type Cost = (Option<i32>, u64);

#[derive(Clone, Default)]
pub(super) struct Arrangement {
    /// Each member with its node, in the order in which they were assumed.
    pub(super) nodes: Vec<(usize, NodeId)>,
    /// UIDs, in the order in which to evict them.
    pub(super) victims: Vec<Name>,
    pub(super) cost: Cost,
}

impl Arrangement {
    pub(super) fn append(&mut self, other: Self) {
        self.nodes.extend(other.nodes);
        self.victims.extend(other.victims);
        self.cost = (self.cost.0.max(other.cost.0), self.cost.1 + other.cost.1);
    }
}

/// Subgroups with a topology that fit the same domains, each with its members.
type Batch = Vec<(usize, Vec<usize>)>;

pub(super) struct Arranger<'s, 'a> {
    pub(super) cycle: &'s mut Cycle<'a>,
    costs: &'s mut RecentCosts,
    pub(super) members: &'s Members<'a>,
    pub(super) tree: &'s SubgroupTree,
    pub(super) mode: Mode,
    /// Victims must have a lower priority than this.
    pub(super) priority: i32,
    /// By subgroup with a topology: the nodes that it has been given so far.
    anchors: HashMap<usize, BTreeSet<NodeId>>,
    /// By the address of a domain's list of nodes, which the value keeps from being used again.
    topologies: LruCache<(usize, Keys), (Domain, Topology)>,
    order: Order,
    /// The last arrangement was placed in several parts, so that another order might do better.
    has_parts: bool,
}

impl<'s, 'a> Arranger<'s, 'a> {
    pub(super) fn new(
        cycle: &'s mut Cycle<'a>,
        costs: &'s mut RecentCosts,
        members: &'s Members<'a>,
        tree: &'s SubgroupTree,
        mode: Mode,
    ) -> Self {
        Self {
            priority: cycle.unit.priority,
            cycle,
            costs,
            members,
            tree,
            mode,
            anchors: HashMap::default(),
            topologies: LruCache::new(MAX_TOPOLOGIES),
            order: Order::HardestFirst,
            has_parts: false,
        }
    }

    /// Assumes all of `members` and evicts their victims, or changes nothing. The victims also free what the members
    /// leave of `min_resources`.
    pub(super) fn add(
        &mut self,
        members: &[usize],
        min_resources: &Resources,
        domain: &Domain,
        cluster: &mut Transaction,
    ) -> Option<Arrangement> {
        self.has_parts = false;
        let mut found = None;
        for order in [Order::HardestFirst, Order::EasiestFirst, Order::Packed] {
            if order == Order::Packed && self.mode != Mode::Free {
                break;
            }
            self.order = order;
            found = all_or_nothing(cluster, |cluster| {
                self.arrange(None, members, min_resources, domain, cluster)
            });
            if found.is_some() || !self.has_parts {
                break;
            }
        }
        found.inspect(|found| self.anchor(&found.nodes))
    }

    /// Undoes the transaction, and applies `arrangement` instead. Says whether each of its members fits.
    pub(super) fn start_from(&mut self, arrangement: &Arrangement, cluster: &mut Transaction) -> bool {
        cluster.undo();
        self.anchors.clear();
        self.anchor(&arrangement.nodes);
        self.apply(arrangement, cluster)
    }

    /// Keeps the further members of these members' subgroups near them.
    pub(super) fn anchor(&mut self, nodes: &[(usize, NodeId)]) {
        for &(member, node) in nodes {
            for id in self.tree.ancestry(self.tree.innermost(member)) {
                if self.tree.subgroup(id).has_topology() {
                    self.anchors.entry(id).or_default().insert(node);
                }
            }
        }
    }

    pub(super) fn is_anchored(&self, subgroup: usize) -> bool {
        self.anchors.contains_key(&subgroup) || !self.tree.subgroup(subgroup).anchors.is_empty()
    }

    fn apply(&mut self, arrangement: &Arrangement, cluster: &mut Transaction) -> bool {
        for uid in &arrangement.victims {
            cluster.evict(uid);
        }
        if !matches!(self.mode, Mode::Reserve { .. }) {
            return self.cycle.assume_all(&self.members.assignments(&arrangement.nodes), cluster);
        }
        let unit = self.cycle.unit;
        for &(member, id) in &arrangement.nodes {
            let node = cluster.node(id).map(|node| node.name.clone()).unwrap_or_default();
            let pod = unit.assumed_pod(&unit.members[member], node, Default::default());
            // No drain frees what such a pod takes, so later members cannot count on that.
            cluster.assume(Occupant { tenure: LifetimeClass::Resident, ..pod });
        }
        true
    }

    /// `domain` suits the subgroup `above`, which has all of `members`. A failure may leave some of them assumed.
    fn arrange(
        &mut self,
        above: Option<usize>,
        members: &[usize],
        min_resources: &Resources,
        domain: &Domain,
        cluster: &mut Transaction,
    ) -> Option<Arrangement> {
        let (mut batches, anywhere) = self.split(above, members);
        let is_mixed = self.mode == Mode::Free && self.cycle.classes.len() > 1;
        let parts = if is_mixed { batches.iter().map(Vec::len).sum() } else { batches.len() };
        self.has_parts |= parts + usize::from(!anywhere.is_empty()) > 1;
        let mut rest = Resources::default();
        if self.mode == Mode::Preempt && !min_resources.is_empty() {
            let others = batches.iter().flatten().flat_map(|(_, members)| members).copied();
            rest = min_resources.minus(&requests_of(self.cycle.unit, others));
        }
        let mut all = Arrangement::default();
        if self.order == Order::EasiestFirst {
            batches.reverse();
            all = self.arrange_plain(&anywhere, rest.clone(), domain, cluster)?;
        }
        for batch in &batches {
            all.append(self.arrange_batch(batch, domain, cluster)?);
        }
        if self.order != Order::EasiestFirst {
            all.append(self.arrange_plain(&anywhere, rest, domain, cluster)?);
        }
        Some(all)
    }

    /// The members by their outermost subgroup below `above` that has a topology, hardest first, and those that have none.
    fn split(&self, above: Option<usize>, members: &[usize]) -> (Vec<Batch>, Vec<usize>) {
        let tree = self.tree;
        let mut by_subgroup = BTreeMap::<usize, Vec<usize>>::new();
        let mut anywhere = Vec::new();
        for &member in members {
            let below = tree.ancestry(tree.innermost(member)).take_while(|&id| Some(id) != above);
            match below.filter(|&id| tree.subgroup(id).has_topology()).last() {
                Some(id) => by_subgroup.entry(id).or_default().push(member),
                None => anywhere.push(member),
            }
        }
        let mut batches = Vec::<Batch>::new();
        let mut indices = HashMap::default();
        for (id, members) in by_subgroup {
            let subgroup = tree.subgroup(id);
            let unique = (self.is_anchored(id) || !tree.children(id).is_empty()).then_some(id);
            let shape = (
                unique,
                &subgroup.required,
                &subgroup.preferred,
                self.members.classes(members.iter().copied()),
            );
            let index = *indices.entry(shape).or_insert(batches.len());
            if index == batches.len() {
                batches.push(Batch::new());
            }
            batches[index].push((id, members));
        }
        batches.sort_by_cached_key(|batch| {
            let (id, members) = &batch[0];
            Reverse((self.is_anchored(*id), self.members.total_weight(members)))
        });
        (batches, anywhere)
    }

    /// Gives each subgroup in turn its cheapest domain, and the first of those that cost the same.
    fn arrange_batch(
        &mut self,
        batch: &Batch,
        within: &Domain,
        cluster: &mut Transaction,
    ) -> Option<Arrangement> {
        let (first, members) = &batch[0];
        let domains = self.domains(*first, members, within, cluster).ok()?;
        let usable =
            (0..domains.len()).filter(|&index| self.mode != Mode::Free || domains[index].load <= 1.0);
        // Each cost is a lower bound, which is corrected when its domain comes to the front.
        let mut queue = BinaryHeap::from_iter(usable.map(|index| Reverse((Cost::default(), index))));
        let mut all = Arrangement::default();
        let mut subgroups = batch.iter().peekable();
        while let Some((id, members)) = subgroups.peek() {
            let Reverse((bound, index)) = queue.pop()?;
            if !self.cycle.effort.may_continue() {
                return None;
            }
            let found = all_or_nothing(cluster, |cluster| {
                let found =
                    self.arrange(Some(*id), members, &Resources::default(), &domains[index], cluster)?;
                queue.push(Reverse((found.cost, index)));
                (found.cost <= bound).then_some(found)
            });
            if let Some(found) = found {
                all.append(found);
                subgroups.next();
            }
        }
        Some(all)
    }

    /// The domains to try for these members of a subgroup that has a topology, in order.
    pub(super) fn domains(
        &mut self,
        id: usize,
        members: &[usize],
        within: &Domain,
        cluster: &Cluster,
    ) -> Result<Vec<Domain>, Refusal> {
        let subgroup = self.tree.subgroup(id);
        let keys = (subgroup.required.clone(), subgroup.preferred.clone());
        let mut anchors = named(subgroup.anchors.iter(), cluster);
        anchors.extend(self.anchors.get(&id).into_iter().flatten());

        let address = within.nodes.as_ref().map_or(0, |nodes| Arc::as_ptr(nodes).addr());
        let effort = &self.cycle.effort;
        let (_, topology) = self.topologies.entry((address, keys.clone())).or_insert_with(|| {
            effort.spend(within.node_count(cluster) * (1 + keys.1.len()));
            (within.clone(), Topology::of(&within.ids(cluster), &keys, cluster))
        });
        if !anchors.is_empty() {
            return around(&anchors, topology, &keys.0, within, cluster);
        }
        effort.spend(topology.parts().len() * 2 + within.node_count(cluster) / 8);
        topology.forget_sums();
        let affinity =
            Affinity { required_topology: keys.0, preferred_topology: keys.1, ..Affinity::default() };
        let part = Unit { affinity, ..part_of(self.cycle.unit, members) };
        domains_for(&part, topology, within, self.cycle.policy.gpus(), cluster)
    }

    /// Treats `members` as a gang without subgroups.
    fn arrange_plain(
        &mut self,
        members: &[usize],
        min_resources: Resources,
        domain: &Domain,
        cluster: &mut Transaction,
    ) -> Option<Arrangement> {
        if members.is_empty() {
            return Some(Arrangement::default());
        }
        let part = Unit { priority: self.priority, min_resources, ..part_of(self.cycle.unit, members) };
        let mut cycle = self.cycle.for_part(&part, cluster);
        cycle.effort.spend(members.len());
        let mut found = Arrangement::default();
        let assignments = match self.mode {
            Mode::Free if self.order == Order::Packed => {
                let assignments = cycle.rearrange(&[], domain, cluster)?;
                cycle.assume_all(&assignments, cluster).then_some(assignments)?
            }
            Mode::Free => {
                let mut dry_run = cluster.nested();
                let attempt = cycle.attempt(domain, &mut dry_run);
                if !attempt.is_viable() {
                    return None;
                }
                dry_run.commit();
                attempt.assignments
            }
            Mode::Preempt => {
                let plan = preempt::plan_in(&mut cycle, self.costs, domain, cluster)?;
                for victim in plan.victims.iter().filter_map(|uid| cluster.occupant(uid)) {
                    if victim.pod_info().is_some_and(|pod| !pod.is_terminating()) {
                        found.cost = (
                            found.cost.0.max(cycle.preemptor().victim_priority(victim, cluster).ok()),
                            found.cost.1 + 1,
                        );
                    }
                }
                found.victims = plan.victims;
                plan.attempt.assignments
            }
            Mode::Reserve { services_stay } => {
                let mut limit = SearchLimit::new(&cycle.effort);
                let assignments = starving::assign(&mut cycle, domain, services_stay, &mut limit, cluster)?;
                found.cost.1 =
                    starving::total_to_be_freed(&starving::requested_by(&assignments, &cycle), cluster);
                assignments
            }
        };
        let placed = |it: &Assignment| (self.members.index_of(cycle.member(it)), it.node);
        found.nodes = assignments.iter().map(placed).collect();
        (self.mode == Mode::Free || self.apply(&found, cluster)).then_some(found)
    }
}

/// Keeps what `arrange` has done only if it succeeds.
fn all_or_nothing(
    cluster: &mut Transaction,
    arrange: impl FnOnce(&mut Transaction) -> Option<Arrangement>,
) -> Option<Arrangement> {
    let mut dry_run = cluster.nested();
    let found = arrange(&mut dry_run)?;
    // A commit keeps only the assumed pods.
    dry_run.commit();
    for uid in &found.victims {
        cluster.evict(uid);
    }
    Some(found)
}

/// The domains that have all of `anchors`, narrowest first.
fn around(
    anchors: &[NodeId],
    topology: &Topology,
    required: &[Name],
    within: &Domain,
    cluster: &Cluster,
) -> Result<Vec<Domain>, Refusal> {
    let values = |id| cluster.node(id)?.domain(required);
    let own = values(anchors[0]);
    if own.is_none() || anchors.iter().any(|&id| values(id) != own) {
        return Err(Refusal::not_in_one_domain(required));
    }
    if !anchors.iter().all(|&id| within.contains(id)) {
        return Ok(vec![within.filtered(cluster, |node| node.domain(required) == own)]);
    }
    let shared = topology
        .path(anchors[0])
        .filter(|part| anchors.iter().all(|&id| topology.path(id).any(|it| it == *part)));
    let domain = |index: usize| {
        let part = &topology.parts()[index];
        Domain { name: within.name_of_part(&part.name), nodes: Some(part.nodes.clone()), ..Domain::default() }
    };
    Ok(shared.map(domain).collect())
}
