{{- range .Values.cleanupNodes }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so each revision has its own. A node's name may be too long for one.
  name: {{ printf "%s-cleanup-%s" (trunc 40 $.Release.Name) (print . " " $.Release.Revision | sha256sum | trunc 8) | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "causeway.labels" $ | nindent 4 }}
spec:
  template:
    spec:
      nodeName: {{ quote . }}
      restartPolicy: OnFailure
      {{- include "causeway.pod" $ | nindent 6 }}
          command: [dpd, --config, /etc/causeway/causeway.yaml, --cleanup]
{{- end }}
