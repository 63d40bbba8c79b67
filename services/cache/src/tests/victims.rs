//! Who is preempted and by whom, with the engine as the scheduler and controllers that replace every victim.

use std::collections::BTreeMap;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use ullage_engine::{Engine, Registry, Strategy};
use ullage_k8s::{
    Event, GangSpec, Pod, Preemptibility, PriorityClass, Protection, Readiness, decode,
    group::{Dialect, GroupSpec},
};
use ullage_mirror::Wire;
use ullage_model::{Budget, Cluster, LabelSelector, Name, SYSTEM_CLUSTER_CRITICAL, Unit};
use ullage_proto::cache::{Wake, decision::Outcome};

use super::harness::*;
use crate::{
    input::{Query, WatchEvent},
    writes::{EvictionOutcome, EvictionStep, WriteResult},
};

const NODE_CRITICAL: i32 = 2_000_001_000;

/// Nodes a and b, with 4 CPUs each.
struct World {
    cache: Cache,
    scheduler: Scheduler,
    pods: BTreeMap<Name, Pod>,
    /// Victims stay terminating, with a grace period of 30 s.
    victims_hang: bool,
    /// What each victim was told.
    messages: Vec<String>,
}

impl World {
    fn new(running: impl IntoIterator<Item = Pod>) -> Self {
        Self::of(Cache::new(), running)
    }

    fn of(mut cache: Cache, running: impl IntoIterator<Item = Pod>) -> Self {
        for node in ["a", "b"] {
            cache.set_node(node, "r1", 4);
        }
        cache.finish_lists();
        let scheduler = cache.lead();
        let mut world =
            Self { cache, scheduler, pods: BTreeMap::new(), victims_hang: false, messages: vec![] };
        for pod in running {
            world.set(pod);
        }
        world
    }

    fn set(&mut self, pod: Pod) {
        self.pods.insert(pod.uid.clone(), pod.clone());
        self.cache.set(pod);
    }

    /// Runs until nothing more happens, and returns the victims in order of name. One that was deleted has a '!'.
    #[track_caller]
    fn settle(&mut self) -> String {
        let mut victims = Vec::new();
        for round in 0..20 {
            self.cache.pass(1);
            let decisions = self.decide();
            assert!(decisions == 0 || round < 15, "no fixed point: {victims:?}");
            self.evict(&mut victims);
            let assumed = self.cache.cluster().occupants().filter(|it| it.is_assumed());
            for pod in Vec::from_iter(assumed.filter_map(|it| self.pods.get(&it.uid).cloned())) {
                self.cache.confirm(pod);
            }
        }
        victims.sort();
        victims.join(" ")
    }

    /// No wait is retried on a timer, so a unit is decided again only if the queue wakes it.
    fn decide(&mut self) -> usize {
        let assignments = self.scheduler.take();
        for assignment in &assignments {
            let unit = Unit::from_wire(assignment.unit.clone().unwrap()).unwrap();
            let mut mirror = Cluster::default();
            for change in Cluster::snapshot(self.cache.cluster()) {
                mirror.apply(change);
            }
            let mut engine = Engine::new(Strategy::Spread, Registry::in_tree().enable_all().unwrap());
            let outcome = match engine.place(&unit, vec![], &mut mirror) {
                Ok(place) => Outcome::Place(place.to_wire()),
                Err(wait) => {
                    let mut wait = wait.to_wire();
                    wait.push_wake_on(Wake::NothingElse);
                    Outcome::Wait(wait)
                }
            };
            self.cache.decide(&mut self.scheduler, assignment, outcome);
        }
        assignments.len()
    }

    fn evict(&mut self, victims: &mut Vec<String>) {
        while let Some(request) = self.cache.evictions.pop() {
            self.cache
                .written(WriteResult::Eviction { attempt: request.attempt, outcome: EvictionOutcome::Done });
            if request.step != EvictionStep::Evict {
                continue;
            }
            let uid = request.pod.uid;
            victims.push(format!("{uid}{}", if request.breaks_budget { "!" } else { "" }));
            self.messages.push(request.why.message.into());
            let pod = self.pods[&uid].clone();
            if self.victims_hang {
                let node = self.cache.cluster().occupant(&uid).map(|it| it.node.clone());
                let grace_ends = Some(Timestamp::now().as_second() + 30);
                self.set(Pod { terminating: true, grace_ends, node, ..pod });
            } else {
                self.cache.delete(&uid);
                let name = Name::from(format!("{uid}+"));
                self.set(Pod { uid: name.clone(), name, node: None, ..pod });
            }
        }
    }

