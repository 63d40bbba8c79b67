//! Objects as the informer on their node decodes them, with fields that the cache omits to save memory.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use k8s_openapi::api::core::v1 as core;
use kube::api::{ApiResource, ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use ullage_model::{
    InitContainer, Name, PodRequests, Resources,
    resources::{BATCH_CPU, BATCH_MEMORY, CPU, MEMORY, is_reclaimed},
};

use crate::{
    Decode, Kind, Object,
    annotations::QOS_LEVEL,
    json::{list, text},
    object::{ResourceList, name_of},
};

/// A pod's labels may take this much, and so may its annotations, so that a node's pods fit one message.
const MAX_METADATA_BYTES: usize = 4 << 10;

/// This node's Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The fields that the cache decodes too.
    pub common: crate::Node,
    /// The Node's annotations.
    pub annotations: BTreeMap<String, String>,
    /// The kubelet's address, if the Node's status has one.
    pub kubelet: Option<SocketAddr>,
}

impl Kind for Node {
    fn resource() -> ApiResource {
        crate::Node::resource()
    }
}

impl Decode for Node {
    type Spec = Value;
    type Status = Value;

    fn decode(node: Object<Value, Value>) -> Result<Self, String> {
        let address = |kind: &str| {
            let mut addresses = list(&node.status["addresses"]).filter(|address| address["type"] == kind);
            addresses.find_map(|address| address["address"].as_str()?.parse::<IpAddr>().ok())
        };
        let port = node.status["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64();
        let port = port.and_then(|port| u16::try_from(port).ok()).filter(|&port| port > 0);
        Ok(Self {
            common: common(&node)?,
            kubelet: address("InternalIP").or_else(|| address("ExternalIP")).zip(port).map(SocketAddr::from),
            annotations: node.metadata.annotations.unwrap_or_default(),
        })
    }
}

/// A pod on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// The fields that the cache decodes too.
    pub common: crate::Pod,
    /// Katalyst's QoS level.
    pub qos_level: QosLevel,
    /// The CPU and memory limits that a kubelet sets on the pod's cgroup.
    pub limits: Resources,
    /// The pod's limits on Koordinator's batch resources, where all of its containers have one.
    pub batch_limits: Resources,
    /// The kubelet is resizing the pod in place.
    pub is_resizing: bool,
    /// The pod's init, app and ephemeral containers.
    pub containers: Vec<Container>,
    /// The PersistentVolumeClaims that the pod mounts, within its namespace.
    pub claims: Vec<Name>,
    /// The pod's labels.
    pub labels: BTreeMap<String, String>,
    /// The pod's annotations.
    pub annotations: BTreeMap<String, String>,
    /// The longest labels or annotations were left out.
    pub metadata_cut: bool,
}

/// Katalyst's QoS levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum QosLevel {
    #[default]
    Shared,
    Dedicated,
    Reclaimed,
    System,
}

/// A container of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    /// The container's name.
    pub name: Name,
    /// `RUNTIME://ID`, or empty until the container has been created.
    pub id: Name,
    /// The container's own CPU limit, or else its pod's.
    pub millicpu_limit: Option<i64>,
    /// The container is neither running nor terminated.
    pub is_waiting: bool,
}

impl Kind for Pod {
    fn resource() -> ApiResource {
        crate::Pod::resource()
    }
}

impl Decode for Pod {
    type Spec = Value;
    type Status = Value;

    fn key(metadata: &ObjectMeta) -> Name {
        crate::Pod::key(metadata)
    }

