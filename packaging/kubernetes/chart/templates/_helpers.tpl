{{- define "rocecc.name" -}}
{{ contains "rocecc" .Release.Name | ternary .Release.Name (print .Release.Name "-rocecc") }}
{{- end }}

{{- define "rocecc.selector" -}}
app.kubernetes.io/name: rocecc
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the chart's root as `root`, and optionally a `suffix` of the name and further `labels`. */}}
{{- define "rocecc.metadata" -}}
name: {{ include "rocecc.name" .root }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "rocecc.selector" .root | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "rocecc.image" -}}
{{- $repository := required "set image.repository to where you have pushed rocecc's image" .Values.image.repository -}}
image: {{ print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "rocecc.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end }}
