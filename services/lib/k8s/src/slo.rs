//! The NodeSLO: a node's thresholds and host applications. The field names are Koordinator's.

mod defaults;
#[cfg(test)]
mod tests;

use kube::{CustomResource, api::ApiResource};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};
use ullage_model::Name;

use crate::{Decode, Kind, Object, object::name_of};

const MAX_SPEC_BYTES: usize = 256 << 10;
/// Each host application's cgroup is looked up and measured every second.
const MAX_HOST_APPLICATIONS: usize = 256;

/// The settings that Ullage reads. All others are kept, and served as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "slo.koordinator.sh",
    version = "v1alpha1",
    kind = "NodeSLO",
    root = "NodeSlo",
    plural = "nodeslos",
    status = "Status",
    doc = "Settings for one node. It has the node's name."
)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Spec {
    /// When best-effort work is throttled and evicted.
    #[serde(rename = "resourceUsedThresholdWithBE", skip_serializing_if = "Option::is_none")]
    pub thresholds: Option<Thresholds>,
    /// Processes outside any pod that have a cgroup of their own.
    #[serde(rename = "hostApplications", skip_serializing_if = "Option::is_none")]
    pub host_applications: Option<Vec<HostApplication>>,
}

/// Always empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {}

/// When best-effort work is throttled and evicted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Thresholds {
    /// Whether the thresholds apply.
    pub enable: Option<bool>,
    /// The share of the node's CPU above which best-effort work is throttled.
    #[schemars(range(min = 0, max = 100))]
    pub cpu_suppress_threshold_percent: Option<i64>,
    /// The share of the node's CPU that best-effort work always keeps.
    #[schemars(range(min = 0, max = 100))]
    pub cpu_suppress_min_percent: Option<i64>,
    /// cpuset or cfsQuota.
    #[schemars(regex(pattern = "^(cpuset|cfsQuota)?$"))]
    pub cpu_suppress_policy: Option<String>,
    /// The share of the node's memory above which best-effort work is evicted.
    #[schemars(range(min = 0, max = 100))]
    pub memory_evict_threshold_percent: Option<i64>,
    /// The share at which eviction stops.
    #[schemars(range(min = 0, max = 100))]
    pub memory_evict_lower_percent: Option<i64>,
}

/// Processes outside any pod that have a cgroup of their own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct HostApplication {
    /// The application's name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The application's priority class, such as koord-prod.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub priority: String,
    /// The application's QoS class, such as LS or BE.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub qos: String,
    /// Where the application's cgroup is. The default depends on its name and QoS class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup_path: Option<CgroupPath>,
}

/// A cgroup, as base/parentDir/relativePath.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CgroupPath {
    /// CgroupRoot, Kubepods, KubepodsBurstable or KubepodsBesteffort.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub base: String,
    /// A directory under the base.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub parent_dir: String,
    /// A directory under parentDir.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub relative_path: String,
}

/// A NodeSLO's spec, both as JSON and typed.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The whole spec.
    pub json: Value,
    /// The part that Ullage reads.
    pub spec: Spec,
}

impl Default for Settings {
    fn default() -> Self {
        Self { json: json!({}), spec: Spec::default() }
    }
}

impl Settings {
    fn read(json: Value) -> Result<Self, String> {
        if json.is_null() {
            return Ok(Self::default());
        }
        if json.to_string().len() > MAX_SPEC_BYTES {
            return Err("the spec is larger than 256 KiB".into());
        }
        let spec = Spec::deserialize(&json).map_err(|error| format!("the spec has an {error}"))?;
        if let Some(path) = defaults::type_mismatch_in(&json) {
            return Err(format!("spec{path} has the wrong type of value"));
        }
        if spec.host_applications.iter().flatten().count() > MAX_HOST_APPLICATIONS {
            return Err(format!("the spec has more than {MAX_HOST_APPLICATIONS} host applications"));
        }
        Ok(Self { json, spec })
    }

    /// These settings over Koordinator's defaults.
    pub fn merged(&self) -> Self {
        let json = defaults::under(&self.json);
        // Each typed field was read once already, or is a default.
        Self { spec: Spec::deserialize(&json).unwrap_or_default(), json }
    }
}

/// The fields of a NodeSLO that Ullage reads.
#[derive(Clone, Debug, PartialEq)]
pub struct Observed {
    /// The node's name.
    pub name: Name,
    /// The spec, or why it cannot be used, which is not the same as having none.
    pub spec: Result<Settings, String>,
}

impl Kind for Observed {
    fn resource() -> ApiResource {
        ApiResource::erase::<NodeSlo>(&())
    }
}

impl Decode for Observed {
    type Spec = Value;
    type Status = IgnoredAny;

    fn decode(object: Object<Value, IgnoredAny>) -> Result<Self, String> {
        Ok(Self { name: name_of(&object.metadata.name), spec: Settings::read(object.spec) })
    }
}
