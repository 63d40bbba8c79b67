//! Every PodGroup field, label, annotation and resource name with which these projects schedule pods.
//!
//! `*` in a key stands for any text. A field's path leaves out list indexes. docs/using/migrating.md has the same rows.

use super::{
    conditions::*,
    row::{Place::*, Row, honoured, ignored, waits},
};

/// Each project, by its heading in the manual.
pub(super) const PROJECTS: [(&str, &[Row]); 5] = [
    ("Volcano", VOLCANO),
    ("scheduler-plugins", SCHEDULER_PLUGINS),
    ("Koordinator", KOORDINATOR),
    ("Gödel", GODEL),
    ("KAI", KAI),
];

/// These fields are read from every kind of PodGroup, or harmless in it.
pub(super) const COMMON_FIELDS: [&str; 5] = [
    "spec.minMember",
    "spec.minResources",
    "spec.priorityClassName",
    "spec.scheduleTimeoutSeconds",
    "spec.queue",
];

pub(crate) const VOLCANO: &[Row] = &[
    honoured(Field, &["spec.minMember", "spec.minResources", "spec.priorityClassName"]),
    honoured(Field, &["spec.minTaskMember"]),
    honoured(
        Field,
        &[
            "spec.networkTopology.mode",
            "spec.networkTopology.highestTierAllowed",
            "spec.networkTopology.highestTierName",
            "spec.subGroupPolicy.name",
            "spec.subGroupPolicy.labelSelector",
            "spec.subGroupPolicy.matchLabelKeys",
            "spec.subGroupPolicy.subGroupSize",
            "spec.subGroupPolicy.minSubGroups",
            "spec.subGroupPolicy.networkTopology",
        ],
    ),
    honoured(
        Field,
        &["status.phase", "status.conditions", "status.running", "status.succeeded", "status.failed"],
    ),
    honoured(
        Pod,
        &[
            "scheduling.k8s.io/group-name",
            "scheduling.volcano.sh/group-name",
            "volcano.sh/task-spec",
            "volcano.sh/partition-id",
        ],
    ),
    honoured(Owner, &["scheduling.volcano.sh/group-min-member"]),
    honoured(Pod, &["volcano.sh/preemptable", "volcano.sh/cooldown-time"]),
    honoured(Group, &["volcano.sh/preemptable"]),
    honoured(PodAnnotation, &["volcano.sh/numa-topology-policy"]),
    honoured(
        PodAnnotation,
        &["volcano.sh/network-topology-mode", "volcano.sh/network-topology-highest-tier"],
    ),
    waits(PodAnnotation, needs_a_group_unless_soft, &["volcano.sh/network-topology-highest-tier"]),
    waits(PodAnnotation, is_unknown_numa_policy, &["volcano.sh/numa-topology-policy"]),
    waits(
        Request,
        always,
        &["volcano.sh/vgpu-*", "volcano.sh/gpu-memory", "volcano.sh/gpu-number", "huawei.com/Ascend*-memory"],
    ),
    waits(PodAnnotation, is_set, &["volcano.sh/device-topology"]),
    honoured(Field, &["spec.queue"]),
    honoured(Pod, &["scheduling.volcano.sh/queue-name", "volcano.sh/queue-name"]),
    waits(Queue, is_set, &["volcano.sh/nodegroup-resource-limits"]),
    ignored(Pod, &["scheduling.volcano.sh/queue-allocation-gate"]),
    ignored(Queue, &["volcano.sh/hierarchy", "volcano.sh/hierarchy-weights"]),
    ignored(Pod, &["volcano.sh/task-priority", "volcano.sh/resource-strategy-*"]),
    ignored(
        Group,
        &[
            "volcano.sh/task-topology*",
            "volcano.sh/sla-waiting-time",
            "sla-waiting-time",
            "volcano.sh/inqueue-timeout",
        ],
    ),
    ignored(Node, &["volcano.sh/revocable-zone", "volcano.sh/nodegroup-name"]),
    ignored(Pod, &["volcano.sh/revocable-zone", "volcano.sh/jdb-*"]),
    ignored(Group, &["volcano.sh/revocable-zone", "volcano.sh/jdb-*", "volcano.sh/job-allocated-hypernode"]),
    ignored(
        Pod,
        &[
            "volcano.sh/vgpu-*",
            "volcano.sh/devices-to-allocate",
            "volcano.sh/gpu-index",
            "volcano.sh/bind-*",
            "volcano.sh/predicate-time",
            "nvidia.com/use-gputype",
            "nvidia.com/nouse-gputype",
        ],
    ),
    ignored(
        Pod,
        &[
            "scheduling.volcano.sh/group-min-resources",
            "volcano.sh/topology-decision",
            "volcano.sh/qos-level",
            "volcano.sh/job-*",
            "volcano.sh/task-index",
            "volcano.sh/template-uid",
            "volcano.sh/colocation-config*",
        ],
    ),
    ignored(
        Node,
        &[
            "volcano.sh/oversubscription*",
            "volcano.sh/offline-job-evicting",
            "volcano.sh/colocation",
            "volcano.sh/evicting-*",
            "volcano.sh/network-bandwidth-rate",
            "volcano.sh/node-vgpu-*",
            "volcano.sh/gpu-unhealthy-ids",
        ],
    ),
];

