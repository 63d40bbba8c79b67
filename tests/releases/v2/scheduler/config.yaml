# Every field of `ullage scheduler --config`.
strategy: pack
weights: {allocation: 2, balance: 1, nodeAffinity: 3, podAffinity: 2, topologySpread: 2, taints: 4}
defaultScores: {spreadReplicas: true, packGpus: true, avoidGpuNodes: true}
loadAware: {weight: 2, cpuThresholdPercent: 65, memoryThresholdPercent: 95}
gpuResource: example.com/gpu
propertyFilters:
  - {name: temperature, min: 5, max: 90, whenMissing: Allow}
  - {name: disk, oneOf: [ssd, nvme], whenMissing: Reject}
propertyScores:
  - {name: bandwidth, worst: 1Gi, best: 10Gi, weight: 50, whenMissing: 5Gi}
unitPlugins:
  - name: DaemonSet
  - name: VirtualKubelet
    args: {labelKey: example.com/kind, labelValue: virtual}
  - name: prices
    remote: {address: "unix:/run/ullage/prices.sock", timeout: 500ms, failurePolicy: Ignore, maxInFlight: 4}
    args:
      prices: {spot: 1, on-demand: 3}
  - name: strict
    remote: {address: "127.0.0.1:7190", failurePolicy: Fail}
  - name: JobLevelAffinity
    args: {gpuResource: example.com/gpu}
  - name: Noop
