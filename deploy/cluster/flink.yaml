# The settings that every run shares. cluster.sh appends ports and folders.

jobmanager.rpc.address: 127.0.0.1
jobmanager.bind-host: 127.0.0.1
rest.address: 127.0.0.1
rest.bind-address: 127.0.0.1
taskmanager.host: 127.0.0.1
taskmanager.bind-host: 127.0.0.1

# Two each, so that one task manager can carry a job of parallelism 2 when the other dies.
taskmanager.numberOfTaskSlots: 2
# Without this, such a job would sit on one task manager from the start.
taskmanager.load-balance.mode: SLOTS

# Flink's launch scripts would derive these. They are not in the package that holds its jars.
taskmanager.cpu.cores: 2
taskmanager.memory.framework.heap.size: 128m
taskmanager.memory.framework.off-heap.size: 128m
taskmanager.memory.task.heap.size: 1408m
taskmanager.memory.task.off-heap.size: 512m
taskmanager.memory.network.min: 256m
taskmanager.memory.network.max: 256m
taskmanager.memory.managed.size: 512m
taskmanager.memory.jvm-metaspace.size: 512m
taskmanager.memory.jvm-overhead.min: 256m
taskmanager.memory.jvm-overhead.max: 256m

# For a job with --state_backend=rocksdb.
execution.checkpointing.incremental: true

# A dead task manager is noticed after two failed heartbeats, which by default are 10 s apart.
heartbeat.interval: 2s
