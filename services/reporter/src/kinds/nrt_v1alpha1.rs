//! Converts the NodeResourceTopology from `v1alpha1` to `v1alpha2`, which states the policy in attributes as well.

use kube::api::ApiResource;
use serde_json::{Value, json};
use ullage_k8s::nrt;

use super::POLICIES;
use crate::registry::{Context, Converter, Registry, ReportedField};

pub(super) fn register(registry: &mut Registry, _: &Context) -> Result<(), String> {
    let from = ApiResource { version: "v1alpha1".into(), ..nrt::resource() };
    registry.add_converter(&from, Converter { to: nrt::resource(), convert })
}

fn convert(reported: ReportedField) -> Vec<ReportedField> {
    if reported.name != "TopologyPolicies" {
        return vec![reported];
    }
    let attributes = reported.value.clone().and_then(|policies| attributes_of(&policies));
    let policies = attributes.clone().and(reported.value);
    vec![
        ReportedField { part: reported.part, name: "Attributes".into(), value: attributes },
        ReportedField { value: policies, ..reported },
    ]
}

fn attributes_of(policies: &Value) -> Result<Value, String> {
    let first = policies.get(0).unwrap_or(policies);
    match POLICIES.iter().find(|(name, ..)| first == name) {
        Some((_, policy, scope)) if policies.is_array() => Ok(json!([
            {"name": "topologyManagerPolicy", "value": policy},
            {"name": "topologyManagerScope", "value": scope},
        ])),
        _ if policies.is_null() || *policies == json!([]) => Ok(Value::Null),
        _ => Err(format!(
            "cannot convert from v1alpha1: expected a list of policies such as [\"None\"], found {policies}"
        )),
    }
}
