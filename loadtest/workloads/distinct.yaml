# A backlog in which no two pods ask for the same.
nodes:
  count: 5000
  resources: {cpu: 32, memory: 256Gi}
pods:
  - count: 10000
    requests: {cpu: 100m, memory: 500Mi}
    distinct: true
