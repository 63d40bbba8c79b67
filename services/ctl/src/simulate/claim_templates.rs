//! The ResourceClaims that Kubernetes would make from a pod's templates.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::workload::without_nulls;
use crate::manifest::DEVICES_VERSION;
use crate::manifest::list;

pub(super) const KIND: &str = "ResourceClaimTemplate";

/// The claims' specs, by the namespace and name of their templates.
#[derive(Default)]
pub(super) struct ClaimTemplates(BTreeMap<[String; 2], Value>);

impl ClaimTemplates {
    /// Says whether the object is a template.
    pub(super) fn learn(&mut self, object: &Value, default_namespace: &str) -> bool {
        let is_template = object["apiVersion"] == DEVICES_VERSION && object["kind"] == KIND;
        if is_template {
            let [namespace, name] = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
            let key = [namespace.unwrap_or(default_namespace), name.unwrap_or_default()].map(String::from);
            let mut spec = object["spec"]["spec"].clone();
            without_nulls(&mut spec);
            self.0.insert(key, spec);
        }
        is_template
    }

    /// Names the claims in the admitted pod's status, and returns them. A template that is missing makes none.
    pub(super) fn make_claims(&self, pod: &mut Value) -> Vec<Value> {
        let [namespace, name, uid] =
            ["namespace", "name", "uid"].map(|it| pod["metadata"][it].as_str().unwrap_or_default());
        let (mut claims, mut statuses) = (Vec::new(), Vec::new());
        for entry in list(&pod["spec"]["resourceClaims"]) {
            let template = entry["resourceClaimTemplateName"].as_str();
            let Some(spec) = template.and_then(|it| self.0.get(&[namespace, it].map(String::from))) else {
                continue;
            };
            let claim_name = format!("{name}-{}", entry["name"].as_str().unwrap_or_default());
            let owners = json!([{"kind": "Pod", "uid": uid, "controller": true}]);
            let metadata = json!({"name": claim_name, "namespace": namespace, "ownerReferences": owners});
            claims.push(json!({"apiVersion": DEVICES_VERSION, "kind": "ResourceClaim", "metadata": metadata, "spec": spec}));
            statuses.push(json!({"name": entry["name"], "resourceClaimName": claim_name}));
        }
        pod["status"]["resourceClaimStatuses"] = statuses.into();
        claims
    }
}
