//! Hard constraints that Ullage does not implement. A pod with one waits, and is told which.

use ullage_model::Name;

use super::Raw;

const MEMORY_ENHANCEMENT: &str = "katalyst.kubewharf.io/memory_enhancement";

/// Volumes that need binding or attaching, and so tie a pod to some nodes.
const PLACED_VOLUMES: [&str; 10] = [
    "awsElasticBlockStore",
    "azureDisk",
    "cinder",
    "ephemeral",
    "gcePersistentDisk",
    "iscsi",
    "persistentVolumeClaim",
    "portworxVolume",
    "rbd",
    "vsphereVolume",
];

pub(super) fn first_in(pod: &Raw) -> Option<Name> {
    let spec = &pod.spec;
    let mut ports =
        spec.containers.iter().chain(&spec.init_containers).flat_map(|container| &container.ports);
    let fields = [
        (!spec.resource_claims.is_empty(), "spec.resourceClaims"),
        (!spec.affinity.pod_affinity.required.is_empty(), "spec.affinity.podAffinity"),
        (!spec.affinity.pod_anti_affinity.required.is_empty(), "spec.affinity.podAntiAffinity"),
        (
            spec.topology_spread_constraints
                .iter()
                .any(|spread| spread.when_unsatisfiable != "ScheduleAnyway"),
            "spec.topologySpreadConstraints",
        ),
        (ports.any(|port| port.host_port != 0), "spec.containers[].ports[].hostPort"),
        (spec.workload_ref.is_some(), "spec.workloadRef"),
        (spec.scheduling_group.is_some(), "spec.schedulingGroup"),
        (pod.annotation(MEMORY_ENHANCEMENT).is_some_and(binds_numa), MEMORY_ENHANCEMENT),
    ];
    let field = fields.into_iter().find_map(|(present, field)| present.then_some(field));
    let volume = || {
        let mut sources = spec.volumes.iter().flat_map(|volume| volume.keys());
        sources
            .find(|source| PLACED_VOLUMES.contains(&source.as_str()))
            .map(|s| format!("spec.volumes[].{s}").into())
    };
    field.map(Name::new_static).or_else(volume)
}

fn binds_numa(json: &str) -> bool {
    serde_json::from_str::<serde_json::Value>(json).is_ok_and(|options| options["numa_binding"] == "true")
}
