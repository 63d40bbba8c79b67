use serde_json::json;

use super::{QueueFormat::*, *};
use crate::{Pod, decode, group::InDialect};

const GPU: &str = "nvidia.com/gpu";

pub(super) fn object(format: QueueFormat, object: &Value) -> QueueObject {
    match format {
        Ullage => decode::<InFormat<0>>(object).unwrap().0,
        Volcano => decode::<InFormat<1>>(object).unwrap().0,
        Kai => decode::<InFormat<2>>(object).unwrap().0,
        Koordinator => decode::<InFormat<3>>(object).unwrap().0,
        SchedulerPlugins => decode::<InFormat<4>>(object).unwrap().0,
    }
}

fn valid(format: QueueFormat, metadata: Value, spec: Value) -> QueueSpec {
    let queue = object(format, &json!({"metadata": metadata, "spec": spec}));
    assert_eq!(queue.problem, None);
    queue.spec
}

fn koordinator_key(name: &str) -> String {
    format!("quota.scheduling.koordinator.sh/{name}")
}

#[test]
fn every_field_of_our_own_queue_is_read_and_each_is_optional() {
    assert_eq!(valid(Ullage, json!({}), Value::Null), QueueSpec::default());
    let spec = json!({
        "parent": "research",
        "guaranteed": {GPU: 16, "cpu": 0.5},
        "reserved": {GPU: "2"},
        "limit": {GPU: 64.9, "memory": "1Gi", "cpu": 0},
        "weight": 0.25,
        "namespaces": ["vision", "audio", "vision"],
        "minRuntime": "1h30m",
        "pools": [{"name": "h100", "nodeSelector": {"gpu": "h100"}, "guaranteed": {GPU: 8}, "reserved": {GPU: 1}, "limit": {GPU: 9}}],
    });
    let pool = PoolSpec {
        name: "h100".into(),
        node_selector: [(Name::from("gpu"), Name::from("h100"))].into_iter().collect(),
        guaranteed: [(GPU, 8)].into(),
        reserved: [(GPU, 1)].into(),
        limit: [(GPU, 9)].into(),
    };
    let wanted = QueueSpec {
        parent: Some("research".into()),
        guaranteed: [(GPU, 16), ("cpu", 500)].into(),
        reserved: [(GPU, 2)].into(),
        limit: [(GPU, 64), ("memory", 1 << 30), ("cpu", 0)].into(),
        weight: 0.25,
        namespaces: vec!["audio".into(), "vision".into()],
        default_for: vec!["audio".into(), "vision".into()],
        min_runtime: Some(Duration::from_secs(5400)),
        pools: vec![pool],
        ..QueueSpec::default()
    };
    assert_eq!(valid(Ullage, json!({}), spec), wanted);
    assert_eq!(valid(Ullage, json!({}), json!({"weight": 0})).weight, 0.0);
    for (text, seconds) in [("0", 0), ("0s", 0), ("1.5h", 5400), ("2d", 172_800)] {
        let spec = valid(Ullage, json!({}), json!({"minRuntime": text}));
        assert_eq!(spec.min_runtime, Some(Duration::from_secs(seconds)));
    }
}

#[test]
fn volcanos_fields_have_its_defaults() {
    let blank =
        json!({"parent": "root", "weight": 0, "guarantee": {}, "dequeueStrategy": "traverse", "new": false});
    assert_eq!(valid(Volcano, json!({}), blank), QueueSpec::default());
    assert!(valid(Volcano, json!({"name": "root"}), json!({})).is_root);
    let spec = json!({
        "parent": "eng", "weight": 3, "priority": 7, "reclaimable": false,
        "deserved": {"cpu": 4, GPU: 0},
        "guarantee": {"resource": {"cpu": 1}},
        "capability": {"cpu": 0, "memory": "0", GPU: 0, "pods": 9},
        "affinity": {"nodeGroupAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": ["a"]}},
    });
    let wanted = QueueSpec {
        parent: Some("eng".into()),
        guaranteed: [("cpu", 4000)].into(),
        reserved: [("cpu", 1000)].into(),
        limit: [(GPU, 0), ("pods", 9)].into(),
        weight: 3.0,
        order: 7,
        is_reclaimable: false,
        namespaces: vec!["a".into(), "b".into()],
        ..QueueSpec::default()
    };
    assert_eq!(valid(Volcano, json!({"annotations": {"ullage.dev/namespaces": "b, a,"}}), spec), wanted);
    for (state, is_closed) in
        [("", false), ("Open", false), ("Closing", true), ("Closed", true), ("Unknown", true)]
    {
        let queue = object(Volcano, &json!({"metadata": {}, "status": {"state": state}}));
        assert_eq!(queue.spec.is_closed, is_closed, "{state}");
    }
}

