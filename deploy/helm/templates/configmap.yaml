apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "causeway.labels" . | nindent 4 }}
data:
  causeway.yaml: | {{- include "causeway.config" . | nindent 4 }}
  {{- with .Values.manifests }}
  manifests.yaml: | {{- dict "apiVersion" "v1" "kind" "List" "items" . | toYaml | nindent 4 }}
  {{- end }}
