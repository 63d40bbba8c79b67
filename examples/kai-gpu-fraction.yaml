# Leads KAI's annotations gpu-fraction and gpu-memory to the templates of gpu-sharing.yaml. See
# docs/using/gpu-sharing.md. From Kubernetes 1.36, write v1 for v1beta1.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: kai-gpu-fraction}
spec:
  # The validating policy below refuses a pod that this one has missed.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  paramKind: {apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    # While KAI itself still runs, take kai-scheduler out of both policies.
    - name: for-ullage
      expression: object.spec.schedulerName in ['ullage', 'kai-scheduler']
    # These keys have no prefix, so beside a whole GPU they are taken for the user's own notes.
    - name: asks-for-a-share
      expression: >-
        object.metadata.?annotations.orValue({}).exists(key, key in ['gpu-fraction', 'gpu-memory']) &&
        object.spec.containers.all(it, string(it.?resources.?limits[?'nvidia.com/gpu'].orValue('0')) == '0')
    # Going through a number makes 0.5, .5 and 0.50 the same.
    - name: asks-for-this-template
      expression: >-
        'gpu-fraction' in object.metadata.annotations
        ? object.metadata.annotations['gpu-fraction'].matches('^[0-9]*[.]?[0-9]+$') &&
        params.metadata.name == 'gpu-fraction-' + string(double(object.metadata.annotations['gpu-fraction']))
        : object.metadata.annotations['gpu-memory'].matches('^[0-9]{1,9}$') &&
        params.metadata.name == 'gpu-memory-' + string(int(object.metadata.annotations['gpu-memory']))
  variables:
    - name: container
      expression: >-
        object.metadata.annotations[?'gpu-fraction-container-name'].orValue(object.spec.containers[0].name)
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          !object.spec.containers.exists(it, it.name == variables.container) ? Object{} :
          Object{spec: Object.spec{
            resourceClaims: [
              Object.spec.resourceClaims{name: 'gpu-share', resourceClaimTemplateName: params.metadata.name}
            ],
            containers: [Object.spec.containers{
              name: variables.container,
              resources: Object.spec.containers.resources{
                claims: [Object.spec.containers.resources.claims{name: 'gpu-share'}]
              }
            }]
          }}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: kai-gpu-fraction}
spec:
  policyName: kai-gpu-fraction
  # The policy is tried with each template of the pod's namespace.
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: kai-gpu-fraction}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: for-ullage
      expression: object.spec.schedulerName in ['ullage', 'kai-scheduler']
    - name: asks-for-a-share
      expression: >-
        object.metadata.?annotations.orValue({}).exists(key, key in ['gpu-fraction', 'gpu-memory']) &&
        object.spec.containers.all(it, string(it.?resources.?limits[?'nvidia.com/gpu'].orValue('0')) == '0')
  variables:
    - name: container
      expression: >-
        object.metadata.annotations[?'gpu-fraction-container-name'].orValue(object.spec.containers[0].name)
    - name: keys
      expression: "['gpu-fraction', 'gpu-memory'].filter(key, key in object.metadata.annotations)"
  validations:
    - expression: size(variables.keys) == 1
      message: set gpu-fraction or gpu-memory, not both
    - expression: object.metadata.annotations[?'gpu-fraction-num-devices'].orValue('1') == '1'
      message: gpu-fraction-num-devices must be 1. For shares of several GPUs, give the pod a claim of its own
    - expression: object.spec.containers.exists(it, it.name == variables.container)
      message: gpu-fraction-container-name must name one of spec.containers
    - expression: object.spec.?resourceClaims.orValue([]).exists(it, it.name == 'gpu-share')
      messageExpression: >-
        'the namespace ' + request.namespace + ' has no ResourceClaimTemplate for ' + variables.keys[0] + ' "' +
        object.metadata.annotations[variables.keys[0]] + '". Use a number that has one, or create one named ' +
        variables.keys[0] + '-NUMBER'
      message: the namespace has no ResourceClaimTemplate for this gpu-fraction or gpu-memory
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: kai-gpu-fraction}
spec:
  policyName: kai-gpu-fraction
  validationActions: [Deny]