pub(crate) const SCHEDULER_PLUGINS: &[Row] = &[
    honoured(Field, &["spec.minMember", "spec.minResources", "spec.scheduleTimeoutSeconds"]),
    honoured(
        Field,
        &["status.phase", "status.running", "status.succeeded", "status.failed", "status.scheduleStartTime"],
    ),
    honoured(Pod, &["scheduling.x-k8s.io/pod-group", "pod-group.scheduling.sigs.k8s.io"]),
    honoured(
        PriorityClass,
        &["preemption-toleration.scheduling.x-k8s.io/*", "preemption-toleration.scheduling.sigs.k8s.io/*"],
    ),
    waits(PodLabel, is_set, &["appgroup.diktyo.x-k8s.io"]),
    ignored(PodLabel, &["appgroup.diktyo.x-k8s.io.workload"]),
    ignored(Field, &["status.occupiedBy", "status.scheduled"]),
];

const KOORDINATOR: &[Row] = &[
    honoured(
        Pod,
        &[
            "gang.scheduling.koordinator.sh/name",
            "gang.scheduling.koordinator.sh/min-available",
            "gang.scheduling.koordinator.sh/groups",
            "pod-group.scheduling.sigs.k8s.io/name",
            "pod-group.scheduling.sigs.k8s.io/min-available",
        ],
    ),
    honoured(
        PodLabel,
        &[
            "scheduling.koordinator.sh/disable-preemptible",
            "quota.scheduling.koordinator.sh/preemptible",
            "scheduling.koordinator.sh/preemption-policy",
        ],
    ),
    honoured(PodAnnotation, &["scheduling.koordinator.sh/numa-topology-spec"]),
    honoured(Node, &["node.koordinator.sh/reservation"]),
    honoured(Request, &["kubernetes.io/batch-*", "kubernetes.io/mid-*"]),
    waits(Group, names_other_groups, &["gang.scheduling.koordinator.sh/groups"]),
    waits(PodAnnotation, must_gather, &["gang.scheduling.koordinator.sh/network-topology-spec"]),
    waits(Group, must_gather, &["gang.scheduling.koordinator.sh/network-topology-spec"]),
    waits(PodAnnotation, needs_koordinators_numa, &["scheduling.koordinator.sh/numa-topology-spec"]),
    waits(PodAnnotation, requires_a_cpu_policy, &["scheduling.koordinator.sh/resource-spec"]),
    waits(
        PodAnnotation,
        has_required_part,
        &[
            "scheduling.koordinator.sh/topology-aware-constraint",
            "scheduling.koordinator.sh/device-joint-allocate",
        ],
    ),
    waits(PodAnnotation, restricts_the_partition, &["scheduling.koordinator.sh/gpu-partition-spec"]),
    waits(PodAnnotation, is_set, &["scheduling.koordinator.sh/device-allocate-hint"]),
    waits(
        Request,
        always,
        &[
            "koordinator.sh/gpu*",
            "koordinator.sh/rdma",
            "koordinator.sh/fpga",
            "kubernetes.io/gpu*",
            "kubernetes.io/rdma",
            "kubernetes.io/fpga",
        ],
    ),
    waits(PodAnnotation, always, &["scheduling.koordinator.sh/reservation-affinity"]),
    waits(PodLabel, is_placeholder, &["scheduling.koordinator.sh/operating-mode"]),
    waits(PodLabel, always, &["scheduling.koordinator.sh/schedule-admission-*"]),
    ignored(
        Pod,
        &[
            "gang.scheduling.koordinator.sh/total-number",
            "gang.scheduling.koordinator.sh/waiting-time",
            "gang.scheduling.koordinator.sh/mode",
            "gang.scheduling.koordinator.sh/match-policy",
            "pod-group.scheduling.sigs.k8s.io/match-policy",
            "gang.scheduling.koordinator.sh/timeout",
        ],
    ),
    honoured(PodLabel, &["quota.scheduling.koordinator.sh/name"]),
    honoured(
        Queue,
        &[
            "quota.scheduling.koordinator.sh/parent",
            "quota.scheduling.koordinator.sh/allow-lent-resource",
            "quota.scheduling.koordinator.sh/shared-weight",
            "quota.scheduling.koordinator.sh/namespaces",
        ],
    ),
    waits(Queue, is_set, &["quota.scheduling.koordinator.sh/tree-id"]),
    ignored(
        Queue,
        &[
            "quota.scheduling.koordinator.sh/is-parent",
            "quota.scheduling.koordinator.sh/is-root",
            "quota.scheduling.koordinator.sh/total-resource",
        ],
    ),
    ignored(
        Pod,
        &[
            "koordinator.sh/qosClass",
            "koordinator.sh/netQoSClass",
            "node.koordinator.sh/extended-resource-spec",
        ],
    ),
    ignored(
        Pod,
        &[
            "koordinator.sh/priority-class",
            "koordinator.sh/priority",
            "scheduling.koordinator.sh/scheduler-name",
            "pod.koordinator.sh/replace-resources",
        ],
    ),
    ignored(
        Pod,
        &[
            "gang.scheduling.koordinator.sh/network-topology-index",
            "scheduling.koordinator.sh/network-topology-selector",
            "scheduling.koordinator.sh/scheduling-hint",
            "scheduling.koordinator.sh/load-estimated-*",
        ],
    ),
    ignored(
        Pod,
        &[
            "scheduling.koordinator.sh/exact-match-reservation",
            "scheduling.koordinator.sh/reservation-ignored",
            "scheduling.koordinator.sh/reservation-allocated",
            "scheduling.koordinator.sh/reservation-owners",
            "scheduling.koordinator.sh/reservation-current-owner",
        ],
    ),
    ignored(
        Pod,
        &[
            "scheduling.koordinator.sh/resource-status",
            "scheduling.koordinator.sh/device-allocated",
            "scheduling.koordinator.sh/bind-gang-*",
            "scheduling.koordinator.sh/eviction-cost",
            "scheduling.koordinator.sh/soft-eviction",
            "koordinator.sh/eviction-*",
            "koordinator.sh/gpu-isolation-provider",
            "scheduling.koordinator.sh/questioned-object-key",
            "scheduling.koordinator.sh/topology-key-to-explain",
        ],
    ),
    ignored(Request, &["koordinator.sh/batch-*"]),
    ignored(
        Node,
        &[
            "node.koordinator.sh/numa-topology-policy",
            "node.koordinator.sh/cpu-bind-policy",
            "node.koordinator.sh/numa-allocate-strategy",
        ],
    ),
    ignored(
        Node,
        &[
            "scheduling.koordinator.sh/usage-thresholds",
            "node.koordinator.sh/resource-amplification-ratio",
            "node.koordinator.sh/raw-*",
            "node.koordinator.sh/gpu-*",
            "node.koordinator.sh/secondary-device-well-planned",
            "node.koordinator.sh/colocation-strategy",
            "node.koordinator.sh/*-reclaim-ratio",
            "node.koordinator.sh/system-qos-resource",
            "node.koordinator.sh/enable-numa-reservation",
        ],
    ),
];

