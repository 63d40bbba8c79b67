//! Checks the CRDs and the cache's decoder against the schemas here, which describe each kind completely.

use serde_json::{Value, json};
use ullage_k8s::cnr;
use ullage_model::{Details, Property, Resources, Taint, TaintEffect, Zone};
use ullage_proto::plugin::{GetReportContentResponse, ReportContent};

use crate::{
    desired::{self, Ownership},
    owner::Owner,
    parse::tests::{field, registry},
    schema::{Schema, WhenAbsent},
    store::tests::{CNR, store},
};

/// Asserts that `crd` stores whatever `schema` accepts, and declares nothing that `schema` lacks.
fn assert_agrees(schema: &Schema, crd: &Value, path: &str) {
    let assert_type = |name: &str| assert_eq!(crd["type"], name, "{path}");
    match schema {
        Schema::Text(_) | Schema::Time => assert_type("string"),
        Schema::Integer => assert_type("integer"),
        Schema::Amount | Schema::Number => assert_eq!(crd["x-kubernetes-int-or-string"], true, "{path}"),
        Schema::Map(_, values) => {
            assert_agrees(values, &crd["additionalProperties"], &format!("{path}[key]"))
        }
        Schema::List(items) | Schema::ListMap(_, items) => {
            assert_agrees(items, &crd["items"], &format!("{path}[]"))
        }
        Schema::Atomic(inner) | Schema::Nested(inner) | Schema::Normalized(inner, _) => {
            assert_agrees(inner, crd, path)
        }
        Schema::Object(properties) => {
            assert_type("object");
            let find = |name: &str| properties.iter().find(|property| property.name == name);
            for name in crd["properties"].as_object().unwrap().keys() {
                assert!(find(name).is_some(), "only the CRD has {path}.{name}");
            }
            for name in crd["required"].as_array().into_iter().flatten() {
                let when_absent = &find(name.as_str().unwrap()).unwrap().when_absent;
                assert!(
                    !matches!(when_absent, WhenAbsent::LeaveOut),
                    "only the CRD requires {name} in {path}"
                );
            }
            for property in *properties {
                assert_stores(crd, property.name, property.schema, path);
            }
        }
    }
}

/// Asserts that the object `crd` either declares the property `name` as `schema` does, or preserves unknown ones.
fn assert_stores(crd: &Value, name: &str, schema: &Schema, path: &str) {
    let path = format!("{path}.{name}");
    match crd["properties"].get(name) {
        Some(declared) => assert_agrees(schema, declared, &path),
        None => assert_eq!(crd["x-kubernetes-preserve-unknown-fields"], true, "the CRD would prune {path}"),
    }
}

#[test]
fn the_crds_agree_with_the_schemas() {
    let crds: Vec<Value> = serde_saphyr::from_multiple(&ullage_k8s::crds().unwrap()).unwrap();
    let registry = registry();
    assert_ne!(registry.reporters().count(), 0);
    for reporter in registry.reporters() {
        let kind = &reporter.resource.kind;
        let crd = crds.iter().find(|crd| crd["spec"]["names"]["kind"] == *kind).unwrap();
        let root = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        let paths = Vec::from_iter(reporter.fields.iter().map(|field| field.path()));
        for (field, path) in reporter.fields.iter().zip(&paths) {
            match &path[..] {
                [part, _] if part == "metadata" => {}
                [part, name] => {
                    assert_stores(&root["properties"][part], name, field.schema, &format!("{kind}.{part}"))
                }
                path => assert_stores(root, &path[0], field.schema, kind),
            }
        }
        for (name, declared) in root["properties"].as_object().unwrap() {
            let children = declared["properties"].as_object().into_iter().flatten();
            for (child, _) in children {
                assert!(
                    paths.contains(&vec![name.clone(), child.clone()]),
                    "only the CRD has {kind}.{name}.{child}"
                );
            }
            assert!(paths.iter().any(|path| path[0] == *name), "only the CRD has {kind}.{name}");
        }
    }
}

#[test]
fn the_cache_decodes_what_the_reporter_writes() {
    let numa = json!({
        "type": "Numa",
        "name": "2",
        "resources": {"capacity": {"cpu": "4"}, "allocatable": {"cpu": "3"}},
        "attributes": [{"name": "cpuManagerPolicy", "value": "static"}, {"name": "memoryManagerPolicy", "value": "None"}],
        "allocations": [{"consumer": "ns/p/u", "requests": {"cpu": "1"}}],
    });
    let fields = vec![
        field(
            "Spec.NodeResourceProperties",
            json!([{"propertyName": "p", "propertyValues": ["v"], "propertyQuantity": 5}]),
        ),
        field(
            "Spec.Taints",
            json!([{"key": "k", "value": "v", "effect": "NoExecute", "qosLevel": "shared_cores"}]),
        ),
        field("Status.Resources", json!({"allocatable": {"a/b": 7}})),
        field("Status.TopologyPolicy", json!("RestrictedPodLevel")),
        field("Status.TopologyZone", json!([{"type": "Socket", "name": "1", "children": [numa]}])),
    ];
    let store = store();
    let content = vec![ReportContent::for_cnr(fields)];
    store.plugin("p").report(&GetReportContentResponse { content, ..Default::default() });
    let registry = registry();
    let reporter = registry.reporters().find(|reporter| reporter.resource.kind == CNR).unwrap();
    let (merged, _) = desired::merge(&store.current());
    let object = desired::object(reporter, &json!({}), &merged, &Ownership::default(), &Owner::Unregistered);

    let observed: cnr::Observed = ullage_k8s::decode(&object).unwrap();
    let cpus = |millis: i64| Resources::from([("cpu", millis)]);
    // No field is left to a default, so a field that the decoder gains must be added here.
    let want = Details {
        properties: vec![Property { name: "p".into(), values: vec!["v".into()], quantity: Some("5".into()) }],
        taints: vec![(
            "shared_cores".into(),
            Taint { key: "k".into(), value: "v".into(), effect: TaintEffect::NoExecute },
        )],
        topology_policy: "RestrictedPodLevel".into(),
        zones: vec![Zone {
            id: 2,
            socket: Some(1),
            capacity: cpus(4000),
            allocatable: cpus(3000),
            allocations: vec![("ns/p/u".into(), cpus(1000))],
        }],
        pins_cpus: Some(true),
        pins_memory: Some(false),
    };
    assert_eq!(*observed.details, want);
    assert_eq!(observed.allocatable(), [("a/b", 7)].into());
    assert_eq!(observed.lease.as_deref(), Some("ns/lease"));
}
