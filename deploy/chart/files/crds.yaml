apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: customnoderesources.node.katalyst.kubewharf.io
spec:
  group: node.katalyst.kubewharf.io
  names:
    kind: CustomNodeResource
    plural: customnoderesources
    shortNames:
    - kcnr
    singular: customnoderesource
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: >-
        .status.resources.allocatable.resource\.katalyst\.kubewharf\.io/reclaimed_millicpu
      name: Reclaimed-millicpu
      type: string
    - jsonPath: .status.resources.allocatable.resource\.katalyst\.kubewharf\.io/reclaimed_memory
      name: Reclaimed-memory
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What a node reports beyond its Node object. It has the node's name.
        properties:
          spec:
            description: Properties of a node.
            properties:
              nodeResourceProperties:
                description: Named facts about the node.
                items:
                  description: A named fact about a node.
                  properties:
                    propertyName:
                      description: The property's name.
                      type: string
                    propertyQuantity:
                      description: The property's value, if that is a number.
                      nullable: true
                      pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    propertyValues:
                      description: The property's value, if that is a list of strings.
                      items:
                        type: string
                      nullable: true
                      type: array
                  required:
                  - propertyName
                  type: object
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: The resources that a node reports.
            nullable: true
            properties:
              resources:
                description: Resources that the Node does not list.
                nullable: true
                properties:
                  allocatable:
                    additionalProperties:
                      pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    description: What pods may request.
                    nullable: true
                    type: object
                  capacity:
                    additionalProperties:
                      pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    description: The total amounts.
                    nullable: true
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
        title: CustomNodeResource
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: https://github.com/kubernetes/enhancements/pull/1870
  name: noderesourcetopologies.topology.node.k8s.io
spec:
  group: topology.node.k8s.io
  names:
    kind: NodeResourceTopology
    plural: noderesourcetopologies
    shortNames:
    - node-res-topo
    singular: noderesourcetopology
  scope: Cluster
  versions:
  - name: v1alpha2
    schema:
      openAPIV3Schema:
        description: A node's NUMA zones and what is left in each. It has the node's name.
        properties:
          attributes:
            items:
              properties:
                name:
                  type: string
                value:
                  type: string
              required:
              - name
              - value
              type: object
            type: array
          topologyPolicies:
            items:
              type: string
            type: array
          zones:
            items:
              properties:
                attributes:
                  items:
                    properties:
                      name:
                        type: string
                      value:
                        type: string
                    required:
                    - name
                    - value
                    type: object
                  type: array
                costs:
                  items:
                    properties:
                      name:
                        type: string
                      value:
                        format: int64
                        type: integer
                    required:
                    - name
                    - value
                    type: object
                  type: array
                name:
                  type: string
                parent:
                  type: string
                resources:
                  items:
                    properties:
                      allocatable:
                        pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                        x-kubernetes-int-or-string: true
                      available:
                        pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                        x-kubernetes-int-or-string: true
                      capacity:
                        pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                        x-kubernetes-int-or-string: true
                      name:
                        type: string
                    required:
                    - name
                    - capacity
                    - allocatable
                    - available
                    type: object
                  type: array
                type:
                  type: string
              required:
              - name
              - type
              type: object
            type: array
        required:
        - zones
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeslos.slo.koordinator.sh
spec:
  group: slo.koordinator.sh
  names:
    kind: NodeSLO
    plural: nodeslos
    singular: nodeslo
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Settings for one node. It has the node's name.
        properties:
          spec:
            description: The settings that Ullage reads. All others are kept, and served as JSON.
            properties:
              hostApplications:
                description: Processes outside any pod that have a cgroup of their own.
                items:
                  description: Processes outside any pod that have a cgroup of their own.
                  properties:
                    cgroupPath:
                      description: >-
                        Where the application's cgroup is. The default depends on its name and QoS
                        class.
                      nullable: true
                      properties:
                        base:
                          description: CgroupRoot, Kubepods, KubepodsBurstable or KubepodsBesteffort.
                          type: string
                        parentDir:
                          description: A directory under the base.
                          type: string
                        relativePath:
                          description: A directory under parentDir.
                          type: string
                      type: object
                    name:
                      description: The application's name.
                      type: string
                    priority:
                      description: The application's priority class, such as koord-prod.
                      type: string
                    qos:
                      description: The application's QoS class, such as LS or BE.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              resourceUsedThresholdWithBE:
                description: When best-effort work is throttled and evicted.
                nullable: true
                properties:
                  cpuSuppressMinPercent:
                    description: The share of the node's CPU that best-effort work always keeps.
                    format: int64
                    maximum: 100.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  cpuSuppressPolicy:
                    description: cpuset or cfsQuota.
                    nullable: true
                    pattern: ^(cpuset|cfsQuota)?$
                    type: string
                  cpuSuppressThresholdPercent:
                    description: The share of the node's CPU above which best-effort work is throttled.
                    format: int64
                    maximum: 100.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  enable:
                    description: Whether the thresholds apply.
                    nullable: true
                    type: boolean
                  memoryEvictLowerPercent:
                    description: The share at which eviction stops.
                    format: int64
                    maximum: 100.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  memoryEvictThresholdPercent:
                    description: The share of the node's memory above which best-effort work is evicted.
                    format: int64
                    maximum: 100.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: Always empty.
            nullable: true
            type: object
        title: NodeSlo
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.godel.kubewharf.io
spec:
  group: scheduling.godel.kubewharf.io
  names:
    kind: PodGroup
    plural: podgroups
    singular: podgroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.minMember
      name: MinMember
      type: integer
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Pods that are scheduled together or not at all.
        properties:
          spec:
            properties:
              minMember:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties:
              failed:
                format: int32
                minimum: 0
                type: integer
              phase:
                type: string
              running:
                format: int32
                minimum: 0
                type: integer
              succeeded:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.x-k8s.io
