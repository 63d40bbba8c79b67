{{- $this := list . "scheduler" }}
{{- $values := .Values.scheduler }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
data:
  config.yaml: | {{- toYaml ($values.config | default dict) | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "ullage.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{ include "ullage.podLabels" $this }}
      {{- /* The configuration is read at start, so a change must replace the pods. */}}
      annotations: {{ set (deepCopy ($values.podAnnotations | default dict)) "checksum/config" (toJson $values.config | sha256sum) | toJson }}
    spec:
      {{- include "ullage.pod" (list . "scheduler" $values) | nindent 6 }}
      {{- include "ullage.spread" $this | nindent 6 }}
      {{- include "ullage.nonRoot" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        {{- $args := list
          (printf "--cache=%s-cache.%s.svc:7100" (include "ullage.name" .) .Release.Namespace)
          "--tls-dir=/etc/ullage/tls"
          "--config=/etc/ullage/config/config.yaml"
        }}
        - {{ include "ullage.service" (dict "root" . "name" "scheduler" "values" $values "port" 7111 "args" $args) | indent 10 | trim }}
          {{- include "ullage.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/ullage/tls, readOnly: true}
            - {name: config, mountPath: /etc/ullage/config, readOnly: true}
            - {name: sockets, mountPath: /run/ullage}
        {{- include "ullage.sidecars" $values.sidecars | indent 8 }}
      volumes:
        - {name: tls, secret: {secretName: {{ include "ullage.tlsSecret" $this | quote }}}}
        - {name: config, configMap: {name: {{ include "ullage.name" . }}-scheduler}}
        - {name: sockets, emptyDir: {}}
        {{- range $values.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- with $values.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "ullage.name" $ }}-scheduler}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ .targetCPUUtilizationPercentage }}}}
{{- end }}
{{- end }}
