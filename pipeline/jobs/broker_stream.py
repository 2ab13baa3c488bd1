"""The stream on Kafka with Flink, or on Pub/Sub with Dataflow."""

import os
import re
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.options.pipeline_options import FlinkRunnerOptions, GoogleCloudOptions, PipelineOptions
from xxhash import xxh3_64_hexdigest

from linucb.data.times import now
from linucb.errors import UsageError
from linucb.io import storage
from linucb.io.experiment_log import cost_metrics
from linucb.io.listing import format_of
from linucb.io.reader import EVENTS, REQUESTS, REWARDS
from linucb.io.store import ModelStore
from linucb.stream.brokers.groups import GroupedKind
from linucb.stream.brokers.messages import Avro, Format, Json
from linucb.stream.brokers.topics import KAFKA, Topic, as_topic
from pipeline.display.terminal import print_json, say
from pipeline.jobs.broker_start import JobStart, job_start
from pipeline.jobs.stream import learn_and_answer, open_inputs
from pipeline.options.learning import StreamOptions
from pipeline.runners import flink_stream, launch
from transforms import WriteModel
from transforms._compat import use_stable_ids
from transforms.coders import Block
from transforms.live_join import in_both_cases
from transforms.model_state import InitialModel
from transforms.publish_sums import PublishSums
from transforms.resuming import TakeOverJoins
from transforms.streaming import kafka
from transforms.streaming.pubsub import PubSub
from transforms.streaming.read import ReadTopic, SkipHistory, SkipLearned
from transforms.streaming.write import SendDecisions, SendRejected

_STORE_INTERVAL, _STORE_BYTES_A_SECOND = "5m", 100_000


class Ends(NamedTuple):
    sources: dict[str, Topic]
    output: Topic | str | None
    rejected: Topic | str
    formats: dict[str, Format]


def run(options: StreamOptions) -> None:
    model = storage.absolute(options.model)
    ends = _ends(options, model)
    on_kafka = ends.sources[EVENTS].broker == KAFKA
    beam_options = launch.beam_options(options, streaming=True, job_name=_job_name(model))
    config = kafka.read_config(options.kafka_config) if options.kafka_config else {}
    clean = partial(kafka.without_secrets, config=config)
    service = kafka.expansion_service(_expansion_jar(beam_options)) if on_kafka else None
    broker = _broker(options, service, ends, model)
    if cluster := launch.flink_cluster(beam_options):
        cluster.refuse_twin()
    elif options.detach:
        raise UsageError("--detach needs a cluster to leave the job on; give its address as --flink_master")
    with launch.plain_failures(clean):
        pipeline = use_stable_ids(launch.new_pipeline(beam_options, with_java=True))
        start = job_start(options, ModelStore(model), beam_options)
        with service or nullcontext():
            assemble(pipeline, options, broker, ends, start)
        if cluster:
            flink_stream.run(pipeline, cluster, options, clean)
        else:
            _submit(pipeline, options, beam_options)


def assemble(pipeline: Any, options: StreamOptions, broker: Any, ends: Ends, start: JobStart) -> None:
    """A savepoint finds its state by these labels, so they never change."""
    settings, record = start.settings, start.record
    initial = InitialModel(record.model or None, start.revisions, storage.absolute(options.model))
    readers, catalogue = open_inputs(options, settings)
    if options.join:
        readers[EVENTS] = replace(readers[EVENTS], kind=GroupedKind(joining=True, catalogue=catalogue))
    read = {
        role: pipeline | f"Read{role.title()}" >> ReadTopic(broker, topic, ends.formats[role], readers[role])
        for role, topic in ends.sources.items()
    }
    blocks = {role: source.blocks for role, source in read.items()}
    if record.history_end is not None:
        for role in blocks.keys() - {REQUESTS}:
            blocks[role] = blocks[role] | f"Skip{role.title()}History" >> SkipHistory(record.history_end)
    elif record.started is not None:
        skip = SkipLearned(initial, record.started, joining=REWARDS in blocks)
        blocks[EVENTS] = blocks[EVENTS] | "SkipLearned" >> skip
    if start.restored and options.join:
        offer = beam.FlatMap(in_both_cases, now() + options.join.wait).with_output_types(Block)
        blocks[REWARDS] = blocks[REWARDS] | "Offer both cases" >> offer
    if start.taken_over and options.join:
        take_over = TakeOverJoins(start.taken_over, options.join.wait, start.revisions)
        blocks[EVENTS], blocks[REWARDS] = (blocks[EVENTS], blocks[REWARDS]) | "TakeOverJoins" >> take_over
    done = learn_and_answer(
        options,
        settings,
        blocks,
        initial,
        join_shards=record.join_shards,
        scorer_shards=record.scorer_shards,
        catalogue=catalogue,
    )
    pace, stages = _write_pace(options), [*read.values(), *done.stages]
    done.snapshots | "WriteModel" >> WriteModel(
        options.model,
        settings,
        **pace,
        keep=options.keep_models,
        initial=initial,
        restored=start.has_state,
        catalogue=catalogue,
    )
    if done.sums is not None:
        tallies, costs = [stage.tally for stage in stages], cost_metrics(settings, options.reading)
        model, design = storage.absolute(options.model), _design(options)
        done.sums | "PublishSums" >> PublishSums(tallies, model, pace["interval"], design, costs)
    rejected = [stage.rejected for stage in stages]
    if ends.output:
        send = SendDecisions(broker, ends.output, ends.formats["output"])
        rejected.append(done.decisions | "SendDecisions" >> send)
    rejected | "All rejected" >> beam.Flatten() | "SendRejected" >> SendRejected(broker, ends.rejected)


