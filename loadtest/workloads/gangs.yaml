# A backlog of gangs that each fill the GPUs of half a rack.
nodes:
  count: 5000
  resources: {cpu: 32, memory: 256Gi, gpus: 8}
pods:
  - count: 10000
    requests: {cpu: 4, memory: 16Gi, gpus: 4}
    gangSize: 20
