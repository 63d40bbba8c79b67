//! The annotations that Ullage reads and writes.

/// On a pod: the name of its group, within its namespace.
pub const GROUP: &str = "ullage.dev/group";
/// On a pod: how many members of its group must be placed together.
pub const MIN_MEMBER: &str = "ullage.dev/min-member";
/// On a pod or a PodGroup: comma-separated node label keys whose values the whole group must share.
pub const REQUIRED_TOPOLOGY: &str = "ullage.dev/required-topology";
/// On a pod or a PodGroup: comma-separated node label keys, coarse first, whose values the group should share.
pub const PREFERRED_TOPOLOGY: &str = "ullage.dev/preferred-topology";
/// On a pod or a PodGroup: `evict` to have a running gang evicted whole if a member cannot be replaced, or `wait`.
pub const ON_BROKEN: &str = "ullage.dev/on-broken";
/// On a pod: `true` if the pod is a driver or a head, and so the last of its job to be preempted.
pub const HEAD: &str = "ullage.dev/head";
/// On a pod: comma-separated resources that its NUMA binding covers beside CPU and memory.
pub const NUMA_ALIGNED: &str = "ullage.dev/numa-aligned";
/// On a pod or its Job: how long the pod is expected to run, such as `90m`.
pub const EXPECTED_RUNTIME: &str = "ullage.dev/expected-runtime";
/// On a pod: `true` if it may be evicted so that its replacement runs elsewhere, or `false` whatever its queue says.
pub const MOVABLE: &str = "ullage.dev/movable";
/// On another project's queue object: the only namespaces that may use it, separated by commas.
pub const NAMESPACES: &str = "ullage.dev/namespaces";

/// On a Binding, and so on its pod: the resources that the pod is predicted to use in each NUMA zone, as JSON.
pub const NUMA: &str = "ullage.dev/numa";
/// On a Binding, and so on its pod: the term of the leader that bound the pod.
pub const TERM: &str = "ullage.dev/term";
/// On a Binding, and so on its pod: names the commit, which all pods placed together share.
pub const COMMIT: &str = "ullage.dev/commit";
/// On a gang member's Binding: the UID of the next pod in its commit. The last pod names the first, so if a commit is
/// interrupted, some bound pod names one that is still pending.
pub const COMMIT_NEXT: &str = "ullage.dev/commit-next";
/// On a gang member's Binding: the minimum that its gang had reached, with this commit or an earlier one.
pub const COMMIT_MINIMUM: &str = "ullage.dev/commit-minimum";
/// On a Binding, and so on its pod: the key of the queue that the pod is charged to, whatever its labels come to say.
pub const CHARGED_QUEUE: &str = "ullage.dev/charged-queue";
/// On a Binding, and so on its pod: the key of the unit whose reservation the pod was let into.
pub const BACKFILLED_FOR: &str = "ullage.dev/backfilled-for";
/// On a Binding or a CustomNodeResource: the W3C context of the trace that wrote it, if that was sampled.
pub const TRACEPARENT: &str = "ullage.dev/traceparent";

/// On a CustomNodeResource: `NAMESPACE/NAME` of the Lease that must be fresh for its reclaimed resources to count.
pub const LEASE: &str = "ullage.dev/lease";
/// On an object that the reporter writes: the fields, keys and taints that it put there, as JSON.
pub const REPORTED: &str = "ullage.dev/reported";
/// On the caches' Lease: where schedulers reach the leader.
pub const ADVERTISE: &str = "ullage.dev/advertise";
/// On the caches' Lease: the leader's `--read-listen`, if it has one.
pub const READ_LISTEN: &str = "ullage.dev/read-listen";
/// On the caches' Lease: the leader's pod, if it runs in one.
pub const POD: &str = "ullage.dev/pod";

/// On a pod: Katalyst's QoS level.
pub(crate) const QOS_LEVEL: &str = "katalyst.kubewharf.io/qos_level";
