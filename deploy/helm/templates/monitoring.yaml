{{- define "causeway.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "causeway.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{- if (.Values.monitoring).podMonitor }}
{{- if regexMatch "^(127\\.|\\[::1\\]|$)" (.Values.config.metricsBindAddress | default "") }}
{{- fail "monitoring.podMonitor needs metrics that Prometheus can reach; set config.metricsBindAddress, such as 0.0.0.0:10249, and keep outsiders from that port" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  {{- include "causeway.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "causeway.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # The alerts and the dashboard look for this job, and name a gateway by its instance.
      relabelings:
        - {targetLabel: job, replacement: causeway}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}

{{- if (.Values.monitoring).alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  {{- include "causeway.monitoringMetadata" . | nindent 2 }}
spec: {{ .Files.Get "monitoring/alerts.yaml" | fromYaml | toJson }}
{{- end }}

{{- if (.Values.monitoring).dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" .Release.Name | quote }}
  {{- include "causeway.monitoringMetadata" . | nindent 2 }}
    # Grafana's sidecar loads the ConfigMaps that have this label.
    grafana_dashboard: "1"
data:
  causeway.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
