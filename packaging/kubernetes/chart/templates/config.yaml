apiVersion: v1
kind: ConfigMap
metadata: {{- include "rocecc.metadata" (dict "root" .) | nindent 2 }}
data:
  roceccd.toml: {{ toJson .Values.config }}