#[test]
fn kais_amounts_are_in_its_own_units_and_an_absent_limit_allows_nothing() {
    let bare = valid(Kai, json!({}), json!({}));
    assert_eq!(bare.limit, [("cpu", 0), ("memory", 0), (GPU, 0), ("amd.com/gpu", 0)].into());
    assert!(bare.guaranteed.is_empty() && bare.tier == 0 && bare.guarantee_limits_non_preemptible);
    assert_eq!(Vec::from_iter(bare.weights.iter().map(|(_, weight)| *weight)), [0.0; 4]);

    let resources = json!({
        "gpu": {"quota": 2.5, "limit": 4, "overQuotaWeight": 2},
        "cpu": {"quota": -1, "limit": -1},
        "memory": {"quota": 0.3, "limit": 4.1},
    });
    let spec = json!({
        "parentQueue": "dept", "priority": 90, "resources": resources, "reclaimMinRuntime": "1m", "preemptMinRuntime": "5s",
    });
    let spec = valid(Kai, json!({}), spec);
    assert_eq!(
        spec.guaranteed,
        [(GPU, 2), ("amd.com/gpu", 2), ("cpu", i64::MAX), ("memory", 300_000)].into()
    );
    // 4.1 times a million is just below 4,100,000 in floating point.
    assert_eq!(spec.limit, [(GPU, 4), ("amd.com/gpu", 4), ("memory", 4_100_000)].into());
    assert!(spec.weights.contains(&("amd.com/gpu".into(), 2.0)));
    assert_eq!((spec.parent.as_deref(), spec.tier, spec.order), (Some("dept"), -10, -10));
    assert_eq!([spec.min_runtime, spec.min_runtime_within], [60, 5].map(|it| Some(Duration::from_secs(it))));
}

