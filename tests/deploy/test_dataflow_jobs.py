"""The real jobs, built as the template's launcher builds them, with no network and no Dataflow."""

import json
import os
import subprocess
import sys

import pytest
from apache_beam.portability.api import beam_runner_api_pb2 as graph

from tests.support import ISOLATED, ROOT, assert_is_ridge, linucb, random_events, read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

OFFLINE = [*ISOLATED, sys.executable, str(ROOT / "tests" / "deploy" / "offline.py")]
IMAGE = "registry.example/shop/linucb:1"
EVENTS = random_events(200)
# What the launcher adds to a template's parameters.
DATAFLOW = [
    *("--runner=DataflowRunner", "--project=some-shop", "--region=europe-west1", "--job_name=linucb"),
    *("--temp_location=gs://shop/tmp", "--staging_location=gs://shop/staging", "--max_num_workers=9"),
    *("--template_location=gs://shop/staging/job", "--service_account_email=worker@shop.example"),
    *("--labels=team=shop", "--no_use_public_ips"),
]
PUBSUB = "pubsub://projects/some-shop"


@pytest.fixture
def cloud(tmp_path):
    write_jsonl(tmp_path / "shop" / "log" / "events.jsonl", EVENTS)
    rewards = [{name: event[name] for name in ("event_id", "timestamp", "reward")} for event in EVENTS]
    write_jsonl(tmp_path / "shop" / "rewards.jsonl", rewards)
    return tmp_path


def launch(cloud, extra=(*DATAFLOW, "--dry_run=true"), **parameters):
    words = [f"--{name}={value}" for name, value in parameters.items()]
    command = [*OFFLINE, str(cloud), str(ROOT / "deploy" / "dataflow" / "launcher.py"), *words, *extra]
    environment = os.environ | {"LINUCB_IMAGE": IMAGE}
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cloud, timeout=300)


def built(cloud, **parameters):
    """The job's options and graph. Its workers must run the launcher's image, with nothing staged."""
    done = launch(cloud, **parameters)
    assert done.returncode == 0, done.stderr
    job = graph.Pipeline.FromString((cloud / "pipeline.pb").read_bytes()).components
    for environment in job.environments.values():
        assert graph.DockerPayload.FromString(environment.payload).container_image == IMAGE
        assert not [
            found for found in environment.dependencies if b"submission_env" not in found.role_payload
        ]
    return json.loads((cloud / "job.json").read_text()), job


def stateful(job):
    """The top-level stages that hold state."""
    pardos = (step for step in job.transforms.values() if step.spec.urn == "beam:transform:pardo:v1")
    return {
        step.unique_name.partition("/")[0]
        for step in pardos
        if graph.ParDoPayload.FromString(step.spec.payload).state_specs
    }


def test_the_train_job_is_built(cloud):
    files = {"events": "gs://shop/log", "rewards": "gs://shop/rewards.jsonl", "requests": "gs://shop/log"}
    options, job = built(cloud, command="train", model="gs://shop/m.avro", output="gs://shop/o.csv", **files)
    stages = {step.unique_name for step in job.transforms.values()}
    assert {"ReadEvents", "JoinRewards", "LearnArms", "ScoreRequests", "WriteModel"} <= stages
    assert stateful(job) == {"LearnArms"}
    assert {found.is_bounded for found in job.pcollections.values()} == {graph.IsBounded.BOUNDED}
    assert not options.get("streaming") and options["max_num_workers"] == 9
    assert not (cloud / "shop" / "m.avro").exists()


def test_the_score_job_is_built(cloud):
    linucb("train", cloud / "shop" / "log", "--model", cloud / "shop" / "m.avro")
    files = {
        "requests": "gs://shop/log/*.jsonl",
        "model": "gs://shop/m.avro",
        "output": "gs://shop/o.parquet",
    }
    _, job = built(cloud, command="score", shards=4, **files)
    assert {"ReadModel", "ScoreRequests"} <= {step.unique_name for step in job.transforms.values()}


def test_the_stream_is_built_on_dataflows_own_pubsub(cloud):
    sources = {"events": "decisions", "rewards": "rewards", "requests": "requests"}
    options, job = built(
        cloud,
        command="stream",
        **{role: f"{PUBSUB}/subscriptions/{name}" for role, name in sources.items()},
        output=f"{PUBSUB}/topics/decisions",
        rejected=f"{PUBSUB}/topics/rejected",
        model="gs://shop/m.avro",
        dimension=3,
    )
    assert options["streaming"] and "enable_streaming_engine" in options["experiments"]
    packing = {"ReadEvents", "ReadRewards", "ReadRequests"}
    assert stateful(job) == packing | {
        "JoinRewards",
        "GuardEvents",
        "GatherEvents",
        "LearnArms",
        "PublishSums",
        "ScoreRequests",
        "WriteModel",
    }

    def payloads(urn, kind):
        return [
            kind.FromString(step.spec.payload) for step in job.transforms.values() if step.spec.urn == urn
        ]

    reads = payloads("beam:transform:pubsub_read:v1", graph.PubSubReadPayload)
    assert sorted(read.subscription.rpartition("/")[2] for read in reads) == sorted(sources.values())
    writes = payloads("beam:transform:pubsub_write:v1", graph.PubSubWritePayload)
    assert sorted(write.topic.rpartition("/")[2] for write in writes) == ["decisions", "rejected"]


def test_a_flag_of_the_launcher_that_beam_does_not_know_is_left_out(cloud):
    extra = [
        *DATAFLOW,
        "--dry_run=true",
        "--newer_flag=a",
        "--newer_switch",
        "--newer_pair",
        "b",
        "--num_workers=2",
    ]
    done = launch(cloud, extra, command="train", events="gs://shop/log", model="gs://shop/m.avro")
    assert done.returncode == 0, done.stderr
    assert "--newer_flag is left out" in done.stderr and "--newer_switch is left out" in done.stderr
    assert json.loads((cloud / "job.json").read_text())["num_workers"] == 2


def test_a_wrong_column_stops_the_launcher_before_any_job(cloud):
    done = launch(cloud, command="train", events="gs://shop/log", model="gs://shop/m.avro", arm_column="item")
    assert done.returncode == 2 and "item" in done.stderr and "Traceback" not in done.stderr
    assert not (cloud / "job.json").exists()


def test_the_batch_job_reads_and_writes_cloud_storage(cloud):
    files = {"events": "gs://shop/log", "requests": "gs://shop/log", "output": "gs://shop/out/o.jsonl"}
    done = launch(cloud, (), command="train", model="gs://shop/out/m.avro", **files)
    assert done.returncode == 0, done.stderr
    out = cloud / "shop" / "out"
    assert_is_ridge(out / "m.avro", EVENTS)
    assert [found["event_id"] for found in read_jsonl(out / "o.jsonl")] == [e["event_id"] for e in EVENTS]
    assert sorted(path.name for path in out.rglob("*") if path.is_file()) == ["m.avro", "o.jsonl"]


def test_a_socket_ends_an_offline_run(tmp_path):
    script = tmp_path / "connect.py"
    script.write_text(
        "import socket\n"
        "own = socket.create_server(('127.0.0.1', 0))\n"
        "socket.socket().connect(own.getsockname())\n"
    )
    done = subprocess.run([*OFFLINE, str(tmp_path), str(script)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 99 and "blocked: socket.connect" in done.stderr
