{{- if .Values.criticalPodsQuota }}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "ullage.metadata" (list . "critical-pods") | nindent 2 }}
spec:
  hard: {pods: "1M"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}
{{- end }}
