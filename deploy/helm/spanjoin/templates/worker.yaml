apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "spanjoin.objectName" (list . "settings") }}
  labels: {{- include "spanjoin.labels" . | nindent 4 }}
data:
  settings.toml: {{ quote .Values.settings }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "spanjoin.objectName" (list . "worker") }}
  labels: {{- include "spanjoin.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.worker.replicas }}
  selector:
    matchLabels:
      {{- include "spanjoin.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        {{- include "spanjoin.labels" . | nindent 8 }}
        app.kubernetes.io/component: worker
      annotations:
        checksum/settings: {{ sha256sum .Values.settings | quote }}
    spec:
      {{- include "spanjoin.pod" . | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {{ toJson .Values.worker.nodeSelector }}
      tolerations: {{ toJson .Values.worker.tolerations }}
      containers:
        - name: worker
          {{- include "spanjoin.container" . | nindent 10 }}
          args:
            - worker
            - --listen=0.0.0.0:9464
            - --state-dir=/var/lib/spanjoin
            - --settings=/etc/spanjoin/settings/settings.toml
          ports:
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.worker.resources }}
          volumeMounts:
            {{- include "spanjoin.volumeMounts" . | nindent 12 }}
            - {name: state, mountPath: /var/lib/spanjoin}
            - {name: settings, mountPath: /etc/spanjoin/settings, readOnly: true}
      volumes:
        {{- include "spanjoin.volumes" . | nindent 8 }}
        # A worker recovers from Kafka, so it needs no lasting disk.
        - {name: state, emptyDir: {}}
        - name: settings
          configMap: {name: {{ include "spanjoin.objectName" (list . "settings") }}}
