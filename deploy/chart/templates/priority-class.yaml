{{- with .Values.reclaimedPriorityClass }}
{{- if .enabled }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ quote .name }}
  labels: {{- include "ullage.labels" (list $ "") | nindent 4 }}
value: {{ int .value }}
preemptionPolicy: Never
description: For pods on idle capacity. They are preempted first, and Cluster Autoscaler neither adds nor keeps nodes for them.
{{- end }}
{{- end }}
