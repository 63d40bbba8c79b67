# Pods that come and go.
nodes:
  count: 5000
  resources: {cpu: 32, memory: 256Gi}
pods:
  - count: 3000
    requests: {cpu: 100m, memory: 500Mi}
    perSecond: 100
    lifetime: 5s
