//! What the cache does with a plan that has victims.

use ullage_k8s::{Event, Pod};
use ullage_mirror::Wire;
use ullage_model::{Budget, HostPort, LabelSelector, PodConstraints, SchedulingSpec, Wait};
use ullage_proto::cache::{Assignment, Preemption, RefusalReason::*, decision::Outcome};

use super::harness::*;
use crate::{input::*, writes::*};

fn urgent(name: &str, cpu: i64) -> Pod {
    Pod { priority: 10, may_preempt: true, ..pod(name, cpu) }
}

fn instead_of(victims: &[&str], placements: &[(&str, &str)]) -> Outcome {
    let Outcome::Place(mut place) = place(placements) else { unreachable!() };
    place.victims = victims.iter().map(|uid| uid.to_string()).collect();
    Outcome::Place(place)
}

fn preemption(assignment: &Assignment) -> Preemption {
    assignment.unit.as_ref().unwrap().preemption()
}

/// x and y, which fill node a, are being evicted for p.
fn preempting() -> (Cache, Scheduler) {
    let (mut cache, mut scheduler) = Cache::leader();
    for name in ["x", "y"] {
        cache.set(bound(pod(name, 2), "a"));
    }
    cache.set(urgent("p", 4));
    assert_eq!(cache.decide_next(&mut scheduler, instead_of(&["x", "y"], &[("p", "a")])), None);
    let again = scheduler.next();
    assert_eq!(preemption(&again), Preemption::Unspecified);
    cache.decide(&mut scheduler, &again, wait("full"));
    (cache, scheduler)
}

#[test]
fn the_freed_capacity_is_reserved_for_the_preemptor_which_is_nominated_meanwhile() {
    let (mut cache, mut scheduler) = preempting();
    assert_eq!((cache.evictions[0].step, cache.binds.len()), (EvictionStep::DryRun, 0));
    assert!(
        cache
            .shown("p")
            .ends_with("waiting for 2 preempted pod(s) to terminate; their resources are reserved")
    );
    assert_eq!(cache.store().pod("p").unwrap().nominated.as_deref(), Some("a"));

    cache.delete("x");
    cache.set(Pod { priority: 10, ..pod("rival", 2) });
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("rival", "a")])), Some(Conflict));
    cache.delete("rival");
    scheduler.take();
    cache.delete("y");
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a")])), None);
    assert_eq!((cache.evictions.len(), cache.metrics().reservations.get("used")), (1, 1));
}

#[test]
fn a_plan_stands_if_only_some_of_its_victims_have_gone_already() {
    for (gone, want) in [(&["x"][..], None), (&["x", "y"], Some(Conflict))] {
        let (mut cache, mut scheduler) = Cache::leader();
        for name in ["x", "y"] {
            cache.set(bound(pod(name, 2), "a"));
        }
        cache.set(urgent("p", 4));
        for name in gone {
            cache.delete(name);
        }
        assert_eq!(cache.decide_next(&mut scheduler, instead_of(&["x", "y"], &[("p", "a")])), want);
        let evicted = Vec::from_iter(cache.evictions.iter().map(|it| it.pod.uid.as_str()));
        assert_eq!(evicted, &["y"][..2 - gone.len()]);
    }
}

#[test]
fn a_wave_of_evictions_is_sent_64_at_a_time_and_before_the_preemptors_conditions() {
    let (mut cache, mut scheduler) = Cache::leader();
    for index in 0..72 {
        let [node, victim, name] = ["n", "v", "p"].map(|prefix| format!("{prefix}{index}"));
        cache.set_node(&node, "r1", 1);
        cache.set(bound(pod(&victim, 1), &node));
        cache.set(urgent(&name, 1));
        let plan = instead_of(&[&victim], &[(&name, &node)]);
        assert_eq!(cache.decide_next(&mut scheduler, plan), None);
        if index < 64 {
            cache.decide_next(&mut scheduler, Outcome::Wait(Wait::default().to_wire()));
        }
    }
    cache.pass(1);
    assert_eq!((cache.evictions.len(), cache.conditions.len()), (64, 0));
    for attempt in Vec::from_iter(cache.evictions.iter().map(|it| it.attempt)) {
        cache.written(WriteResult::Eviction { attempt, outcome: EvictionOutcome::Done });
    }
    assert_eq!((cache.evictions.len(), cache.conditions.len()), (72, 8));

    // The preemptors whose evictions had to queue are not tried again until their victims have gone.
    assert_eq!(scheduler.take_keys(), [""; 0]);
    for index in [7, 70] {
        cache.delete(&format!("v{index}"));
        assert_eq!(scheduler.take_keys(), [format!("pod/p{index}")]);
    }
}

