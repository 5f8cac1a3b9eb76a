{{- with .Values.prometheusRule }}
{{- if .enabled }}
{{- if and $.Values.settings (not .recording) }}
{{- fail "the chart's rules are for the default objectives; run `spanjoin monitoring --settings FILE --out DIR`, and add --set-file prometheusRule.recording=DIR/prometheus/rules/recording.yml" }}
{{- end }}
{{- $groups := (.recording | default ($.Files.Get "rules/recording.yml") | fromYaml).groups }}
{{- if .alerts }}
{{- $groups = concat $groups (.alerting | default ($.Files.Get "rules/alerting.yml") | fromYaml).groups }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "spanjoin.objectName" (list $ "rules") }}
  labels: {{ merge (include "spanjoin.labels" $ | fromYaml) .labels | toJson }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
