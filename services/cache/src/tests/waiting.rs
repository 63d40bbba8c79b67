//! When a waiting unit is woken, and when its pods' conditions are written.

use ullage_k8s::Pod;
use ullage_proto::cache::{Wait, decision::Outcome};

use super::harness::*;
use crate::writes::*;

/// Node a is full with `big` and `small`, and `p`, which wants 3 CPUs, is with the scheduler.
fn crowded() -> (Cache, Scheduler) {
    let (mut cache, scheduler) = Cache::leader();
    cache.set(bound(pod("big", 3), "a"));
    cache.set(bound(pod("small", 1), "a"));
    cache.set(pod("p", 3));
    (cache, scheduler)
}

#[test]
fn only_a_change_that_frees_capacity_wakes_a_unit() {
    let (mut cache, mut scheduler) = crowded();
    cache.decide_next(&mut scheduler, wait("full"));
    cache.delete("small");
    cache.set_node("tiny", "r1", 2);
    cache.set(bound(pod("other", 1), "b"));
    cache.set(Pod { resource_version: "2".into(), ..pod("p", 3) });
    assert_eq!(scheduler.take().len(), 0);
    cache.delete("big");
    cache.decide_next(&mut scheduler, wait("full"));
    cache.set_node("large", "r1", 3);
    cache.decide_next(&mut scheduler, wait("full"));
    cache.pass(60);
    assert_eq!(scheduler.take_keys(), ["pod/p"]);
}

#[test]
fn a_unit_that_waits_on_other_pods_is_woken_by_those_that_its_rules_are_about() {
    use ullage_model::{AffinityKind, LabelSelector, PodSelector, PodTerm, Requirement};
    let (mut cache, mut scheduler) = Cache::leader();
    let labels = Some(LabelSelector(vec![Requirement::one_of("app", ["db"])]));
    let pods = PodSelector { labels, namespaces: vec!["".into()], namespace_selector: None };
    let mut clingy = pod("p", 1);
    let presence = &mut std::sync::Arc::make_mut(&mut clingy.template).presence;
    std::sync::Arc::make_mut(presence).terms.push(PodTerm {
        pods,
        topology_key: "rack".into(),
        bond: AffinityKind::Together,
    });
    cache.set(clingy);
    assert!(cache.decide_next(&mut scheduler, place(&[("p", "a")])).is_some());
    cache.pass(1);
    let on_peers = Wait { wake_on: vec![ullage_proto::cache::Wake::Peers.into()], ..Wait::default() };
    cache.decide_next(&mut scheduler, Outcome::Wait(on_peers));
    for (app, is_woken) in [("web", false), ("db", true)] {
        cache.set(Pod {
            labels: std::sync::Arc::new([("app".into(), app.into())].into()),
            ..bound(pod(app, 1), "b")
        });
        cache.pass(1);
        assert_eq!(scheduler.take().len(), usize::from(is_woken));
    }
}

#[test]
fn capacity_freed_while_the_scheduler_was_deciding_is_not_missed() {
    let (mut cache, mut scheduler) = crowded();
    cache.delete("big");
    cache.decide_next(&mut scheduler, wait("full"));
    assert_eq!(scheduler.take_keys(), ["pod/p"]);
}

#[test]
fn a_wait_that_may_rest_on_a_refused_placement_is_tried_again() {
    let (mut cache, mut scheduler) = crowded();
    cache.set(pod("q", 3));
    let [p, q] = scheduler.take().try_into().unwrap();
    cache.delete("p");
    assert!(cache.decide(&mut scheduler, &p, place(&[("p", "b")])).is_some());
    cache.decide(&mut scheduler, &q, wait("b is taken by p"));
    assert_eq!(scheduler.take_keys(), ["pod/q"]);
}

#[test]
fn a_condition_is_written_again_when_the_kind_of_reason_changes_and_not_when_a_count_does() {
    let (mut cache, mut scheduler) = crowded();
    for (message, is_told) in [("3 lack cpu", true), ("12 lack cpu", false), ("12 lack memory", true)] {
        cache.decide_next(&mut scheduler, wait(message));
        cache.pass(1);
        assert_eq!(cache.conditions.len(), usize::from(is_told), "{message}");
        if let Some(write) = cache.conditions.pop() {
            cache.set(Pod { unscheduled: Some(write.condition.clone()), ..pod("p", 3) });
            cache.written(WriteResult::Condition { write, outcome: PatchOutcome::Written });
        }
        cache.pass(60);
    }
}

