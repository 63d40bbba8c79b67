use std::collections::BTreeSet;

use serde_json::json;

use super::*;
use crate::{Pod, SpecError, decode, group::InDialect, queue::InFormat};

/// For each row that waits: one of its keys, a value that waits, and one that does not if there is any.
const SAMPLES: &[(&str, &str, Option<&str>)] = &[
    ("volcano.sh/network-topology-highest-tier", "1", Some("")),
    ("volcano.sh/numa-topology-policy", "single-numa", Some("best-effort")),
    ("volcano.sh/gpu-number", "1", Some("0")),
    ("volcano.sh/device-topology", "nvlink", Some("")),
    ("volcano.sh/nodegroup-resource-limits", r#"{"a": {"cpu": 1}}"#, Some("{}")),
    ("quota.scheduling.koordinator.sh/tree-id", "a", Some("")),
    ("appgroup.diktyo.x-k8s.io", "shop", Some("")),
    ("gang.scheduling.koordinator.sh/groups", r#"["ns/g", "ns/h"]"#, Some(r#"["ns/g"]"#)),
    (
        "gang.scheduling.koordinator.sh/network-topology-spec",
        r#"{"gatherStrategy": [{"strategy": "PreferGather", "podCountMultiple": 2}]}"#,
        Some(r#"{"gatherStrategy": [{"strategy": "PreferGather"}]}"#),
    ),
    (
        "scheduling.koordinator.sh/numa-topology-spec",
        r#"{"singleNUMANodeExclusive": "Required"}"#,
        Some(r#"{"numaTopologyPolicy": "SingleNUMANode"}"#),
    ),
    (
        "scheduling.koordinator.sh/resource-spec",
        r#"{"requiredCPUBindPolicy": "FullPCPUs"}"#,
        Some(r#"{"preferredCPUBindPolicy": "FullPCPUs"}"#),
    ),
    ("scheduling.koordinator.sh/device-joint-allocate", r#"{"requiredScope": "SamePCIe"}"#, Some("[")),
    (
        "scheduling.koordinator.sh/gpu-partition-spec",
        r#"{"allocatePolicy": "Restricted"}"#,
        Some(r#"{"allocatePolicy": "BestEffort"}"#),
    ),
    (
        "scheduling.koordinator.sh/device-allocate-hint",
        r#"{"rdma": {"allocateStrategy": "ApplyForAll"}}"#,
        Some("{}"),
    ),
    ("koordinator.sh/rdma", "100", Some("0")),
    ("scheduling.koordinator.sh/reservation-affinity", "", None),
    ("scheduling.koordinator.sh/operating-mode", "Reservation", Some("Runnable")),
    ("scheduling.koordinator.sh/schedule-admission-*", "", None),
    (
        "spec.affinity.podGroupAntiAffinity.required",
        r#"[{"topologyKey": "rack"}]"#,
        Some(r#"[{"topologyKey": ""}]"#),
    ),
    ("godel.bytedance.com/pod-launcher", "node-manager", Some("kubelet")),
    ("godel.bytedance.com/hard-constraints", "NodeAffinity,LoadAware", Some("NodeAffinity:1, NodePorts")),
    ("spec.preemptionDelay", r#""5m0s""#, Some(r#""0s""#)),
    ("kai.scheduler/topology-required-placement", "rack", Some("")),
    ("gpu-fraction", "0.5", Some("plenty")),
    ("nvidia.com/mig-*", "1", Some("")),
];

fn pod_with(annotations: &Value, labels: &Value, requests: &Value) -> Value {
    json!({
        "metadata": {"annotations": annotations, "labels": labels, "ownerReferences": [{"kind": "Job"}]},
        "spec": {"containers": [{"resources": {"requests": requests}}]},
        "status": {"qosClass": "Guaranteed"},
    })
}

fn error_of_pod(pod: &Value) -> Option<SpecError> {
    decode::<Pod>(pod).unwrap().obstacle
}

fn error_of_group(project: &str, annotations: &Value, spec: &Value) -> Option<SpecError> {
    let group =
        json!({"metadata": {"namespace": "ns", "name": "g", "annotations": annotations}, "spec": spec});
    match project {
        "Gödel" => decode::<InDialect<0>>(&group).unwrap().0.obstacle,
        "scheduler-plugins" => decode::<InDialect<1>>(&group).unwrap().0.obstacle,
        "Volcano" => decode::<InDialect<2>>(&group).unwrap().0.obstacle,
        "Koordinator" => decode::<InDialect<3>>(&group).unwrap().0.obstacle,
        _ => decode::<InDialect<4>>(&group).unwrap().0.obstacle,
    }
}

/// Decodes an object that has only this key. `None` for a place that is not on a pod, a PodGroup or a queue.
fn error_with(project: &str, place: Place, key: &str, value: &str) -> Option<SpecError> {
    let (one, none) = (json!({key: value}), json!({}));
    match place {
        Place::Pod => error_of_pod(&pod_with(&one, &one, &none)),
        Place::PodAnnotation => error_of_pod(&pod_with(&one, &none, &none)),
        Place::PodLabel => error_of_pod(&pod_with(&none, &one, &none)),
        Place::Request => error_of_pod(&pod_with(&none, &none, &one)),
        Place::Group => error_of_group(project, &one, &none),
        Place::Field => {
            let nest = |inner: Value, name: &str| json!({name: inner});
            let object = key.rsplit('.').fold(serde_json::from_str(value).unwrap(), nest);
            error_of_group(project, &none, &object["spec"])
        }
        Place::Queue => {
            let queue = decode::<InFormat<1>>(&json!({"metadata": {"annotations": one}})).unwrap().0;
            queue.problem?.split_once(": Ullage does not support").and_then(|(key, _)| unsupported(key))
        }
        Place::Owner | Place::PriorityClass | Place::Node => None,
    }
}

fn unsupported(key: &str) -> Option<SpecError> {
    Some(SpecError::Unsupported(key.into()))
}

#[test]
fn every_key_that_waits_is_named_and_its_harmless_values_and_the_ignored_keys_run() {
    for (project, rows) in table::PROJECTS {
        for row in rows {
            for key in row.keys.iter().map(|key| key.replace('*', "x")) {
                let error = |value| error_with(project, row.place, &key, value);
                match row.treatment {
                    Treatment::Waits(_) => {
                        let &(_, waits, runs) =
                            SAMPLES.iter().find(|it| row.keys.contains(&it.0)).expect(&key);
                        assert_eq!(error(waits), unsupported(&key));
                        assert_eq!(runs.and_then(error), None, "{key}");
                    }
                    Treatment::Ignored => assert_eq!(error(r#""1""#).filter(is_unsupported), None, "{key}"),
                    Treatment::Honoured => {}
                }
            }
        }
    }
}

fn is_unsupported(error: &SpecError) -> bool {
    matches!(error, SpecError::Unsupported(_))
}

#[test]
fn a_key_waits_only_on_a_pod_that_it_could_harm() {
    const TIER: &str = "volcano.sh/network-topology-highest-tier";
    const NUMA: &str = "scheduling.koordinator.sh/numa-topology-spec";
    let none = json!({});
    let annotated = |annotations| pod_with(&annotations, &none, &none);
    let changed = |mut pod: Value, part: &str, key: &str, value: Value| {
        pod[part][key] = value;
        pod
    };
    let burstable = |pod| changed(pod, "status", "qosClass", json!("Burstable"));
    for pod in [
        changed(annotated(json!({"gpu-fraction": "0.5"})), "spec", "nodeName", json!("n")),
        pod_with(&none, &json!({"gpu-memory": "16"}), &none),
        pod_with(&json!({"gpu-memory": "16"}), &none, &json!({"nvidia.com/gpu": "1"})),
        pod_with(&json!({"nvidia.com/mig-1g.5gb": "1"}), &none, &json!({"nvidia.com/mig-1g.5gb": "1"})),
        pod_with(&none, &none, &json!({"huawei.com/Ascend310P": "1"})),
        annotated(json!({TIER: "1", "volcano.sh/network-topology-mode": "Soft"})),
        annotated(json!({TIER: "1", "scheduling.k8s.io/group-name": "g"})),
        changed(annotated(json!({TIER: "1"})), "metadata", "ownerReferences", json!([])),
        burstable(annotated(json!({"volcano.sh/numa-topology-policy": "odd"}))),
    ] {
        assert_eq!(error_of_pod(&pod), None, "{pod}");
    }
    let unaligned = burstable(annotated(json!({NUMA: r#"{"numaTopologyPolicy": "Restricted"}"#})));
    assert_eq!(error_of_pod(&unaligned), unsupported(NUMA));
}

#[test]
fn an_unknown_field_waits_by_name_unless_it_is_empty() {
    let empty = json!({"a": null, "b": "", "c": [], "d": {"e": 0}, "f": false, "queue": "q", "scheduleTimeoutSeconds": 9});
    for (project, _) in table::PROJECTS {
        assert_eq!(error_of_group(project, &json!({}), &empty), None);
        assert_eq!(error_of_group(project, &json!({}), &json!({"new": {"a": 1}})), unsupported("spec.new"));
    }
    for (project, spec, path) in [
        ("scheduler-plugins", json!({"minTaskMember": {"a": 1}}), "spec.minTaskMember"),
        (
            "Gödel",
            json!({"affinity": {"podGroupAffinity": {"new": true}}}),
            "spec.affinity.podGroupAffinity.new",
        ),
        ("KAI", json!({"subGroups": [{"name": "a"}, {"name": "b", "new": 1}]}), "spec.subGroups.new"),
    ] {
        assert_eq!(error_of_group(project, &json!({}), &spec), unsupported(path));
    }
}

/// The treatment, the place without its spaces and capitals, and the key.
type Line = [String; 3];

fn lines_in_manual(project: &str) -> BTreeSet<Line> {
    const MANUAL: &str = include_str!("../../../../../docs/using/migrating.md");
    let section = MANUAL.split("\n## ").find(|it| it.lines().next() == Some(project)).unwrap();
    let mut lines = BTreeSet::new();
    for row in section.lines().skip_while(|line| !line.starts_with("| Treatment")).skip(2) {
        let [_, treatment, place, keys, ..] = Vec::from_iter(row.split('|').map(str::trim))[..] else {
            break;
        };
        let mut key = String::new();
        for written in keys.split('`').skip(1).step_by(2) {
            key = match written.strip_prefix('…') {
                Some(rest) => key[..key.rfind('/').unwrap()].to_owned() + rest,
                None => written.to_owned(),
            };
            let place = place.replace("PodGroup", "Group").replace(' ', "").to_lowercase();
            lines.insert([treatment.into(), place, key.clone()]);
        }
    }
    lines
}

#[test]
fn the_manual_has_the_same_table() {
    for (project, rows) in table::PROJECTS {
        let mut lines = BTreeSet::new();
        for Row { place, treatment, keys } in rows {
            let treatment = match treatment {
                Treatment::Honoured => "Honoured",
                Treatment::Waits(_) => "Waits",
                Treatment::Ignored => "Ignored",
            };
            lines.extend(
                keys.iter().map(|&key| [treatment.into(), format!("{place:?}").to_lowercase(), key.into()]),
            );
        }
        let differences = Vec::from_iter(lines.symmetric_difference(&lines_in_manual(project)).cloned());
        assert_eq!(differences, [] as [Line; 0], "{project}");
    }
}
