# `linucb stream` on Kafka, under the Apache Flink Kubernetes Operator (1.15 runs Flink 2.1).
# NOT RUN on Kubernetes: only checked against the operator's reference. See docs/cluster.md.
#
# Change the image, the command line, and the claim's storage class. build.sh makes the image.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: linucb
spec:
  # Every pod reads and writes it: the model, rejected records, checkpoints and savepoints.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: flink.apache.org/v1beta1
kind: FlinkDeployment
metadata:
  name: linucb
spec:
  image: &image registry.example/linucb-flink:1
  flinkVersion: v2_1
  serviceAccount: flink
  flinkConfiguration:
    high-availability.type: kubernetes
    high-availability.storageDir: file:///data/flink/ha
    execution.checkpointing.dir: file:///data/flink/checkpoints
    execution.checkpointing.savepoint-dir: file:///data/flink/savepoints
    execution.checkpointing.externalized-checkpoint-retention: RETAIN_ON_CANCELLATION
    # Open joins reach gigabytes, which each checkpoint would otherwise copy whole.
    state.backend.type: rocksdb
    execution.checkpointing.incremental: "true"
    kubernetes.operator.periodic.savepoint.interval: 6h
    # Without the last of these, the operator forgets an old savepoint and leaves its files.
    kubernetes.operator.savepoint.history.max.count: "4"
    kubernetes.operator.savepoint.cleanup.enabled: "true"
    kubernetes.operator.savepoint.dispose-on-delete: "true"
    taskmanager.numberOfTaskSlots: "1"
    # The Python worker is a child of the task manager, and this keeps the pod's memory free for it.
    taskmanager.memory.jvm-overhead.min: 2g
    taskmanager.memory.jvm-overhead.max: 2g
    taskmanager.memory.task.off-heap.size: 512m
    taskmanager.memory.jvm-metaspace.size: 512m
  job:
    jarURI: local:///job/stream.jar
    entryClass: org.apache.beam.runners.flink.FlinkPipelineRunner
    parallelism: 4
    # `savepoint` is Flink's `stop`, which empties the state of a job that the first release started.
    upgradeMode: last-state
    allowNonRestoredState: false
    state: running
  podTemplate:
    metadata:
      labels:
        linucb: stream
    spec:
      securityContext:
        runAsNonRoot: true
        fsGroup: 9999
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: flink-main-container
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: job, mountPath: /job}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: linucb}
        - name: job
          emptyDir: {}
  jobManager:
    resource: {cpu: 1, memory: 2g}
    podTemplate:
      spec:
        initContainers:
          # Writes the job as a jar and submits nothing. Flink then runs the jar.
          # It cannot see whether Flink has state, so a model file with its .start folder means a restore.
          # For a new job on an old volume, remove /data/model.avro.start and add --resume=/data/model.avro.
          - name: build-job
            image: *image
            command: [linucb, stream]
            args:
              - --events=kafka://kafka:9092/decisions
              - --rewards=kafka://kafka:9092/rewards
              - --requests=kafka://kafka:9092/requests
              - --output=kafka://kafka:9092/decisions
              - --model=/data/model.avro
              - --dimension=32
              - --runner=FlinkRunner
              - --output_executable_path=/job/stream.jar
              - --checkpointing_interval=10000
            volumeMounts:
              - {name: data, mountPath: /data}
              - {name: job, mountPath: /job}
  taskManager:
    # One core for Flink and one for the Python worker.
    resource: {cpu: 2, memory: 6g}
---
# Flink's REST API and Beam's worker ports ask for no login. Only the job's pods and the operator get in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: linucb
spec:
  podSelector:
    matchLabels: {linucb: stream}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {linucb: stream}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: flink-kubernetes-operator}
      ports:
        - port: 8081