#[test]
fn a_reason_that_changes_back_before_the_watch_shows_the_last_write_is_written() {
    let (mut cache, mut scheduler) = crowded();
    let showing = |write: &ConditionWrite, version: &str| Pod {
        unscheduled: Some(write.condition.clone()),
        resource_version: version.into(),
        ..pod("p", 3)
    };
    let mut write_for = |message, cache: &mut Cache| {
        cache.decide_next(&mut scheduler, wait(message));
        cache.pass(1);
        let write = cache.conditions.pop().expect(message);
        cache.written(WriteResult::Condition { write: write.clone(), outcome: PatchOutcome::Written });
        cache.pass(60);
        write
    };
    let first = write_for("lacks cpu", &mut cache);
    cache.set(showing(&first, "2"));
    write_for("lacks memory", &mut cache);
    assert_eq!(write_for("lacks cpu", &mut cache).condition, first.condition);
}

#[test]
fn a_condition_that_lost_a_race_is_sent_again_but_never_once_the_pod_is_placed() {
    let (mut cache, mut scheduler) = crowded();
    cache.decide_next(&mut scheduler, wait("full"));
    for version in ["2", "3"] {
        cache.set(Pod { resource_version: version.into(), ..pod("p", 3) });
        cache.pass(1);
        let write = cache.conditions.pop().unwrap();
        assert_eq!(write.resource_version, version);
        cache.written(WriteResult::Condition { write, outcome: PatchOutcome::Outdated });
    }
    cache.delete("big");
    cache.decide_next(&mut scheduler, place(&[("p", "a")]));
    cache.pass(60);
    assert_eq!(cache.conditions.len(), 0);
}

#[test]
fn conditions_give_way_to_binds_for_a_while() {
    let (mut cache, mut scheduler) = crowded();
    cache.decide_next(&mut scheduler, wait("full"));
    cache.set(pod("q", 1));
    cache.decide_next(&mut scheduler, place(&[("q", "b")]));
    cache.pass(9);
    assert_eq!(cache.conditions.len(), 0);
    cache.pass(1);
    assert_eq!(cache.conditions.len(), 1);
}

#[test]
fn scheduled_events_come_last_and_those_that_cannot_wait_are_counted() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set_node("a", "r1", 20_000);
    for name in (0..10_003).map(|n| n.to_string()) {
        cache.set(pod(&name, 1));
        cache.decide_next(&mut scheduler, place(&[(&name, "a")]));
        cache.confirm(pod(&name, 1));
    }
    cache.set(pod("waits", 1));
    cache.decide_next(&mut scheduler, wait("full"));
    cache.pass(1);
    assert_eq!((cache.conditions.len(), cache.scheduled_events.len()), (1, 7));
    assert_eq!(cache.metrics().events.get("dropped"), 3);
}

#[test]
fn a_long_reason_is_cut() {
    let (mut cache, mut scheduler) = crowded();
    let message = "x".repeat(100_000);
    cache.decide_next(&mut scheduler, Outcome::Wait(Wait { message, ..Wait::default() }));
    cache.pass(1);
    assert_eq!(cache.conditions[0].condition.message.len(), 1000);
}

#[test]
fn a_condition_that_is_denied_is_dropped_and_holds_up_no_other() {
    let (mut cache, mut scheduler) = crowded();
    cache.decide_next(&mut scheduler, wait("full"));
    cache.pass(1);
    let write = cache.conditions.pop().unwrap();
    cache.written(WriteResult::Condition { write, outcome: PatchOutcome::Denied });
    cache.set(pod("q", 3));
    cache.decide_next(&mut scheduler, wait("full"));
    cache.pass(1);
    assert_eq!(cache.conditions.iter().map(|write| write.pod.uid.as_str()).collect::<Vec<_>>(), ["q"]);
}

#[test]
fn only_a_queue_of_writes_makes_the_cache_gather_its_inputs() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set_node("a", "r1", 1000);
    for count in 1..=129 {
        let name = format!("p{count}");
        cache.set(pod(&name, 1));
        assert_eq!(cache.decide_next(&mut scheduler, place(&[(&name, "a")])), None);
        assert_eq!(cache.state.are_writes_backlogged(), count > 128, "{count} binds");
    }
    for count in 1..=129 {
        cache.answer(&format!("p{count}"), None);
    }
    assert!(!cache.state.are_writes_backlogged());
}
