{{- if .Values.networkPolicy.enabled }}
# Only ingress is limited: where the API server, a collector and remote plugins are differs from cluster to cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ullage.metadata" (list . "metrics") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "ullage.selector" (list . "") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7110}, {port: 7111}, {port: 7112}, {port: 7113}, {port: 7114}]
      {{- with .Values.networkPolicy.metricsClients }}
      from: {{ toJson . }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ullage.metadata" (list . "cache") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "ullage.selector" (list . "cache") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7100}]
      from:
        - podSelector:
            matchLabels: {{- include "ullage.selector" (list . "scheduler") | nindent 14 }}
        {{- range .Values.networkPolicy.cacheClients }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
