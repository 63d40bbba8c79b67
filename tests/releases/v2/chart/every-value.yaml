# Sets every value of the chart. Numbers, and strings with "kept" in them, are looked for in what is rendered.
global: {}
image:
  repository: example.com/kept-repository
  tag: kept-tag
  digest: kept:0123abcd
  pullPolicy: Always
  pullSecrets: [{name: kept-pull-secret}]
schedulerNames: [ullage, kept-scheduler-name]
preemption: false
queues:
  formats: [ullage, volcano, kai, koordinator, scheduler-plugins]
  preemption: share
  usageHalfLife: 168h
logLevel: debug
env: [{name: SETTING, value: kept-variable}]
ipv6: true
criticalPodsQuota: true
flowControl: true

cache:
  replicas: 11
  args: [--advertise=kept-cache-flag:1]
  resources:
    requests: {cpu: 101m, memory: 102Mi, example.com/device: 103}
    limits: {memory: 104Mi}
  disruptionBudget: true
  priorityClassName: kept-cache-class
  nodeSelector: {kubernetes.io/os: linux, pool: kept-cache-pool}
  tolerations: [{key: kept-cache-taint, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: kept-cache-affinity, operator: Exists}]}]
  podAnnotations: {note: kept-cache-annotation}
  podLabels: {team: kept-cache-label}

scheduler:
  replicas: 12
  args: [--listen=unix:/run/ullage/kept-scheduler-flag]
  config: {strategy: pack, gpuResource: example.com/kept-gpu}
  sidecars: [{name: kept-scheduler-sidecar, image: kept-scheduler-image}]
  volumes: [{name: kept-scheduler-volume, emptyDir: {}}]
  resources:
    requests: {cpu: 201m, memory: 202Mi, example.com/device: 203}
    limits: {memory: 204Mi}
  autoscaling: {enabled: true, minReplicas: 13, maxReplicas: 14, targetCPUUtilizationPercentage: 315}
  disruptionBudget: true
  priorityClassName: kept-scheduler-class
  nodeSelector: {kubernetes.io/os: linux, pool: kept-scheduler-pool}
  tolerations: [{key: kept-scheduler-taint, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: kept-scheduler-affinity, operator: Exists}]}]
  podAnnotations: {note: kept-scheduler-annotation}
  podLabels: {team: kept-scheduler-label}

node:
  enabled: true
  kubeletDir: /data/kept-kubelet
  kubeletConfig: /etc/kept-config.yaml
  informer:
    args: [--context=kept-informer-flag]
    resources:
      requests: {cpu: 301m, memory: 302Mi, example.com/device: 303}
      limits: {memory: 304Mi}
  reporter:
    args: [--context=kept-reporter-flag]
    resources:
      requests: {cpu: 401m, memory: 402Mi, example.com/device: 403}
      limits: {memory: 404Mi}
  reclaimer:
    enabled: true
    args: [--context=kept-reclaimer-flag]
    resources:
      requests: {cpu: 501m, memory: 502Mi, example.com/device: 503}
      limits: {memory: 504Mi}
  sidecars: [{name: kept-node-sidecar, image: kept-node-image}]
  volumes: [{name: kept-node-volume, emptyDir: {}}]
  priorityClassName: kept-node-class
  nodeSelector: {kubernetes.io/os: linux, pool: kept-node-pool}
  tolerations: [{key: kept-node-taint, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: kept-node-affinity, operator: Exists}]}]
  podAnnotations: {note: kept-node-annotation}
  podLabels: {team: kept-node-label}

crds:
  queue: true
  customNodeResource: true
  nodeResourceTopology: true
  nodeSLO: true
  godelPodGroup: true
  coschedulingPodGroup: true
  volcanoPodGroup: true
  volcanoHyperNode: true
  koordinatorPodGroup: true
  kaiPodGroup: true
  kaiTopology: true
  volcanoQueue: true
  kaiQueue: true
  koordinatorElasticQuota: true
  schedulerPluginsElasticQuota: true

reclaimedPriorityClass: {enabled: true, name: kept-reclaimed-class, value: -116}

tls:
  source: cert-manager
  issuerRef: {name: kept-issuer, kind: ClusterIssuer}
  secrets: {cache: kept-cache-secret, scheduler: kept-scheduler-secret}
  extraRoles: [kept-role]

admission:
  confineNodes: true
  fenceLeaders: true
  confineDeletions: true
  protectChargedQueue: true
  confineEvictions: true
  confineReads: auto

networkPolicy:
  enabled: true
  cacheClients: [{podSelector: {matchLabels: {app: kept-cache-client}}}]
  metricsClients: [{namespaceSelector: {matchLabels: {team: kept-metrics-client}}}]

serviceMonitor:
  enabled: true
  interval: 45s
  labels: {release: kept-monitor-label}