pub(crate) const GODEL: &[Row] = &[
    honoured(
        Field,
        &[
            "spec.minMember",
            "spec.priorityClassName",
            "spec.scheduleTimeoutSeconds",
            "spec.affinity.podGroupAffinity.required",
            "spec.affinity.podGroupAffinity.preferred",
            "spec.affinity.podGroupAffinity.nodeSelector",
            "spec.affinity.podGroupAffinity.sortRules",
        ],
    ),
    honoured(
        Field,
        &[
            "status.phase",
            "status.conditions",
            "status.scheduleStartTime",
            "status.running",
            "status.succeeded",
            "status.failed",
        ],
    ),
    honoured(Pod, &["godel.bytedance.com/pod-group-name"]),
    honoured(
        PodAnnotation,
        &["godel.bytedance.com/can-be-preempted", "godel.bytedance.com/protection-duration-from-preemption"],
    ),
    honoured(
        PriorityClass,
        &["godel.bytedance.com/can-be-preempted", "godel.bytedance.com/protection-duration-from-preemption"],
    ),
    honoured(
        PodAnnotation,
        &["katalyst.kubewharf.io/memory_enhancement", "godel.bytedance.com/aligned-resources"],
    ),
    honoured(Request, &["numa", "bytedance.com/sriov.nic"]),
    waits(Field, always, &["spec.affinity.podGroupAntiAffinity.required"]),
    waits(PodAnnotation, is_not_kubelet, &["godel.bytedance.com/pod-launcher"]),
    waits(PodAnnotation, names_another_filter, &["godel.bytedance.com/hard-constraints"]),
    ignored(
        Field,
        &[
            "spec.application",
            "spec.affinity.podGroupAntiAffinity.preferred",
            "status.occupiedBy",
            "status.pending",
        ],
    ),
    ignored(PodAnnotation, &["godel.bytedance.com/pod-resource-type"]),
    ignored(
        PodAnnotation,
        &[
            "godel.bytedance.com/soft-constraints",
            "godel.bytedance.com/preemption-policy",
            "godel.bytedance.com/ignore-pods-limit",
            "godel.bytedance.com/reservation*",
            "pod.tce.kubernetes.io/reservation",
        ],
    ),
    ignored(
        PodAnnotation,
        &[
            "godel.bytedance.com/request-template",
            "godel.bytedance.com/increase-percentage-of-nodes-to-score",
            "godel.bytedance.com/debug-mode",
            "godel.bytedance.com/watch-node-label",
            "godel.bytedance.com/e2e-excluded",
            "godel.bytedance.com/customized-priority-for-debug",
        ],
    ),
    ignored(
        PodAnnotation,
        &[
            "godel.bytedance.com/pod-state",
            "godel.bytedance.com/selected-scheduler",
            "godel.bytedance.com/failed-schedulers",
            "godel.bytedance.com/assumed-*",
            "godel.bytedance.com/nominated-node",
            "godel.bytedance.com/potential-victims",
            "godel.bytedance.com/initial-handled-timestamp",
            "godel.bytedance.com/scheduled-index-in-scheduling-unit",
            "godel.bytedance.com/movement-name",
            "godel.bytedance.com/matched-reservation-placeholder",
            "godel.bytedance.com/micro-topology",
        ],
    ),
    ignored(Group, &["godel.bytedance.com/podgroup-final-op-lock"]),
];

