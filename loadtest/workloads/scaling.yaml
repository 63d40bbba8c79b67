# Pods of which eight fill a node, so that schedulers compete for capacity.
nodes:
  count: 1000
  resources: {cpu: 32, memory: 256Gi}
pods:
  - count: 2000
    requests: {cpu: 4, memory: 16Gi}