    fn decode(pod: Object<Value, Value>) -> Result<Self, String> {
        let common: crate::Pod = common(&pod)?;
        let qos_level = match pod.annotation(QOS_LEVEL) {
            _ if common.spec().requests.any_reclaimed() => QosLevel::Reclaimed,
            Some("reclaimed_cores") => QosLevel::Reclaimed,
            Some("dedicated_cores") => QosLevel::Dedicated,
            Some("system_cores") => QosLevel::System,
            _ => QosLevel::Shared,
        };
        let Object { metadata, spec, status } = pod;
        let all_limits = cgroup_limits(&spec);
        let limits = all_limits.filter(|name, _| !is_reclaimed(name));
        let batch_limits = all_limits.filter(|name, _| is_reclaimed(name));
        let is_resizing = list(&status["conditions"])
            .any(|it| it["type"] == "PodResizeInProgress" && it["status"] == "True");
        let pod_limit = limits_of(&spec).get(CPU);
        let containers = [
            ("initContainers", "initContainerStatuses"),
            ("containers", "containerStatuses"),
            ("ephemeralContainers", "ephemeralContainerStatuses"),
        ];
        let containers = containers.into_iter().flat_map(|(specs, statuses)| {
            let statuses = &status[statuses];
            list(&spec[specs]).map(move |container| {
                let status = list(statuses).find(|status| status["name"] == container["name"]);
                let id = status.map(|status| text(&status["containerID"])).unwrap_or_default();
                let has_started = |status: &Value| {
                    ["running", "terminated"].iter().any(|it| status["state"].get(it).is_some())
                };
                Container {
                    name: text(&container["name"]),
                    id,
                    millicpu_limit: limits_of(container).get(CPU).or(pod_limit),
                    is_waiting: !status.is_some_and(has_started),
                }
            })
        });
        let claims = list(&spec["volumes"]).filter_map(|volume| match volume.get("ephemeral") {
            Some(_) => Some(format!("{}-{}", common.name, text(&volume["name"])).into()),
            None => volume["persistentVolumeClaim"]["claimName"].as_str().map(Name::from),
        });
        let mut labels = metadata.labels.unwrap_or_default();
        let mut annotations = metadata.annotations.unwrap_or_default();
        let metadata_cut = cut_longest(&mut labels) | cut_longest(&mut annotations);
        let containers = containers.collect();
        let claims = claims.collect();
        Ok(Self {
            common,
            qos_level,
            limits,
            batch_limits,
            is_resizing,
            containers,
            claims,
            labels,
            annotations,
            metadata_cut,
        })
    }
}

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Empty while the claim is unbound.
    pub volume_name: Name,
}

impl Kind for Claim {
    fn resource() -> ApiResource {
        ApiResource::erase::<core::PersistentVolumeClaim>(&())
    }
}

impl Decode for Claim {
    type Spec = core::PersistentVolumeClaimSpec;
    type Status = IgnoredAny;

    fn decode(claim: Object<Self::Spec, IgnoredAny>) -> Result<Self, String> {
        Ok(Self { volume_name: name_of(&claim.spec.volume_name) })
    }
}

/// The limits on CPU and memory, by either name, of a container or in a pod spec's own `resources`.
fn limits_of(holder: &Value) -> Resources {
    let names = [CPU, MEMORY, BATCH_CPU, BATCH_MEMORY];
    amounts(&holder["resources"]["limits"]).filter(|name, amount| names.contains(&name) && amount > 0)
}

fn amounts(list: &Value) -> Resources {
    ResourceList::deserialize(list).unwrap_or_default().amounts()
}

/// Limits add up as requests do, but a pod has a limit only if it sets one itself or all of its containers do.
fn cgroup_limits(spec: &Value) -> Resources {
    let init =
        |it: &Value| InitContainer { requests: limits_of(it), sidecar: it["restartPolicy"] == "Always" };
    let parts = PodRequests {
        init_containers: list(&spec["initContainers"]).map(init).collect(),
        containers: list(&spec["containers"]).map(limits_of).collect(),
        pod_level: limits_of(spec),
        overhead: amounts(&spec["overhead"]),
    };
    let each = || parts.containers.iter().chain(parts.init_containers.iter().map(|it| &it.requests));
    parts
        .total()
        .filter(|name, _| parts.pod_level.get(name).is_some() || each().all(|it| it.get(name).is_some()))
}

fn common<K: Decode>(object: &Object<Value, Value>) -> Result<K, String> {
    K::decode(object.typed()?)
}

