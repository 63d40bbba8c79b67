# Pods that arrive behind a backlog which fits nowhere.
nodes:
  count: 5000
  resources: {cpu: 32, memory: 256Gi}
pods:
  - count: 10000
    requests: {cpu: 33, memory: 500Mi}
  - count: 3000
    requests: {cpu: 100m, memory: 500Mi}
    perSecond: 100
