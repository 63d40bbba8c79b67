//! Seeded small clusters, on which the engine is compared with trying every arrangement.

use std::sync::Arc;

use fastrand::Rng;
use ullage_model::*;

use crate::fixtures::*;

const RESOURCES: [&str; 3] = ["cpu", "memory", "x/gpu"];

struct Problem {
    nodes: Vec<Node>,
    /// By node: what its pods leave.
    free: Vec<[i64; 3]>,
    unit: Unit,
    subgroups: Option<Subgroups>,
}

impl Problem {
    /// Up to 6 nodes in two racks, and up to 10 pods. The free capacity is close to what the gang needs, as an answer is
    /// easy to find when it is not.
    fn new(seed: u64, kinds: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let spec = |_| SchedulingSpec {
            node_selector: node("", if rng.u8(..6) == 0 { "disk=ssd" } else { "" }, []).labels,
            ..asking(
                RESOURCES
                    .into_iter()
                    .zip([rng.i64(1..7), rng.i64(1..7), rng.i64(-2..3)])
                    .collect::<Resources>(),
            )
        };
        let kinds: Vec<_> = (0..kinds).map(spec).collect();
        let size = rng.usize(kinds.len()..=10);
        let mut unit =
            unit((0..size).map(|index| kinds.get(index).or_else(|| rng.choice(&kinds)).unwrap().clone()));
        let needed = if rng.u8(..3) == 0 { rng.usize(1..=size) } else { size };
        let masters = if kinds.len() > 1 && rng.u8(..4) == 0 { rng.usize(1..=2) } else { 0 };
        for member in &mut unit.members[..masters] {
            member.role = "master".into();
        }
        unit.needed = Quorum::new(needed, [("master".into(), masters)]);
        unit.affinity = match rng.u8(..4) {
            0 => within(&["rack"]),
            1 => Affinity { preferred_topology: names(&["rack"]), ..Affinity::default() },
            _ => Affinity::default(),
        };

        let mut free = vec![[0; 3]; rng.usize(2..=6)];
        for member in unit.members.iter().take(unit.needed.members) {
            let free = rng.choice(&mut free).unwrap();
            for at in 0..3 {
                free[at] += member.spec().requests.get(RESOURCES[at]).unwrap();
            }
        }
        for amount in free.iter_mut().flatten() {
            *amount = (*amount + rng.i64(-1..6).min(rng.i64(0..9))).max(0);
        }
        let node = |index| {
            let labels =
                format!("rack=r{},disk={}", rng.u8(..5) / 4, if rng.u8(..5) == 0 { "hdd" } else { "ssd" });
            node(&format!("n{index}"), &labels, RESOURCES.map(|name| (name, 100)))
        };
        Self { nodes: (0..free.len()).map(node).collect(), free, unit, subgroups: None }
    }

    fn cluster(&self) -> Cluster {
        let mut cluster = cluster(self.nodes.clone());
        for (node, free) in self.nodes.iter().zip(&self.free) {
            occupy(
                &mut cluster,
                &node.name,
                [0, 1, 2].map(|at| (RESOURCES[at], 100 - free[at])),
                LifetimeClass::Batch,
            );
        }
        cluster
    }

    /// The same cluster with no free capacity, and pods of a low priority in what was free.
    fn full_cluster(&self) -> Cluster {
        let mut cluster = self.cluster();
        for (node, free) in self.nodes.iter().zip(&self.free) {
            for half in 0..2 {
                let requests = [0, 1, 2].map(|at| (RESOURCES[at], (free[at] + half) / 2)).into();
                let (uid, pod) = (format!("{}-{half}", node.name).into(), Some(PodInfo::default().into()));
                let occupant =
                    Occupant { uid, node: node.name.clone(), requests, pod, ..Occupant::default() };
                cluster.apply(Change::Occupant(occupant));
            }
        }
        cluster
    }

    /// Puts the members in subgroups, in order. The last may be left outside.
    fn with_subgroups(mut self, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let (members, needed) = (self.unit.members.len(), self.unit.needed.members);
        let size = rng.usize(1..=3).min(members);
        let min_pods = if size > 1 && rng.u8(..4) == 0 { size - 1 } else { size };
        let subgroups = Subgroups { size, min_pods, min: (needed / size).max(1), is_in_one_rack: rng.bool() };
        let required: &[&str] = if subgroups.is_in_one_rack { &["rack"] } else { &[] };
        for (index, member) in self.unit.members.iter_mut().enumerate().take(members - members % size) {
            member.labels = in_subgroup(1, ("s", subgroups.min), index / size, min_pods, required);
        }
        Self { subgroups: Some(subgroups), ..self }
    }

    /// Makes the first member a leader, which the others must join in its rack. That asks the same as a required rack.
    fn with_leader(mut self) -> (Self, Unit) {
        self.unit.members.truncate(self.unit.needed.members);
        // One rack has less than both, so this keeps enough of the gangs possible.
        self.free[0] = self.free[0].map(|amount| amount * 2);
        self.unit = Unit { needed: self.unit.members.len().into(), affinity: within(&["rack"]), ..self.unit };
        let mut unit = Unit { affinity: Affinity::default(), ..self.unit.clone() };
        unit.members[0].labels = app("leader");
        for member in &mut unit.members[1..] {
            Arc::make_mut(&mut member.template).presence =
                with_term("leader", "rack", AffinityKind::Together);
        }
        (self, unit)
    }

    fn is_possible(&mut self) -> bool {
        self.can_finish(&mut Vec::new(), &self.unit.needed.clone())
    }

