//! What other projects' objects and keys mean, from their JSON to the cache's verdicts.

use std::sync::Arc;

use serde_json::{Value, json};
use ullage_k8s::{Decode, Event, Pod, group::GroupKind};
use ullage_mirror::Wire;
use ullage_model::Unit;
use ullage_proto::cache::RefusalReason::*;

use super::harness::*;
use crate::{input::WatchEvent, key::UnitKey};

fn updated<K: Decode>(object: &Value) -> Event<K> {
    Event::Updated(ullage_k8s::decode(object).unwrap())
}

/// A pod that fills one of the harness's nodes.
fn decoded_pod(name: &str, scheduler: &str, mut metadata: Value) -> Pod {
    metadata["name"] = name.into();
    metadata["uid"] = name.into();
    let decoded = ullage_k8s::decode(&json!({"metadata": metadata, "spec": {"schedulerName": scheduler}}));
    Pod { template: pod(name, 4).template, ..decoded.unwrap() }
}

fn group_g(spec: Value) -> Value {
    json!({"metadata": {"name": "g", "uid": "g", "resourceVersion": "1"}, "spec": spec})
}

fn kai_member(name: &str, subgroup: &str) -> Pod {
    let labels = json!({"kai.scheduler/subgroup-name": subgroup});
    decoded_pod(name, "ullage", json!({"annotations": {"pod-group-name": "g"}, "labels": labels}))
}

fn status_of(cache: &mut Cache, kind: GroupKind) -> Value {
    cache.write_all();
    cache.store().group(&(kind, UnitKey::of_group("/g"))).unwrap().status.clone()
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

#[test]
fn a_kai_group_starts_once_every_leaf_has_its_minimum_and_says_why_until_then() {
    let (mut cache, mut scheduler) = Cache::leader();
    for name in ["p", "q"] {
        cache.set(kai_member(name, "workers"));
    }
    assert_eq!(cache.shown("p"), "MissingGroup: podgroups.scheduling.run.ai/g does not exist yet");
    let subgroups = json!([
        {"name": "leader", "minMember": 1},
        {"name": "rest", "minMember": 9},
        {"name": "workers", "parent": "rest", "minMember": 1},
    ]);
    let spec = json!({"minMember": 9, "queue": "team", "subGroups": subgroups});
    cache.event(WatchEvent::KaiGroup(updated(&group_g(spec))));
    assert!(cache.write_all().iter().any(|line| line.starts_with("QueueNotEnforced")));
    let reason = status_of(&mut cache, GroupKind::Kai)["schedulingConditions"][0]["reasons"][0].take();
    assert_eq!(reason["message"], "the subgroup leader has 0 of the 1 pods that it needs");

    cache.set(kai_member("z", "leader"));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "b")])), Some(Invalid));
    cache.pass(1);
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a"), ("z", "b")])), None);
    cache.confirm(kai_member("p", "workers"));
    cache.confirm(kai_member("z", "leader"));
    assert_eq!(status_of(&mut cache, GroupKind::Kai), json!({"schedulingConditions": []}));
    assert_eq!(cache.write_all(), [""; 0]);
}

#[test]
fn a_kai_group_may_start_with_some_of_its_subgroups_each_in_its_own_domain() {
    let (mut cache, mut scheduler) = Cache::leader();
    let in_rack = json!({"topology": "dc", "requiredTopologyLevel": "rack"});
    let replica =
        |name| json!({"name": name, "parent": "decode", "minMember": 2, "topologyConstraint": in_rack});
    let subgroups = json!([{"name": "decode", "minSubGroup": 1}, replica("d0"), replica("d1")]);
    cache.event(WatchEvent::KaiGroup(updated(&group_g(json!({"subGroups": subgroups})))));
    for (name, subgroup) in [("p", "d0"), ("q", "d1"), ("r", "d1")] {
        cache.set(kai_member(name, subgroup));
    }
    assert!(cache.shown("q").ends_with("the Topology dc does not exist"));
    let topology = json!({"metadata": {"name": "dc"}, "spec": {"levels": [{"nodeLabel": "rack"}]}});
    cache.event(WatchEvent::KaiTopology(updated(&topology)));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("q", "a"), ("r", "c")])), Some(Conflict));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("q", "a"), ("r", "b")])), None);
}