    /// The next event sets the date back, so this shows only what the passing of time has changed by then.
    fn skip(&mut self, seconds: i64) {
        self.cache.state.set_date(Timestamp::now() + SignedDuration::from_secs(seconds));
        self.cache.pass(0);
    }

    fn node_of(&self, uid: &str) -> Option<&str> {
        self.cache.cluster().occupant(uid).map(|it| it.node.as_str())
    }

    #[track_caller]
    fn waits_with(&mut self, uid: &str, end: &str) {
        let shown = self.cache.shown(uid);
        assert!(shown.ends_with(end), "{shown}");
    }
}

fn at(priority: i32, pod: Pod) -> Pod {
    Pod { priority, may_preempt: true, ..pod }
}

/// A pod that no test preempts, which fills node b.
fn filler() -> Pod {
    bound(at(i32::MAX, pod("filler", 4)), "b")
}

fn protections(labels: Value) -> Vec<Protection> {
    decode::<Pod>(&json!({"metadata": {"labels": labels, "annotations": labels}})).unwrap().protections
}

fn with_keys(labels: Value, pod: Pod) -> Pod {
    Pod { protections: protections(labels), scheduled_at: Some(Timestamp::now().as_second()), ..pod }
}

fn protected(pod: Pod) -> Pod {
    with_keys(json!({"volcano.sh/preemptable": "false"}), pod)
}

fn head(pod: Pod) -> Pod {
    Pod { is_head: true, ..pod }
}

/// A budget that covers every pod.
fn budget(name: &str, allowed: u32, exempts_unready: bool) -> WatchEvent {
    let model = Some(Budget { selector: LabelSelector::default(), allowed });
    WatchEvent::Budget(Event::Updated(ullage_k8s::Budget {
        key: format!("/{name}").into(),
        model,
        exempts_unready,
    }))
}

fn class(annotations: Value) -> WatchEvent {
    let class: PriorityClass =
        decode(&json!({"metadata": {"name": "low", "annotations": annotations}})).unwrap();
    WatchEvent::PriorityClass(Event::Updated(class))
}

#[test]
fn a_protected_pod_is_spared_until_its_label_goes_and_its_preemptor_is_named() {
    let x = bound(pod("x", 4), "a");
    let mut world = World::new([protected(x.clone()), bound(at(5, pod("y", 4)), "b")]);
    world.set(Pod { namespace: "ns".into(), ..at(10, pod("p", 4)) });
    assert_eq!(world.settle(), "y");
    assert_eq!(world.messages, ["preempted by the pod ns/p, of priority 10"]);
    world.waits_with("y+", "; preemption is prevented by volcano.sh/preemptable");
    world.set(x);
    assert_eq!((world.settle(), world.node_of("y+")), ("x".into(), Some("a")));
}

#[test]
fn a_tenants_protection_yields_to_a_system_critical_pod_which_takes_others_first() {
    let mut world = World::new([protected(bound(pod("x", 4), "a")), bound(at(5, pod("y", 4)), "b")]);
    for (name, victim) in [("p", "y"), ("q", "x")] {
        world.set(at(SYSTEM_CLUSTER_CRITICAL, pod(name, 4)));
        assert_eq!(world.settle(), victim);
    }
}

#[test]
fn a_protection_for_a_time_ends_by_itself() {
    for (key, value) in [
        ("volcano.sh/cooldown-time", "10m"),
        ("godel.bytedance.com/protection-duration-from-preemption", "600"),
    ] {
        let mut world = World::new([with_keys(json!({key: value}), bound(pod("x", 4), "a")), filler()]);
        world.set(at(10, pod("p", 4)));
        assert_eq!(world.settle(), "");
        world.waits_with("p", key);
        world.skip(500);
        assert_eq!(world.settle(), "");
        world.skip(600);
        assert_eq!(world.settle(), "x");
    }
}