spec:
  group: scheduling.x-k8s.io
  names:
    kind: PodGroup
    plural: podgroups
    singular: podgroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.minMember
      name: MinMember
      type: integer
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Pods that are scheduled together or not at all.
        properties:
          spec:
            properties:
              minMember:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties:
              failed:
                format: int32
                minimum: 0
                type: integer
              phase:
                type: string
              running:
                format: int32
                minimum: 0
                type: integer
              succeeded:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.volcano.sh
spec:
  group: scheduling.volcano.sh
  names:
    kind: PodGroup
    plural: podgroups
    singular: podgroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.minMember
      name: MinMember
      type: integer
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: Pods that are scheduled together or not at all.
        properties:
          spec:
            properties:
              minMember:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties:
              failed:
                format: int32
                minimum: 0
                type: integer
              phase:
                type: string
              running:
                format: int32
                minimum: 0
                type: integer
              succeeded:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: https://github.com/kubernetes-sigs/scheduler-plugins/pull/52
  name: podgroups.scheduling.sigs.k8s.io
spec:
  group: scheduling.sigs.k8s.io
  names:
    kind: PodGroup
    plural: podgroups
    singular: podgroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.minMember
      name: MinMember
      type: integer
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Pods that are scheduled together or not at all.
        properties:
          spec:
            properties:
              minMember:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties:
              failed:
                format: int32
                minimum: 0
                type: integer
              phase:
                type: string
              running:
                format: int32
                minimum: 0
                type: integer
              succeeded:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.run.ai
spec:
  group: scheduling.run.ai
  names:
    kind: PodGroup
    plural: podgroups
    singular: podgroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.minMember
      name: MinMember
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v2alpha2
    schema:
      openAPIV3Schema:
        description: Pods that are scheduled together or not at all.
        properties:
          spec:
            properties:
              minMember:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties:
              failed:
                format: int32
                minimum: 0
                type: integer
              phase:
                type: string
              running:
                format: int32
                minimum: 0
                type: integer
              succeeded:
                format: int32
                minimum: 0
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: topologies.kai.scheduler
spec:
  group: kai.scheduler
  names:
    kind: Topology
    plural: topologies
    singular: topology
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Node labels, coarsest first, whose levels a PodGroup can name.
        properties:
          spec:
            properties:
              levels:
                items:
                  properties:
                    nodeLabel:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hypernodes.topology.volcano.sh
