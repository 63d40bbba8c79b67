//! Tries a unit whole in one domain.
//!
//! Each member goes to its best node in turn, which is exact for members that are alike and have no rules about
//! other pods. If members that differ do not all fit that way, a bounded search looks for another arrangement.

mod pick;

use std::{collections::BinaryHeap, ops::Range};

use ullage_model::{
    Allocation, Change, Cluster, Counter, FilterFailure, FilterState, Member, NodeId, Quorum, Resources, Unit,
};

use self::pick::Picker;
use crate::{
    Domain, Policy, Shortage,
    capacity_matrix::CapacityMatrix,
    effort::{self, Effort},
    gang::{self, Assignment, PodClass},
    preempt::RecentCosts,
    ranking::{NodeScore, Rankings, Scorer},
    remainder::{self, ToReserve},
    search::{self, SearchLimit},
};

/// So few nodes are judged afresh, which is cheaper than bringing a ranking of them all up to date.
const FEW_NODES: usize = 64;
/// A member may fit only once a sibling that it must be with has a node, so a gang is gone through again.
const MAX_PASSES: usize = 4;

/// What an engine keeps from one unit to the next.
pub(crate) struct EngineState {
    pub(crate) policy: Policy,
    pub(crate) rankings: Rankings,
    pub(crate) counter: Counter,
    pub(crate) costs: RecentCosts,
}

pub(crate) struct Cycle<'a> {
    pub(crate) unit: &'a Unit,
    pub(crate) classes: Vec<PodClass<'a>>,
    pub(crate) state: &'a mut EngineState,
    /// Why the last choice of a domain failed.
    pub(crate) shortage: Option<Shortage>,
    pub(crate) effort: Effort,
    search_limit: SearchLimit,
}

/// What came of trying a unit in one domain.
#[derive(Default)]
pub(crate) struct Attempt {
    /// In the order that they were taken.
    pub(crate) assignments: Vec<Assignment>,
    pub(crate) missing: Quorum,
    /// The room for late members, and what could not be found of it.
    pub(crate) kept: ToReserve,
    pub(crate) lacking: Resources,
    /// That room is in so many pieces that the late members may not fit them.
    pub(crate) is_fragmented: bool,
}

impl Attempt {
    pub(crate) fn is_viable(&self) -> bool {
        !self.assignments.is_empty() && self.missing.is_met() && self.lacking.is_empty()
    }
}

impl<'a> Cycle<'a> {
    pub(crate) fn new(unit: &'a Unit, state: &'a mut EngineState, effort: Effort, cluster: &Cluster) -> Self {
        let (classes, search_limit) = (gang::classes(unit, cluster), SearchLimit::new(&effort));
        Self { unit, classes, state, shortage: None, effort, search_limit }
    }

    /// Holds as many members as it can in `domain`.
    pub(crate) fn attempt(&mut self, domain: &Domain, cluster: &mut Cluster) -> Attempt {
        let mut assignments = self.fill(Vec::new(), domain, cluster);
        if assignments.len() < self.unit.members.len() && self.classes.len() > 1 {
            self.forget(&assignments, cluster);
            // The search knows nothing of what members ask of each other.
            match self
                .rearranged(&assignments, domain, cluster)
                .filter(|found| self.assume_all(found, cluster))
            {
                Some(found) => assignments = self.fill(found, domain, cluster),
                None => _ = self.assume_all(&assignments, cluster),
            }
        }
        self.complete(assignments, domain, cluster)
    }

    /// Looks for the rest of the unit's minimum resources beside `assignments`, which are held.
    pub(crate) fn complete(
        &self,
        assignments: Vec<Assignment>,
        domain: &Domain,
        cluster: &Cluster,
    ) -> Attempt {
        let mut attempt = Attempt { missing: self.missing(&assignments), assignments, ..Attempt::default() };
        let rest = remainder::beyond(self.unit, &self.classes, &attempt.assignments);
        if attempt.missing.is_met() && !rest.is_empty() {
            let nodes = remainder::nodes_for(self, domain, cluster);
            let free = |id, name: &str| cluster.column(name).free(id);
            attempt.lacking = remainder::distribute(&rest, &nodes, &mut attempt.kept, free);
            attempt.is_fragmented = attempt.kept.len() > remainder::fewest_nodes(&rest, &nodes, cluster) + 1;
        }
        attempt
    }

