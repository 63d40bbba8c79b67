image:
  # No image is published. Build one with deploy/Dockerfile, and push it where your nodes can pull it.
  repository: localhost/ullage
  # The chart's appVersion if empty.
  tag: ""
  # As sha256:..., to pin it.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Ullage schedules the pods whose schedulerName is one of these. Add `volcano` or `godel-scheduler` only where that
# scheduler does not run.
schedulerNames: [ullage]
# Whether a pod that does not fit may have pods of a lower priority evicted. A stock Volcano does not preempt.
preemption: true

# With no queue objects these change nothing.
queues:
  # The kinds of queue object that count: ullage, volcano, kai, koordinator and scheduler-plugins.
  formats: [ullage]
  # What a queue may preempt other queues' pods for: "off", guaranteed or share.
  preemption: guaranteed
  # From 1m to 365days, such as 168h, to have past use lower a queue's weight.
  usageHalfLife: ""

logLevel: info
# Variables for every service, as in a container's `env`. OTEL_EXPORTER_OTLP_ENDPOINT turns tracing on.
env: []
# Set this if pods' first addresses are IPv6.
ipv6: false
# Outside kube-system, GKE admits pods of the system-* priority classes only under a quota for them. This one limits nothing.
criticalPodsQuota: true
# FlowSchemas that give the caches kube-scheduler's priority levels at the API server, and the nodes one of their own.
flowControl: true

cache:
  # One replica is the leader, and the others are warm standbys.
  replicas: 2
  # Further flags of `ullage cache`.
  args: []
  # Enough for 5,000 nodes and 150,000 pods. A CPU limit would only slow a burst.
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 1Gi}
  disruptionBudget: true
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}

scheduler:
  replicas: 2
  args: []
  # The scheduler's configuration file: strategy, weights and unit plugins. If you set any, add `defaultScores: {}` to
  # keep replicas spread and GPUs packed.
  config: {}
  # Containers with remote unit plugins. They share /run/ullage with the scheduler, for their sockets.
  sidecars: []
  volumes: []
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 768Mi}
  # Autoscaling replaces `replicas`, and needs metrics-server.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 4
    # A percentage of the CPU requests of the scheduler and its sidecars.
    targetCPUUtilizationPercentage: 400
  disruptionBudget: true
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}

# The DaemonSet. Scheduling and gangs work without it; reclaimed capacity, NUMA zones and reporter plugins do not.
node:
  enabled: true
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # The kubelet's configuration file, such as /var/lib/kubelet/config.yaml. Set this where the cluster's CA has not
  # signed the kubelets' certificates, as with kubeadm, or their NUMA policies stay unknown.
  kubeletConfig: ""
  informer:
    args: []
    resources: &small
      requests: {cpu: 10m, memory: 24Mi}
      limits: {memory: 128Mi}
  reporter:
    args: []
    resources: *small
  # The only privileged container. Without the reclaimer no idle capacity is reported.
  reclaimer:
    enabled: true
    args: []
    resources: *small
  # Containers with reporter plugins. They share /run/ullage, and put their sockets in /run/ullage/plugins.
  sidecars: []
  volumes: []
  priorityClassName: system-node-critical
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  affinity: {}
  podAnnotations: {}
  podLabels: {}

# Ullage's Queue, and its versions of other projects' CRDs. Any that is there already is left alone. Each has the annotation
# helm.sh/resource-policy: keep, so that Helm never deletes it. Add that again after a `kubectl replace`.
crds:
  queue: true
  customNodeResource: true
  nodeResourceTopology: false
  nodeSLO: false
  volcanoHyperNode: false
  godelPodGroup: false
  coschedulingPodGroup: false
  volcanoPodGroup: false
  koordinatorPodGroup: false
  kaiPodGroup: false
  kaiTopology: false
  volcanoQueue: false
  kaiQueue: false
  koordinatorElasticQuota: false
  schedulerPluginsElasticQuota: false

# For reclaimed pods. Cluster Autoscaler ignores pods whose priority is below -10. The class outlives the release.
reclaimedPriorityClass:
  enabled: true
  name: ullage-reclaimed
  value: -100

tls:
  # job:          a Job makes a CA and certificates if there are none, and a CronJob renews them.
  # cert-manager: Certificates from `issuerRef`, or else from a CA that the chart creates.
  # secret:       you make the Secrets below, each with ca.crt, tls.crt and tls.key.
  source: job
  issuerRef: {}
  secrets:
    # For the DNS name cache.ullage.
    cache: ""
    # For scheduler.ullage.
    scheduler: ""
  # More certificates to issue, such as `reader` or `unit-plugin`.
  extraRoles: []

admission:
  # A node's token may write only that node's report, topology and Lease, and the cache's only Nodes' batch resources.
  confineNodes: true
  # Binds and writes to ResourceClaims from a cache that is no longer the leader are refused.
  fenceLeaders: true
  # The cache may delete only pods that a system-node-critical DaemonSet pod could preempt, and ResourceClaims for
  # extended resources.
  confineDeletions: true
  # Only a bind may set the annotation that says which queue a pod is charged to, and a backfilled pod's estimate stays.
  protectChargedQueue: true
  # A node's token may evict only that node's pods. The API server then looks at every pod of the namespace for
  # every eviction: with 3,000 pods, that takes 0.8 s for Ullage's and 0.17 s for others', instead of 0.012 s.
  confineEvictions: false
  # A node's token may read only that node's pods: true, false, or auto for true from Kubernetes 1.36 if node.sidecars is empty.
  confineReads: auto

networkPolicy:
  enabled: true
  # Peers that may reach the cache's gRPC port beside the schedulers, as in a NetworkPolicy's `from`.
  cacheClients: []
  # Peers that may read /metrics. Anyone may if there are none.
  metricsClients: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
