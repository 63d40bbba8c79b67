//! One unit's scheduling cycle, which tries the unit in one domain at a time.
//!
//! Each member in turn goes to its best node, which is exact for members that are alike and have no rules about
//! other pods. If members that differ do not all fit that way, a bounded search looks for another arrangement.

mod pick;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    ops::Range,
    sync::Arc,
};

use ullage_model::{
    Allocation, Cluster, DeviceAllocator, FilterFailure, FilterState, Member, Name, NodeId, PodCountCache,
    Preemptor, Quorum, Remedy, Resources, Share, TakeBack, Transaction, Unit,
};

use self::pick::Picker;
use crate::{
    Domain,
    capacity_matrix::CapacityMatrix,
    claims,
    effort::{self, StepCounter},
    gang::{self, Assignment, PodClass},
    ranking::{NodeScore, Rankings, Scorer},
    remainder::{self, ToReserve},
    scoring::Scoring,
    search::{self, SearchLimit},
};

/// Up to this many nodes are scored directly, which is cheaper than bringing a ranking of all nodes up to date.
const FEW_NODES: usize = 64;
/// A member may fit only once another member that it has affinity to is placed, so a gang gets several passes.
const MAX_PASSES: usize = 4;
/// A claim that members share is tried on this many further nodes.
const MAX_NODES_FOR_CLAIM: usize = 16;

/// What every attempt to place one unit shares: the unit's pod classes, the engine's caches and the limit on work.
pub(crate) struct Cycle<'a> {
    pub(crate) unit: &'a Unit,
    pub(crate) classes: Vec<PodClass<'a>>,
    pub(crate) policy: &'a Scoring,
    pub(crate) rankings: &'a mut Rankings,
    counter: &'a mut PodCountCache,
    pub(crate) effort: StepCounter,
    search_limit: SearchLimit,
    /// While this is set, members that may go anywhere in the cluster are given only this share's nodes.
    pub(crate) share: Option<Share>,
    /// Victims are being chosen as if there were no disruption budgets.
    pub(crate) breaks_budgets: bool,
    /// Victims are being chosen in other queues too, on this ground.
    pub(crate) take_back: Option<Arc<TakeBack>>,
    /// Victims are being chosen only among the pods with these UIDs.
    pub(crate) movable: Option<Arc<BTreeSet<Name>>>,
}

/// The result of trying a unit in one domain.
#[derive(Default)]
pub(crate) struct Attempt {
    /// In the order in which the members were assumed.
    pub(crate) assignments: Vec<Assignment>,
    /// What the assigned members leave of the unit's quorum.
    pub(crate) missing: Quorum,
    /// The resources to reserve for late members.
    pub(crate) to_reserve: ToReserve,
    /// The resources for late members that could not be found.
    pub(crate) lacking: Resources,
    /// The resources to reserve are in so many pieces that the late members may not fit them.
    pub(crate) is_fragmented: bool,
    /// For a gang with subgroups: the indices of the members that last failed to fit.
    pub(crate) blocked: Vec<usize>,
}

impl Attempt {
    /// Whether the unit could start with this attempt.
    pub(crate) fn is_viable(&self) -> bool {
        !self.assignments.is_empty() && self.missing.is_met() && self.lacking.is_empty()
    }

    /// Whether the attempt places all of `unit`, so that no other domain could do better.
    pub(crate) fn is_whole(&self, unit: &Unit) -> bool {
        self.is_viable() && self.assignments.len() == unit.members.len() && !self.is_fragmented
    }
}

impl<'a> Cycle<'a> {
    pub(crate) fn new(
        unit: &'a Unit,
        policy: &'a Scoring,
        rankings: &'a mut Rankings,
        counter: &'a mut PodCountCache,
        effort: StepCounter,
        cluster: &Cluster,
    ) -> Self {
        let classes = gang::classes(unit, cluster);
        let search_limit = SearchLimit::new(&effort);
        Self {
            unit,
            classes,
            policy,
            rankings,
            counter,
            effort,
            search_limit,
            share: None,
            breaks_budgets: false,
            take_back: None,
            movable: None,
        }
    }

