apiVersion: v1
kind: Service
metadata:
  name: {{ include "spanjoin.objectName" (list . "metrics") }}
  labels: {{- include "spanjoin.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A worker that is recovering one partition still exports its others.
  publishNotReadyAddresses: true
  selector: {{- include "spanjoin.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
{{- with .Values.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "spanjoin.objectName" (list $ "metrics") }}
  labels: {{ merge (include "spanjoin.labels" $ | fromYaml) .labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "spanjoin.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .interval }}
      # The operator's own `service` label displaces ours. honorLabels would prevent that, but some clusters override it.
      metricRelabelings:
        - {action: replace, sourceLabels: [exported_service], regex: (.+), targetLabel: service}
        - {action: labeldrop, regex: exported_service}
{{- end }}
{{- end }}
