//! A pod's NUMA alignment, and the predicted zones that its Binding carries.

use std::collections::BTreeMap;

use serde_json::Value;
use ullage_model::{
    Alignment, Container, Name, NumaBinding, NumaPolicy, PodRequests, Zones, resources::is_device,
};

use super::{QosClass, Raw};
use crate::annotations::{NUMA, NUMA_ALIGNED};

const MEMORY_ENHANCEMENT: &str = "katalyst.kubewharf.io/memory_enhancement";
const GODEL_ALIGNED: &str = "godel.bytedance.com/aligned-resources";
const VOLCANO_POLICY: &str = "volcano.sh/numa-topology-policy";
const KOORDINATOR_SPEC: &str = "scheduling.koordinator.sh/numa-topology-spec";

/// `None` for a pod that no kubelet aligns.
pub(super) fn alignment(pod: &Raw, parts: PodRequests) -> Option<Alignment> {
    let options = json_annotation(pod, MEMORY_ENHANCEMENT);
    let is_on = |key: &str| options[key] == "true" || options[key] == true;
    let binding = match (is_on("numa_exclusive"), is_on("numa_binding")) {
        (true, _) => NumaBinding::Exclusive,
        (false, true) => NumaBinding::Bound,
        (false, false) => NumaBinding::None,
    };
    // The kubelet pins nothing for a pod with pod-level resources.
    let is_guaranteed = pod.status.qos_class == QosClass::Guaranteed && parts.pod_level.is_empty();
    let inits = parts.init_containers.into_iter().map(|init| (init.requests, !init.sidecar));
    let all = inits.chain(parts.containers.into_iter().map(|requests| (requests, false)));
    let containers: Vec<_> = all.map(|(requests, is_passing)| Container { requests, is_passing }).collect();
    let has_device = containers
        .iter()
        .flat_map(|it| it.requests.iter())
        .any(|(name, amount)| amount > 0 && is_device(name));
    if !is_guaranteed && !has_device && binding == NumaBinding::None {
        return None;
    }
    let of_godel = pod.annotation(GODEL_ALIGNED).filter(|_| binding == NumaBinding::Exclusive);
    let lists = pod.annotation(NUMA_ALIGNED).into_iter().chain(of_godel);
    let also_bound = lists.flat_map(|text| text.split(',')).map(str::trim).map(Name::from).collect();
    let mut alignment = Alignment { containers, is_guaranteed, binding, also_bound };
    if is_guaranteed {
        alignment.require_policy(required_policy(pod));
    }
    Some(alignment)
}

/// The strictest kubelet policy that Volcano's or Koordinator's annotation asks for.
fn required_policy(pod: &Raw) -> NumaPolicy {
    let of_koordinator = json_annotation(pod, KOORDINATOR_SPEC);
    match (pod.annotation(VOLCANO_POLICY), of_koordinator["numaTopologyPolicy"].as_str()) {
        (Some("single-numa-node"), _) | (_, Some("SingleNUMANode")) => NumaPolicy::SingleNumaNode,
        (Some("restricted"), _) | (_, Some("Restricted")) => NumaPolicy::Restricted,
        _ => NumaPolicy::Permissive,
    }
}

fn json_annotation(pod: &Raw, key: &str) -> Value {
    pod.annotation(key).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

/// The value of [`NUMA`]: each zone's amounts by its id, with CPU in millicores.
pub fn zones_annotation(zones: &Zones) -> String {
    let by_id = zones.iter().map(|(id, taken)| (id, BTreeMap::from_iter(taken.iter())));
    serde_json::json!(BTreeMap::from_iter(by_id)).to_string()
}

pub(super) fn zones(pod: &Raw) -> Zones {
    let by_id = pod
        .annotation(NUMA)
        .and_then(|json| serde_json::from_str::<BTreeMap<u32, BTreeMap<Name, i64>>>(json).ok());
    by_id.into_iter().flatten().map(|(id, taken)| (id, taken.into_iter().collect())).collect()
}
