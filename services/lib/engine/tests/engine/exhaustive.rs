//! Seeded small clusters, on which the engine is compared with trying every arrangement.

use fastrand::Rng;
use ullage_model::*;

use crate::fixtures::*;

const RESOURCES: [&str; 3] = ["cpu", "memory", "x/gpu"];

struct Problem {
    nodes: Vec<Node>,
    /// By node: what its pods leave.
    free: Vec<[i64; 3]>,
    unit: Unit,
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
        Self { nodes: (0..free.len()).map(node).collect(), free, unit }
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

    /// Tries every node, and none, for each member from `next` on.
    fn can_finish(&mut self, next: usize, missing: &Quorum, rack: Option<&Name>) -> bool {
        if missing.is_met() || missing.members > self.unit.members.len() - next {
            return missing.is_met();
        }
        let member = self.unit.members[next].clone();
        let requests = RESOURCES.map(|name| member.spec().requests.get(name).unwrap());
        for index in 0..self.nodes.len() {
            let node = &self.nodes[index];
            let before = self.free[index];
            let own_rack = node.labels.get("rack").unwrap().clone();
            let is_in_domain =
                self.unit.affinity.required_topology.is_empty() || rack.is_none_or(|r| *r == own_rack);
            if is_in_domain
                && member.spec().check_node(node).is_ok()
                && (0..3).all(|at| requests[at] <= before[at])
            {
                self.free[index] = [0, 1, 2].map(|at| before[at] - requests[at]);
                let is_found =
                    self.can_finish(next + 1, &missing.remaining_after([&member.role]), Some(&own_rack));
                self.free[index] = before;
                if is_found {
                    return true;
                }
            }
        }
        self.can_finish(next + 1, missing, rack)
    }
}

/// Of the gangs that can be placed, how many there are and how many the engine places.
fn compare(seeds: u64, kinds: impl Fn(u64) -> usize) -> (usize, usize) {
    let (mut possible, mut placed) = (0, 0);
    for seed in 0..seeds {
        let mut problem = Problem::new(seed, kinds(seed));
        let is_placed = place(&problem.unit, &problem.cluster()).is_ok();
        let is_possible = problem.can_finish(0, &problem.unit.needed.clone(), None);
        assert!(is_possible || !is_placed, "seed {seed}");
        possible += usize::from(is_possible);
        placed += usize::from(is_placed);
    }
    println!("of {seeds} gangs, {possible} can be placed and {placed} were");
    assert!((0.3..0.8).contains(&(possible as f64 / seeds as f64)), "{possible} are possible");
    (possible, placed)
}

#[test]
fn a_gang_of_identical_pods_is_placed_whenever_it_can_be() {
    let (possible, placed) = compare(1000, |_| 1);
    assert_eq!(placed, possible);
}

#[test]
fn at_least_99_percent_of_the_mixed_gangs_that_can_be_placed_are() {
    let (possible, placed) = compare(4000, |seed| 2 + seed as usize % 7);
    assert!(placed * 100 >= possible * 99, "{placed} of {possible}");
}
