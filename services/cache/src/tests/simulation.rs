//! Gangs, denials and crashes in any interleaving, against a model of the API server.

use std::{cell::Cell, collections::BTreeMap};

use fastrand::Rng;
use proptest::{
    collection::vec,
    prelude::{Just, Strategy, any, prop_assert, prop_oneof},
};
use ullage_k8s::{GangSpec, Pod};
use ullage_mirror::Wire;
use ullage_model::{Name, Place, Placement, Unit};
use ullage_proto::cache::decision::Outcome;

use super::harness::*;
use crate::writes::{EvictionOutcome, EvictionStep, WriteResult};

const NODES: [&str; 3] = ["a", "b", "c"];

struct World {
    /// What the API server holds.
    pods: BTreeMap<Name, Pod>,
    cache: Cache,
    scheduler: Scheduler,
    rng: Rng,
}

impl World {
    fn store(&mut self, pod: Pod) {
        self.pods.insert(pod.uid.clone(), pod.clone());
        self.cache.set(pod);
    }

    /// Places as many members as fit, starting from a node at random.
    fn schedule(&mut self) {
        for assignment in self.scheduler.take() {
            let mut unit = Unit::from_wire(assignment.unit.clone().unwrap()).unwrap();
            let (mut missing, mut place) = (std::mem::take(&mut unit.needed), Place::default());
            for member in &unit.members {
                let nodes = NODES.iter().cycle().skip(self.rng.usize(..3)).take(3);
                let mut tries = nodes.map(|&node| {
                    let mut tried = place.clone();
                    tried.placements.push(Placement { uid: member.uid.clone(), node: node.into() });
                    tried
                });
                if let Some(found) = tries.find(|tried| {
                    self.cache
                        .state
                        .leader_and_context(self.cache.now)
                        .1
                        .cluster
                        .check(&unit, tried, &[])
                        .is_ok()
                }) {
                    place = found;
                    missing.consume(&member.role);
                }
            }
            let outcome = if missing.is_met() { Outcome::Place(place.to_wire()) } else { wait("full") };
            self.cache.decide(&mut self.scheduler, &assignment, outcome);
        }
    }

    fn answer_a_bind(&mut self, is_denied: bool) {
        if self.cache.binds.is_empty() {
            return;
        }
        let bind = self.cache.binds.swap_remove(self.rng.usize(..self.cache.binds.len()));
        let (uid, has_siblings, denial) =
            (bind.pod.uid.clone(), bind.next.is_some(), is_denied.then(String::new));
        self.cache.written(WriteResult::Bind { uid, has_siblings, denial });
        if !is_denied {
            let pod = bound(self.pods[&bind.pod.uid].clone(), &bind.node);
            self.store(Pod { term: Some(1), next_in_commit: bind.next, ..pod });
            let here = self.pods.values().filter(|pod| pod.node.as_ref() == Some(&bind.node));
            assert!(
                here.filter_map(|pod| pod.template.requests.get("cpu")).sum::<i64>() <= 4,
                "an overcommit"
            );
        }
    }

    /// Answers every eviction request. Returns whether the leader crashed half way.
    fn evict(&mut self, may_crash: bool) -> bool {
        while let Some(eviction) = self.cache.evictions.pop() {
            let uid = &eviction.pod.uid;
            match (eviction.step, self.pods.get(uid)) {
                (EvictionStep::SetDisruptionTarget, Some(pod)) => {
                    self.store(Pod { disruption: Some(eviction.why), ..pod.clone() })
                }
                (EvictionStep::Evict, _) if may_crash && self.rng.u8(..3) == 0 => return true,
                (EvictionStep::Evict, _) => {
                    self.pods.remove(uid);
                    self.cache.delete(uid);
                }
                _ => {}
            }
            self.cache
                .written(WriteResult::Eviction { attempt: eviction.attempt, outcome: EvictionOutcome::Done });
        }
        false
    }