#[test]
fn a_large_gang_whose_victim_goes_before_its_next_sync_is_scheduled_again() {
    let mut cache = Cache::standby();
    cache.set_node("a", "r1", 256);
    cache.set(bound(pod("x", 1), "a"));
    let names = Vec::from_iter((0..256).map(|index| index.to_string()));
    for name in &names {
        cache.set(Pod { priority: 10, may_preempt: true, ..member(name, 1, 256) });
    }
    let mut scheduler = cache.lead();
    let placements = Vec::from_iter(names.iter().map(|name| (name.as_str(), "a")));
    // No time passes, so the gang's syncs are throttled throughout.
    assert_eq!(cache.decide_next(&mut scheduler, instead_of(&["x"], &placements)), None);
    cache.delete("x");
    cache.pass(1);
    assert_eq!(cache.decide_next(&mut scheduler, place(&placements)), None);
    assert_eq!(cache.binds.len(), 256);
}

#[test]
fn a_preemption_that_is_not_allowed_or_does_not_fit_evicts_no_pod() {
    for (victims, node) in [
        (&["x"][..], "a"),
        (&["x", "equal"], "a"),
        (&["x", "x"], "a"),
        (&["member-1"], "b"),
        (&["guarded"], "c"),
        (&["unknown"], "c"),
    ] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set(bound(pod("x", 2), "a"));
        cache.set(Pod { priority: 10, ..bound(pod("equal", 2), "a") });
        for name in ["member-1", "member-2"] {
            cache.set(bound(member(name, 1, 2), "b"));
        }
        cache.set(Pod { namespace: "ns".into(), ..bound(pod("guarded", 4), "c") });
        let model = Some(Budget { selector: LabelSelector::default(), allowed: 0 });
        cache.event(WatchEvent::Budget(Event::Added(ullage_k8s::Budget {
            key: "ns/all".into(),
            model,
            ..Default::default()
        })));
        cache.set(urgent("p", 3));
        assert_eq!(
            cache.decide_next(&mut scheduler, instead_of(victims, &[("p", node)])),
            Some(Conflict),
            "{victims:?}"
        );
        assert_eq!(cache.evictions.len(), 0);
        assert_eq!(
            cache.decide_next(&mut scheduler, instead_of(&["member-1", "member-2"], &[("p", "b")])),
            None
        );
    }
}

#[test]
fn two_preemptors_cannot_spend_one_budget_twice() {
    let (mut cache, mut scheduler) = Cache::leader();
    for (name, node) in [("x", "a"), ("y", "b")] {
        cache.set(bound(pod(name, 4), node));
    }
    let model = Some(Budget { selector: LabelSelector::default(), allowed: 1 });
    cache.event(WatchEvent::Budget(Event::Added(ullage_k8s::Budget {
        key: "/all".into(),
        model,
        ..Default::default()
    })));
    for name in ["p", "q"] {
        cache.set(urgent(name, 4));
    }
    let [p, q] = scheduler.take().try_into().unwrap();
    assert_eq!(cache.decide(&mut scheduler, &p, instead_of(&["x"], &[("p", "a")])), None);
    assert_eq!(cache.decide(&mut scheduler, &q, instead_of(&["y"], &[("q", "b")])), Some(Conflict));
}

