#!/usr/bin/env bash
# A Flink cluster and a Kafka broker on this machine's loopback interface.
set -euo pipefail

usage() {
  cat <<'EOF'
usage: cluster.sh COMMAND

  fetch              download Flink and Kafka, and run `linucb jars`
  start              fetch, start whatever is not running, and wait until it is ready
  stop               end the processes that start recorded
  with COMMAND...    run a command beside a new cluster, which is then stopped and deleted
  status             list the processes and addresses; fails unless all are running
  start-taskmanager  replace a dead task manager, or add one; prints its name
  options            print Beam's runner options for this cluster, one to a line
  topic NAME         create a topic of two partitions, unless it exists
  send NAME          send each line of standard input to a topic
  read NAME          print a topic's messages from the first, until Ctrl-C
  prism              build Beam's Prism runner and print its path
  store              fetch SeaweedFS, an S3-compatible store, and Hadoop's client for it;
                     prints their folder
  serve ROLE         run a broker, jobmanager or taskmanager in the foreground, from the
                     kafka.properties or config.yaml that you put in LINUCB_CLUSTER_DIR/conf

environment:
  LINUCB_CACHE_DIR              downloads (${XDG_CACHE_HOME:-~/.cache}/linucb-beam)
  LINUCB_CLUSTER_DIR            pid files, logs, topics and checkpoints
                                (${XDG_STATE_HOME:-~/.local/state}/linucb-beam)
  LINUCB_FLINK_PORT             Flink's REST API and web page (8081)
  LINUCB_FLINK_RPC_PORT         the job manager's internal port (6123)
  LINUCB_KAFKA_PORT             the broker (9092)
  LINUCB_KAFKA_CONTROLLER_PORT  the broker's KRaft controller (9093)
  LINUCB_PYTHON                 the workers' interpreter, with the job installed
                                (the checkout's .venv, or else python3)
  HADOOP_CLASSPATH              more jars for Flink, such as those of store
  LINUCB_START_TIMEOUT          seconds to wait for each process (120)

Needs Java 17 or later, Maven, and python3 with pip. prism needs Go, and store micromamba.
EOF
}

say() { printf 'cluster.sh: %s\n' "$*" >&2; }
die() { say "$*"; exit 1; }
need() { command -v "$1" >/dev/null || die "$1 is needed, and is not on PATH"; }
absolute() { if [[ $1 == /* ]]; then printf '%s\n' "${1%/}"; else printf '%s\n' "$PWD/${1%/}"; fi; }

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source-path=SCRIPTDIR source=versions.env
source "$here/versions.env"

cache=$(absolute "${LINUCB_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/linucb-beam}")
run=$(absolute "${LINUCB_CLUSTER_DIR:-${XDG_STATE_HOME:-$HOME/.local/state}/linucb-beam}")
flink_port=${LINUCB_FLINK_PORT:-8081}
flink_rpc_port=${LINUCB_FLINK_RPC_PORT:-6123}
kafka_port=${LINUCB_KAFKA_PORT:-9092}
controller_port=${LINUCB_KAFKA_CONTROLLER_PORT:-9093}
timeout=${LINUCB_START_TIMEOUT:-120}
foreground=0

flink=$cache/flink-$FLINK_VERSION
store=$cache/store-$SEAWEEDFS_VERSION-$(cksum <"$here/cluster/s3/pom.xml" | cut -d' ' -f1)
prism=$cache/prism-$BEAM_VERSION-loopback
broker=$cache/kafka-$KAFKA_BROKER_VERSION-$(cksum <"$here/cluster/broker/pom.xml" | cut -d' ' -f1)

# --- Fetching

# cached FOLDER BUILDER: BUILDER fills WORK/out, which takes the name FOLDER only once it is whole.
cached() {
  local folder=$1 builder=$2 work
  [[ -d $folder ]] && return
  mkdir -p "$cache"
  work=$(mktemp -d "$cache/partial.XXXXXX")
  say "fetching ${folder##*/}"
  (
    trap 'rm -rf "$work"' EXIT
    mkdir "$work/out"
    "$builder" "$work" >&2
    [[ -d $folder ]] || mv "$work/out" "$folder"
  )
}

build_flink() {
  need python3
  python3 -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
    --target "$1/package" "apache-flink-libraries==$FLINK_VERSION"
  mv "$1"/package/pyflink/lib/{flink-dist,log4j}*.jar "$1/out"
}

# collect PROJECT WORK: the jars that a Maven project depends on, as WORK/out/lib.
collect() {
  need mvn
  cp -R "$here/cluster/$1" "$2"
  mvn --batch-mode --quiet --file "$2/$1/pom.xml" package "-Dkafka.broker.version=$KAFKA_BROKER_VERSION"
  mv "$2/$1/target/lib" "$2/out"
}

build_broker() { collect broker "$1"; }

# Prism has no option for the address that it listens on, so that is changed in a copy of its source.
build_prism() {
  local module=github.com/apache/beam/sdks/v2@v$BEAM_VERSION
  local server=go/pkg/beam/runners/prism/internal/jobservices/server.go
  need go
  (cd "$1" && go mod download "$module")
  mkdir "$1/source"
  cp -R "$(go env GOMODCACHE)/$module"/{go,go.mod,go.sum} "$1/source"
  chmod -R u+w "$1/source"
  sed -i 's/Sprintf(":%d", port)/Sprintf("127.0.0.1:%d", port)/' "$1/source/$server"
  grep -q '"127.0.0.1:%d"' "$1/source/$server" || die "this version of Prism cannot be kept to loopback"
  (cd "$1/source" && go build -buildvcs=false -o "$1/out/prism" ./go/cmd/prism)
}

build_store() {
  need micromamba
  micromamba create --yes --quiet --prefix "$1/env" --override-channels --channel conda-forge \
    "seaweedfs=$SEAWEEDFS_VERSION"
  cp "$1/env/bin/weed" "$1/out"
  collect s3 "$1"
}

fetch() {
  cached "$flink" build_flink
  cached "$broker" build_broker
  options >/dev/null
}

# --- Processes

# Ids are reused, so a pid file counts only while that process still carries this argument.
marker() { printf '%s\n' "-Dlinucb.process=$(printf '%s' "$run" | cksum | cut -d' ' -f1).$1."; }

running() {
  [[ -s $run/$1.pid ]] && [[ $(ps -ww -o args= -p "$(<"$run/$1.pid")") == *"$(marker "$1")"* ]]
}

# launch NAME JAVA_ARGUMENT...
launch() {
  local name=$1
  shift
  set -- "$(marker "$name")" -Djava.net.preferIPv4Stack=true "-Djava.io.tmpdir=$run/tmp" "$@"
  if ((foreground)); then exec java "$@"; fi
  # Job control gives it a process group of its own, out of reach of the caller's Ctrl-C.
  set -m
  nohup java "$@" >>"$run/logs/$name.log" 2>&1 </dev/null &
  echo $! >"$run/$name.pid"
  disown
  set +m
}

# await NAME CHECK...
await() {
  local name=$1 deadline=$((SECONDS + timeout))
  shift
  until "$@"; do
    sleep 0.5
    if ! running "$name" || ((SECONDS > deadline)); then
      tail -n 20 "$run/logs/$name.log" >&2
      die "$name did not become ready: see $run/logs/$name.log, then run cluster.sh stop"
    fi
  done
}

halt() {
  local name=$1 pid deadline=$((SECONDS + 30))
  if running "$name"; then
    pid=$(<"$run/$name.pid")
    kill "$pid" 2>/dev/null || true
    while running "$name"; do
      ((SECONDS < deadline)) || kill -9 "$pid" 2>/dev/null || true
      sleep 0.2
    done
  fi
  rm -f "$run/$name.pid"
}

# require_free PORT VARIABLE. Otherwise a stranger's server could pass the readiness check.
require_free() {
  python3 -c '
import socket, sys
socket.create_server(("127.0.0.1", int(sys.argv[1]))).close()
' "$1" 2>/dev/null || die "cannot listen on port $1: free it, or set $2"
}

taskmanagers() {
  local file
  for file in "$run"/taskmanager-*.pid; do
    if [[ -e $file ]]; then basename "$file" .pid; fi
  done
}

# --- Kafka

configure_broker() {
  {
    cat "$here/cluster/kafka.properties"
    echo "listeners=PLAINTEXT://127.0.0.1:$kafka_port,CONTROLLER://127.0.0.1:$controller_port"
    echo "controller.quorum.voters=1@127.0.0.1:$controller_port"
    # Relative, because Kafka splits this value at commas and reads it as Latin-1.
    echo "log.dirs=kafka"
  } >"$run/conf/kafka.properties"
}

# launch_broker FORMAT_ARGUMENT...
launch_broker() {
  local config=$run/conf/kafka.properties
  : >"$run/logs/broker.log"
  (
    cd "$run"
    [[ -e kafka/meta.properties ]] ||
      java -cp "$broker/lib/*" kafka.tools.StorageTool format --config "$config" \
        --cluster-id bGludWNiLWJlYW0tbG9jYQ "$@" >>logs/broker.log 2>&1 ||
      die "could not format the broker's storage: see $run/logs/broker.log"
    launch broker -Xmx512m -Dorg.slf4j.simpleLogger.showDateTime=true \
      -Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS -cp "$broker/lib/*" kafka.Kafka "$config"
  )
}

# The port opens before the broker can serve, so ask the log.
broker_ready() { grep -q 'Kafka Server started' "$run/logs/broker.log"; }

# kafka_tool CLASS TOPIC ARGUMENT...
kafka_tool() {
  running broker || die "the broker is not running: run cluster.sh start"
  exec java -Dorg.slf4j.simpleLogger.defaultLogLevel=error -cp "$broker/lib/*" "org.apache.kafka.tools.$1" \
    --bootstrap-server "127.0.0.1:$kafka_port" "--topic=$2" "${@:3}"
}

# --- Flink

yaml_string() { local quote="'"; printf "'%s'" "${1//$quote/$quote$quote}"; }

configure_flink() {
  {
    cat "$here/cluster/flink.yaml"
    echo "rest.port: $flink_port"
    echo "jobmanager.rpc.port: $flink_rpc_port"
    echo "execution.checkpointing.dir: $(yaml_string "file://$run/checkpoints")"
    echo "execution.checkpointing.savepoint-dir: $(yaml_string "file://$run/savepoints")"
  } >"$run/conf/config.yaml"
}

# launch_flink NAME HEAP CLASS ARGUMENT...
launch_flink() {
  local name=$1 heap=$2 class=$3 package opens=()
  shift 3
  for package in java.{io,lang,lang.reflect,net,nio,text,time,util} \
    java.util.concurrent{,.atomic,.locks} sun.nio.ch; do
    opens+=("--add-opens=java.base/$package=ALL-UNNAMED")
  done
  # To the default collector a pack is a huge object, and each few of them start a marking of the heap.
  launch "$name" "-Xmx$heap" -XX:+UseParallelGC "${opens[@]}" \
    "-Dlog4j.configurationFile=$here/cluster/log4j2.properties" \
    -cp "$flink/*${HADOOP_CLASSPATH:+:$HADOOP_CLASSPATH}" \
    "org.apache.flink.runtime.$class" --configDir "$run/conf" "$@"
}

launch_jobmanager() { launch_flink jobmanager 1g entrypoint.StandaloneSessionClusterEntrypoint; }

# A new id each time: the job manager may still be listing a dead one under the old id.
launch_taskmanager() {
  echo "$1-$(date +%s)-$RANDOM$RANDOM" >"$run/$1.id"
  launch_flink "$1" 1536m taskexecutor.TaskManagerRunner -D "taskmanager.resource-id=$(<"$run/$1.id")"
}

flink_get() {
  python3 -c '
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=5)
connection.request("GET", sys.argv[2])
response = connection.getresponse()
print(response.read().decode())
sys.exit(response.status != 200)
' "$flink_port" "$1" 2>/dev/null
}

jobmanager_ready() { flink_get /overview >/dev/null; }
taskmanager_ready() { [[ $(flink_get /taskmanagers) == *"\"$(<"$run/$1.id")\""* ]]; }

# --- Commands

start() {
  local name
  need java
  need python3
  fetch
  if ! running broker; then
    require_free "$kafka_port" LINUCB_KAFKA_PORT
    require_free "$controller_port" LINUCB_KAFKA_CONTROLLER_PORT
  fi
  if ! running jobmanager; then
    require_free "$flink_port" LINUCB_FLINK_PORT
    require_free "$flink_rpc_port" LINUCB_FLINK_RPC_PORT
  fi
  mkdir -p "$run"/{conf,logs,tmp}
  if ! running jobmanager; then
    configure_flink
    launch_jobmanager
  fi
  running broker || { configure_broker; launch_broker; }
  await jobmanager jobmanager_ready
  for name in taskmanager-{1,2}; do running "$name" || launch_taskmanager "$name"; done
  for name in taskmanager-{1,2}; do await "$name" taskmanager_ready "$name"; done
  await broker broker_ready
  say "Flink is at 127.0.0.1:$flink_port and Kafka at 127.0.0.1:$kafka_port; logs are in $run/logs"
}

start_taskmanager() {
  local number=1
  running jobmanager || die "the job manager is not running: run cluster.sh start"
  while running "taskmanager-$number"; do number=$((number + 1)); done
  launch_taskmanager "taskmanager-$number"
  await "taskmanager-$number" taskmanager_ready "taskmanager-$number"
  echo "taskmanager-$number"
}

stop() {
  local name
  for name in $(taskmanagers) jobmanager broker; do halt "$name"; done
}

status() {
  local name address result=0
  for name in broker jobmanager $(taskmanagers); do
    case $name in
      broker) address=" 127.0.0.1:$kafka_port" ;;
      jobmanager) address=" 127.0.0.1:$flink_port" ;;
      *) address= ;;
    esac
    if running "$name"; then
      echo "$name running $(<"$run/$name.pid")$address"
    else
      echo "$name stopped"
      result=1
    fi
  done
  return "$result"
}

