{{- /* The daemon's own default is to enforce, which a config must ask for here. */}}
{{- $config := .Values.config | default "" }}
{{- $topLevel := regexSplit "(?m)^[ \\t]*\\[" $config 2 | first }}
{{- if not (regexMatch "(?mi)^[ \\t]*[\"']?observe[_-]only[\"']?[ \\t]*=" $topLevel) }}
{{- $config = print "observe_only = true\n" $config }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "rocecc.metadata" (dict "root" .) | nindent 2 }}
data:
  roceccd.toml: {{ toJson $config }}
