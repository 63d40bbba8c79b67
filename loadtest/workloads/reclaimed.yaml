# A backlog of pods for idle capacity.
nodes:
  count: 5000
  resources: {cpu: 32, memory: 256Gi}
  reclaimed: {cpu: 12, memory: 100Gi}
pods:
  - count: 10000
    requests: {cpu: 100m, memory: 500Mi}
    reclaimed: true
