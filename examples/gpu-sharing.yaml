# Shares of a GPU, for NVIDIA's DRA driver with --consumable-shares=memory. See docs/using/gpu-sharing.md.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-memory-4096
  labels: {gpu-share: template}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity: {requests: {memory: 4096Mi}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-memory-8192
  labels: {gpu-share: template}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity: {requests: {memory: 8192Mi}}
---
# A claim asks for an amount, so a fraction has one alternative for each size of GPU. List the sizes that you have.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-fraction-0.25
  labels: {gpu-share: template}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: of-40gi
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel: {expression: "device.capacity['gpu.nvidia.com'].memory == quantity('40Gi')"}
              capacity: {requests: {memory: 10Gi}}
            - name: of-80gi
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel: {expression: "device.capacity['gpu.nvidia.com'].memory == quantity('80Gi')"}
              capacity: {requests: {memory: 20Gi}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-fraction-0.5
  labels: {gpu-share: template}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: of-40gi
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel: {expression: "device.capacity['gpu.nvidia.com'].memory == quantity('40Gi')"}
              capacity: {requests: {memory: 20Gi}}
            - name: of-80gi
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel: {expression: "device.capacity['gpu.nvidia.com'].memory == quantity('80Gi')"}
              capacity: {requests: {memory: 40Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: inference}
spec:
  replicas: 4
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      schedulerName: ullage
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: gpu-memory-8192}
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, nvidia-smi -L && exec sleep infinity]
          resources:
            claims: [{name: gpu}]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
