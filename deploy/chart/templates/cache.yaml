{{- $this := list . "cache" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
spec:
  replicas: {{ .Values.cache.replicas }}
  selector:
    matchLabels: {{- include "ullage.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{ include "ullage.podLabels" $this }}
      annotations: {{ toJson .Values.cache.podAnnotations }}
    spec:
      {{- include "ullage.pod" (list . "cache" .Values.cache) | nindent 6 }}
      {{- include "ullage.spread" $this | nindent 6 }}
      {{- include "ullage.nonRoot" . | nindent 6 }}
      containers:
        {{- $args := list
          (printf "--listen=%s:7100" (include "ullage.everywhere" .))
          (printf "--advertise=%s:7100" (.Values.ipv6 | ternary "[$(POD_IP)]" "$(POD_IP)"))
          "--read-listen=127.0.0.1:7102"
          "--pod-name=$(POD_NAME)"
          "--tls-dir=/etc/ullage/tls"
          (printf "--scheduler-name=%s" (join "," .Values.schedulerNames))
        }}
        {{- /* An upgrade that reuses an older release's values has none for this. */}}
        {{- if eq (toString .Values.preemption) "false" }}
        {{- $args = append $args "--preemption=off" }}
        {{- end }}
        {{- $queues := include "ullage.queues" . | fromYaml }}
        {{- if ne (join "," $queues.formats) "ullage" }}
        {{- $args = append $args (printf "--queue-formats=%s" (join "," $queues.formats)) }}
        {{- end }}
        {{- if ne $queues.preemption "guaranteed" }}
        {{- $args = append $args (printf "--queue-preemption=%s" $queues.preemption) }}
        {{- end }}
        {{- with $queues.usageHalfLife }}
        {{- $args = append $args (printf "--usage-half-life=%s" .) }}
        {{- end }}
        - {{ include "ullage.service" (dict "root" . "name" "cache" "values" .Values.cache "port" 7110 "args" $args) | indent 10 | trim }}
            - {name: grpc, containerPort: 7100}
          {{- include "ullage.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/ullage/tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: {{ include "ullage.tlsSecret" $this | quote }}}}
---
apiVersion: v1
kind: Service
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "ullage.selector" $this | nindent 4 }}
  ports:
    - {name: grpc, port: 7100, targetPort: grpc}
