{{- if not .Values.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "causeway.ownPriorityClass" . | quote }}
  labels: {{- include "causeway.labels" . | nindent 4 }}
# The most that the API server allows outside the system's own classes.
value: 1000000000
description: Causeway's gateways, on which other pods' traffic depends.
{{- end }}
