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
    effort::{self, Effort},
    floor::Floor,
    gang::{self, Run, Seat},
    preempt::RecentCosts,
    ranking::{Judge, Rankings, Standing},
    remainder::{self, Kept},
    search::{self, Budget},
};

/// So few nodes are judged afresh, which is cheaper than bringing a ranking of them all up to date.
const FEW_NODES: usize = 64;
/// A member may fit only once a sibling that it must be with has a node, so a gang is gone through again.
const MAX_PASSES: usize = 4;

/// What an engine keeps from one unit to the next.
pub(crate) struct Tools {
    pub(crate) policy: Policy,
    pub(crate) rankings: Rankings,
    pub(crate) counter: Counter,
    pub(crate) costs: RecentCosts,
}

pub(crate) struct Trial<'a> {
    pub(crate) unit: &'a Unit,
    pub(crate) runs: Vec<Run<'a>>,
    pub(crate) tools: &'a mut Tools,
    /// Why the last choice of a domain failed.
    pub(crate) shortage: Option<Shortage>,
    pub(crate) effort: Effort,
    budget: Budget,
}

/// What came of trying a unit in one domain.
#[derive(Default)]
pub(crate) struct Attempt {
    /// In the order that they were taken.
    pub(crate) seats: Vec<Seat>,
    pub(crate) missing: Quorum,
    /// The room for late members, and what could not be found of it.
    pub(crate) kept: Kept,
    pub(crate) lacking: Resources,
    /// That room is in so many pieces that the late members may not fit them.
    pub(crate) is_fragmented: bool,
}

impl Attempt {
    pub(crate) fn is_viable(&self) -> bool {
        !self.seats.is_empty() && self.missing.is_met() && self.lacking.is_empty()
    }
}

impl<'a> Trial<'a> {
    pub(crate) fn new(unit: &'a Unit, tools: &'a mut Tools, effort: Effort, cluster: &Cluster) -> Self {
        let (runs, budget) = (gang::runs(unit, cluster), Budget::new(&effort));
        Self { unit, runs, tools, shortage: None, effort, budget }
    }

    /// Holds as many members as it can in `domain`.
    pub(crate) fn attempt(&mut self, domain: &Domain, cluster: &mut Cluster) -> Attempt {
        let mut seats = self.fill(Vec::new(), domain, cluster);
        if seats.len() < self.unit.members.len() && self.runs.len() > 1 {
            self.release(&seats, cluster);
            // The search knows nothing of what members ask of each other.
            match self.rearranged(&seats, domain, cluster).filter(|found| self.hold(found, cluster)) {
                Some(found) => seats = self.fill(found, domain, cluster),
                None => _ = self.hold(&seats, cluster),
            }
        }
        self.complete(seats, domain, cluster)
    }

    /// Looks for the rest of the unit's minimum resources beside `seats`, which are held.
    pub(crate) fn complete(&self, seats: Vec<Seat>, domain: &Domain, cluster: &Cluster) -> Attempt {
        let mut attempt = Attempt { missing: self.missing(&seats), seats, ..Attempt::default() };
        let rest = remainder::beyond(self.unit, &self.runs, &attempt.seats);
        if attempt.missing.is_met() && !rest.is_empty() {
            let nodes = remainder::nodes_for(self, domain, cluster);
            let free = |id, name: &str| cluster.column(name).free(id);
            attempt.lacking = remainder::share_out(&rest, &nodes, &mut attempt.kept, free);
            attempt.is_fragmented = attempt.kept.len() > remainder::fewest_nodes(&rest, &nodes, cluster) + 1;
        }
        attempt
    }

