//! A pod's NUMA alignment, and the predicted zones that its Binding carries.

use std::collections::BTreeMap;

use serde_json::Value;
use ullage_model::{Alignment, Container, Name, NumaBinding, PodRequests, Zones, resources::is_device};

use super::{QosClass, Raw};
use crate::annotations::{NUMA, NUMA_ALIGNED};

const MEMORY_ENHANCEMENT: &str = "katalyst.kubewharf.io/memory_enhancement";

/// `None` for a pod that no kubelet aligns.
pub(super) fn alignment(pod: &Raw, parts: PodRequests) -> Option<Alignment> {
    let options: Value = pod
        .annotation(MEMORY_ENHANCEMENT)
        .and_then(|json| serde_json::from_str(json).ok())
        .unwrap_or_default();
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
    let also_bound = pod.annotation(NUMA_ALIGNED).into_iter().flat_map(|text| text.split(',')).map(str::trim);
    (is_guaranteed || has_device || binding != NumaBinding::None).then(|| Alignment {
        containers,
        is_guaranteed,
        binding,
        also_bound: also_bound.map(Name::from).collect(),
    })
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
