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
                      description: Its name.
                      type: string
                    propertyQuantity:
                      description: Its value, if that is a number.
                      nullable: true
                      pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    propertyValues:
                      description: Its value, if that is a list of texts.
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
            description: What a node offers.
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
                    description: What there is in all.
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