#[test]
fn a_nomination_ends_when_an_eviction_is_refused_or_the_victims_stay_or_the_pod_goes() {
    let (mut cache, mut scheduler) = preempting();
    cache.write_all();
    assert_eq!(
        cache.answer_eviction(EvictionOutcome::Refused("no".into())),
        (EvictionStep::DryRun, "x".into())
    );
    assert_eq!((cache.cluster().reservations().len(), scheduler.take().len()), (0, 0));
    cache.pass(1);
    assert_eq!(cache.decide_next(&mut scheduler, instead_of(&["x", "y"], &[("p", "a")])), Some(Conflict));
    cache.pass(2);
    cache.decide_next(&mut scheduler, wait("full"));
    assert_eq!(cache.shown("p"), "Unschedulable: full; 1 pod(s) could not be preempted: no");
    assert_eq!(cache.store().pod("p").unwrap().nominated, None);
    cache.pass(90);
    assert_eq!(cache.decide_next(&mut scheduler, instead_of(&["x", "y"], &[("p", "a")])), None);

    let (mut cache, mut scheduler) = preempting();
    cache.event(WatchEvent::Node(Event::Deleted("a".into())));
    assert_eq!(preemption(&scheduler.next()), Preemption::Allowed);

    let (mut cache, mut scheduler) = preempting();
    cache.pass(600);
    assert_eq!(preemption(&scheduler.next()), Preemption::OfStaying);

    let (mut cache, _scheduler) = preempting();
    cache.delete("p");
    cache.answer_eviction(EvictionOutcome::Done);
    cache.write_all();
    assert_eq!((cache.remembered().len(), cache.cluster().reservations().len()), (0, 0));
}

#[test]
fn a_gang_that_is_being_preempted_takes_no_replacement_until_it_has_gone() {
    let (mut cache, mut scheduler) = Cache::leader();
    for name in ["x", "y"] {
        cache.set(bound(member(name, 2, 2), "a"));
    }
    cache.set(urgent("p", 4));
    cache.decide_next(&mut scheduler, instead_of(&["x", "y"], &[("p", "a")]));
    cache.decide_next(&mut scheduler, wait("full"));
    cache.delete("x");
    cache.set(member("x2", 2, 2));
    assert!(cache.shown("x2").starts_with("Preempted") && scheduler.take().is_empty());
    cache.delete("y");
    assert!(cache.shown("x2").starts_with("MissingMembers"));
}

#[test]
fn a_victims_replacement_cannot_take_the_port_that_it_was_evicted_for() {
    let with_port = |pod: Pod| {
        let ports = vec![HostPort { ip: "".into(), protocol: "TCP".into(), port: 80 }];
        let presence = PodConstraints { ports, ..PodConstraints::default() }.into();
        Pod { template: SchedulingSpec { presence, ..(*pod.template).clone() }.into(), ..pod }
    };
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(bound(with_port(pod("x", 1)), "a"));
    cache.set(with_port(urgent("p", 1)));
    assert_eq!(cache.decide_next(&mut scheduler, instead_of(&["x"], &[("p", "a")])), None);
    cache.decide_next(&mut scheduler, wait("port"));
    cache.delete("x");
    cache.set(with_port(pod("x2", 1)));
    let [p, x2] = scheduler.take().try_into().unwrap();
    assert_eq!(cache.decide(&mut scheduler, &x2, place(&[("x2", "a")])), Some(Conflict));
    assert_eq!(cache.decide(&mut scheduler, &p, place(&[("p", "a")])), None);
}

#[test]
fn no_victim_is_evicted_twice() {
    let (mut cache, mut scheduler) = preempting();
    cache.set(Pod { priority: 20, ..urgent("q", 2) });
    assert_eq!(cache.decide_next(&mut scheduler, instead_of(&["x"], &[("q", "a")])), None);
    // The first preemptor can no longer use the node, so y is not evicted for it.
    assert_eq!(
        answer_all(&mut cache),
        [(EvictionStep::DryRun, "x".into()), (EvictionStep::Evict, "x".into())]
    );
}

