{{- $port := regexFind "[0-9]+$" .Values.config.healthzBindAddress }}
{{- $bound := trimSuffix (printf ":%s" $port) .Values.config.healthzBindAddress | trimAll "[]" }}
{{- $host := get (dict "0.0.0.0" "127.0.0.1" "::" "::1") $bound | default $bound }}
{{- $_ := include "causeway.config" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "causeway.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "causeway.selector" . | nindent 6 }}
  # A node has room for one dpd. The new one takes the old one's flows from the state directory.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Time for routers and load balancers to return to one gateway before the next goes.
  minReadySeconds: 10
  template:
    metadata:
      labels: {{- include "causeway.labels" . | nindent 8 }}
      annotations:
        causeway/restart-digest: {{ include "causeway.restartDigest" . | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- include "causeway.pod" . | nindent 6 }}
          command: [dpd, --config, /etc/causeway/causeway.yaml]
          resources: {{ toJson .Values.resources }}
          {{- if (.Values.monitoring).podMonitor }}
          ports: [{name: metrics, containerPort: {{ regexFind "[0-9]+$" (.Values.config.metricsBindAddress | default "") }}}]
          {{- end }}
          startupProbe:
            httpGet: {host: {{ quote $host }}, port: {{ $port }}, path: /livez}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {host: {{ quote $host }}, port: {{ $port }}, path: /livez}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: {{ quote $host }}, port: {{ $port }}, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 2
