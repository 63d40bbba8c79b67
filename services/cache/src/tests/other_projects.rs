//! What other projects' objects and keys mean, from their JSON to the cache's verdicts.

use serde_json::{Value, json};
use ullage_k8s::{Decode, Event};

use super::harness::*;
use crate::input::WatchEvent;

fn updated<K: Decode>(object: &Value) -> Event<K> {
    Event::Updated(ullage_k8s::decode(object).unwrap())
}

#[test]
fn a_pod_waits_for_what_koordinators_annotation_reserves_until_that_is_removed() {
    let node = |annotations| {
        let metadata = json!({"name": "d", "annotations": annotations});
        WatchEvent::Node(updated(&json!({"metadata": metadata, "status": {"allocatable": {"cpu": "8"}}})))
    };
    let (mut cache, mut scheduler) = Cache::leader();
    cache.event(node(json!({"node.koordinator.sh/reservation": r#"{"resources": {"cpu": 6}}"#})));
    assert_eq!(cache.free("d", "cpu"), 2000);
    cache.set(pod("p", 7000));
    assert!(cache.decide_next(&mut scheduler, place(&[("p", "d")])).is_some());
    cache.pass(1);
    cache.decide_next(&mut scheduler, wait("full"));
    cache.event(node(json!({})));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "d")])), None);
}