    fn crash(&mut self) {
        self.cache = Cache::standby();
        for pod in self.pods.values() {
            self.cache.set(pod.clone());
        }
        self.scheduler = self.cache.lead();
    }

    fn pass(&mut self, seconds: u64) {
        // A scheduler that sits on a unit would be dropped.
        self.schedule();
        self.cache.pass(seconds);
    }
}

fn gangs(rng: &mut Rng) -> Vec<Pod> {
    let mut pods = Vec::new();
    for gang in 0..4 {
        let (size, cpu) = (rng.u32(2..6), rng.i64(1..3));
        let required_topology = Vec::from_iter(rng.bool().then(|| "rack".into()));
        let terms = GangSpec { min_member: rng.u32(2..=size), required_topology, ..GangSpec::default() };
        // In the last gang the last pod has a role of its own, for which no other can stand in.
        let terms_of = |index| match (gang, index + 1 == size) {
            (3, is_last) => GangSpec {
                min_member: if is_last { 1 } else { terms.min_member - 1 },
                role: if is_last { "head" } else { "worker" }.into(),
                peers: vec!["head".into(), "worker".into()],
                ..terms.clone()
            },
            _ => terms.clone(),
        };
        let group = Some(Name::from(gang.to_string()));
        let member = |index| Pod {
            group: group.clone(),
            gang_terms: Some(terms_of(index).into()),
            ..pod(&format!("{gang}-{index}"), cpu)
        };
        pods.extend((0..size).map(member));
    }
    pods
}

#[derive(Clone, Debug)]
enum Step {
    CreatePod,
    Schedule,
    AnswerBind {
        is_denied: bool,
    },
    Wait,
    /// The leader may crash half way.
    Evict,
    Crash,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        5 => Just(Step::CreatePod),
        5 => Just(Step::Schedule),
        6 => any::<bool>().prop_map(|is_denied| Step::AnswerBind { is_denied }),
        2 => Just(Step::Wait),
        1 => Just(Step::Evict),
        1 => Just(Step::Crash),
    ]
}

#[test]
fn no_interleaving_of_denials_and_crashes_overcommits_or_leaves_a_gang_partially_bound() {
    let completed = Cell::new(0);
    let result = seeded_runner(300).run(&(any::<u64>().no_shrink(), vec(step(), 0..200)), |(seed, steps)| {
        let ((cache, scheduler), mut rng) = (Cache::leader(), Rng::with_seed(seed));
        let mut uncreated = gangs(&mut rng);
        let mut world = World { pods: BTreeMap::new(), cache, scheduler, rng };
        for step in steps {
            match step {
                Step::CreatePod => {
                    if let Some(pod) = uncreated.pop() {
                        world.store(pod);
                    }
                }
                Step::Schedule => world.schedule(),
                Step::AnswerBind { is_denied } => world.answer_a_bind(is_denied),
                Step::Wait => world.pass(7),
                Step::Evict if !world.evict(true) => {}
                Step::Evict | Step::Crash => world.crash(),
            }
        }
        for _ in 0..40 {
            world.pass(3);
            for _ in 0..world.cache.binds.len() {
                world.answer_a_bind(false);
            }
            world.evict(false);
        }
        for pod in world.pods.values().filter(|pod| pod.node.is_some()) {
            let terms = pod.gang_terms.as_ref().unwrap();
            let bound = world.pods.values().filter(|other| other.group == pod.group && other.node.is_some());
            let roles: Vec<_> = bound.map(|other| &other.gang_terms.as_ref().unwrap().role).collect();
            let own = roles.iter().filter(|role| ***role == terms.role).count();
            let is_whole =
                own >= terms.min_member as usize && terms.peers.iter().all(|peer| roles.contains(&peer));
            prop_assert!(is_whole, "{}", pod.name);
        }
        completed.update(|runs| runs + world.cache.metrics().partial_gangs.get("completed").min(1));
        Ok(())
    });
    result.unwrap();
    assert!(completed.get() > 30, "only {completed:?} runs completed a partially bound gang");
}