    /// Tries every node, and none, for each further member. `racks` has the rack of each earlier one that is placed.
    fn can_finish(&mut self, racks: &mut Vec<Option<Name>>, missing: &Quorum) -> bool {
        let (next, members) = (racks.len(), self.unit.members.len());
        let lacking = self.subgroups.as_ref().map_or(Some(0), |it| it.lacking(racks, members));
        if lacking.is_none() || missing.members > members - next {
            return false;
        }
        if lacking == Some(0) && missing.is_met() || next == members {
            return lacking == Some(0);
        }
        let member = self.unit.members[next].clone();
        let requests = RESOURCES.map(|name| member.spec().requests.get(name).unwrap());
        for index in 0..self.nodes.len() {
            let node = &self.nodes[index];
            let before = self.free[index];
            let own_rack = node.labels.get("rack").unwrap().clone();
            let is_in_domain = self.unit.affinity.required_topology.is_empty()
                || racks.iter().flatten().all(|rack| *rack == own_rack);
            if is_in_domain
                && member.spec().check_node(node).is_ok()
                && (0..3).all(|at| requests[at] <= before[at])
            {
                self.free[index] = [0, 1, 2].map(|at| before[at] - requests[at]);
                racks.push(Some(own_rack));
                let is_found = self.can_finish(racks, &missing.remaining_after([&member.role]));
                racks.truncate(next);
                self.free[index] = before;
                if is_found {
                    return true;
                }
            }
        }
        racks.push(None);
        self.can_finish(racks, missing)
    }
}

/// Each `size` members in a row are a subgroup that needs `min_pods` of them, and the gang needs `min` subgroups.
struct Subgroups {
    size: usize,
    min_pods: usize,
    min: usize,
    is_in_one_rack: bool,
}

impl Subgroups {
    /// How many subgroups must yet be completed, or `None` if the rest of the `members` cannot do that.
    fn lacking(&self, racks: &[Option<Name>], members: usize) -> Option<usize> {
        let (mut complete, mut started, mut untouched) = (0, 0, members / self.size);
        for subgroup in racks.chunks(self.size).take(members / self.size) {
            let placed = Vec::from_iter(subgroup.iter().flatten());
            let could_complete = placed.len() + self.size - subgroup.len() >= self.min_pods;
            if self.is_in_one_rack && placed.iter().any(|rack| *rack != placed[0])
                || !placed.is_empty() && !could_complete
            {
                return None;
            }
            complete += usize::from(placed.len() >= self.min_pods);
            started += usize::from((1..self.min_pods).contains(&placed.len()));
            untouched -= usize::from(!placed.is_empty() || !could_complete);
        }
        (complete + started + untouched >= self.min).then(|| self.min.saturating_sub(complete).max(started))
    }
}

/// Of the gangs that can be placed, how many there are and how many the engine places.
fn compare(seeds: u64, problem: impl Fn(u64) -> (Problem, bool)) -> (usize, usize) {
    let (mut possible, mut placed) = (0, 0);
    for seed in 0..seeds {
        let (mut problem, is_placed) = problem(seed);
        let is_possible = problem.is_possible();
        assert!(is_possible || !is_placed, "seed {seed}");
        possible += usize::from(is_possible);
        placed += usize::from(is_placed);
    }
    println!("of {seeds} gangs, {possible} can be placed and {placed} were");
    assert!((0.3..0.8).contains(&(possible as f64 / seeds as f64)), "{possible} are possible");
    (possible, placed)
}

fn mixed(seed: u64) -> Problem {
    Problem::new(seed, 2 + seed as usize % 7)
}

fn on_free_capacity(problem: Problem) -> (Problem, bool) {
    let is_placed = place(&problem.unit, &problem.cluster()).is_ok();
    (problem, is_placed)
}

#[test]
fn a_gang_of_identical_pods_is_placed_whenever_it_can_be() {
    let (possible, placed) = compare(1000, |seed| on_free_capacity(Problem::new(seed, 1)));
    assert_eq!(placed, possible);
}

#[test]
fn at_least_99_percent_of_the_mixed_gangs_that_can_be_placed_are() {
    let (possible, placed) = compare(4000, |seed| on_free_capacity(mixed(seed)));
    assert!(placed * 100 >= possible * 99, "{placed} of {possible}");
}

#[test]
fn subgroups_of_identical_pods_are_placed_whenever_they_can_be() {
    let (possible, placed) =
        compare(300, |seed| on_free_capacity(Problem::new(seed, 1).with_subgroups(seed)));
    assert_eq!(placed, possible);
}

#[test]
fn at_least_90_percent_of_the_mixed_subgroups_that_can_be_placed_are() {
    let (possible, placed) = compare(500, |seed| on_free_capacity(mixed(seed).with_subgroups(seed)));
    assert!(placed * 100 >= possible * 90, "{placed} of {possible}");
}

#[test]
fn subgroups_of_identical_pods_preempt_whenever_that_would_help() {
    let (possible, placed) = compare(200, |seed| {
        let problem = Problem::new(seed, 1).with_subgroups(seed);
        let unit = Unit { priority: 1, preemption: Preemption::Allowed, ..problem.unit.clone() };
        let is_placed = place(&unit, &problem.full_cluster()).is_ok();
        (problem, is_placed)
    });
    assert_eq!(placed, possible);
}

#[test]
fn a_leader_and_identical_workers_are_placed_whenever_they_can_be() {
    let (possible, placed) = compare(300, |seed| {
        let (problem, unit) = Problem::new(seed, 1).with_leader();
        let is_placed = place(&unit, &problem.cluster()).is_ok();
        (problem, is_placed)
    });
    assert_eq!(placed, possible);
}
