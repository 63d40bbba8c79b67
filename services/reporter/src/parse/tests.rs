use std::sync::Arc;

use serde_json::json;
use ullage_proto::plugin::{GroupVersionKind, ReportField};

use super::*;
use crate::{kinds::INITIALISERS, registry::Context};

pub(crate) fn registry() -> Arc<Registry> {
    Arc::new(Registry::new(&INITIALISERS, &Context { lease: "ns/lease".into() }, &[]).unwrap())
}

/// A reported field, from a label such as `Status.Resources`.
pub(crate) fn field(label: &str, json: impl ToString) -> ReportField {
    let (part, name) = label.split_once('.').unwrap_or(("Spec", label));
    let field_type = FieldType::from_str_name(part).unwrap().into();
    ReportField { field_type, field_name: name.into(), value: json.to_string().into() }
}

pub(crate) fn nrt(version: &str, field: Vec<ReportField>) -> ReportContent {
    let [group, version, kind] = ["topology.node.k8s.io", version, "NodeResourceTopology"].map(Into::into);
    ReportContent { group_version_kind: Some(GroupVersionKind { group, version, kind }), field }
}

/// Each field's value by its name. Panics if anything is refused.
pub(crate) fn checked(contents: &[ReportContent]) -> Value {
    let report = super::report(&registry(), contents).unwrap();
    assert_eq!(report.unknown_fields, []);
    report.fields.into_iter().map(|(id, value)| (id.to_string(), value.unwrap())).collect()
}

fn nested_zones(depth: usize) -> Value {
    (0..depth).fold(json!([]), |children, _| json!([{"type": "t", "name": "n", "children": children}]))
}

