{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- with .Values.rdmaResource }}
{{- $resources = merge $resources (dict "limits" (dict . 1)) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "rocecc.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "rocecc.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- include "rocecc.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum .Values.config | quote }}
        kubectl.kubernetes.io/default-container: roceccd
    spec:
      # The daemon speaks from the node's own RoCE addresses.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      initContainers:
        - name: library
          {{- include "rocecc.image" . | nindent 10 }}
          # Running jobs have the old file mapped, so it is replaced and never written to.
          command:
            - sh
            - -ec
            - |
              install --mode 644 /usr/lib/rocecc/librocecc_verbs.so /opt/rocecc/lib/.new
              mv /opt/rocecc/lib/.new /opt/rocecc/lib/librocecc_verbs.so
          securityContext:
            {{- include "rocecc.confined" . | nindent 12 }}
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: library, mountPath: /opt/rocecc/lib}
      containers:
        - name: roceccd
          {{- include "rocecc.image" . | nindent 10 }}
          # The brackets are for IPv6.
          command:
            - sh
            - -ec
            - |
              case $NODE_IP in *:*) NODE_IP=[$NODE_IP] ;; esac
              exec roceccd --metrics "$NODE_IP:{{ .Values.metricsPort }}"
          env:
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: STATE_DIRECTORY, value: /var/lib/rocecc}
          ports:
            - {name: metrics, containerPort: {{ .Values.metricsPort }}}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          securityContext:
            {{- if .Values.rdmaResource }}
            {{- include "rocecc.confined" . | nindent 12 }}
            # For its registered memory, Soft-RoCE's marks and CNPs, and realtime_priority.
            capabilities: {drop: [ALL], add: [IPC_LOCK, NET_BIND_SERVICE, NET_RAW, SYS_NICE]}
            {{- else }}
            privileged: true
            readOnlyRootFilesystem: true
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/rocecc, readOnly: true}
            - {name: run, mountPath: /run/rocecc}
            - {name: state, mountPath: /var/lib/rocecc}
            {{- if not .Values.rdmaResource }}
            - {name: devices, mountPath: /dev/infiniband}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "rocecc.name" . }}}}
        {{- range $name, $path := .Values.hostPaths }}
        - {name: {{ $name }}, hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- if not .Values.rdmaResource }}
        - {name: devices, hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}}
        {{- end }}