spec:
  group: topology.volcano.sh
  names:
    kind: HyperNode
    plural: hypernodes
    singular: hypernode
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Nodes, or other HyperNodes, that are close to each other in the network.
        properties:
          spec:
            properties:
              members:
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              tier:
                minimum: 0
                type: integer
              tierName:
                type: string
            required:
            - tier
            type: object
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.ullage.dev
spec:
  group: ullage.dev
  names:
    kind: Queue
    plural: queues
    shortNames:
    - uq
    singular: queue
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.parent
      name: Parent
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.runningPods
      name: Running
      type: integer
    - jsonPath: .status.waitingPods
      name: Waiting
      type: integer
    - jsonPath: .status.used
      name: Used
      type: string
    - jsonPath: .spec.limit
      name: Limit
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A team's part of the cluster. Pods and PodGroups name it with the label
          ullage.dev/queue.
        properties:
          spec:
            properties:
              guaranteed:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: Lent while idle, and taken back by preemption.
                type: object
              limit:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: The most that may be used. A resource that is not listed has no limit.
                type: object
              minRuntime:
                description: How long a pod runs before another queue may preempt it, such as 10m.
                type: string
              movable:
                description: Its pods may be evicted so that their replacements run elsewhere.
                type: boolean
              namespaces:
                description: >-
                  The only namespaces that may use the queue. Their pods are in it if they name
                  none.
                items:
                  type: string
                type: array
              parent:
                description: The queue above this one. Only a queue with no children takes pods.
                type: string
              pools:
                description: Amounts on some nodes only, such as those with one model of GPU.
                items:
                  properties:
                    guaranteed:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: Lent while idle, and taken back by preemption.
                      type: object
                    limit:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: The most that may be used. A resource that is not listed has no limit.
                      type: object
                    name:
                      description: The pool's name in this queue.
                      type: string
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: Labels that its nodes have.
                      type: object
                    reserved:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: Never lent.
                      type: object
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              reserved:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: Never lent.
                type: object
              weight:
                description: The queue's weight for what its siblings' guarantees leave over. 1 by default.
                type: number
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties:
              conditions:
                description: Ready says whether it takes pods, and Warning what else is amiss.
                items:
                  properties: {}
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              runningPods:
                description: How many pods are bound, and not terminating.
                type: integer
              share:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: What it is entitled to now.
                type: object
              used:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: What its pods and those of the queues below it use, or have reserved.
                type: object
              waiting:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: What its pending pods request.
                type: object
              waitingPods:
                description: How many pods are pending.
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.scheduling.volcano.sh
spec:
  group: scheduling.volcano.sh
  names:
    kind: Queue
    plural: queues
    singular: queue
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.parent
      name: Parent
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.allocated
      name: Allocated
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A part of the cluster, which PodGroups name in spec.queue.
        properties:
          spec:
            properties:
              parent:
                type: string
              weight:
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties: {}
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.scheduling.run.ai
spec:
  group: scheduling.run.ai
  names:
    kind: Queue
    plural: queues
    singular: queue
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.priority
      name: Priority
      type: integer
    - jsonPath: .spec.parentQueue
      name: Parent
      type: string
    - jsonPath: .status.childQueues
      name: Children
      type: string
    - jsonPath: .status.allocated
      name: Allocated
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v2
    schema:
      openAPIV3Schema:
        description: A part of the cluster, which pods name with the label kai.scheduler/queue.
        properties:
          spec:
            properties:
              parentQueue:
                type: string
              priority:
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties: {}
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: https://github.com/kubernetes-sigs/scheduler-plugins/pull/52
  name: elasticquotas.scheduling.sigs.k8s.io
spec:
  group: scheduling.sigs.k8s.io
  names:
    kind: ElasticQuota
    plural: elasticquotas
    singular: elasticquota
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.used
      name: Used
      type: string
    - jsonPath: .spec.max
      name: Max
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The resources that some pods are guaranteed, and the most that they may use.
        properties:
          spec:
            properties:
              max:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: The limit.
                type: object
              min:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: Lent while idle.
                type: object
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties: {}
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticquotas.scheduling.x-k8s.io
spec:
  group: scheduling.x-k8s.io
  names:
    kind: ElasticQuota
    plural: elasticquotas
    singular: elasticquota
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.used
      name: Used
      type: string
    - jsonPath: .spec.max
      name: Max
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The resources that some pods are guaranteed, and the most that they may use.
        properties:
          spec:
            properties:
              max:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: The limit.
                type: object
              min:
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
                description: Lent while idle.
                type: object
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties: {}
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
