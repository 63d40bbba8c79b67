use super::*;
use crate::{
    devices::objects::{self, Layout},
    workload::objects::Scope,
};

/// Pods p0 to p7 have the GPUs of n0 in order, and p8 waits. The GPUs of n1 are too small.
fn right_result() -> Objects {
    let layout = Layout::new(2, 9, None).unwrap();
    let nodes = layout.nodes.iter().map(|node| serde_json::from_value(Scope::default().node(node)).unwrap());
    let slices = vec![objects::slice(0), objects::slice(1)];
    let mut result = Objects { nodes: nodes.collect(), pods: Vec::new(), slices, claims: Vec::new() };
    for index in 0..9 {
        let name = format!("p{index}");
        let (mut pod, mut claim) = (objects::pod(&name, "any"), objects::claim(&name));
        pod["metadata"]["uid"] = name.as_str().into();
        if let Some(gpu) = layout.free.get(index) {
            pod["spec"]["nodeName"] = "n0".into();
            claim["metadata"]["finalizers"] = json!([FINALIZER]);
            claim["status"] = gpu.status(&name, &name);
            claim["status"]["allocation"]["devices"]["results"][0]["device"] = format!("gpu-{index}").into();
        }
        result.pods.push(serde_json::from_value(pod).unwrap());
        result.claims.push(claim);
    }
    result
}

fn results(objects: &mut Objects) -> &mut Value {
    &mut objects.claims[0]["status"]["allocation"]["devices"]["results"]
}

fn bind(objects: &mut Objects, node: Option<&str>) {
    objects.pods[0].spec.as_mut().unwrap().node_name = node.map(Into::into);
}

#[test]
fn a_pod_may_wait_beside_free_devices_that_do_not_match() {
    let want = Audit { bound: 8, waiting: 1, gpus_allocated: 8, gpus: 16, findings: Vec::new() };
    assert_eq!(right_result().audit(9).unwrap(), want);
}

#[test]
fn each_wrong_result_is_found() {
    type Spoil = fn(&mut Objects);
    let cases: [(&str, Spoil); 15] = [
        ("p0 is bound to n0, but its claim is allocated 0 devices", |it| it.claims[0]["status"] = json!({})),
        ("is allocated 2 devices", |it| *results(it) = json!([results(it)[0], {"device": "more"}])),
        ("has gpu.nvidia.com/n0/gpu-8, which is in no slice", |it| results(it)[0]["device"] = "gpu-8".into()),
        ("has gpu.nvidia.com/n0/gpu-0, which is on n0", |it| bind(it, Some("n1"))),
        ("has gpu.nvidia.com/n1/gpu-0, which its selector rules out", |it| {
            bind(it, Some("n1"));
            results(it)[0]["pool"] = "n1".into();
        }),
        ("with admin access", |it| results(it)[0]["adminAccess"] = true.into()),
        ("does not select just that node", |it| {
            it.claims[0]["status"]["allocation"]["nodeSelector"] = Value::Null
        }),
        ("lacks the finalizer", |it| it.claims[0]["metadata"]["finalizers"] = json!(["another"])),
        ("is not reserved for", |it| it.claims[0]["status"]["reservedFor"] = Value::Null),
        ("is not reserved for", |it| it.claims[0]["status"]["reservedFor"][0]["uid"] = "older".into()),
        ("gpu.nvidia.com/n0/gpu-1 is allocated to both p0 and p1", |it| {
            results(it)[0]["device"] = "gpu-1".into()
        }),
        ("claim p0 is allocated, but its pod is not bound", |it| bind(it, None)),
        ("pod p0 is waiting, but fits on n0", |it| {
            bind(it, None);
            it.claims[0]["status"] = json!({});
        }),
        ("9 pods were created, but there are 8", |it| _ = it.pods.pop()),
        ("9 claims were created, but there are 8", |it| _ = it.claims.pop()),
    ];
    for (want, spoil) in cases {
        let mut objects = right_result();
        spoil(&mut objects);
        let findings = Vec::from_iter(objects.audit(9).unwrap().findings.iter().map(ToString::to_string));
        assert!(findings.iter().any(|finding| finding.contains(want)), "{want}: {findings:?}");
    }
}

#[test]
fn only_kube_scheduler_is_excused_and_only_for_a_device_given_twice() {
    let mut objects = right_result();
    results(&mut objects)[0]["device"] = "gpu-1".into();
    let mut audit = objects.audit(9).unwrap();
    assert_eq!(excuse_known_race(&SchedulerUnderTest::Ceiling, &mut audit), 0);
    assert_eq!(excuse_known_race(&SchedulerUnderTest::KubeScheduler(crate::Scoring::Default), &mut audit), 1);
    assert_eq!(audit.findings, [Finding::WouldFit { pod: "p8".into(), node: "n0".into() }]);
}