#[test]
fn a_kai_group_stays_within_the_levels_of_its_topology_and_in_its_node_pool() {
    let topology = |levels| {
        WatchEvent::KaiTopology(updated(&json!({"metadata": {"name": "dc"}, "spec": {"levels": levels}})))
    };
    let (mut cache, mut scheduler) = Cache::leader();
    let constraint =
        json!({"topology": "dc", "requiredTopologyLevel": "shelf", "preferredTopologyLevel": "host"});
    let mut group = group_g(json!({"minMember": 2, "topologyConstraint": constraint}));
    cache.event(WatchEvent::KaiGroup(updated(&group)));
    for name in ["p", "q"] {
        cache.set(kai_member(name, ""));
    }
    assert!(cache.shown("p").ends_with("spec.topologyConstraint: the Topology dc does not exist"));
    cache.event(topology(json!([{"nodeLabel": "rack"}])));
    assert!(cache.shown("p").ends_with("the Topology dc has no level shelf"));
    cache.event(topology(json!(vec![json!({"nodeLabel": "shelf"}); 17])));
    assert!(cache.shown("p").ends_with("has more than 16 levels"));

    let [zone, row, host, slot] = ["zone", "row", "host", "slot"].map(|key| json!({"nodeLabel": key}));
    let rack = json!({"nodeLabel": "rack", "alias": "shelf"});
    cache.event(topology(json!([zone, rack, row, host, slot])));
    let affinity = Unit::from_wire(scheduler.next().unit.unwrap()).unwrap().affinity;
    assert_eq!(
        [affinity.required_topology, affinity.preferred_topology],
        [["zone", "rack"], ["row", "host"]]
    );

    let (mut cache, mut scheduler) = Cache::leader();
    group["spec"] = json!({});
    group["metadata"]["labels"] = json!({"kai.scheduler/node-pool": "x"});
    cache.event(WatchEvent::KaiGroup(updated(&group)));
    cache.set(kai_member("p", ""));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a")])), Some(Conflict));
}

#[test]
fn the_old_label_finds_its_group_in_either_api_group_and_prefers_the_current_one() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.set(decoded_pod("p", "ullage", json!({"labels": {"pod-group.scheduling.sigs.k8s.io": "g"}})));
    assert_eq!(cache.shown("p"), "MissingGroup: podgroups.scheduling.sigs.k8s.io/g does not exist yet");
    cache.event(WatchEvent::OldCoschedulingGroup(updated(&group_g(json!({"minMember": 2})))));
    assert_eq!(cache.shown("p"), "MissingMembers: the group needs 2 members and lacks 1");
    assert_eq!(status_of(&mut cache, GroupKind::OldCoscheduling)["phase"], "Pending");
    cache.event(WatchEvent::CoschedulingGroup(updated(&group_g(json!({"minMember": 1})))));
    assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a")])), None);
}

/// A pod of the object of this kind whose UID is `owner`.
fn owned(name: &str, scheduler: &str, kind: &str, annotations: Value) -> Pod {
    let owners = json!([{"kind": kind, "uid": "owner", "controller": true}]);
    decoded_pod(name, scheduler, json!({"ownerReferences": owners, "annotations": annotations}))
}

fn replica_set(minimum: &str) -> WatchEvent {
    let annotations = json!({"scheduling.volcano.sh/group-min-member": minimum});
    WatchEvent::ReplicaSet(updated(&json!({"metadata": {"uid": "owner", "annotations": annotations}})))
}

#[test]
fn no_pod_of_an_owner_with_a_minimum_is_placed_before_volcanos_controller_has_grouped_it() {
    const NAMES: [&str; 3] = ["p", "q", "r"];
    for is_owner_first in [true, false] {
        let (mut cache, mut scheduler) = Cache::leader();
        if is_owner_first {
            cache.event(replica_set("3"));
        }
        for name in NAMES {
            cache.set(owned(name, "volcano", "ReplicaSet", json!({})));
        }
        cache.event(replica_set("3"));
        cache.pass(40);
        assert!(
            cache.shown("p").starts_with("MissingGroup: the pod names no group yet, and waits for Volcano's")
        );
        cache.event(WatchEvent::VolcanoGroup(updated(&group_g(json!({"minMember": 3})))));
        for name in NAMES {
            assert_eq!(scheduler.take_keys(), [""; 0]);
            cache.set(owned(name, "volcano", "ReplicaSet", json!({"scheduling.k8s.io/group-name": "g"})));
        }
        assert_eq!(cache.decide_next(&mut scheduler, place(&[("p", "a"), ("q", "b")])), Some(Invalid));
        for name in NAMES {
            cache.delete(name);
        }
        assert!(!cache.remembered().iter().any(|line| line == "waits: {" || line == "ends: {"));
    }
}

