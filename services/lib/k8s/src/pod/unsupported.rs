//! Hard constraints that Ullage does not implement. A pod with one stays pending, and its condition names the
//! constraint.

use ullage_model::Name;

use super::Raw;
use crate::group::shared_annotations;

/// In-tree volume sources that are inline in the pod's spec. Each has its own rules on where it can be attached.
const INLINE_DISKS: [&str; 8] = [
    "awsElasticBlockStore",
    "azureDisk",
    "cinder",
    "gcePersistentDisk",
    "iscsi",
    "portworxVolume",
    "rbd",
    "vsphereVolume",
];

pub(super) fn first_in(pod: &Raw) -> Option<Name> {
    let spec = &pod.spec;
    let fields = [
        (!spec.resource_claims.is_empty(), "spec.resourceClaims"),
        (spec.workload_ref.is_some(), "spec.workloadRef"),
        (spec.scheduling_group.is_some(), "spec.schedulingGroup"),
    ];
    if let Some((_, field)) = fields.into_iter().find(|&(is_present, _)| is_present) {
        return Some(Name::new_static(field));
    }
    if let Some(annotation) = shared_annotations::network_topology(pod) {
        return Some(Name::new_static(annotation));
    }
    let mut sources = spec.volumes.iter().flat_map(|volume| volume.other_sources.keys());
    let disk = sources.find(|source| INLINE_DISKS.contains(&source.as_str()))?;
    Some(format!("spec.volumes[].{disk}").into())
}