def _design(options: StreamOptions) -> str:
    """What must stay the same for the groups' sums to go on."""
    control = options.policy.control
    return repr(control and (control.baseline, control.by, options.policy.seed))


def _job_name(model: str) -> str:
    """One name for each model, so that a second job on it can be refused."""
    stem = re.sub(r"[^a-z0-9]+", "-", os.path.splitext(storage.base_name(model))[0].lower())[:30]
    return f"linucb-{stem}-{xxh3_64_hexdigest(os.fsencode(model))[:8]}"


def _ends(options: StreamOptions, model: str) -> Ends:
    sources = {role: topic for role, name in options.sources.items() if (topic := as_topic(name))}
    output = _sink(options.output) if options.output else None
    rejected = _sink(options.rejected or f"{os.path.splitext(model)[0]}.rejected")
    # The loop closes through the decisions topic, so only that one may be both written and read.
    apart = [*sources.values(), rejected, *([] if output == sources[EVENTS] else [output])]
    if len(set(apart)) < len(apart):
        raise UsageError(
            "events, rewards, requests and rejected records each need their own topic; "
            "--output may be --events"
        )
    schemas, ids = dict(options.avro_schema), dict(options.avro_schema_id)
    roles = [*sources, *(["output"] if isinstance(output, Topic) else [])]
    for role in schemas.keys() - roles:
        raise UsageError(f"--avro-schema {role}=... needs a topic as --{role}")
    for role in ids.keys() - schemas.keys():
        raise UsageError(f"--avro-schema-id {role}=... needs --avro-schema {role}=FILE")
    if output == sources[EVENTS] and any(
        given.get(EVENTS) != given.get("output") for given in (schemas, ids)
    ):
        raise UsageError("--output is --events, so they need the same --avro-schema and --avro-schema-id")
    if options.reading.format:
        raise UsageError("--format is for files; a topic holds JSON, or Avro with --avro-schema")
    json = Json(options.reading)
    formats: dict[str, Format] = {
        role: Avro(schemas[role], ids.get(role)) if role in schemas else json for role in [*sources, "output"]
    }
    return Ends(sources, output, rejected, formats)


def _sink(name: str) -> Topic | str:
    topic = as_topic(name)
    if topic and topic.is_subscription:
        raise UsageError(f"{name} is a subscription, and only a topic can be written to")
    if topic is None and (format_of(name) or os.path.isfile(name)):
        raise UsageError(f"many workers write at once, so {name} must be a topic or a folder, not a file")
    return topic or storage.absolute(name)


def _expansion_jar(beam_options: PipelineOptions) -> str:
    server = beam_options.view_as(FlinkRunnerOptions).flink_job_server_jar or ""
    jar = os.path.join(os.path.dirname(server), "kafka-expansion.jar")
    if not os.path.isfile(server) or not os.path.isfile(jar):
        raise UsageError(
            "Kafka needs the jars that `linucb jars` builds; "
            "a --flink_job_server_jar of your own needs its kafka-expansion.jar beside it"
        )
    return storage.absolute(jar)


def _broker(options: StreamOptions, service: Any, ends: Ends, model: str) -> kafka.Kafka | PubSub:
    if service:
        waits = {ends.sources[role]: options.join.wait for role in (EVENTS, REWARDS)} if options.join else {}
        return kafka.Kafka(service, options.kafka_config, _job_name(model), options.accept_gaps, waits)
    return PubSub(options.pubsub_id_attribute, unjoined=None if options.rewards else ends.sources[EVENTS])


def _write_pace(options: StreamOptions) -> dict[str, Any]:
    """A bucket with versions or soft delete keeps, and bills, each copy that is replaced."""
    if storage.is_local(options.model) or options.snapshot_interval != StreamOptions.snapshot_interval:
        return {"interval": options.snapshot_interval}
    return {"interval": _STORE_INTERVAL, "bytes_a_second": _STORE_BYTES_A_SECOND}


def _submit(pipeline: Any, options: StreamOptions, beam_options: PipelineOptions) -> None:
    """Where there is no Flink cluster to watch."""
    runner = launch.runner_name(beam_options)  # which running takes out of the options
    result = pipeline.run()
    if launch.only_builds(beam_options):
        if runner == "flink":
            result.wait_until_finish()  # the job server is still writing the jar
        say("the job was built, and not run here")
    elif runner == "dataflow":
        name = beam_options.view_as(GoogleCloudOptions).job_name
        say(f"Dataflow runs {name} as job {result.job_id()}, until you drain or cancel it there")
        if options.json:
            print_json({"job": result.job_id(), "model": options.model})
    else:
        say("Flink runs inside this process, so Ctrl-C ends the job and loses its open joins")
        result.wait_until_finish()
