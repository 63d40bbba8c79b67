# A backlog of applications, each spread over the zones with no two pods on a node.
nodes:
  count: 5000
  resources: {cpu: 32, memory: 256Gi}
pods:
  - count: 10000
    requests: {cpu: 100m, memory: 500Mi}
    spreadSize: 100
