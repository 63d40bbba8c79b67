//! Hard constraints that Ullage does not implement. A pod with one waits, and is told which.

use ullage_model::Name;

use super::Raw;
use crate::group::shared_annotations;

/// Disks that are written into the pod itself. Each has rules of its own on where it can be attached.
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
    let field = fields.into_iter().find_map(|(present, field)| present.then_some(field));
    let disk = || {
        let mut sources = spec.volumes.iter().flat_map(|volume| volume.other_sources.keys());
        sources
            .find(|source| INLINE_DISKS.contains(&source.as_str()))
            .map(|s| format!("spec.volumes[].{s}").into())
    };
    field.or_else(|| shared_annotations::network_topology(pod)).map(Name::new_static).or_else(disk)
}
