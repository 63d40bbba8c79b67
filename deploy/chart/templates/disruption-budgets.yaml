{{- range list "cache" "scheduler" }}
{{- if (get $.Values .).disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "ullage.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ullage.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
