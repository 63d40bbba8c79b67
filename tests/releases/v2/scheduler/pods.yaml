# The first two follow the property score, and the third follows the strategy. Only ruled-out nodes hold the last.
---
apiVersion: v1
kind: Pod
metadata: {name: first}
spec:
  schedulerName: ullage
  containers: [{name: main, image: none, resources: {requests: {cpu: 4}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: second}
spec:
  schedulerName: ullage
  containers: [{name: main, image: none, resources: {requests: {cpu: 4}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: third}
spec:
  schedulerName: ullage
  containers: [{name: main, image: none, resources: {requests: {cpu: 3}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: fourth}
spec:
  schedulerName: ullage
  containers: [{name: main, image: none, resources: {requests: {cpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: fifth}
spec:
  schedulerName: ullage
  containers: [{name: main, image: none, resources: {requests: {cpu: 4}}}]