    pub(crate) fn member(&self, seat: &Seat) -> &'a Member {
        self.runs[seat.run].members[seat.member]
    }

    pub(crate) fn needs(&mut self, member: &'a Member, cluster: &Cluster) -> FilterState<'a> {
        FilterState::new(&self.unit.namespace, member, cluster, &mut self.tools.counter)
    }

    /// Holds all of `seats` if each fits beside those before it, and else none.
    pub(crate) fn hold(&mut self, seats: &[Seat], cluster: &mut Cluster) -> bool {
        let mut held = Vec::new();
        for seat in seats {
            let member = self.member(seat);
            let has_room = cluster.check_free(seat.node, &member.template.requests, |_| false);
            let Ok(grant) = has_room.and_then(|()| self.needs(member, cluster).check(seat.node, cluster))
            else {
                self.release(&held, cluster);
                return false;
            };
            self.take(*seat, grant, &mut held, cluster);
        }
        true
    }

    pub(crate) fn take(&self, seat: Seat, grant: Allocation, seats: &mut Vec<Seat>, cluster: &mut Cluster) {
        let node = cluster.node(seat.node).map(|node| node.name.clone()).unwrap_or_default();
        cluster.apply(Change::Occupant(self.unit.assumed_pod(self.member(&seat), node, grant)));
        seats.push(seat);
        self.effort.spend(effort::TO_MOVE);
    }

    pub(crate) fn release(&self, seats: &[Seat], cluster: &mut Cluster) {
        seats.iter().rev().for_each(|seat| _ = cluster.take(&self.member(seat).uid));
    }

    /// The table of `nodes`. Of the rules that depend on other pods, those for which `counts` holds rule a node out.
    pub(crate) fn floor(
        &mut self,
        nodes: &[NodeId],
        cluster: &Cluster,
        counts: fn(&FilterFailure) -> bool,
        room: impl Fn(NodeId, &str) -> i64,
    ) -> Option<Floor> {
        if !Floor::is_affordable(&self.runs, nodes) {
            self.effort.cut_off();
            return None;
        }
        self.effort.spend(nodes.len() * self.runs.len());
        let needs: Vec<_> =
            (0..self.runs.len()).map(|run| self.needs(self.runs[run].members[0], cluster)).collect();
        let admits = |run: usize, id| {
            self.tools.policy.admits(self.runs[run].template, id, cluster).is_ok()
                && !needs[run].check(id, cluster).is_err_and(|misfit| counts(&misfit))
        };
        Floor::new(self.unit, &self.runs, nodes, cluster, admits, room)
    }

    fn missing(&self, seats: &[Seat]) -> Quorum {
        self.unit.needed.less(seats.iter().map(|seat| self.runs[seat.run].role))
    }

    /// Seats for every member, or else for a quorum if `greedy` is none.
    fn rearranged(&mut self, greedy: &[Seat], domain: &Domain, cluster: &Cluster) -> Option<Vec<Seat>> {
        let is_lasting = |misfit: &FilterFailure| !misfit.remedy().arrival_can_help();
        let floor =
            self.floor(&domain.ids(cluster), cluster, is_lasting, |id, name| cluster.column(name).free(id))?;
        let everyone = Quorum::from(self.unit.members.len());
        let wants_quorum = self.unit.needed.members < everyone.members && !self.missing(greedy).is_met();
        search::seats(&floor, &self.runs, &everyone, &mut self.budget).or_else(|| {
            wants_quorum.then(|| search::seats(&floor, &self.runs, &self.unit.needed, &mut self.budget))?
        })
    }

    /// Adds to `seats`, which are held, the best node for each further member that has one.
    fn fill(&mut self, mut seats: Vec<Seat>, domain: &Domain, cluster: &mut Cluster) -> Vec<Seat> {
        let has_rules =
            |run: &Run| !run.template.presence.terms.is_empty() || !run.template.spread.is_empty();
        for _ in 0..MAX_PASSES {
            let before = seats.len();
            for (run, seated) in gang::counts(&self.runs, &seats).into_iter().enumerate() {
                let mut members = seated..self.runs[run].members.len();
                let Some(nodes) = &domain.nodes else {
                    self.fill_cluster(run, members, &mut seats, cluster);
                    continue;
                };
                let circles =
                    if domain.circles.is_empty() { std::slice::from_ref(nodes) } else { &domain.circles };
                for circle in circles {
                    members.start += self.fill_circle(run, members.clone(), circle, &mut seats, cluster);
                }
            }
            if [before, self.unit.members.len()].contains(&seats.len()) || !self.runs.iter().any(has_rules) {
                break;
            }
        }
        seats
    }

    fn fill_cluster(
        &mut self,
        run: usize,
        members: Range<usize>,
        seats: &mut Vec<Seat>,
        cluster: &mut Cluster,
    ) {
        for member in members {
            let Tools { policy, rankings, counter, .. } = &mut *self.tools;
            let picker = Picker::new(self.unit, self.runs[run].members[member], policy, cluster, counter);
            let Some((node, grant)) = picker.pick_in_cluster(rankings) else { break };
            self.take(Seat { run, member, node }, grant, seats, cluster);
        }
    }

    /// The tree ranks the whole cluster, so a circle gets a heap of its own. Returns how many it took.
    fn fill_circle(
        &mut self,
        run: usize,
        members: Range<usize>,
        nodes: &[NodeId],
        seats: &mut Vec<Seat>,
        cluster: &mut Cluster,
    ) -> usize {
        if members.is_empty() {
            return 0;
        }
        let (template, before) = (self.runs[run].template, seats.len());
        self.effort.spend(nodes.len() / 8);
        let Tools { policy, rankings, .. } = &mut *self.tools;
        let judge = Judge::new(cluster, template, policy);
        let most = judge.most_preferred(nodes.iter().copied());
        let mut heap: BinaryHeap<Standing> = if nodes.len() <= FEW_NODES || most > 0 {
            nodes.iter().map(|&id| judge.standing(id, most).0).collect()
        } else {
            let ranking = rankings.get(template, policy, cluster);
            nodes.iter().map(|&id| ranking.standing(id)).collect()
        };
        for member in members {
            let Tools { policy, counter, .. } = &mut *self.tools;
            let picker = Picker::new(self.unit, self.runs[run].members[member], policy, cluster, counter);
            let best = heap.peek().copied().unwrap_or_default();
            let Some((node, grant)) = picker.pick(best, heap.iter().copied()) else { break };
            if best.node() == Some(node) {
                heap.pop();
            } else {
                heap.retain(|standing| standing.node() != Some(node));
            }
            self.take(Seat { run, member, node }, grant, seats, cluster);
            heap.push(Judge::new(cluster, template, &self.tools.policy).standing(node, most).0);
        }
        seats.len() - before
    }
}
