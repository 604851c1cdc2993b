# A job whose RoCE addresses are its pod's own, as with SR-IOV or macvlan. It brings its own daemon,
# and needs neither the chart nor a hostPath. Kubernetes 1.29 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-sriov
spec:
  template:
    metadata:
      annotations:
        k8s.v1.cni.cncf.io/networks: your-roce-network
    spec:
      restartPolicy: Never
      initContainers:
        - name: rocecc-library
          image: your-rocecc-image
          command: [cp, /usr/lib/rocecc/librocecc_verbs.so, /opt/rocecc/lib/]
          volumeMounts:
            - {name: rocecc-library, mountPath: /opt/rocecc/lib}
        - name: roceccd
          image: your-rocecc-image
          # It runs beside the job, and ends with it.
          restartPolicy: Always
          # The image's config only observes. An empty one enforces; a ConfigMap can give any other.
          command: [roceccd, --config, /dev/null]
          # A device plugin gives a function to one container, so a second cannot ask for the same.
          securityContext: {privileged: true}
          volumeMounts:
            - {name: rocecc-run, mountPath: /run/rocecc}
      containers:
        - name: train
          image: your-training-image
          env:
            - {name: LD_PRELOAD, value: /opt/rocecc/lib/librocecc_verbs.so}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: JOB, valueFrom: {fieldRef: {fieldPath: "metadata.labels['job-name']"}}}
            - {name: ROCECC_JOB, value: $(NAMESPACE)/$(JOB)}
          resources:
            limits: {example.com/roce-vf: 1}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
          volumeMounts:
            - {name: rocecc-run, mountPath: /run/rocecc, readOnly: true}
            - {name: rocecc-library, mountPath: /opt/rocecc/lib, readOnly: true}
      volumes:
        - {name: rocecc-run, emptyDir: {}}
        - {name: rocecc-library, emptyDir: {}}