fn answer_all(cache: &mut Cache) -> Vec<(EvictionStep, String)> {
    std::iter::from_fn(|| (!cache.evictions.is_empty()).then(|| cache.answer_eviction(EvictionOutcome::Done)))
        .collect()
}

/// Twenty gangs of eight, which fill node a, are to be evicted for p.
fn preempting_gangs() -> (Cache, Scheduler) {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set_node("a", "r1", 160);
    let victims = Vec::from_iter((0..160).map(|n| format!("{}-{}", n / 8, n % 8)));
    for (n, name) in victims.iter().enumerate() {
        cache.set(Pod { group: Some((n / 8).to_string().into()), ..bound(member(name, 1, 8), "a") });
    }
    cache.set(urgent("p", 160));
    let plan = instead_of(&Vec::from_iter(victims.iter().map(String::as_str)), &[("p", "a")]);
    assert_eq!(cache.decide_next(&mut scheduler, plan), None);
    for _ in 0..160 {
        assert_eq!(cache.answer_eviction(EvictionOutcome::Done).0, EvictionStep::DryRun);
    }
    (cache, scheduler)
}

fn terminating(cache: &Cache) -> usize {
    cache.cluster().occupants().filter(|it| it.pod_info().is_some_and(|pod| pod.is_leaving)).count()
}

#[test]
fn a_preemptor_that_is_deleted_finishes_the_current_victim_gang_and_stops() {
    let (mut cache, _scheduler) = preempting_gangs();
    // Two gangs are marked, and 15 pods are evicted.
    for _ in 0..16 + 15 {
        cache.answer_eviction(EvictionOutcome::Done);
    }
    cache.delete("p");
    assert_eq!(answer_all(&mut cache), [(EvictionStep::Evict, "1-7".into())]);
    assert_eq!(terminating(&cache), 16);
}

#[test]
fn a_victim_gang_that_stays_after_all_has_its_marks_cleared() {
    let (mut cache, _scheduler) = preempting_gangs();
    cache.answer_eviction(EvictionOutcome::Done);
    cache.delete("p");
    let unmarked = [
        (EvictionStep::SetDisruptionTarget, "0-1".into()),
        (EvictionStep::ClearDisruptionTarget, "0-1".into()),
        (EvictionStep::ClearDisruptionTarget, "0-0".into()),
    ];
    assert_eq!((answer_all(&mut cache), terminating(&cache)), (unmarked.into(), 0));

    let (mut cache, _scheduler) = preempting_gangs();
    for _ in 0..8 {
        cache.answer_eviction(EvictionOutcome::Done);
    }
    assert_eq!(cache.answer_eviction(EvictionOutcome::Refused("no".into())).0, EvictionStep::Evict);
    let steps = Vec::from_iter(answer_all(&mut cache).into_iter().map(|(step, _)| step));
    assert_eq!((steps, terminating(&cache)), (vec![EvictionStep::ClearDisruptionTarget; 8], 0));
}

#[test]
fn a_shared_victim_goes_as_long_as_one_preemptor_wants_it() {
    for (deleted, evictions) in [(&["p"][..], 1), (&["p", "q"], 0)] {
        let (mut cache, mut scheduler) = Cache::leader();
        for name in ["x", "y"] {
            cache.set(bound(member(name, 2, 2), "a"));
        }
        for name in ["p", "q"] {
            cache.set(urgent(name, 2));
        }
        let [p, q] = scheduler.take().try_into().unwrap();
        assert_eq!(cache.decide(&mut scheduler, &p, instead_of(&["x", "y"], &[("p", "a")])), None);
        assert_eq!(cache.decide(&mut scheduler, &q, instead_of(&["x", "y"], &[("q", "a")])), None);
        for uid in deleted.iter() {
            cache.delete(uid);
        }
        let evicted = answer_all(&mut cache).into_iter().filter(|(step, _)| *step == EvictionStep::Evict);
        assert_eq!(evicted.count(), 2 * evictions);
    }
}
