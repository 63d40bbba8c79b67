# The most pods that Kubernetes supports, to show memory.
nodes:
  count: 5000
  resources: {cpu: 32, memory: 256Gi}
pods:
  - count: 145000
    requests: {cpu: 100m, memory: 500Mi}
    running: true
  - count: 5000
    requests: {cpu: 100m, memory: 500Mi}
