# A backlog of pods that are all alike.
nodes:
  count: 5000
  resources: {cpu: 32, memory: 256Gi}
pods:
  - count: 10000
    requests: {cpu: 100m, memory: 500Mi}