#[test]
fn a_class_protects_its_running_pods_unless_they_say_otherwise() {
    let low =
        |keys, name, node| Pod { priority_class: "low".into(), ..with_keys(keys, bound(pod(name, 4), node)) };
    let key = "godel.bytedance.com/can-be-preempted";
    let mut world = World::new([low(json!({}), "x", "a"), low(json!({key: "true"}), "y", "b")]);
    world.cache.event(class(json!({key: "false"})));
    for name in ["p", "q"] {
        world.set(at(10, pod(name, 4)));
    }
    assert_eq!(world.settle(), "y");

    let prefix = "preemption-toleration.scheduling.x-k8s.io";
    let keys = [format!("{prefix}/minimum-preemptable-priority"), format!("{prefix}/toleration-seconds")];
    for (minimum, victims) in [("11", ""), ("10", "x")] {
        world.cache.event(class(json!({&keys[0]: minimum, &keys[1]: "-1"})));
        assert_eq!(world.settle(), victims);
    }
}

#[test]
fn a_gang_with_a_protected_member_loses_only_its_other_surplus() {
    let members = [("x", "a"), ("y", "a"), ("z", "b")].map(|(name, node)| bound(member(name, 2, 2), node));
    let mut world = World::new(members.clone());
    world.set(protected(members[2].clone()));
    world.set(bound(at(99, pod("other", 2)), "b"));
    world.set(at(10, pod("p", 2)));
    assert_eq!(world.settle(), "x");
    world.set(at(10, pod("q", 2)));
    assert_eq!(world.settle(), "");
    world.waits_with("q", "prevented by volcano.sh/preemptable");
}

#[test]
fn a_pod_group_protects_its_members_or_their_minimum() {
    let of_kai =
        |text| GroupSpec { preemptibility: Some(Preemptibility::parse(text)), ..GroupSpec::default() };
    let of_volcano = GroupSpec {
        protections: protections(json!({"volcano.sh/preemptable": "false"})),
        ..GroupSpec::default()
    };
    for (spec, priority, want) in [
        (of_volcano, 0, ["", ""]),
        (of_kai("non-preemptible"), 0, ["", ""]),
        (of_kai("semi-preemptible"), 0, ["x", ""]),
        (of_kai("preemptible"), 100, ["x", "y"]),
        (of_kai(""), 99, ["x", "y"]),
        (of_kai(""), 100, ["", ""]),
    ] {
        let members = ["x", "y"].map(|name| bound(at(priority, member_of(Dialect::Volcano, name, 2)), "a"));
        let mut world = World::new(members.into_iter().chain([filler()]));
        world.cache.set_group(group(Dialect::Volcano, spec.clone()));
        let victims = ["p", "q"].map(|name| {
            world.set(at(1000, pod(name, 2)));
            world.settle()
        });
        assert_eq!(victims, want, "{spec:?} at {priority}");
    }
}

#[test]
fn with_preemption_off_no_pod_is_evicted_and_the_message_says_so() {
    let mut world = World::of(Cache::with_preemption_off(true), [bound(pod("x", 4), "a"), filler()]);
    world.set(at(10, pod("p", 4)));
    assert_eq!(world.settle(), "");
    world.waits_with("p", "; preemption is turned off");
    assert!(world.cache.query(Query::Status).unwrap().preemption_off);
}

#[test]
fn a_budget_stops_only_the_evictions_that_the_api_would_refuse() {
    for (readiness, budgets, want) in [
        (Readiness::Ready, &[true][..], "the disruption budget /0"),
        (Readiness::NotReady, &[false], "the disruption budget /0"),
        (Readiness::NotReady, &[true, true], "a pod that has several disruption budgets"),
        (Readiness::NotReady, &[true], ""),
        (Readiness::Pending, &[false, false], ""),
    ] {
        let mut world = World::new([Pod { readiness, ..bound(pod("x", 4), "a") }, filler()]);
        world.cache.event(budget("0", 0, false));
        world.set(at(10, pod("p", 4)));
        for (index, &exempts_unready) in budgets.iter().enumerate().rev() {
            world.cache.event(budget(&index.to_string(), 0, exempts_unready));
        }
        assert_eq!(world.settle(), if want.is_empty() { "x" } else { "" }, "{readiness:?} {budgets:?}");
        if !want.is_empty() {
            assert!(world.cache.shown("p").contains(&format!("; preemption is prevented by {want}")));
        }
    }
}

#[test]
fn a_preemptor_is_woken_when_its_victim_stops_being_ready() {
    let x = bound(pod("x", 4), "a");
    let mut world = World::new([x.clone(), filler()]);
    world.cache.event(budget("all", 0, true));
    world.set(at(10, pod("q", 4)));
    assert_eq!(world.settle(), "");
    world.set(Pod { readiness: Readiness::NotReady, ..x });
    assert_eq!(world.settle(), "x");
}

