use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use ullage_model::resources::RECLAIMED_MEMORY;
use ullage_proto::plugin::{GetReportContentResponse, ReportContent, ReportField};

use super::*;
use crate::{
    parse::tests::{field, registry},
    store::tests::store,
};

const PREFIX: &str = "node.katalyst.kubewharf.io";

fn report(fields: Vec<ReportField>) -> GetReportContentResponse {
    GetReportContentResponse { content: vec![ReportContent::for_cnr(fields)], ..Default::default() }
}

/// One plugin for each value, named in the order given.
fn contributions(label: &str, values: &[Value]) -> Vec<Contribution> {
    let store = store();
    for (index, value) in values.iter().enumerate() {
        store.plugin(&format!("p{index}")).report(&report(vec![field(label, value)]));
    }
    assert_eq!(store.current().len(), values.len(), "a value was refused");
    store.current()
}

fn merged(label: &str, values: &[Value]) -> Value {
    merge(&contributions(label, values)).0[label].clone()
}

fn written(stored: &Value, contributions: &[Contribution]) -> Value {
    let registry = registry();
    let owner = Owner::Node { name: "n".into(), uid: "u".into() };
    super::object(
        registry.reporters().next().unwrap(),
        stored,
        &merge(contributions).0,
        &Ownership::of(stored),
        &owner,
    )
}

fn zone(kind: &str, name: &str, mut rest: Value) -> Value {
    (rest["type"], rest["name"]) = (kind.into(), name.into());
    rest
}

#[test]
fn lists_are_appended_and_maps_and_objects_are_merged() {
    let [memory, cpu] =
        [("memory", "10Gi"), ("cpu", "10")].map(|(n, q)| json!({"propertyName": n, "propertyQuantity": q}));
    assert_eq!(merged("Spec.NodeResourceProperties", &[json!([memory]), json!([cpu])]), json!([memory, cpu]));
    assert_eq!(
        merged("Metadata.Labels", &[json!({"cc": "dd"}), json!({"aa": "bb"})]),
        json!({"aa": "bb", "cc": "dd"})
    );
    let amounts = json!({"cpu": "10", "memory": "10"});
    let resources =
        merged("Status.Resources", &[json!({"allocatable": amounts}), json!({"capacity": amounts})]);
    assert_eq!(resources, json!({"allocatable": amounts, "capacity": amounts}));
}

#[test]
fn within_a_zone_lists_are_sorted_and_the_earlier_value_wins() {
    let attribute = |name, value| json!({"name": name, "value": value});
    let allocation = |consumer, requests| json!({"consumer": consumer, "requests": requests});
    let cpu = json!({"cpu": "10"});
    let memory = json!({"memory": "10"});
    for (key, first, second, want) in [
        (
            "attributes",
            attribute("bb", "b"),
            attribute("aa", "a"),
            json!([attribute("aa", "a"), attribute("bb", "b")]),
        ),
        ("attributes", attribute("aa", "a-1"), attribute("aa", "a"), json!([attribute("aa", "a-1")])),
        (
            "allocations",
            allocation("bb", &cpu),
            allocation("aa", &cpu),
            json!([allocation("aa", &cpu), allocation("bb", &cpu)]),
        ),
        (
            "allocations",
            allocation("aa", &memory),
            allocation("aa", &cpu),
            json!([allocation("aa", &json!({"cpu": "10", "memory": "10"}))]),
        ),
    ] {
        let zones = [first, second].map(|item| json!([zone("Numa", "0", json!({key: [item]}))]));
        assert_eq!(merged("Status.TopologyZone", &zones)[0][key], want);
    }
    let zones =
        [("Socket", "0"), ("Numa", "2"), ("Numa", "10")].map(|(kind, name)| zone(kind, name, json!({})));
    assert_eq!(merged("Status.TopologyZone", &[json!(zones)]), json!([zones[2], zones[1], zones[0]]));
}

