"""`linucb stream`."""

import signal

from linucb.errors import UsageError
from linucb.options import flag
from linucb.stream.brokers.topics import KAFKA, PUBSUB, as_topic
from linucb.stream.loop import Controls
from pipeline.display.status import StatusLine
from pipeline.display.summary import learning_counts, show_summary
from pipeline.display.terminal import say
from pipeline.jobs import broker_stream, folder_stream
from pipeline.options.learning import BROKER_OPTIONS, StreamOptions
from pipeline.runners import launch

_FOLDER = "folder"
_READERS = {
    _FOLDER: (
        "direct",
        "only the local runner can watch folders: leave out --runner, or read kafka:// on Flink or pubsub:// "
        "on Dataflow",
    ),
    KAFKA: (
        "flink",
        "kafka:// needs --runner FlinkRunner (`deploy/cluster.sh start` starts a cluster, and "
        "`deploy/cluster.sh options` prints its options); without one, stream from folders",
    ),
    PUBSUB: (
        "dataflow",
        "pubsub:// needs --runner DataflowRunner; on Flink read kafka://, and on one machine read folders",
    ),
}


def run(options: StreamOptions) -> None:
    if options.dedup and not options.rewards:
        raise UsageError(
            "--dedup would have to remember every id for ever, so a stream has none; with --rewards, "
            "the join drops repeated decisions"
        )
    if _kind_of_source(options) != _FOLDER:
        broker_stream.run(options)
        return
    controls = Controls(on_status=(line := StatusLine()), tell=say)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: controls.stop.set())
    try:
        status = folder_stream.stream(options, controls)
    finally:
        line.clear()
    if status is not None:
        summary = learning_counts(
            status.tally, joining=bool(options.rewards), answering=bool(options.requests)
        )
        summary |= {name: status.tally.counts[name] for name in ("files_set_aside", "retired")}
        summary |= {
            "open_joins": status.open_joins,
            "backlog": status.backlog,
            "arms": status.arms,
            "model": options.model,
        }
        show_summary(summary, status.tally, options.json, ("read", "learned", "rejected", "arms"))


def _kind_of_source(options: StreamOptions) -> str:
    """Refuses sources that the runner cannot read."""

    def kinds(*ends: str | None) -> set[str]:
        return {topic.broker if (topic := as_topic(end)) else _FOLDER for end in ends if end}

    kind, *others = kinds(options.events, options.rewards, options.requests)
    if others:
        raise UsageError("--events, --rewards and --requests must be all folders, all Kafka or all Pub/Sub")
    if kinds(options.output, options.rejected) - {kind, _FOLDER}:
        raise UsageError("a stream can write to a topic only on the broker that it reads from")
    runner, advice = _READERS[kind]
    if launch.runner_name(launch.beam_options(options, streaming=True)) != runner:
        raise UsageError(advice)
    for option, needs in BROKER_OPTIONS.items():
        if getattr(options, option) and kind not in needs:
            raise UsageError(f"{flag(option)} needs a {' or '.join(f'{n}://' for n in needs)} source")
    return kind