    pub(crate) fn member(&self, assignment: &Assignment) -> &'a Member {
        self.classes[assignment.class].members[assignment.member]
    }

    pub(crate) fn pre_filter(&mut self, member: &'a Member, cluster: &Cluster) -> FilterState<'a> {
        FilterState::new(&self.unit.namespace, member, cluster, &mut self.state.counter)
    }

    /// Holds all of `assignments` if each fits beside those before it, and else none.
    pub(crate) fn assume_all(&mut self, assignments: &[Assignment], cluster: &mut Cluster) -> bool {
        let mut held = Vec::new();
        for assignment in assignments {
            let member = self.member(assignment);
            let has_room = cluster.check_free(assignment.node, &member.spec().requests, |_| false);
            let Ok(allocation) =
                has_room.and_then(|()| self.pre_filter(member, cluster).check(assignment.node, cluster))
            else {
                self.forget(&held, cluster);
                return false;
            };
            self.assume(*assignment, allocation, &mut held, cluster);
        }
        true
    }

    pub(crate) fn assume(
        &self,
        assignment: Assignment,
        allocation: Allocation,
        assignments: &mut Vec<Assignment>,
        cluster: &mut Cluster,
    ) {
        let node = cluster.node(assignment.node).map(|node| node.name.clone()).unwrap_or_default();
        cluster.apply(Change::Occupant(self.unit.assumed_pod(self.member(&assignment), node, allocation)));
        assignments.push(assignment);
        self.effort.spend(effort::TO_MOVE);
    }

    pub(crate) fn forget(&self, assignments: &[Assignment], cluster: &mut Cluster) {
        assignments.iter().rev().for_each(|assignment| _ = cluster.take(&self.member(assignment).uid));
    }

    /// The table of `nodes`. Of the rules that depend on other pods, those for which `counts` holds rule a node out.
    pub(crate) fn matrix(
        &mut self,
        nodes: &[NodeId],
        cluster: &Cluster,
        counts: fn(&FilterFailure) -> bool,
        room: impl Fn(NodeId, &str) -> i64,
    ) -> Option<CapacityMatrix> {
        if !CapacityMatrix::is_affordable(&self.classes, nodes) {
            self.effort.cut_off();
            return None;
        }
        self.effort.spend(nodes.len() * self.classes.len());
        let filters: Vec<_> = (0..self.classes.len())
            .map(|class| self.pre_filter(self.classes[class].members[0], cluster))
            .collect();
        let admits = |class: usize, id| {
            self.state.policy.check_static_filters(self.classes[class].spec, id, cluster).is_ok()
                && !filters[class].check(id, cluster).is_err_and(|failure| counts(&failure))
        };
        CapacityMatrix::new(self.unit, &self.classes, nodes, cluster, admits, room)
    }

    fn missing(&self, assignments: &[Assignment]) -> Quorum {
        self.unit.needed.less(assignments.iter().map(|assignment| self.classes[assignment.class].role))
    }

    /// Seats for every member, or else for a quorum if `greedy` is none.
    fn rearranged(
        &mut self,
        greedy: &[Assignment],
        domain: &Domain,
        cluster: &Cluster,
    ) -> Option<Vec<Assignment>> {
        let is_lasting = |failure: &FilterFailure| !failure.remedy().arrival_can_help();
        let matrix =
            self.matrix(&domain.ids(cluster), cluster, is_lasting, |id, name| cluster.column(name).free(id))?;
        let everyone = Quorum::from(self.unit.members.len());
        let wants_quorum = self.unit.needed.members < everyone.members && !self.missing(greedy).is_met();
        search::assign(&matrix, &self.classes, &everyone, &mut self.search_limit).or_else(|| {
            wants_quorum
                .then(|| search::assign(&matrix, &self.classes, &self.unit.needed, &mut self.search_limit))?
        })
    }

    /// Adds to `assignments`, which are held, the best node for each further member that has one.
    fn fill(
        &mut self,
        mut assignments: Vec<Assignment>,
        domain: &Domain,
        cluster: &mut Cluster,
    ) -> Vec<Assignment> {
        let has_rules = |class: &PodClass| class.members[0].has_peer_rules();
        for _ in 0..MAX_PASSES {
            let before = assignments.len();
            for (class, assigned) in gang::counts(&self.classes, &assignments).into_iter().enumerate() {
                let mut members = assigned..self.classes[class].members.len();
                let Some(nodes) = &domain.nodes else {
                    self.fill_cluster(class, members, &mut assignments, cluster);
                    continue;
                };
                let circles =
                    if domain.circles.is_empty() { std::slice::from_ref(nodes) } else { &domain.circles };
                for subdomain in circles {
                    members.start +=
                        self.fill_subdomain(class, members.clone(), subdomain, &mut assignments, cluster);
                }
            }
            if [before, self.unit.members.len()].contains(&assignments.len())
                || !self.classes.iter().any(has_rules)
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
        cluster: &mut Cluster,
    ) {
        for member in members {
            let EngineState { policy, rankings, counter, .. } = &mut *self.state;
            let picker =
                Picker::new(self.unit, self.classes[class].members[member], policy, cluster, counter);
            let Some((node, allocation)) = picker.pick_in_cluster(rankings) else { break };
            self.assume(Assignment { class, member, node }, allocation, assignments, cluster);
        }
    }

    /// The tree ranks the whole cluster, so a circle gets a heap of its own. Returns how many it took.
    fn fill_subdomain(
        &mut self,
        class: usize,
        members: Range<usize>,
        nodes: &[NodeId],
        assignments: &mut Vec<Assignment>,
        cluster: &mut Cluster,
    ) -> usize {
        if members.is_empty() {
            return 0;
        }
        let (spec, before) = (self.classes[class].spec, assignments.len());
        self.effort.spend(nodes.len() / 8);
        let EngineState { policy, rankings, .. } = &mut *self.state;
        let scorer = Scorer::new(cluster, spec, policy);
        let most = scorer.most_preferred(nodes.iter().copied());
        let mut heap: BinaryHeap<NodeScore> = if nodes.len() <= FEW_NODES || most > 0 {
            nodes.iter().map(|&id| scorer.node_score(id, most).0).collect()
        } else {
            let ranking = rankings.get(spec, policy, cluster);
            nodes.iter().map(|&id| ranking.node_score(id)).collect()
        };
        for member in members {
            let EngineState { policy, counter, .. } = &mut *self.state;
            let picker =
                Picker::new(self.unit, self.classes[class].members[member], policy, cluster, counter);
            let best = heap.peek().copied().unwrap_or_default();
            let Some((node, allocation)) = picker.pick(best, heap.iter().copied()) else { break };
            if best.node() == Some(node) {
                heap.pop();
            } else {
                heap.retain(|node_score| node_score.node() != Some(node));
            }
            self.assume(Assignment { class, member, node }, allocation, assignments, cluster);
            heap.push(Scorer::new(cluster, spec, &self.state.policy).node_score(node, most).0);
        }
        assignments.len() - before
    }
}
