//! What the cache tells people about queues: their metrics, and a unit's place in its own.

use serde_json::json;
use ullage_k8s::{
    Event, Pod,
    queue::{QueueFormat, QueueName},
};
use ullage_proto::cache::{GetUnitRequest, Place, decision::Outcome, get_unit_request};

use super::harness::*;
use crate::{
    input::{Query, WatchEvent},
    writes::EvictionOutcome,
};

fn set_queue(cache: &mut Cache, name: &str, parent: Option<&str>, cpu: u32) {
    let object = json!({"metadata": {"name": name}, "spec": {"parent": parent, "guaranteed": {"cpu": cpu}}});
    cache.event(WatchEvent::UllageQueue(Event::Updated(ullage_k8s::decode(&object).unwrap())));
}

/// A pod that takes a node, in the queue that its name starts with.
fn queued(name: &str) -> Pod {
    let queue = QueueName { format: QueueFormat::Ullage, name: name[..1].into() };
    Pod { queue_names: [queue].into(), may_preempt: true, ..pod(name, 4000) }
}

/// The queue `x` fills the nodes, and its sibling `y` is guaranteed two of them.
fn borrowed() -> (Cache, Scheduler) {
    let mut cache = Cache::standby();
    for node in ["a", "b", "c"] {
        cache.set_node(node, "r1", 4000);
        cache.set(bound(queued(&format!("x{node}")), node));
    }
    set_queue(&mut cache, "top", None, 12);
    set_queue(&mut cache, "x", Some("top"), 4);
    set_queue(&mut cache, "y", Some("top"), 8);
    let scheduler = cache.lead();
    (cache, scheduler)
}

/// The values of one metric, by queue.
fn series(cache: &mut Cache, name: &str) -> String {
    cache.pass(2);
    let lines = cache.metrics().queues.lines();
    let own = lines.iter().filter_map(|line| line.strip_prefix(name)?.strip_prefix("{queue=\""));
    let values =
        own.map(|rest| format!("{}={}", rest.split('"').next().unwrap(), rest.rsplit(' ').next().unwrap()));
    Vec::from_iter(values).join(" ")
}

#[test]
fn a_queues_series_follow_it_and_end_with_it_or_with_the_term() {
    let (mut cache, _scheduler) = borrowed();
    cache.set(queued("y1"));
    assert_eq!(series(&mut cache, "used"), "top=12.0 x=12.0 y=0.0");
    assert_eq!(series(&mut cache, "guaranteed"), "top=12.0 x=4.0 y=8.0");
    assert_eq!(series(&mut cache, "share"), "top=12.0 x=8.0 y=4.0");
    assert_eq!(series(&mut cache, "waiting_units"), "default=0 top=1 x=0 y=1");

    cache.event(WatchEvent::UllageQueue(Event::Deleted("/top".into())));
    assert_eq!(series(&mut cache, "invalid"), "default=0 x=1 y=1");
    cache.lose_lease();
    cache.pass(2);
    assert_eq!(cache.metrics().queues.lines(), [""; 0]);
}

#[test]
fn a_pod_counts_as_preempted_once_it_has_gone_and_only_in_the_queues_that_lose_it() {
    let (mut cache, mut scheduler) = borrowed();
    for (preemptor, node, is_refused) in [("y1", "a", true), ("y2", "b", false)] {
        cache.set(queued(preemptor));
        let Outcome::Place(plan) = place(&[(preemptor, node)]) else { panic!() };
        let victim = format!("x{node}");
        let plan = Outcome::Place(Place { victims: vec![victim.clone()], ..plan });
        assert_eq!(cache.decide_next(&mut scheduler, plan), None);
        if is_refused {
            cache.answer_eviction(EvictionOutcome::Refused("no".into()));
            cache.delete(preemptor);
            scheduler.take();
        } else {
            assert_eq!(cache.evict(1), [victim]);
        }
    }
    cache.delete("xa");
    assert_eq!(series(&mut cache, "preempted_pods_total"), "default=0 top=0 x=1 y=0");
}

#[test]
fn only_units_of_the_same_queue_are_ahead() {
    let (mut cache, _scheduler) = borrowed();
    for name in ["x1", "x2", "y1", "y2"] {
        cache.set(queued(name));
    }
    for (pod, queue, ahead) in [("y1", "y", &[][..]), ("y2", "y", &["y1"]), ("xa", "x", &[])] {
        let request =
            GetUnitRequest { name: Some(get_unit_request::Name::Pod(pod.into())), ..Default::default() };
        let answer = cache.query(|reply| Query::Unit(request, reply)).unwrap();
        assert_eq!((answer.status.unwrap().queue.as_str(), answer.ahead as usize), (queue, ahead.len()));
        assert_eq!(Vec::from_iter(answer.first_ahead.iter().map(|it| &it.name)), ahead);
    }
}