#[test]
fn zones_are_merged_at_every_depth_and_are_never_added_up() {
    let numa = |name, has: Value, requests: Value| {
        zone(
            "Numa",
            name,
            json!({"resources": {"allocatable": has}, "allocations": [{"consumer": "pod-1", "requests": requests}]}),
        )
    };
    let socket = |name, numa: &Value| zone("Socket", name, json!({"children": [numa]}));
    let size = json!({"cpu": "24", "memory": "32G"});
    let other = socket("1", &zone("Numa", "1", json!({"resources": {"allocatable": size}})));
    let nic = json!([zone("NIC", "eth0", json!({"resources": {"allocatable": {"nic": "10G"}}}))]);
    let first = numa("0", size, json!({"cpu": "12", "memory": "12G"}));
    let mut second = numa("0", json!({"gpu": "2"}), json!({"gpu": "1"}));
    let mut want = numa(
        "0",
        json!({"cpu": "24", "memory": "32G", "gpu": "2"}),
        json!({"cpu": "12", "memory": "12G", "gpu": "1"}),
    );
    (second["children"], want["children"]) = (nic.clone(), nic);
    let reports = [json!([socket("0", &first), other]), json!([other, socket("0", &second)])];
    let (merged, conflicts) = merge(&contributions("Status.TopologyZone", &reports));
    assert_eq!((&merged["Status.TopologyZone"], conflicts), (&json!([socket("0", &want), other]), vec![]));
}

#[test]
fn a_conflict_names_the_place_and_both_plugins() {
    let amounts = [json!({"y": 1}), json!({"x": "1Ki"}), json!({"x": 1024}), json!({"x": 2})];
    let (merged, conflicts) =
        merge(&contributions("Status.Resources", &amounts.map(|a| json!({"allocatable": a}))));
    assert_eq!(merged["Status.Resources"]["allocatable"]["x"], "1Ki");
    let want =
        Conflict { path: "Status.Resources.allocatable[x]".into(), winner: "p1".into(), loser: "p3".into() };
    assert_eq!(conflicts, [want]);
}

