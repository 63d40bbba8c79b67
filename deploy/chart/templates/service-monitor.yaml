{{- if .Values.serviceMonitor.enabled }}
{{- $this := list . "metrics" }}
{{- $ports := dict "cache" 7110 "scheduler" 7111 "informer" 7112 "reporter" 7113 "reclaimer" 7114 }}
# Each target port is a name, so a pod is an endpoint only for the services that it runs.
apiVersion: v1
kind: Service
metadata: {{- include "ullage.metadata" $this | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "ullage.selector" (list . "") | nindent 4 }}
  ports:
    {{- range $name, $port := $ports }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- merge (include "ullage.metadata" $this | fromYaml) (dict "labels" .Values.serviceMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "ullage.selector" $this | nindent 6 }}
  endpoints:
    {{- range $name, $_ := $ports }}
    - {port: {{ $name }}, interval: {{ quote $.Values.serviceMonitor.interval }}}
    {{- end }}
{{- end }}
