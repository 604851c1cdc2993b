# A job on the node's network, paced by the chart's daemon.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      hostNetwork: true
      restartPolicy: Never
      containers:
        - name: train
          image: your-training-image
          env:
            - {name: LD_PRELOAD, value: /opt/rocecc/lib/librocecc_verbs.so}
            # All pods of a job must give the same name. Kubeflow's label is training.kubeflow.org/job-name.
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: JOB, valueFrom: {fieldRef: {fieldPath: "metadata.labels['job-name']"}}}
            - {name: ROCECC_JOB, value: $(NAMESPACE)/$(JOB)}
          resources:
            limits: {rdma/hca_shared: 1}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
          volumeMounts:
            - {name: rocecc-run, mountPath: /run/rocecc, readOnly: true}
            - {name: rocecc-library, mountPath: /opt/rocecc/lib, readOnly: true}
      volumes:
        # On a node without rocecc these are empty, and the job runs unpaced.
        - {name: rocecc-run, hostPath: {path: /run/rocecc, type: DirectoryOrCreate}}
        - {name: rocecc-library, hostPath: {path: /opt/rocecc/lib, type: DirectoryOrCreate}}
