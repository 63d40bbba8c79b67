use serde_json::{Value, json};

use super::ResourceQuota;
use crate::{Pod, annotations, decode};

/// A member of a gang. `more` adds to its spec.
fn member(more: Value) -> Pod {
    let requests = json!({"cpu": "1500m", "memory": "2Gi", "nvidia.com/gpu": "2", "hugepages-2Mi": "4Mi"});
    let limits = json!({"cpu": "4", "nvidia.com/gpu": "2"});
    let mut spec = json!({"containers": [{"resources": {"requests": requests, "limits": limits}}]});
    spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let annotations = json!({annotations::GROUP: "g", annotations::MIN_MEMBER: "2"});
    let metadata = json!({"name": "p", "namespace": "ns", "annotations": annotations});
    decode(&json!({"metadata": metadata, "spec": spec, "status": {"qosClass": "Burstable"}})).unwrap()
}

fn quota(spec: Value, key: &str, used: &str, hard: &str) -> ResourceQuota {
    let status = json!({"hard": {key: hard}, "used": {key: used}});
    decode(&json!({"metadata": {"name": "q"}, "spec": spec, "status": status})).unwrap()
}

#[test]
fn each_key_counts_what_kubernetes_counts_for_it() {
    let pod = member(json!({}));
    for (key, used, hard, want) in [
        ("pods", "3", "3", Some("1 more, with 3 of 3 used")),
        ("pods", "2", "3", None),
        ("count/pods", "0", "0", Some("1 more, with 0 of 0 used")),
        ("cpu", "9", "10", Some("1500m more, with 9 of 10 used")),
        ("requests.cpu", "8500m", "10", None),
        ("limits.cpu", "7", "10", Some("4 more, with 7 of 10 used")),
        ("requests.memory", "12Gi", "8Gi", Some("2Gi more, with 12Gi of 8Gi used")),
        ("limits.memory", "12Gi", "8Gi", None),
        ("requests.nvidia.com/gpu", "7", "8", Some("2 more, with 7 of 8 used")),
        ("hugepages-2Mi", "2Mi", "4Mi", Some("4Mi more, with 2Mi of 4Mi used")),
        ("limits.nvidia.com/gpu", "0", "1", None),
        ("nvidia.com/gpu", "0", "1", None),
        ("requests.pods", "0", "0", None),
        ("requests.storage", "1Gi", "1Gi", None),
        ("services", "1", "1", None),
        ("cpu", "0", "1e40", None),
    ] {
        let want = Vec::from_iter(want.map(|amounts| format!("{key}: {amounts}")));
        assert_eq!(quota(json!({}), key, used, hard).exceeded_by(Some(&pod)), want, "{key} {used} {hard}");
    }
}

#[test]
fn limits_add_up_as_requests_do_but_overhead_adds_only_to_a_limit_that_is_set() {
    let init =
        |policy: &str, cpu: &str| json!({"restartPolicy": policy, "resources": {"limits": {"cpu": cpu}}});
    for (more, want) in [
        (json!({"initContainers": [init("Always", "1"), init("", "2")]}), 5000),
        (json!({"initContainers": [init("Always", "1"), init("", "6")]}), 7000),
        (json!({"resources": {"limits": {"cpu": "9"}}}), 9000),
        (json!({"overhead": {"cpu": "250m", "memory": "1Gi"}}), 4250),
    ] {
        assert_eq!(member(more.clone()).limits, [("cpu", want), ("nvidia.com/gpu", 2)].into(), "{more}");
    }
}

#[test]
fn a_quota_counts_only_the_pods_in_all_of_its_scopes() {
    let class = |operator: &str| {
        let expression = json!({"scopeName": "PriorityClass", "operator": operator, "values": ["high"]});
        json!({"scopeSelector": {"matchExpressions": [expression]}})
    };
    let term = json!({"podAffinityTerm": {"namespaces": ["ns"]}});
    let affinity = json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}});
    let pods = [
        member(json!({})),
        member(json!({"activeDeadlineSeconds": 60, "priorityClassName": "high"})),
        member(json!({"affinity": affinity, "priorityClassName": "low"})),
    ];
    for (spec, want) in [
        (json!({}), [true, true, true]),
        (json!({"scopes": ["Terminating"]}), [false, true, false]),
        (json!({"scopes": ["NotTerminating", "NotBestEffort"]}), [true, false, true]),
        (json!({"scopes": ["BestEffort"]}), [false, false, false]),
        (json!({"scopes": ["CrossNamespacePodAffinity"]}), [false, false, true]),
        (json!({"scopes": ["PriorityClass"]}), [false, true, true]),
        (class("In"), [false, true, false]),
        (class("NotIn"), [true, false, true]),
        (class("DoesNotExist"), [true, false, false]),
        (json!({"scopes": ["FromANewerKubernetes"]}), [false, false, false]),
    ] {
        let quota = quota(spec.clone(), "pods", "1", "1");
        assert_eq!(pods.each_ref().map(|pod| !quota.exceeded_by(Some(pod)).is_empty()), want, "{spec}");
    }
}

#[test]
fn nothing_is_claimed_without_a_status_or_of_an_unknown_pod() {
    let pod = member(json!({}));
    for status in [json!({}), json!({"hard": {"pods": "0"}})] {
        let object = json!({"metadata": {}, "spec": {"hard": {"pods": "0"}}, "status": status});
        assert_eq!(decode::<ResourceQuota>(&object).unwrap().exceeded_by(Some(&pod)), [""; 0]);
    }
    assert_eq!(quota(json!({}), "pods", "1", "1").exceeded_by(None).len(), 1);
    assert_eq!(quota(json!({}), "cpu", "1", "1").exceeded_by(None), [""; 0]);
    assert_eq!(quota(json!({"scopes": ["NotTerminating"]}), "pods", "1", "1").exceeded_by(None), [""; 0]);
}
