//! Pods' ends, and moves off an overloaded node. The simulator's tests have backfill and the moves for a unit.

use std::time::Duration;

use serde_json::{Value, json};
use ullage_k8s::{Event, Pod, decode};
use ullage_model::{Change, Details, NodeLoad, Property, Report};

use super::harness::*;
use crate::{
    flags::{BackfillFlags, MoveFlags},
    input::WatchEvent,
    writes::EvictionOutcome,
};

fn leader(moves: MoveFlags) -> (Cache, Scheduler) {
    let mut cache = Cache::with_flags(false, BackfillFlags::default(), moves);
    for name in ["a", "b", "c"] {
        cache.set_node(name, "", 4000);
    }
    cache.finish_lists();
    let scheduler = cache.lead();
    (cache, scheduler)
}

/// A pod of the Job `job`, which was created and bound at the date 1000.
fn of_job(name: &str, node: &str, annotations: Value, mut spec: Value) -> Pod {
    spec["containers"] = json!([{"resources": {"requests": {"cpu": "1"}}}]);
    (spec["schedulerName"], spec["nodeName"]) = ("ullage".into(), node.into());
    let owners = json!([{"kind": "Job", "uid": "job", "controller": true}]);
    let metadata = json!({
        "uid": name, "name": name, "annotations": annotations, "ownerReferences": owners,
        "creationTimestamp": "1970-01-01T00:16:40Z",
    });
    let pod: Pod = decode(&json!({"metadata": metadata, "spec": spec})).unwrap();
    let requests = pod.template.requests.filter(|name, _| name == "cpu");
    Pod { template: ullage_model::SchedulingSpec { requests, ..Default::default() }.into(), ..pod }
}

#[test]
fn a_pod_ends_by_the_earliest_of_its_deadline_its_jobs_and_its_estimate_in_any_order_of_events() {
    let job = json!({
        "metadata": {"uid": "job"}, "spec": {"activeDeadlineSeconds": 600}, "status": {"startTime": "1970-01-01T00:15:00Z"},
    });
    for is_job_first in [true, false] {
        let (mut cache, mut scheduler) = leader(MoveFlags::default());
        let set_job = |cache: &mut Cache| cache.event(WatchEvent::Job(Event::Updated(decode(&job).unwrap())));
        is_job_first.then(|| set_job(&mut cache));
        cache.set(of_job("plain", "a", json!({}), json!({})));
        cache.set(of_job(
            "own",
            "a",
            json!({}),
            json!({"activeDeadlineSeconds": 100, "terminationGracePeriodSeconds": 1}),
        ));
        cache.set(of_job("estimated", "a", json!({"ullage.dev/expected-runtime": "2m"}), json!({})));
        cache.set(of_job("waits", "", json!({"ullage.dev/expected-runtime": "2"}), json!({})));
        set_job(&mut cache);
        let end = |uid| cache.cluster().occupant(uid).unwrap().pod_info().unwrap().end(0);
        assert_eq!(["plain", "own", "estimated"].map(end), [1535, 1106, 1125].map(Some));

        let assignment = scheduler.take().pop().unwrap();
        assert!(format!("{:?}", assignment.unit).contains("1535"));
        cache.decide(&mut scheduler, &assignment, wait("full"));
        assert!(cache.shown("waits").contains(r#"ullage.dev/expected-runtime is "2", and must be a time"#));
    }
}

fn set_load(cache: &mut Cache, node: &str, millicpu: i64) {
    let load = NodeLoad::new([("cpu", millicpu)].into(), [("cpu", 2000)].into());
    let property = |(name, text): (&str, String)| Property {
        name: name.into(),
        values: vec![],
        quantity: Some(text.into()),
    };
    let details = Details {
        properties: load.properties().filter(|it| it.0.contains("cpu")).map(property).collect(),
        ..Details::default()
    };
    let report = Report { node: node.into(), details: details.into(), ..Report::default() };
    cache.state.leader_and_context(cache.now).1.cluster.apply(Change::Report(report));
}

#[test]
fn one_pod_moves_off_a_node_that_stays_overloaded_to_one_that_it_would_not_overload() {
    let flags = MoveFlags {
        relieve_at_percent: Some(80),
        relieve_after: Duration::from_secs(60),
        ..MoveFlags::default()
    };
    let (mut cache, mut scheduler) = leader(flags);
    let movable = |name, node: &str| Pod {
        term: (!node.is_empty()).then_some(1),
        ..of_job(name, node, json!({"ullage.dev/movable": "true"}), json!({}))
    };
    cache.set(Pod { has_controller: false, ..movable("bare", "a") });
    cache.set(movable("first", "a"));
    for (node, millicpu) in [("a", 3600), ("b", 1500), ("c", 1000)] {
        set_load(&mut cache, node, millicpu);
    }
    (0..6).for_each(|_| cache.pass(10));
    assert!(cache.evictions.is_empty());
    cache.pass(10);
    assert_eq!(cache.answer_eviction(EvictionOutcome::Done).1, "first");
    assert_eq!(cache.reserved(), [0, 0, 1000]);

    cache.delete("first");
    cache.set(movable("second", ""));
    assert!(
        cache.decide_next(&mut scheduler, place(&[("second", "a")])).is_some(),
        "it may go only to its room"
    );
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("second", "c")])), None);
    assert_eq!((cache.reserved(), cache.metrics().moves.get("replaced")), ([0; 3], 1));

    cache.confirm(movable("second", ""));
    set_load(&mut cache, "c", 3900);
    set_load(&mut cache, "a", 0);
    (0..60).for_each(|_| cache.pass(10));
    assert!(cache.evictions.is_empty(), "the load followed the pod");
}