#[test]
fn a_preemptor_leaves_a_pod_that_is_stuck_terminating_within_a_minute() {
    let mut world = World::new([bound(pod("x", 4), "a"), bound(at(5, pod("y", 4)), "b")]);
    world.victims_hang = true;
    world.set(at(10, pod("p", 4)));
    assert_eq!(world.settle(), "x");
    world.victims_hang = false;
    world.skip(35);
    assert_eq!(world.settle(), "");
    world.skip(55);
    assert_eq!((world.settle(), world.node_of("p")), ("y".into(), Some("b")));
    world.waits_with("y+", "prevented by a pod that is stuck terminating");
}

#[test]
fn only_a_node_critical_daemon_breaks_a_budget_and_only_as_far_as_it_must() {
    let daemon = |priority, name, cpu| Pod { is_daemon: true, ..at(priority, pod(name, cpu)) };
    for (preemptor, allowed, want) in [
        (daemon(SYSTEM_CLUSTER_CRITICAL, "p", 4), 1, ""),
        (at(NODE_CRITICAL, pod("p", 4)), 1, ""),
        (daemon(NODE_CRITICAL, "p", 4), 2, "x y"),
        (daemon(NODE_CRITICAL, "p", 4), 0, "x! y!"),
        (daemon(NODE_CRITICAL, "p", 4), 1, "x y!"),
        (daemon(NODE_CRITICAL, "p", 2), 0, "y!"),
    ] {
        let mut world = World::new([bound(pod("x", 2), "a"), bound(pod("y", 2), "a"), filler()]);
        world.cache.event(budget("all", allowed, false));
        world.set(preemptor);
        assert_eq!(world.settle(), want);
        assert_eq!(world.node_of("p").is_some(), !want.is_empty());
    }
}

/// A head of priority 100 and three workers of priority 0 fill both nodes, and the gang needs two of them.
fn ray_cluster() -> World {
    let workers =
        [("w1", "a"), ("w2", "b"), ("w3", "b")].map(|(name, node)| bound(at(0, member(name, 2, 2)), node));
    World::new(workers.into_iter().chain([bound(head(at(100, member("head", 2, 2))), "a")]))
}

#[test]
fn surplus_members_have_their_own_priority_and_the_minimum_has_its_highest() {
    let mut world = ray_cluster();
    let victims = ["p", "q", "r"].map(|name| {
        world.set(at(50, pod(name, 2)));
        world.settle().split_whitespace().count()
    });
    assert_eq!((victims, world.node_of("head"), world.node_of("r")), ([1, 1, 0], Some("a"), None));
}

#[test]
fn a_worker_and_a_pod_of_a_middle_priority_do_not_evict_each_other_for_ever() {
    let mut world = ray_cluster();
    world.set(at(100, member("never-fits", 9, 2)));
    world.set(at(50, pod("p", 2)));
    assert_eq!(world.settle(), "");
    world.cache.delete("never-fits");
    assert_eq!(world.settle(), "w1");
}

#[test]
fn a_starting_gang_does_not_preempt_for_surplus_members_of_a_lower_priority() {
    let running = [("p", "a"), ("q", "a"), ("r", "b"), ("s", "b")];
    let mut world = World::new(running.map(|(name, node)| bound(at(50, pod(name, 2)), node)));
    for name in ["w1", "w2", "w3"] {
        world.set(at(0, member(name, 2, 2)));
    }
    world.set(head(at(100, member("head", 2, 2))));
    assert_eq!(world.settle().split_whitespace().count(), 2);
    assert!(world.node_of("head").is_some());
}

#[test]
fn a_master_runs_whenever_it_arrives_among_its_workers() {
    for (minimum, arrives_after, is_in_one_batch) in [2, 4]
        .into_iter()
        .flat_map(|minimum| (0..=5).flat_map(move |at| [true, false].map(|it| (minimum, at, it))))
    {
        let mut pods = Vec::from_iter((0..5).map(|n| protected(at(0, member(&format!("w{n}"), 2, minimum)))));
        pods.insert(arrives_after, protected(head(at(0, member("x-master", 2, minimum)))));
        let (mut world, mut victims) = (World::new([]), String::new());
        for pod in pods {
            world.set(pod);
            if !is_in_one_batch {
                victims += &world.settle();
            }
        }
        victims += &world.settle();
        let case = format!("minimum {minimum}, after {arrives_after}, {is_in_one_batch}: {victims}");
        assert!(
            world.node_of("x-master").is_some() && world.cache.cluster().occupants().count() == 4,
            "{case}"
        );
        assert_eq!(world.messages.len(), usize::from(!is_in_one_batch && arrives_after >= 4), "{case}");
        assert!(world.messages.iter().all(|it| it.starts_with("preempted by the head of the group /g")));
    }
}