#[test]
fn elastic_quotas_claim_their_namespaces_and_koordinators_has_a_tree_and_weights() {
    let spec = json!({"min": {GPU: 2}, "max": {GPU: 8}});
    let plain = QueueSpec { guaranteed: [(GPU, 2)].into(), limit: [(GPU, 8)].into(), ..QueueSpec::default() };
    let own = vec![Name::from("team")];
    assert_eq!(
        valid(SchedulerPlugins, json!({"name": "q", "namespace": "team"}), spec.clone()),
        QueueSpec { namespaces: own.clone(), default_for: own, ..plain.clone() }
    );

    let plain =
        QueueSpec { weights: vec![(GPU.into(), 8.0)], guarantee_limits_non_preemptible: true, ..plain };
    let metadata = json!({
        "name": "q", "namespace": "team",
        "labels": {koordinator_key("parent"): "koordinator-root-quota", koordinator_key("tree-id"): ""},
        "annotations": {koordinator_key("shared-weight"): r#"{"cpu": "0"}"#},
    });
    assert_eq!(valid(Koordinator, metadata, spec.clone()), plain);
    let metadata = json!({
        "name": "team", "namespace": "team",
        "labels": {koordinator_key("parent"): "dept", koordinator_key("allow-lent-resource"): "false"},
        "annotations": {koordinator_key("shared-weight"): r#"{"nvidia.com/gpu": 3}"#, koordinator_key("namespaces"): r#"["a"]"#},
    });
    let wanted = QueueSpec {
        parent: Some("dept".into()),
        reserved: [(GPU, 2)].into(),
        weights: vec![(GPU.into(), 3.0)],
        default_for: vec!["a".into(), "team".into()],
        ..plain
    };
    assert_eq!(valid(Koordinator, metadata, spec), wanted);

    let endless = json!({"max": {"cpu": "1844674407370955161"}});
    let default = valid(Koordinator, json!({"name": "koordinator-default-quota"}), endless);
    assert_eq!(default, QueueSpec { tier: 1, ..QueueSpec::default() });
    assert!(valid(Koordinator, json!({"name": "koordinator-root-quota"}), json!({})).is_root);
}

#[test]
fn a_field_that_is_wrong_or_unsupported_is_named() {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let pool = |name: &str, selector: Value| json!({"name": name, "nodeSelector": selector});
    let many = Value::from_iter((0..65).map(|index| (format!("a.b/{index}"), 1)));
    for (format, spec, wanted) in [
        (Ullage, json!({"limits": {GPU: 0}}), "spec.limits: unknown field"),
        (Ullage, json!({"guarantee": {}}), "spec.guarantee: unknown field"),
        (Ullage, json!("text"), "spec: invalid type"),
        (Ullage, json!({"limit": 4}), "spec.limit: invalid type"),
        (Ullage, json!({"limit": {"cpu": "lots"}}), "spec.limit.cpu: \"lots\" is not a quantity"),
        (Ullage, json!({"reserved": {GPU: -1}}), "spec.reserved.nvidia.com/gpu: \"-1\" is negative"),
        (Ullage, json!({"guaranteed": {"cpu": "1e30"}}), "spec.guaranteed.cpu: \"1e30\" is too large"),
        (Ullage, json!({"limit": {"gpu": 1}}), "spec.limit.gpu: expected a resource"),
        (
            Ullage,
            json!({"limit": {"requests.nvidia.com/gpu": 1}}),
            "spec.limit.requests.nvidia.com/gpu: expected",
        ),
        (Ullage, json!({"limit": many}), "spec.limit: it has more than 64"),
        (Ullage, json!({"weight": -1}), "spec.weight: expected a number from 0"),
        (Ullage, json!({"weight": 1e308}), "spec.weight: expected a number from 0"),
        (Ullage, json!({"weight": "2"}), "spec.weight: invalid type"),
        (Ullage, json!({"minRuntime": "-1m"}), "spec.minRuntime: expected a duration"),
        (Ullage, json!({"minRuntime": "10"}), "spec.minRuntime: expected a duration"),
        (Ullage, json!({"namespaces": ["team-*"]}), "spec.namespaces: \"team-*\" is not"),
        (Ullage, json!({"pools": [{"nodeSelector": {"a": "b"}}]}), "spec.pools[0].name: a pool needs"),
        (Ullage, json!({"pools": [{"name": "a", "limits": {}}]}), "spec.pools[0].limits: unknown field"),
        (Ullage, json!({"pools": [pool("a", json!({}))]}), "spec.pools[0].nodeSelector: expected from 1"),
        (Ullage, json!({"pools": [pool("a", json!({"a": "b,c=d"}))]}), "spec.pools[0].nodeSelector: \"a\""),
        (
            Ullage,
            json!({"pools": [pool("a", json!({"ullage:x": "b"}))]}),
            "spec.pools[0].nodeSelector: \"ullage:x\"",
        ),
        (
            Ullage,
            json!({"pools": [pool("a", json!({"matchLabels": {}}))]}),
            "spec.pools[0].nodeSelector: invalid",
        ),
        (
            Ullage,
            json!({"pools": [pool("a", json!({"a": "b"})), pool("b", json!({"a": "b"}))]}),
            "spec.pools[1]: the pool a has the same",
        ),
        (Volcano, json!({"capabilty": {"cpu": 1}}), "spec.capabilty: unknown field"),
        (Volcano, json!({"guarantee": {"cpu": 1}}), "spec.guarantee.cpu: unknown field"),
        (
            Volcano,
            json!({"capability": {"deviceclass/gpu": 1}}),
            "spec.capability.deviceclass/gpu: Ullage does not",
        ),
        (
            Volcano,
            json!({"affinity": {"nodeGroupAffinity": {REQUIRED: ["a"]}}}),
            "spec.affinity.nodeGroupAffinity.req",
        ),
        (
            Volcano,
            json!({"affinity": {"nodeGroupAntiAffinity": {REQUIRED: ["a"]}}}),
            "spec.affinity.nodeGroupAnti",
        ),
        (Kai, json!({"resources": {"gpu": {"limit": -2}}}), "spec.resources.gpu.limit: expected -1"),
        (Kai, json!({"resources": {"cpu": {"quota": "2"}}}), "spec.resources.cpu.quota: invalid type"),
        (Kai, json!({"reclaimMinRuntime": "soon"}), "spec.reclaimMinRuntime: expected a duration"),
        (SchedulerPlugins, json!({"max": {"cpu{a=b}": 1}}), "spec.max.cpu{a=b}: expected a resource"),
    ] {
        let problem = object(format, &json!({"metadata": {}, "spec": spec})).problem.expect(wanted);
        assert!(problem.starts_with(wanted), "{problem}");
    }
    for (format, place, key, value) in [
        (Koordinator, "labels", koordinator_key("tree-id"), "a"),
        (Koordinator, "annotations", koordinator_key("namespaces"), "a,b"),
        (Koordinator, "annotations", koordinator_key("shared-weight"), "{"),
        (Volcano, "annotations", "volcano.sh/nodegroup-resource-limits".into(), r#"{"a": {"cpu": 1}}"#),
        (Kai, "annotations", "ullage.dev/namespaces".into(), " "),
        (Kai, "annotations", "ullage.dev/namespaces".into(), r#"["a"]"#),
        (Ullage, "annotations", "ullage.dev/namespaces".into(), "a"),
    ] {
        let problem = object(format, &json!({"metadata": {place: {&key: value}}})).problem.expect(&key);
        assert!(problem.starts_with(&key), "{problem}");
    }
}

#[test]
fn a_queue_with_a_problem_keeps_its_other_fields() {
    let spec = json!({"parent": "p", "limit": {"cpu": "x", GPU: 4}, "weight": -1, "namespaces": ["a", "B"], "minRuntime": "1s"});
    let spec = object(Ullage, &json!({"metadata": {}, "spec": spec})).spec;
    assert_eq!((spec.parent.as_deref(), spec.limit, spec.weight), (Some("p"), [(GPU, 4)].into(), 1.0));
    assert_eq!((spec.default_for, spec.min_runtime), (vec!["a".into()], Some(Duration::from_secs(1))));
}

fn keys(names: &[QueueName]) -> Vec<Name> {
    names.iter().map(|it| it.format.key(&it.name)).collect()
}

#[test]
fn pods_and_groups_name_queues_in_order_and_never_a_default() {
    let of_pod = |scheduler: &str, labels: Value, annotations: Value| {
        let metadata = json!({"labels": labels, "annotations": annotations});
        keys(
            &decode::<Pod>(&json!({"metadata": metadata, "spec": {"schedulerName": scheduler}}))
                .unwrap()
                .queue_names,
        )
    };
    let labels = |[ours, kai, koordinator]: [&str; 3]| json!({QUEUE_LABEL: ours, "kai.scheduler/queue": kai, koordinator_key("name"): koordinator, "project": "p"});
    let volcano = |name| json!({"scheduling.volcano.sh/queue-name": name});
    assert_eq!(
        of_pod("kai-scheduler", labels(["a", "c", "d"]), volcano("b")),
        ["a", "volcano/b", "kai/c", "koordinator/d"]
    );
    let defaults = labels(["default", "default-queue", "koordinator-default-quota"]);
    assert!(of_pod("kai-scheduler", defaults, volcano("default")).is_empty());
    assert_eq!(of_pod("kai-scheduler", labels(["", "", ""]), json!({})), ["kai/p"]);
    assert!(of_pod("ullage", json!({"project": "p"}), json!({})).is_empty());
    assert_eq!(
        of_pod("", json!({"volcano.sh/queue-name": "b"}), json!({QUEUE_LABEL: "a"})),
        ["a", "volcano/b"]
    );

    // An invalid PodGroup's running members still need their queue.
    let group = json!({"metadata": {"labels": {QUEUE_LABEL: "a"}}, "spec": {"queue": "b", "minMember": -1}});
    assert_eq!(keys(&decode::<InDialect<1>>(&group).unwrap().0.terms.queue_names), ["a"]);
    assert_eq!(keys(&decode::<InDialect<2>>(&group).unwrap().0.terms.queue_names), ["a", "volcano/b"]);
    assert_eq!(keys(&decode::<InDialect<4>>(&group).unwrap().0.terms.queue_names), ["a", "kai/b"]);
}