#[test]
fn a_bad_field_is_refused_with_its_cause_and_the_rest_is_kept() {
    let good = field("Status.TopologyPolicy", "\"None\"");
    let amount = |text: &str| field("Status.Resources", format!(r#"{{"capacity": {{"x": {text}}}}}"#));
    let taint = |key, effect| field("Spec.Taints", json!([{"key": key, "effect": effect}]));
    for (bad, want) in [
        (field("Status.Resources", ""), "the value is not JSON: EOF"),
        (ReportField { value: b"\"\xff\"".into(), ..amount("") }, "the value is not JSON"),
        (amount("NaN"), "the value is not JSON"),
        (amount("\"NaN\""), "capacity[x]: \"NaN\" is not a quantity"),
        (amount("null"), "capacity[x]: the value is null"),
        (amount("-1"), "\"-1\" is negative"),
        (amount("\"1e999\""), "is too large"),
        (amount("9223372036854775808"), "is too large"),
        (amount("true"), "expected a quantity, found \"true\""),
        (amount(&"[".repeat(100_000)), "recursion limit"),
        (field("Status.Resources", r#"{"capacity": {"a b": 1}}"#), "\"a b\" is not a name"),
        (
            field("Status.Resources", r#"{"alocatable": {"a": 1}}"#),
            "\"alocatable\" is not one of the keys allocatable",
        ),
        (field("Status.Resources", "[]"), "expected an object"),
        (field("Spec.NodeResourceProperties", r#"[{"propertyQuantity": "-1e99"}]"#), "is too large"),
        (
            field(
                "Status.TopologyZone",
                r#"[{"type": "Socket", "name": "0", "children": [{"type": "Numa", "name": ""}]}]"#,
            ),
            "[0].children[0]: name is required",
        ),
        (field("Status.TopologyZone", nested_zones(9)), "nested more than 8 deep"),
        (field("Metadata.Labels", r#"{"a": "two words"}"#), "[a]: \"two words\" is not a label value"),
        (field("Metadata.Labels", json!({"a": "x".repeat(5000)})), "is not a label value"),
        (field("Metadata.Labels", r#"{"Example.com/a": "b"}"#), "is not a name"),
        (field("Metadata.Annotations", r#"{"ullage.dev/lease": ""}"#), "is Ullage's own"),
        (taint("k", "Never"), "is not one of NoSchedule"),
        (taint("", "NoSchedule"), "key is required"),
        (field("Status.NodeMetricStatus", r#"{"updateTime": "today"}"#), "is not a time"),
        (field("Status.Conditions", r#"[{"type": "AgentReady"}]"#), "status is required"),
        (
            field("Metadata.Name", "\"other\""),
            "this field cannot be reported; the fields are Metadata.Annotations",
        ),
        (field("Metadata.Finalizers", "[]"), "this field cannot be reported"),
        (field("Spec.Resources", "{}"), "this field cannot be reported"),
        (ReportField { field_type: 9, ..amount("1") }, "9 is not a field type"),
    ] {
        let report = super::report(&registry(), &[ReportContent::for_cnr(vec![bad, good.clone()])]).unwrap();
        let errors = report.fields.values().filter_map(|value| value.as_ref().err());
        let errors: Vec<_> =
            errors.chain(report.unknown_fields.iter().map(|unknown| &unknown.reason)).collect();
        assert!(matches!(errors[..], [error] if error.contains(want)), "{errors:?} lacks {want}");
        assert!(report.fields.values().any(|value| *value == Ok(json!("None"))));
    }
}

#[test]
fn values_are_read_as_go_reads_them() {
    let old_taint = json!([null, {"key": "k", "effect": "NoScheduleForReclaimedTasks", "timeAdded": null}]);
    let fields = checked(&[ReportContent::for_cnr(vec![
        field("Status.Resources", r#"{"Allocatable": {"a/b": 2, "c": 0.5}, "capacity": {}, "unknown": 1}"#),
        field("Status.Resources", r#"{"allocatable": {"a/b": 3, "d": "1Gi"}}"#),
        field(
            "Spec.NodeResourceProperties",
            r#"[{"propertyName": "nbw", "propertyQuantity": "-1"}, {"propertyName": ""}]"#,
        ),
        field("Spec.Taints", old_taint),
        field("Status.TopologyZone", nested_zones(8)),
        field("Metadata.Labels", "null"),
    ])]);
    let get = |label| &fields[format!("CustomNodeResource.{label}")];
    assert_eq!(*get("Status.Resources"), json!({"allocatable": {"a/b": "2", "c": "0.5", "d": "1Gi"}}));
    assert_eq!(
        *get("Spec.NodeResourceProperties"),
        json!([{"propertyName": "nbw", "propertyQuantity": "-1"}, {"propertyName": ""}])
    );
    assert_eq!(
        *get("Spec.Taints"),
        json!([{"key": "k", "effect": "NoSchedule", "qosLevel": "reclaimed_cores"}])
    );
    assert_eq!(fields.get("CustomNodeResource.Metadata.Labels"), Some(&Value::Null));
}

#[test]
fn v1alpha1_gains_the_attributes_of_its_policy() {
    let zones = json!([{"name": "node-0", "type": "Node"}]);
    let fields = checked(&[nrt(
        "v1alpha1",
        vec![field("Metadata.TopologyPolicies", r#"["Restricted"]"#), field("Zones", &zones)],
    )]);
    let want = json!({
        "NodeResourceTopology.Attributes": [
            {"name": "topologyManagerPolicy", "value": "restricted"},
            {"name": "topologyManagerScope", "value": "container"},
        ],
        "NodeResourceTopology.TopologyPolicies": ["Restricted"],
        "NodeResourceTopology.Zones": zones,
    });
    assert_eq!(fields, want);
}

#[test]
fn an_unknown_kind_or_a_failed_conversion_blocks_nothing_else() {
    let contents = [
        ReportContent::default(),
        nrt("v9", vec![field("Zones", "[]")]),
        nrt("v1alpha1", vec![field("TopologyPolicies", r#"["Tight"]"#), field("Zones", "[]")]),
        ReportContent::for_cnr(vec![field("Metadata.Labels", "{}")]),
    ];
    let report = super::report(&registry(), &contents).unwrap();
    assert_eq!(report.unknown_fields[1].field, "topology.node.k8s.io/v9 NodeResourceTopology");
    let outcomes: Vec<_> = report.fields.iter().map(|(id, value)| (id.field.label, value.is_ok())).collect();
    assert_eq!(
        outcomes,
        [("Metadata.Labels", true), ("Attributes", false), ("TopologyPolicies", false), ("Zones", true)]
    );
}

#[test]
fn a_skipped_kind_is_told_apart_from_an_unknown_one() {
    let context = Context { lease: String::new() };
    let registry = Registry::new(&INITIALISERS, &context, &["NodeResourceTopology".into()]).unwrap();
    let contents = ["v1alpha2", "v1alpha1", "v9"].map(|version| nrt(version, Vec::new()));
    let report = super::report(&registry, &contents).unwrap();
    let reasons = Vec::from_iter(report.unknown_fields.iter().map(|refusal| refusal.reason.as_str()));
    let skipped = "this kind is skipped by --skip-kind";
    assert_eq!(reasons, [skipped, skipped, "this group, version and kind is unknown"]);
}

#[test]
fn a_report_past_the_limit_is_not_parsed() {
    let report = super::report(
        &registry(),
        &[ReportContent::for_cnr(vec![field("Metadata.Labels", " ".repeat(256 << 10))])],
    );
    assert!(report.err().unwrap().contains("the limit is 256 KiB"));
}
