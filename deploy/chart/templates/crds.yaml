{{- $wanted := dict
  "customnoderesources.node.katalyst.kubewharf.io" .Values.crds.customNodeResource
  "noderesourcetopologies.topology.node.k8s.io" .Values.crds.nodeResourceTopology
  "nodeslos.slo.koordinator.sh" .Values.crds.nodeSLO
  "hypernodes.topology.volcano.sh" .Values.crds.volcanoHyperNode
  "podgroups.scheduling.godel.kubewharf.io" .Values.crds.godelPodGroup
  "podgroups.scheduling.x-k8s.io" .Values.crds.coschedulingPodGroup
  "podgroups.scheduling.volcano.sh" .Values.crds.volcanoPodGroup
  "podgroups.scheduling.sigs.k8s.io" .Values.crds.koordinatorPodGroup
  "podgroups.scheduling.run.ai" .Values.crds.kaiPodGroup
  "topologies.kai.scheduler" .Values.crds.kaiTopology
  "queues.ullage.dev" (ne (toString .Values.crds.queue) "false")
  "queues.scheduling.volcano.sh" .Values.crds.volcanoQueue
  "queues.scheduling.run.ai" .Values.crds.kaiQueue
  "elasticquotas.scheduling.sigs.k8s.io" .Values.crds.koordinatorElasticQuota
  "elasticquotas.scheduling.x-k8s.io" .Values.crds.schedulerPluginsElasticQuota
}}
{{- /* Deleting a CRD would delete users's objects. */}}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
{{- range .Files.Get "files/crds.yaml" | splitList "\n---\n" }}
{{- $crd := fromYaml . }}
{{- if get $wanted $crd.metadata.name }}
{{- $found := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $found }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") $.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- if or (not $found) $isOurs }}
{{- $_ := merge $crd.metadata (dict "annotations" $keep "labels" (include "ullage.labels" (list $ "") | fromYaml)) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
