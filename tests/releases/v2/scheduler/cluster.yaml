# Each node but the last four is ruled out by one field of config.yaml, and would otherwise score highest.
---
apiVersion: v1
kind: Node
metadata: {name: cold}
status:
  allocatable: {cpu: 4, memory: 16Gi, pods: 110}
---
apiVersion: node.katalyst.kubewharf.io/v1alpha1
kind: CustomNodeResource
metadata: {name: cold}
spec:
  nodeResourceProperties:
    - {propertyName: disk, propertyValues: [ssd]}
    - {propertyName: temperature, propertyQuantity: "1"}
    - {propertyName: bandwidth, propertyQuantity: 10Gi}
---
apiVersion: v1
kind: Node
metadata: {name: hot}
status:
  allocatable: {cpu: 4, memory: 16Gi, pods: 110}
---
apiVersion: node.katalyst.kubewharf.io/v1alpha1
kind: CustomNodeResource
metadata: {name: hot}
spec:
  nodeResourceProperties:
    - {propertyName: disk, propertyValues: [ssd]}
    - {propertyName: temperature, propertyQuantity: "95"}
    - {propertyName: bandwidth, propertyQuantity: 10Gi}
---
apiVersion: v1
kind: Node
metadata: {name: spinning}
status:
  allocatable: {cpu: 4, memory: 16Gi, pods: 110}
---
apiVersion: node.katalyst.kubewharf.io/v1alpha1
kind: CustomNodeResource
metadata: {name: spinning}
spec:
  nodeResourceProperties:
    - {propertyName: disk, propertyValues: [hdd]}
    - {propertyName: temperature, propertyQuantity: "40"}
    - {propertyName: bandwidth, propertyQuantity: 10Gi}
---
apiVersion: v1
kind: Node
metadata: {name: diskless}
status:
  allocatable: {cpu: 4, memory: 16Gi, pods: 110}
---
apiVersion: node.katalyst.kubewharf.io/v1alpha1
kind: CustomNodeResource
metadata: {name: diskless}
spec:
  nodeResourceProperties:
    - {propertyName: temperature, propertyQuantity: "40"}
    - {propertyName: bandwidth, propertyQuantity: 10Gi}
---
apiVersion: v1
kind: Node
metadata: {name: fast}
status:
  allocatable: {cpu: 6, memory: 16Gi, pods: 110}
---
apiVersion: node.katalyst.kubewharf.io/v1alpha1
kind: CustomNodeResource
metadata: {name: fast}
spec:
  nodeResourceProperties:
    - {propertyName: disk, propertyValues: [nvme]}
    - {propertyName: bandwidth, propertyQuantity: 9Gi}
---
apiVersion: v1
kind: Node
metadata: {name: unmeasured}
status:
  allocatable: {cpu: 6, memory: 16Gi, pods: 110}
---
apiVersion: node.katalyst.kubewharf.io/v1alpha1
kind: CustomNodeResource
metadata: {name: unmeasured}
spec:
  nodeResourceProperties:
    - {propertyName: disk, propertyValues: [ssd]}
    - {propertyName: temperature, propertyQuantity: "40"}
---
apiVersion: v1
kind: Node
metadata: {name: slow-1}
status:
  allocatable: {cpu: 8, memory: 16Gi, pods: 110}
---
apiVersion: node.katalyst.kubewharf.io/v1alpha1
kind: CustomNodeResource
metadata: {name: slow-1}
spec:
  nodeResourceProperties:
    - {propertyName: disk, propertyValues: [ssd]}
    - {propertyName: temperature, propertyQuantity: "40"}
    - {propertyName: bandwidth, propertyQuantity: 2Gi}
---
apiVersion: v1
kind: Node
metadata: {name: slow-2}
status:
  allocatable: {cpu: 4, memory: 16Gi, pods: 110}
---
apiVersion: node.katalyst.kubewharf.io/v1alpha1
kind: CustomNodeResource
metadata: {name: slow-2}
spec:
  nodeResourceProperties:
    - {propertyName: disk, propertyValues: [ssd]}
    - {propertyName: temperature, propertyQuantity: "40"}
    - {propertyName: bandwidth, propertyQuantity: 2Gi}
