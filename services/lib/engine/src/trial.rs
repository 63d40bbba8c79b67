//! Tries a unit whole in one domain.
//!
//! Each member goes to its best node in turn, which is exact for members that are alike. If members that differ
//! do not all fit that way, a bounded search looks for another arrangement.

use std::collections::BinaryHeap;

use ullage_model::{Change, Cluster, Name, NodeId, Occupant, Quorum, Resources, Unit};

use crate::{
    Domain,
    floor::Floor,
    gang::{self, Run, Seat},
    ranking::{Judge, Rankings},
    remainder::{self, Kept},
    search::{self, Budget},
};

/// So few nodes are judged afresh, which is cheaper than bringing a ranking of them all up to date.
const FEW_NODES: usize = 64;

pub(crate) struct Trial<'a> {
    pub(crate) unit: &'a Unit,
    pub(crate) runs: Vec<Run<'a>>,
    pub(crate) rankings: &'a mut Rankings,
    budget: Budget,
}

/// What came of trying a unit in one domain.
pub(crate) struct Attempt {
    pub(crate) seats: Vec<Seat>,
    pub(crate) missing: Quorum,
    /// The room for late members, and what could not be found of it.
    pub(crate) kept: Kept,
    pub(crate) lacking: Resources,
}

impl Attempt {
    pub(crate) fn is_viable(&self) -> bool {
        !self.seats.is_empty() && self.missing.is_met() && self.lacking.is_empty()
    }
}

impl<'a> Trial<'a> {
    pub(crate) fn new(unit: &'a Unit, rankings: &'a mut Rankings) -> Self {
        Self { unit, runs: gang::runs(unit), rankings, budget: Budget::default() }
    }

    /// Holds as many members as it can in `domain`.
    pub(crate) fn attempt(&mut self, domain: &Domain, cluster: &mut Cluster) -> Attempt {
        let mut seats = self.fill(Vec::new(), domain, cluster);
        if seats.len() < self.unit.members.len() && self.runs.len() > 1 {
            self.release(&seats, cluster);
            seats = self.rearranged(&seats, domain, cluster).unwrap_or(seats);
            self.hold(&seats, cluster);
            seats = self.fill(seats, domain, cluster);
        }
        let (missing, mut kept) = (self.missing(&seats), Kept::new());
        let mut lacking = match missing.is_met() {
            true => remainder::beyond(self.unit, &self.runs, &seats),
            false => Resources::default(),
        };
        if !lacking.is_empty() {
            let nodes = remainder::nodes_for(self.unit, &self.runs, domain, cluster);
            lacking =
                remainder::share_out(&lacking, &nodes, &mut kept, |id, name| cluster.column(name).free(id));
        }
        Attempt { seats, missing, kept, lacking }
    }

    pub(crate) fn uid(&self, seat: &Seat) -> &'a Name {
        self.runs[seat.run].uids[seat.member]
    }

    pub(crate) fn hold(&self, seats: &[Seat], cluster: &mut Cluster) {
        for seat in seats {
            let node = cluster.node(seat.node).map(|node| node.name.clone()).unwrap_or_default();
            let (uid, requests) = (self.uid(seat).clone(), self.runs[seat.run].template.requests.clone());
            cluster.apply(Change::Occupant(Occupant {
                uid,
                node,
                requests,
                held: true,
                ..Occupant::default()
            }));
        }
    }

    pub(crate) fn release(&self, seats: &[Seat], cluster: &mut Cluster) {
        seats.iter().for_each(|seat| _ = cluster.apply(Change::OccupantRemoved(self.uid(seat).clone())));
    }

    fn missing(&self, seats: &[Seat]) -> Quorum {
        self.unit.needed.less(seats.iter().map(|seat| self.runs[seat.run].role))
    }

    /// Seats for every member, or else for a quorum if `greedy` is none.
    fn rearranged(&mut self, greedy: &[Seat], domain: &Domain, cluster: &Cluster) -> Option<Vec<Seat>> {
        let floor =
            Floor::new(&self.runs, &domain.ids(cluster), cluster, |id, name| cluster.column(name).free(id))?;
        let everyone = Quorum::from(self.unit.members.len());
        let wants_quorum = self.unit.needed.members < everyone.members && !self.missing(greedy).is_met();
        search::seats(&floor, &self.runs, &everyone, &mut self.budget).or_else(|| {
            wants_quorum.then(|| search::seats(&floor, &self.runs, &self.unit.needed, &mut self.budget))?
        })
    }

    /// Adds to `seats`, which are held, the best node for each further member that has one.
    fn fill(&mut self, mut seats: Vec<Seat>, domain: &Domain, cluster: &mut Cluster) -> Vec<Seat> {
        for (run, seated) in gang::counts(&self.runs, &seats).into_iter().enumerate() {
            let mut members = seated..self.runs[run].uids.len();
            let Some(nodes) = &domain.nodes else {
                for member in members {
                    let Some(node) = self.rankings.get(self.runs[run].template, cluster).best() else {
                        break;
                    };
                    self.take(Seat { run, member, node }, &mut seats, cluster);
                }
                continue;
            };
            let circles =
                if domain.circles.is_empty() { std::slice::from_ref(nodes) } else { &domain.circles };
            for circle in circles {
                if members.is_empty() {
                    break;
                }
                members.start += self.fill_circle(run, members.clone(), circle, &mut seats, cluster);
            }
        }
        seats
    }

    /// The tree ranks the whole cluster, so a circle gets a heap of its own. Returns how many it took.
    fn fill_circle(
        &mut self,
        run: usize,
        members: std::ops::Range<usize>,
        nodes: &[NodeId],
        seats: &mut Vec<Seat>,
        cluster: &mut Cluster,
    ) -> usize {
        let (template, strategy, before) = (self.runs[run].template, self.rankings.strategy, seats.len());
        let mut heap: BinaryHeap<_> = if nodes.len() <= FEW_NODES {
            let judge = Judge::new(cluster, template, strategy);
            nodes.iter().map(|&id| judge.standing(id)).collect()
        } else {
            let ranking = self.rankings.get(template, cluster);
            nodes.iter().map(|&id| ranking.standing(id)).collect()
        };
        for member in members {
            let Some(node) = heap.pop().and_then(|standing| standing.node()) else { break };
            self.take(Seat { run, member, node }, seats, cluster);
            heap.push(Judge::new(cluster, template, strategy).by_room(node));
        }
        seats.len() - before
    }

    fn take(&self, seat: Seat, seats: &mut Vec<Seat>, cluster: &mut Cluster) {
        self.hold(&[seat], cluster);
        seats.push(seat);
    }
}
