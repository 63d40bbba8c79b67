{{- if eq .Values.tls.source "cert-manager" }}
{{- $name := include "ullage.name" . }}
{{- if not .Values.tls.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "ullage.metadata" (list . "root") | nindent 2 }}
spec: {selfSigned: {}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "ullage.metadata" (list . "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: Ullage authority
  duration: 262800h0m0s
  secretName: {{ $name }}-ca
  # A new key would cut off every service until all had new certificates.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "ullage.metadata" (list . "ca") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
{{- end }}
{{- range include "ullage.roles" . | splitList "," }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "ullage.metadata" (list $ .) | nindent 2 }}
spec:
  commonName: {{ . }}.ullage
  dnsNames: [{{ . }}.ullage]
  usages: [digital signature, server auth, client auth]
  secretName: {{ $name }}-{{ . }}-tls
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {{ $.Values.tls.issuerRef | default (dict "name" (printf "%s-ca" $name)) | toJson }}
{{- end }}
{{- end }}