#[test]
fn only_what_was_reported_is_cleared() {
    let stored = json!({
        "metadata": {"annotations": {"theirs": "x"}, "ownerReferences": [{"kind": "Node", "uid": "old"}, {"uid": "c", "controller": true}]},
        "spec": {"nodeResourceProperties": [{"propertyName": "cpu"}]},
        "status": {"resources": {"allocatable": {"a/b": "1", RECLAIMED_MEMORY: "1"}}},
    });
    let mut reported = contributions("Metadata.Annotations", &[json!({"cc": "dd"})]);
    reported.extend(contributions("Status.TopologyZone", &[json!([zone("Numa", "0", json!({}))])]));
    let during = written(&stored, &reported);
    assert_eq!(
        (&during["metadata"]["annotations"]["cc"], &during["status"]["topologyZone"][0]["name"]),
        (&json!("dd"), &json!("0"))
    );

    let after = written(&during, &[]);
    assert_eq!(after["metadata"]["annotations"], json!({"theirs": "x", annotations::LEASE: "ns/lease"}));
    assert_eq!(
        (&after["spec"], &after["status"]),
        (&stored["spec"], &json!({"resources": {"allocatable": {"a/b": "1"}}}))
    );
    let node = json!({"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "u", "controller": false});
    assert_eq!(after["metadata"]["ownerReferences"], json!([{"uid": "c", "controller": true}, node]));
}

#[test]
fn other_writers_taints_survive_and_ours_are_cleared() {
    let taint = |key: &str, value| json!({"key": key, "value": value, "effect": "NoSchedule", "qosLevel": "reclaimed_cores"});
    let stale = taint(&format!("{PREFIX}/key1"), "v");
    let ours = taint(&format!("{PREFIX}/key2"), "v");
    let preferred = json!({"key": "key2", "effect": "PreferNoSchedule"});
    let theirs = taint("same", "theirs");
    let stored = json!({"spec": {"taints": [stale, preferred, theirs]}});
    assert_eq!(written(&stored, &[])["spec"], stored["spec"]);
    let reported = json!([ours, taint("same", "ours"), taint("unprefixed", "v")]);
    let during = written(&stored, &contributions("Spec.Taints", &[reported]));
    assert_eq!(during["spec"]["taints"], json!([preferred, ours, theirs, taint("unprefixed", "v")]));
    assert_eq!(written(&during, &[])["spec"]["taints"], json!([preferred, theirs]));
}

const PLUGINS: usize = 4;

/// A field's label and its JSON text.
type FieldText = (&'static str, String);

/// Uses few names and values, so that plugins collide often.
fn valid_field() -> impl Strategy<Value = FieldText> {
    (0..7u8, prop::array::uniform3(0..3u8)).prop_map(|(choice, digits)| {
        let [a, b, c] = digits.map(|digit| digit.to_string());
        let numa = zone(
            "Numa",
            &b,
            json!({"resources": {"capacity": {&a: c}}, "attributes": [{"name": a, "value": c}]}),
        );
        let (label, value) = match choice {
            0 => ("Metadata.Labels", json!({a: b})),
            1 => ("Metadata.Annotations", json!({a: b})),
            2 => ("Spec.NodeResourceProperties", json!([{"propertyName": a, "propertyQuantity": b}])),
            3 => ("Spec.Taints", json!([{"key": a, "value": b, "effect": "NoSchedule"}])),
            4 => ("Status.Resources", json!({"allocatable": {a: b}})),
            5 => ("Status.TopologyPolicy", json!(a)),
            _ => ("Status.TopologyZone", json!([zone("Socket", &a, json!({"children": [numa]}))])),
        };
        (label, value.to_string())
    })
}

fn any_field() -> impl Strategy<Value = FieldText> {
    prop_oneof![4 => valid_field(), 1 => valid_field().prop_map(|(label, _)| (label, "{garbage".into()))]
}

/// One plugin's reports in order. The last is valid, and the two before it may not be.
fn history() -> impl Strategy<Value = [Vec<FieldText>; 3]> {
    (vec(any_field(), 0..5), vec(any_field(), 0..5), vec(valid_field(), 0..5)).prop_map(Into::into)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_order_in_which_reports_arrive_never_changes_the_object(
        histories in vec(history(), PLUGINS),
        order in Just(Vec::from_iter((0..3 * PLUGINS).map(|turn| turn % PLUGINS))).prop_shuffle(),
        writes in vec(any::<bool>(), 3 * PLUGINS),
    ) {
        check_order(&histories, &order, &writes);
    }
}

/// At each turn one plugin in `order` sends its next report, and then the object is written if `writes` says so.
fn check_order(histories: &[[Vec<FieldText>; 3]], order: &[usize], writes: &[bool]) {
    let theirs = json!({"metadata": {"labels": {"theirs": "x"}}, "spec": {"taints": [{"key": "theirs"}]}, "status": {}});
    let report_of =
        |fields: &[FieldText]| report(fields.iter().map(|(label, text)| field(label, text)).collect());
    // Only each plugin's last report, all in one write.
    let fresh = store();
    for (plugin, [.., last]) in histories.iter().enumerate() {
        fresh.plugin(&plugin.to_string()).report(&report_of(last));
    }

    let store = store();
    let mut object = theirs.clone();
    let mut sent = [0; PLUGINS];
    for (&plugin, &is_written) in order.iter().zip(writes) {
        store.plugin(&plugin.to_string()).report(&report_of(&histories[plugin][sent[plugin]]));
        sent[plugin] += 1;
        if is_written {
            object = written(&object, &store.current());
        }
    }
    assert_eq!(written(&object, &store.current()), written(&theirs, &fresh.current()));
    assert_eq!(merge(&store.current()).1, merge(&fresh.current()).1);
}
