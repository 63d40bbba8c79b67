{{- define "ullage.certsJob" -}}
backoffLimit: 10
template:
  metadata:
    labels: {{- include "ullage.labels" (list . "certs") | nindent 6 }}
  spec:
    {{- include "ullage.pod" (list . "certs" (set (deepCopy .Values.cache) "affinity" dict)) | nindent 4 }}
    {{- include "ullage.nonRoot" . | nindent 4 }}
    restartPolicy: OnFailure
    containers:
      - name: certs
        {{- include "ullage.image" . | nindent 8 }}
        args: [certs, --prefix={{ include "ullage.name" . }}, "--role={{ include "ullage.roles" . }}"]
        resources:
          requests: {cpu: 10m, memory: 24Mi}
          limits: {memory: 128Mi}
        {{- include "ullage.unprivileged" . | nindent 8 }}
{{- end }}

{{- if eq .Values.tls.source "job" }}
{{- $this := list . "certs" }}
{{- $name := include "ullage.name" . }}
{{- $job := include "ullage.certsJob" . }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
rules:
  # Creation cannot be limited by name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, update]
    resourceNames:
      - {{ $name }}-ca
      {{- range include "ullage.roles" . | splitList "," }}
      - {{ $name }}-{{ . }}-tls
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-certs}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-certs, namespace: {{ quote .Release.Namespace }}}
---
# A Job cannot be changed, so its name has a hash of its content.
# It is not a Helm hook, because the pods that Helm waits for need it.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-certs-{{ sha256sum $job | trunc 8 }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "ullage.labels" $this | nindent 4 }}
spec: {{- $job | nindent 2 }}
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec: {{- $job | nindent 6 }}
{{- end }}