options() {
  local python=${here%/*}/.venv/bin/python
  [[ -x $python ]] || python=python3
  python=${LINUCB_PYTHON:-$python}
  "$python" -P -c 'import pipeline.cli' 2>/dev/null || die "$python lacks linucb-beam: set LINUCB_PYTHON"
  "$python" -P -m pipeline jars
  printf '%s\n' "--flink_master=127.0.0.1:$flink_port" --parallelism=2
}

# serve ROLE [ARGUMENT...]. A broker's arguments go to Kafka's format tool, such as --add-scram.
serve() {
  foreground=1
  mkdir -p "$run"/{logs,tmp}
  case $1 in
    broker) launch_broker "${@:2}" ;;
    jobmanager) launch_jobmanager ;;
    taskmanager) launch_taskmanager taskmanager ;;
    *) usage >&2; exit 2 ;;
  esac
}

# The logs outlive a command that fails.
with() {
  run=$(mktemp -d -t linucb-cluster.XXXXXX)
  export LINUCB_CLUSTER_DIR=$run
  trap 'code=$?; stop; if ((code)); then say "the logs are in $run/logs"; else rm -rf "$run"; fi' EXIT
  trap 'exit 130' INT TERM
  start
  "$@"
}

if [[ ${1-} =~ ^(with|serve)$ ]] && (($# > 1)); then
  "$@"
  exit
fi
if (($# == 2)); then
  case $1 in
    topic) kafka_tool TopicCommand "$2" --create --if-not-exists --partitions 2 ;;
    send) kafka_tool ConsoleProducer "$2" ;;
    read) kafka_tool consumer.ConsoleConsumer "$2" --from-beginning ;;
  esac
fi
(($# == 1)) || { usage >&2; exit 2; }
case $1 in
  fetch | start | stop | status | options) "$1" ;;
  start-taskmanager) start_taskmanager ;;
  prism) cached "$prism" build_prism; echo "$prism/prism" ;;
  store) cached "$store" build_store; echo "$store" ;;
  help | -h | --help) usage ;;
  *) usage >&2; exit 2 ;;
esac