pub(crate) const KAI: &[Row] = &[
    honoured(
        Field,
        &[
            "spec.minMember",
            "spec.priorityClassName",
            "spec.subGroups.name",
            "spec.subGroups.parent",
            "spec.subGroups.minMember",
        ],
    ),
    honoured(Field, &["spec.minSubGroup", "spec.subGroups.minSubGroup"]),
    honoured(
        Field,
        &[
            "spec.topologyConstraint.topology",
            "spec.topologyConstraint.requiredTopologyLevel",
            "spec.topologyConstraint.preferredTopologyLevel",
        ],
    ),
    honoured(
        Field,
        &[
            "spec.subGroups.topologyConstraint.topology",
            "spec.subGroups.topologyConstraint.requiredTopologyLevel",
            "spec.subGroups.topologyConstraint.preferredTopologyLevel",
        ],
    ),
    honoured(Field, &["spec.preemptibility"]),
    honoured(Field, &["status.schedulingConditions"]),
    honoured(Pod, &["pod-group-name", "kai.scheduler/subgroup-name", "kai.scheduler/preemptibility"]),
    honoured(PodLabel, &["kai.scheduler/node-pool"]),
    honoured(Group, &["kai.scheduler/node-pool"]),
    honoured(
        Owner,
        &[
            "priorityClassName",
            "kai.scheduler/preemptibility",
            "kai.scheduler/preemption-delay",
            "kai.scheduler/topology*",
            "kai.scheduler/segment-*",
            "kai.scheduler/batch-min-member",
        ],
    ),
    waits(Field, is_not_zero_time, &["spec.preemptionDelay"]),
    waits(
        PodAnnotation,
        needs_a_group,
        &["kai.scheduler/topology-required-placement", "kai.scheduler/segment-topology-required-placement"],
    ),
    waits(PodAnnotation, asks_for_part_of_a_gpu, &["gpu-fraction", "gpu-memory"]),
    waits(
        PodAnnotation,
        is_not_requested,
        &[
            "nvidia.com/container.*.gpu-memory.request",
            "nvidia.com/container.*.gpu-memory.limit",
            "nvidia.com/mig-*",
        ],
    ),
    honoured(Field, &["spec.queue"]),
    honoured(PodLabel, &["kai.scheduler/queue", "project"]),
    honoured(Owner, &["kai.scheduler/queue"]),
    ignored(Field, &["spec.stalenessGracePeriod", "spec.safeToDisrupt"]),
    ignored(
        Field,
        &[
            "spec.markUnschedulable",
            "spec.schedulingBackoff",
            "spec.parallelism",
            "spec.completions",
            "spec.backoffLimit",
            "status.resourcesStatus",
            "status.schedulingState",
            "status.conditions",
            "status.phase",
            "status.running",
            "status.pending",
            "status.succeeded",
            "status.failed",
        ],
    ),
    ignored(
        Pod,
        &[
            "gpu-fraction-*",
            "mps",
            "runai-gpu-group*",
            "runai/shared-gpu-configmap",
            "received-resource-type",
        ],
    ),
    ignored(
        Pod,
        &[
            "kai.scheduler/skip-podgrouper",
            "kai.scheduler/staleness-grace-period",
            "kai.scheduler/safe-to-disrupt",
            "kai.scheduler/accounting",
            "kai.scheduler/ignore-workload-api",
            "user",
        ],
    ),
    ignored(Group, &["kai.scheduler/*-timestamp", "kai.scheduler/top-owner-metadata"]),
    ignored(
        Node,
        &[
            "nvidia.com/gpu.*",
            "nvidia.com/mig.strategy",
            "node-role.kubernetes.io/mig-enabled",
            "node-role.kubernetes.io/gpu-worker",
            "node-role.kubernetes.io/cpu-worker",
        ],
    ),
];