#[test]
fn a_head_waits_for_its_workers_binds_and_never_takes_their_minimum() {
    for (cpu, want) in [(4, 2), (2, 1)] {
        let mut world = World::new((0..4).map(|n| member(&format!("w{n}"), 2, 2)));
        for _ in 0..4 {
            world.cache.pass(1);
            world.decide();
        }
        assert_eq!(world.cache.binds.len(), 4);
        world.set(head(at(0, member("master", cpu, 2))));
        world.decide();
        assert_eq!(world.settle().split_whitespace().count(), want);
        assert!(world.node_of("master").is_some());
    }
    let workers =
        ["a", "a", "b", "b"].iter().enumerate().map(|(n, node)| bound(member(&format!("w{n}"), 2, 4), node));
    let mut world = World::new(workers);
    world.set(head(at(0, member("master", 4, 4))));
    world.set(member("w4", 2, 4));
    assert_eq!(world.settle(), "");
    world.waits_with("w4", "the group's head is placed first, and does not fit");
}

#[test]
fn a_replacement_of_a_head_that_has_its_own_minimum_displaces_a_worker() {
    let of_role = |role: &str, name| {
        let terms = GangSpec { dialect: Some(Dialect::Volcano), role: role.into(), ..GangSpec::default() };
        Pod { gang_terms: Some(terms.into()), ..at(0, member_of(Dialect::Volcano, name, 2)) }
    };
    let mut world =
        World::new([bound(of_role("worker", "x"), "a"), bound(of_role("worker", "y"), "a"), filler()]);
    let min_roles = [("master".into(), 1), ("worker".into(), 1)].into();
    world
        .cache
        .set_group(group(Dialect::Volcano, GroupSpec { min_member: 2, min_roles, ..GroupSpec::default() }));
    world.set(head(of_role("master", "m")));
    assert_eq!((world.settle(), world.node_of("m")), ("x".into(), Some("a")));
}

#[test]
fn the_labels_of_victims_do_not_depend_on_the_order_of_events() {
    let event = |kind: usize, rng: &mut Rng| match kind {
        0 | 1 if rng.u8(..3) == 0 => WatchEvent::Budget(Event::Deleted(format!("/{kind}").into())),
        0 | 1 => budget(&kind.to_string(), 0, rng.bool()),
        2 if rng.bool() => WatchEvent::PriorityClass(Event::Deleted("low".into())),
        2 => class(json!({"godel.bytedance.com/can-be-preempted": rng.bool().to_string()})),
        3 => {
            let spec = GroupSpec {
                preemptibility: rng.bool().then_some(Preemptibility::SemiPreemptible),
                ..GroupSpec::default()
            };
            WatchEvent::VolcanoGroup(Event::Updated(ullage_k8s::group::InDialect(group(
                Dialect::Volcano,
                spec,
            ))))
        }
        _ => {
            let name = kind.to_string();
            let pod = if kind == 4 { pod(&name, 1) } else { member_of(Dialect::Volcano, &name, 1) };
            WatchEvent::Pod(Event::Updated(Pod {
                readiness: [Readiness::Ready, Readiness::NotReady, Readiness::Pending][rng.usize(..3)],
                priority_class: if rng.bool() { "low" } else { "" }.into(),
                ..bound(pod, "a")
            }))
        }
    };
    let mut seen = std::collections::BTreeSet::new();
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let history = Vec::from_iter((0..20).map(|_| (rng.usize(..6), rng.u64(..))));
        let mut latest = Vec::from_iter(BTreeMap::from_iter(history.iter().copied()));
        rng.shuffle(&mut latest);
        let [played, listed] = [history, latest].map(|events| {
            let mut cache = Cache::new();
            for (kind, seed) in events {
                cache.event(event(kind, &mut Rng::with_seed(seed)));
            }
            ["4", "5"].map(|uid| format!("{:?}", cache.cluster().occupant(uid).map(|it| &it.pod)))
        });
        assert_eq!(played, listed, "seed {seed}");
        seen.extend(played);
    }
    assert!(seen.len() >= 10, "{seen:?}");
}