    /// A cycle for some of the unit's members, which shares this one's caches and its limit on work.
    pub(crate) fn for_part<'p>(&'p mut self, part: &'p Unit, cluster: &Cluster) -> Cycle<'p> {
        let cycle = Cycle::new(part, self.policy, self.rankings, self.counter, self.effort.clone(), cluster);
        Cycle { take_back: self.take_back.clone(), movable: self.movable.clone(), ..cycle }
    }

    pub(crate) fn preemptor(&self) -> Preemptor<'_> {
        Preemptor::new(self.unit, self.take_back.as_deref()).of_only(self.movable.as_deref())
    }

    /// Assumes as many members as fit in `domain`. The transaction must not have assumed any yet.
    pub(crate) fn attempt(&mut self, domain: &Domain, cluster: &mut Transaction) -> Attempt {
        let mut assignments = self.fill(Vec::new(), domain, cluster);
        if assignments.len() < self.unit.members.len() && self.classes.len() > 1 {
            cluster.forget_assumed();
            // The search ignores members' rules about each other, so assuming its result can fail.
            if let Some(found) = self.rearrange(&assignments, domain, cluster)
                && self.assume_all(&found, cluster)
            {
                assignments = self.fill(found, domain, cluster);
            } else {
                self.assume_all(&assignments, cluster);
            }
        }
        if assignments.len() < self.unit.members.len() {
            assignments = self.move_shared_claim(assignments, domain, cluster);
        }
        self.complete(assignments, domain, cluster)
    }

    /// The first user of a shared claim ties the others to its devices, so it is tried on the nodes that have room for the
    /// most of them. Returns the best of those attempts and `best`, which is assumed before and after.
    fn move_shared_claim(
        &mut self,
        mut best: Vec<Assignment>,
        domain: &Domain,
        cluster: &mut Transaction,
    ) -> Vec<Assignment> {
        let Some(sharer) = claims::sharing_a_new_claim(self.unit, cluster) else { return best };
        let is_sharer = |it: &&Member| it.uid == sharer.uid;
        let class = self.classes.iter().position(|it| it.members.iter().any(is_sharer)).unwrap_or(0);
        cluster.forget_assumed();
        let (spec, mut nodes) = (self.classes[class].spec, domain.ids_by_name(cluster));
        self.effort.spend(nodes.len());
        nodes.retain(|&id| self.policy.check_static_filters(spec, id, cluster).is_ok());
        nodes.sort_by_cached_key(|&id| {
            let copies = spec
                .requests
                .iter()
                .filter_map(|(name, each)| cluster.column(name).free(id).checked_div(each));
            Reverse(copies.min())
        });
        let mut tries = 0;
        for node in nodes {
            if best.len() == self.unit.members.len()
                || tries == MAX_NODES_FOR_CLAIM
                || !self.effort.may_continue()
            {
                break;
            }
            let (first, mut dry_run) = (vec![Assignment { class, member: 0, node }], cluster.nested());
            if self.assume_all(&first, &mut dry_run) {
                tries += 1;
                let found = self.fill(first, domain, &mut dry_run);
                best = std::cmp::max_by_key(found, best, Vec::len);
            }
        }
        self.assume_all(&best, cluster);
        best
    }

    /// Looks for what `assignments`, which are assumed, leave of the unit's minimum resources.
    pub(crate) fn complete(
        &self,
        assignments: Vec<Assignment>,
        domain: &Domain,
        cluster: &Cluster,
    ) -> Attempt {
        let mut attempt = Attempt { missing: self.missing(&assignments), assignments, ..Attempt::default() };
        let rest = remainder::beyond(self.unit, &self.classes, &attempt.assignments);
        if attempt.missing.is_met() && !rest.is_empty() {
            let nodes = self.nodes_for_late_members(domain, cluster);
            let free = |id, name: &str| cluster.column(name).free(id);
            attempt.lacking = remainder::distribute(&rest, &nodes, &mut attempt.to_reserve, free);
            attempt.is_fragmented =
                attempt.to_reserve.len() > remainder::fewest_nodes(&rest, &nodes, cluster) + 1;
        }
        attempt
    }

    /// Whether `attempt` puts a member on a GPU node although it avoids those, and its best node in the cluster is none.
    pub(crate) fn takes_gpu_node_needlessly(&mut self, attempt: &Attempt, cluster: &Cluster) -> bool {
        let gpus = cluster.column(self.policy.gpus());
        attempt.assignments.iter().filter(|it| gpus.capacity(it.node) > 0).any(|assignment| {
            let spec = self.classes[assignment.class].spec;
            self.policy.points_without_gpus(spec) > 0
                && self
                    .rankings
                    .get(spec, self.policy, cluster)
                    .best()
                    .node()
                    .is_some_and(|id| gpus.capacity(id) == 0)
        })
    }

    pub(crate) fn nodes_for_late_members(&self, domain: &Domain, cluster: &Cluster) -> Vec<NodeId> {
        remainder::nodes_for(self.unit, &self.classes, self.policy, domain, cluster)
    }

    pub(crate) fn member(&self, assignment: &Assignment) -> &'a Member {
        self.classes[assignment.class].members[assignment.member]
    }

    pub(crate) fn pre_filter(&mut self, member: &'a Member, cluster: &Cluster) -> FilterState<'a> {
        FilterState::new(&self.unit.namespace, member, cluster, self.counter)
    }

    /// Checks that the member's requests are free on the node, and applies its constraints there.
    pub(crate) fn filter(
        &mut self,
        member: &'a Member,
        id: NodeId,
        cluster: &Cluster,
    ) -> Result<Allocation, FilterFailure> {
        cluster.check_free(id, &member.spec().requests, |_| false)?;
        let filters = self.pre_filter(member, cluster);
        let result = filters.check(id, cluster);
        if result.is_err() && filters.devices().is_some_and(DeviceAllocator::is_incomplete) {
            self.effort.cut_off();
        }
        self.effort.spend(filters.devices().map_or(0, |it| it.steps() + effort::TO_LIST_DEVICES));
        result
    }

    /// Assumes all of `assignments` if each fits after those before it, and otherwise none. Says which.
    pub(crate) fn assume_all(&mut self, assignments: &[Assignment], cluster: &mut Transaction) -> bool {
        let mut cluster = cluster.nested();
        for assignment in assignments {
            let Ok(allocation) = self.filter(self.member(assignment), assignment.node, &cluster) else {
                return false;
            };
            self.assume(assignment, allocation, &mut cluster);
        }
        cluster.commit();
        true
    }

    pub(crate) fn assume(&self, assignment: &Assignment, allocation: Allocation, cluster: &mut Transaction) {
        let node = cluster.node(assignment.node).map(|node| node.name.clone()).unwrap_or_default();
        let member = self.member(assignment);
        let mut pod = self.unit.assumed_pod(member, node, allocation);
        if let Some(devices) = self.rankings.devices.choose(member, assignment.node, cluster) {
            pod = pod.with_devices(&devices.claims, &devices.charge);
        }
        cluster.assume(pod);
        self.effort.spend(effort::TO_MOVE);
    }

    /// The capacity matrix of `nodes`. A constraint's failure rules a node out unless `is_curable` accepts its remedy.
    pub(crate) fn capacity_matrix(
        &mut self,
        nodes: &[NodeId],
        cluster: &Cluster,
        is_curable: fn(Remedy) -> bool,
        free: impl Fn(NodeId, &str) -> i64,
    ) -> Option<CapacityMatrix> {
        if !CapacityMatrix::is_affordable(&self.classes, nodes) {
            self.effort.cut_off();
            return None;
        }
        self.effort.spend(nodes.len() * self.classes.len());
        let filters: Vec<_> = (0..self.classes.len())
            .map(|class| self.pre_filter(self.classes[class].members[0], cluster))
            .collect();
        let is_feasible = |class: usize, id| {
            self.policy.check_static_filters(self.classes[class].spec, id, cluster).is_ok()
                && filters[class].check(id, cluster).err().is_none_or(|failure| is_curable(failure.remedy()))
        };
        CapacityMatrix::new(self.unit, &self.classes, nodes, cluster, is_feasible, free)
    }

    fn missing(&self, assignments: &[Assignment]) -> Quorum {
        self.unit
            .needed
            .remaining_after(assignments.iter().map(|assignment| self.classes[assignment.class].role))
    }

    /// Searches for nodes for every member, or else for a quorum if `greedy` falls short of one.
    pub(crate) fn rearrange(
        &mut self,
        greedy: &[Assignment],
        domain: &Domain,
        cluster: &Cluster,
    ) -> Option<Vec<Assignment>> {
        let free = |id, name: &str| cluster.column(name).free(id);
        let matrix = self.capacity_matrix(&domain.ids(cluster), cluster, Remedy::arrival_can_help, free)?;
        let everyone = Quorum::from(self.unit.members.len());
        let found = search::assign(&matrix, &self.classes, &everyone, &mut self.search_limit);
        if found.is_none() && self.unit.needed.members < everyone.members && !self.missing(greedy).is_met() {
            return search::assign(&matrix, &self.classes, &self.unit.needed, &mut self.search_limit);
        }
        found
    }

    /// Adds to `assignments`, which are assumed, the best node for each further member that fits.
    fn fill(
        &mut self,
        mut assignments: Vec<Assignment>,
        domain: &Domain,
        cluster: &mut Transaction,
    ) -> Vec<Assignment> {
        for _ in 0..MAX_PASSES {
            let before = assignments.len();
            for (class, assigned) in gang::counts(&self.classes, &assignments).into_iter().enumerate() {
                let mut members = assigned..self.classes[class].members.len();
                let Some(nodes) = &domain.nodes else {
                    self.fill_cluster(class, members, &mut assignments, cluster);
                    continue;
                };
                let subdomains = match domain.subdomains() {
                    [] => std::slice::from_ref(nodes),
                    subdomains => subdomains,
                };
                for nodes in subdomains {
                    members.start +=
                        self.fill_subdomain(class, members.clone(), nodes, &mut assignments, cluster);
                }
            }
            if assignments.len() == before
                || assignments.len() == self.unit.members.len()
                || !self.classes.iter().any(|class| class.members[0].has_peer_rules())
            {
                break;
            }
        }
        assignments
    }

    fn fill_cluster(
        &mut self,
        class: usize,
        members: Range<usize>,
        assignments: &mut Vec<Assignment>,
        cluster: &mut Transaction,
    ) {
        for member in members {
            let pod = self.classes[class].members[member];
            let share = self.share.map(|share| self.counter.nodes_of_share(share, cluster));
            let picker = Picker::new(self.unit, pod, self.policy, cluster, self.counter).within(share);
            let picked = match picker.has_claims() {
                true => picker.pick_with_devices(None, self.rankings, &self.effort),
                false => picker.pick_in_cluster(self.rankings),
            };
            let Some((node, allocation)) = picked else { break };
            self.assume(assignments.push_mut(Assignment { class, member, node }), allocation, cluster);
        }
    }

    /// A ranking covers the whole cluster, so a subdomain gets a heap of its own. Returns how many members fit.
    fn fill_subdomain(
        &mut self,
        class: usize,
        members: Range<usize>,
        nodes: &[NodeId],
        assignments: &mut Vec<Assignment>,
        cluster: &mut Transaction,
    ) -> usize {
        if members.is_empty() {
            return 0;
        }
        let spec = self.classes[class].spec;
        let before = assignments.len();
        self.effort.spend(nodes.len() / 8);
        let scorer = Scorer::new(cluster, spec, self.policy);
        let most_preferred = scorer.most_preferred(nodes.iter().copied());
        let mut heap: BinaryHeap<NodeScore> = if nodes.len() <= FEW_NODES || most_preferred > 0 {
            nodes.iter().map(|&id| scorer.node_score(id, most_preferred).0).collect()
        } else {
            let ranking = self.rankings.get(spec, self.policy, cluster);
            nodes.iter().map(|&id| ranking.node_score(id)).collect()
        };
        for member in members {
            let pod = self.classes[class].members[member];
            let picker = Picker::new(self.unit, pod, self.policy, cluster, self.counter);
            let best = heap.peek().copied().unwrap_or_default();
            let picked = match picker.has_claims() {
                true => picker.pick_with_devices(Some(nodes), self.rankings, &self.effort),
                false => picker.pick(best, heap.iter().copied()),
            };
            let Some((node, allocation)) = picked else { break };
            if best.node() == Some(node) {
                heap.pop();
            } else {
                heap.retain(|score| score.node() != Some(node));
            }
            self.assume(assignments.push_mut(Assignment { class, member, node }), allocation, cluster);
            heap.push(Scorer::new(cluster, spec, self.policy).node_score(node, most_preferred).0);
        }
        assignments.len() - before
    }
}
