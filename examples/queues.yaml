# A tree of queues. Try it beside `ullage demo --stay`.
apiVersion: ullage.dev/v1alpha1
kind: Queue
metadata: {name: research}
spec:
  limit: {nvidia.com/gpu: 64}
  minRuntime: 1h
---
apiVersion: ullage.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  parent: research
  guaranteed: {nvidia.com/gpu: 8}
  weight: 2
---
apiVersion: ullage.dev/v1alpha1
kind: Queue
metadata: {name: speech}
spec:
  parent: research
  guaranteed: {nvidia.com/gpu: 24}
---
apiVersion: ullage.dev/v1alpha1
kind: Queue
metadata: {name: serving}
spec:
  namespaces: [serving]
  reserved: {nvidia.com/gpu: 8}
  pools:
    - name: third-rack
      nodeSelector: {example.com/rack: r3}
      guaranteed: {nvidia.com/gpu: 16}
      limit: {nvidia.com/gpu: 24}