/// Drops the longest entries until the rest fit [`MAX_METADATA_BYTES`]. Returns whether any was dropped.
fn cut_longest(entries: &mut BTreeMap<String, String>) -> bool {
    let count = entries.len();
    let mut total = 0;
    let mut by_size: Vec<_> = std::mem::take(entries).into_iter().collect();
    by_size.sort_by_key(|(key, value)| key.len() + value.len());
    for (key, value) in by_size {
        total += key.len() + value.len();
        if total > MAX_METADATA_BYTES {
            break;
        }
        entries.insert(key, value);
    }
    entries.len() < count
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use ullage_model::resources::RECLAIMED_MEMORY;

    use super::*;

    fn decode<K: Decode>(object: Value) -> K {
        K::decode(serde_json::from_value(object).unwrap()).unwrap()
    }

    #[test]
    fn a_pod_has_its_containers_in_order_and_its_claims() {
        let pod: Pod = decode(json!({
            "metadata": {"name": "p"},
            "spec": {
                "containers": [{"name": "b"}, {"name": "a"}],
                "initContainers": [{"name": "init"}],
                "ephemeralContainers": [{"name": "debug"}],
                "volumes": [
                    {"name": "v", "persistentVolumeClaim": {"claimName": "data"}},
                    {"name": "scratch", "ephemeral": {}},
                    {"name": "tmp", "emptyDir": {}},
                ],
            },
            "status": {"containerStatuses": [{"name": "a", "containerID": "docker://1"}, {"name": "b"}]},
        }));
        let containers: Vec<_> = pod.containers.iter().map(|c| (c.name.as_str(), c.id.as_str())).collect();
        assert_eq!(containers, [("init", ""), ("b", ""), ("a", "docker://1"), ("debug", "")]);
        assert_eq!(pod.claims, ["data", "p-scratch"]);
    }

    #[test]
    fn a_pod_has_a_limit_only_if_it_states_one_or_all_of_its_containers_do() {
        let with = |limits| json!({"resources": {"limits": limits}});
        let containers = [with(json!({"cpu": "1", "memory": "1Ki"})), with(json!({"cpu": "500m"}))];
        for (mut spec, want) in [
            (json!({}), Resources::from([(CPU, 1500)])),
            (json!({"initContainers": [{}]}), Resources::default()),
            (json!({"initContainers": [with(json!({"cpu": "2"}))]}), [(CPU, 2000)].into()),
            (with(json!({"memory": "2Ki"})), [(CPU, 1500), (MEMORY, 2048)].into()),
        ] {
            spec["containers"] = json!(containers);
            assert_eq!(decode::<Pod>(json!({"metadata": {}, "spec": spec})).limits, want, "{spec}");
        }
    }

    #[test]
    fn asking_for_reclaimed_resources_outweighs_the_annotation() {
        for (annotation, requests, want) in [
            ("dedicated_cores", json!({}), QosLevel::Dedicated),
            ("dedicated_cores", json!({RECLAIMED_MEMORY: "1"}), QosLevel::Reclaimed),
            ("reclaimed_cores", json!({}), QosLevel::Reclaimed),
            ("system_cores", json!({}), QosLevel::System),
            ("gold", json!({}), QosLevel::Shared),
        ] {
            let spec = json!({"containers": [{"resources": {"requests": requests}}]});
            let pod: Pod =
                decode(json!({"metadata": {"annotations": {QOS_LEVEL: annotation}}, "spec": spec}));
            assert_eq!(pod.qos_level, want, "{annotation} {requests}");
        }
    }

    #[test]
    fn only_the_longest_metadata_is_left_out() {
        let annotations = json!({"a": "x".repeat(5000), "b": "short"});
        let pod: Pod = decode(json!({"metadata": {"annotations": annotations, "labels": {"l": "v"}}}));
        assert_eq!((pod.annotations.keys().collect::<Vec<_>>(), pod.labels.len()), (vec![&"b".into()], 1));
        assert!(pod.metadata_cut);
    }

    #[test]
    fn the_kubelet_is_at_an_address_and_port_that_the_node_states() {
        let addresses = json!([
            {"type": "Hostname", "address": "n"},
            {"type": "ExternalIP", "address": "192.0.2.1"},
            {"type": "InternalIP", "address": "fd00::1"},
        ]);
        for (port, want) in [(10250, Some("[fd00::1]:10250".to_owned())), (0, None), (70000, None)] {
            let status =
                json!({"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
            let node: Node = decode(json!({"metadata": {}, "status": status}));
            assert_eq!(node.kubelet.map(|address| address.to_string()), want);
        }
    }
}
