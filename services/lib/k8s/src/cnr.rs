//! The CustomNodeResource: what a node reports beyond its Node. The field names are Katalyst's.
//!
//! The types here generate the CRD, which declares only a few fields and preserves the rest. The reporter's
//! `kinds/cnr.rs` validates every field, and its tests check that schema against this CRD and this decoder.

#![allow(clippy::duplicated_attributes, reason = "printer columns may have the same type")]

pub(crate) mod details;

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use kube::{CustomResource, api::ApiResource};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use ullage_model::{Details, Name, Quantity, QuantityError, Resources};

#[allow(deprecated)]
pub use crate::deprecated::Offer;
use crate::{Decode, Kind, Object, annotations, object::name_of};

/// Properties of a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "node.katalyst.kubewharf.io",
    version = "v1alpha1",
    kind = "CustomNodeResource",
    shortname = "kcnr",
    status = "Status",
    doc = "What a node reports beyond its Node object. It has the node's name.",
    printcolumn(
        name = "Reclaimed-millicpu",
        type_ = "string",
        json_path = ".status.resources.allocatable.resource\\.katalyst\\.kubewharf\\.io/reclaimed_millicpu"
    ),
    printcolumn(
        name = "Reclaimed-memory",
        type_ = "string",
        json_path = ".status.resources.allocatable.resource\\.katalyst\\.kubewharf\\.io/reclaimed_memory"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Spec {
    /// Named facts about the node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_resource_properties: Vec<Property>,
}

/// A named fact about a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Property {
    /// The property's name.
    pub property_name: String,
    /// The property's value, if that is a list of strings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub property_values: Option<Vec<String>>,
    /// The property's value, if that is a number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub property_quantity: Option<QuantityText>,
}

/// The resources that a node reports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Status {
    /// Resources that the Node does not list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<ReportedResources>,
}

/// Resources that a Node does not list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct ReportedResources {
    /// What pods may request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allocatable: Option<BTreeMap<String, QuantityText>>,
    /// The total amounts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<BTreeMap<String, QuantityText>>,
}

/// A quantity as it was written, which may be invalid.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Value")]
pub struct QuantityText(pub String);

impl QuantityText {
    /// The model's amount for `resource`.
    pub fn amount_of(&self, resource: &str) -> Result<i64, QuantityError> {
        self.0.parse::<Quantity>()?.amount_of(resource)
    }
}

impl From<Value> for QuantityText {
    fn from(value: Value) -> Self {
        match value {
            Value::String(text) => Self(text),
            other => Self(other.to_string()),
        }
    }
}

impl JsonSchema for QuantityText {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "pattern": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$",
        })
    }
}

/// The fields of a CustomNodeResource that Ullage reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    /// The node's name.
    pub node: Name,
    /// The node's properties, taints and NUMA zones.
    pub details: Arc<Details>,
    /// The reported resources.
    pub status: Status,
    /// `NAMESPACE/NAME` of the Lease that must be fresh for the reclaimed resources to count.
    pub lease: Option<Name>,
    /// The trace of the last report that was sampled.
    pub traceparent: Option<Name>,
}

impl Observed {
    /// The reported allocatable resources. An entry that is not a usable quantity is logged and skipped.
    pub fn allocatable(&self) -> Resources {
        let entries = self.status.resources.iter().flat_map(|resources| &resources.allocatable).flatten();
        let mut usable = Vec::new();
        for (resource, quantity) in entries {
            match quantity.amount_of(resource) {
                Ok(amount) => usable.push((resource.as_str(), amount)),
                Err(error) => {
                    let resource = ullage_mesh::clip(resource);
                    tracing::warn!(
                        node = self.node.as_str(),
                        resource,
                        "ignoring a reported amount that {error}"
                    );
                }
            }
        }
        usable.into_iter().collect()
    }
}

impl Kind for Observed {
    fn resource() -> ApiResource {
        ApiResource::erase::<CustomNodeResource>(&())
    }
}

impl Decode for Observed {
    type Spec = Value;
    type Status = Value;

    fn decode(object: Object<Value, Value>) -> Result<Self, String> {
        Ok(Self {
            node: name_of(&object.metadata.name),
            lease: object.annotation(annotations::LEASE).map(Name::from),
            traceparent: object.annotation(annotations::TRACEPARENT).map(Name::from),
            details: details::read(&object.spec, &object.status).into(),
            status: Option::deserialize(object.status)
                .map_err(|error| format!("status: {error}"))?
                .unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decode(status: Value) -> Result<Observed, String> {
        Observed::decode(
            serde_json::from_value(json!({"metadata": {"name": "n"}, "status": status})).unwrap(),
        )
    }

    #[test]
    fn only_the_invalid_amounts_are_ignored() {
        let allocatable = json!({"a": "2k", "b": 7, "c": "-1", "d": "1e999", "e": null, "f": [1]});
        let cnr =
            decode(json!({"resources": {"allocatable": allocatable}, "topologyPolicy": "none"})).unwrap();
        assert_eq!(cnr.allocatable(), [("a", 2000), ("b", 7)].into());
    }

    #[test]
    fn a_wrong_type_fails_that_object_and_not_its_list() {
        assert!(decode(json!({"resources": 3})).unwrap_err().starts_with("status: invalid type"));
        assert_eq!(decode(Value::Null).unwrap().allocatable(), Resources::default());
    }
}