#[test]
fn without_a_controller_a_pod_waits_only_as_long_as_a_gang_is_likely() {
    let kai_group = || Some(WatchEvent::KaiGroup(updated(&group_g(json!({})))));
    let annotations = json!({"scheduling.volcano.sh/group-min-member": "2"});
    let job = WatchEvent::Job(updated(&json!({"metadata": {"uid": "owner", "annotations": annotations}})));
    for (pod, event, seconds) in [
        (owned("p", "volcano", "Job", json!({})), Some(job), 60),
        (owned("p", "volcano", "ReplicaSet", json!({})), Some(replica_set("3")), 60),
        (owned("p", "volcano", "ReplicaSet", json!({})), Some(replica_set("1")), 0),
        (owned("p", "volcano", "ReplicaSet", json!({})), Some(replica_set("many")), 0),
        (owned("p", "volcano", "ReplicaSet", json!({})), None, 3),
        (owned("p", "volcano", "Workflow", json!({})), None, 0),
        (owned("p", "ullage", "ReplicaSet", json!({})), Some(replica_set("3")), 0),
        (owned("p", "kai-scheduler", "PyTorchJob", json!({})), kai_group(), 60),
        (owned("p", "kai-scheduler", "PyTorchJob", json!({})), None, 3),
        (decoded_pod("p", "kai-scheduler", json!({})), kai_group(), 0),
    ] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set(pod.clone());
        if let Some(event) = event {
            cache.event(event);
        }
        let waited = (0..100).position(|_| {
            let is_assigned = !scheduler.take().is_empty();
            cache.pass(1);
            is_assigned
        });
        assert_eq!(waited, Some(seconds), "{pod:?}");
    }
}

#[test]
fn a_new_leader_does_not_make_a_pod_wait_for_its_group_again() {
    let (mut cache, mut scheduler) = Cache::leader();
    cache.event(replica_set("3"));
    cache.set(owned("p", "volcano", "ReplicaSet", json!({})));
    cache.pass(60);
    cache.decide_next(&mut scheduler, wait("full"));
    cache.write_all();
    let mut next = Cache::standby();
    next.event(replica_set("3"));
    next.set(cache.store().pod("p").unwrap().clone());
    assert_eq!(next.lead().take_keys(), ["pod/p"]);
}

#[test]
fn a_pod_that_requires_a_numa_policy_needs_a_kubelet_with_it_and_zones_that_fit() {
    let volcano = |policy: &str| json!({"volcano.sh/numa-topology-policy": policy});
    let koordinator =
        json!({"scheduling.koordinator.sh/numa-topology-spec": r#"{"numaTopologyPolicy": "Restricted"}"#});
    // The node has two zones of 2 CPUs.
    for (annotations, cpu, kubelet, fits) in [
        (volcano("single-numa-node"), "2", Some("single-numa-node"), true),
        (volcano("single-numa-node"), "3", Some("single-numa-node"), false),
        (volcano("single-numa-node"), "3", Some("none"), false),
        (volcano("single-numa-node"), "2", Some("restricted"), false),
        (volcano("single-numa-node"), "2", None, false),
        (volcano("restricted"), "2", Some("single-numa-node"), true),
        (volcano("best-effort"), "3", None, true),
        (koordinator.clone(), "3", Some("restricted"), true),
        (koordinator, "3", Some("best-effort"), false),
    ] {
        let (mut cache, mut scheduler) = Cache::leader();
        cache.set_node("a", "r1", 4000);
        if let Some(policy) = kubelet {
            let cpus = json!([{"name": "cpu", "capacity": "2", "allocatable": "2", "available": "2"}]);
            let zones =
                ["node-0", "node-1"].map(|name| json!({"name": name, "type": "Node", "resources": cpus}));
            let attributes = json!([{"name": "topologyManagerPolicy", "value": policy}]);
            let report = json!({"metadata": {"name": "a"}, "attributes": attributes, "zones": zones});
            cache.event(WatchEvent::Topology(updated(&report)));
        }
        let spec =
            json!({"schedulerName": "ullage", "containers": [{"resources": {"requests": {"cpu": cpu}}}]});
        let metadata = json!({"uid": "p", "annotations": annotations});
        let mut pod: Pod = ullage_k8s::decode(
            &json!({"metadata": metadata, "spec": spec, "status": {"qosClass": "Guaranteed"}}),
        )
        .unwrap();
        // The harness's nodes list only CPUs.
        let requests = pod.template.requests.filter(|name, _| name == "cpu");
        Arc::make_mut(&mut pod.template).requests = requests;
        cache.set(pod);
        let refusal = cache.decide_next(&mut scheduler, place(&[("p", "a")]));
        assert_eq!(refusal.is_none(), fits, "{annotations} {cpu} {kubelet:?}");
    }
}
