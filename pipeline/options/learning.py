"""The options of the commands that learn."""

# ruff: noqa: RUF009  (each call makes a dataclass field)

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, ClassVar

from linucb.errors import UsageError
from linucb.io.options import COLUMNS, FEATURES, ITEMS, JOINING, LEARNING, Reading, Training
from linucb.options import REQUIRED, Read, argument, checked, count, duration, fraction, option, part, switch
from pipeline.options.base import BAD_RECORDS, JobOptions, JoinOptions, Options, inputs, more_inputs

_THINNED = -1  # as a limit of `History`
_DAILY = "day after day, with --resume"
_BROKERS = "Kafka and Pub/Sub"
_KAFKA_CONFIG = "Kafka client properties, such as for TLS and SASL"

_streaming = partial(option, group="streaming")
_broker = partial(option, group=_BROKERS)
_server_log = partial(option, group="the log: a folder, or two topics")

# The brokers that each of these options is for.
BROKER_OPTIONS = {
    "kafka_config": ("kafka",),
    "detach": ("kafka",),
    "accept_gaps": ("kafka",),
    "learn_history": ("kafka", "pubsub"),
    "pubsub_id_attribute": ("pubsub",),
    **dict.fromkeys(
        ("avro_schema", "avro_schema_id", "join_shards", "scorer_shards", "restored", "skip_history"),
        ("kafka", "pubsub"),
    ),
}


def _for_topic(read_value: Read) -> Read:
    def read(text: str) -> tuple[str, Any]:
        role, _, value = text.partition("=")
        if role not in ("events", "rewards", "requests", "output") or not value:
            raise UsageError(f"must start with events=, rewards=, requests= or output=, not {text!r}")
        return role, read_value(value)

    return read


def _ends(text: str) -> tuple[float, float]:
    low, high = map(float, text.split(","))
    return low, high


_range = checked("LOW,HIGH, such as 0,500", _ends, lambda ends: -math.inf < ends[0] <= ends[1] < math.inf)


def _named_range(text: str) -> tuple[str, Any]:
    name, _, ends = text.rpartition("=")
    if not name:
        raise UsageError(f"must be NAME=LOW,HIGH, not {text!r}")
    return name, _range(ends)


_schema_id = checked("a schema's number", int, lambda value: 0 <= value < 2**31)
_port = checked("a port, from 0 to 65535", int, lambda value: 0 <= value < 2**16)


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Options):
    folder: str = argument("for its files (linucb-demo)", "DIR", default="linucb-demo")
    live: bool = switch("run a simulated shop through the real stream")
    rounds: int | None = option("how many visitors the shop has", "N", count)


@dataclass(frozen=True, kw_only=True)
class LearnerOptions(JoinOptions, JobOptions):
    reading: Reading = part(Reading, COLUMNS, JOINING, LEARNING)
    resume: str | None = option("a model to go on from", "FILE", group=LEARNING)
    training: Training = part(Training, FEATURES, ITEMS, LEARNING)
    learn: str = option(
        "step through each event, or sum events before the shuffle (auto: sum a batch's hot arms)",
        choices=("auto", "per-event", "summed"),
        default="auto",
        group=LEARNING,
    )
    reward_range: tuple[float, float] | None = option(
        "rewards outside it are outliers (learned from the events)", "LOW,HIGH", _range, group=BAD_RECORDS
    )
    feature_range: Sequence[tuple[str, tuple[float, float]]] = option(
        "the same for a number, or the weight",
        "NAME=LOW,HIGH",
        _named_range,
        default=(),
        repeats=True,
        group=BAD_RECORDS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "training", replace(self.training, policy=asdict(self.choosing)))


@dataclass(frozen=True, kw_only=True)
class TrainOptions(LearnerOptions):
    events: list[str] = inputs("EVENTS")
    model: str = option("the model file to write", "FILE", default=REQUIRED)
    requests: list[str] | None = more_inputs("requests to answer from the new model", needs="output")
    keep_models: int = option(
        "keep the last N models in MODEL.history (30, thinned)", "N", count, default=_THINNED, group=_DAILY
    )
    min_reward_ratio: float = option(
        "fail if the mean reward is clearly below this share of the model's (0.5)",
        "R",
        fraction,
        default=0.5,
        group=_DAILY,
    )
    training: Training = part(
        Training,
        FEATURES,
        ITEMS,
        LEARNING,
        dimension={"help": "a new length for `context`", "group": _DAILY},
        shared_dimension={"group": _DAILY},
        drop_features={"needs": "resume", "group": _DAILY},
        extend_items={"needs": "resume", "group": _DAILY},
    )


@dataclass(frozen=True, kw_only=True)
class StreamOptions(LearnerOptions):
    omitted: ClassVar[Sequence[str]] = ("shards",)

    events: str = option("a folder, kafka://HOST:PORT/TOPIC or pubsub://...", "SOURCE", default=REQUIRED)
    model: str = option("the model file to keep fresh", "FILE", default=REQUIRED)
    rewards: str | None = option(
        "rewards to join; the events are then decisions", "SOURCE", needed_by=[JOINING]
    )
    requests: str | None = option("requests to answer", "SOURCE", needs="output")
    output: str | None = option("where the decisions go", "SINK", needs="requests")
    snapshot_interval: str = _streaming("between model writes (5s)", "DURATION", duration, default="5s")
    grace: str = _streaming("how far out of order records come (30s)", "DURATION", duration, default="30s")
    keep_models: int = _streaming("keep the last N hourly copies (30, thinned)", "N", count, default=_THINNED)
    avro_schema: Sequence[tuple[str, str]] = _broker(
        "the schema of a topic that holds Avro and not JSON, such as events=event.avsc",
        "TOPIC=FILE",
        _for_topic(str),
        default=(),
        repeats=True,
    )
    avro_schema_id: Sequence[tuple[str, int]] = _broker(
        "that schema's id, where messages start with a schema registry's header",
        "TOPIC=N",
        _for_topic(_schema_id),
        default=(),
        repeats=True,
    )
    kafka_config: str | None = _broker(_KAFKA_CONFIG, "FILE")
    pubsub_id_attribute: str | None = _broker("the attribute by which repeated messages are dropped", "NAME")
    join_shards: int | None = _broker("how many workers can join at once (8)", "N", count)
    scorer_shards: int | None = _broker("how many workers can answer at once (4)", "N", count)
    detach: bool = switch("leave the job to Flink once it runs", group=_BROKERS)
    skip_history: bool = switch("skip records up to the newest event in --resume", group=_BROKERS)
    learn_history: bool = switch("skip nothing, as --resume holds none of the topic's events", group=_BROKERS)
    accept_gaps: bool = switch("go on where Kafka has deleted messages that were never read", group=_BROKERS)
    restored: bool = switch("the runner restores a job's state, and no option shows it", group=_BROKERS)
    rejected: str | None = option(
        "a file, or with a broker a folder or topic (beside the model)", "PLACE", group=BAD_RECORDS
    )
    max_rejected: float = 1.0

    @property
    def sources(self) -> dict[str, str]:
        given = {"events": self.events, "rewards": self.rewards, "requests": self.requests}
        return {role: source for role, source in given.items() if source}


@dataclass(frozen=True, kw_only=True)
class ServeOptions(StreamOptions):
    """With `data` they are also its learner's, once `events` and `rewards` name the folders there."""

    omitted = (_BROKERS, "requests", "output", "shards", "dedup")

    events: str = ""
    model: str = option("the model file to answer from", "FILE", default="")
    config: str | None = option("run a loop for each [loops.NAME] table of options in this TOML file", "FILE")
    host: str | None = option("to listen on; any but loopback needs LINUCB_API_KEY (127.0.0.1)")
    port: int | None = option("0 takes any that is free (8080)", read=_port)
    workers: int | None = option("how many processes answer (1)", "N", count)
    data: str | None = _server_log(
        "keep the log there, and learn from it",
        "DIR",
        needed_by=["resume", "drop_features", "default_reward", "reward_aggregate", "reward_weights"],
    )
    keep_logs: str | None = _server_log(
        "delete its files at this age (never)", "DURATION", duration, needs="data"
    )
    rejected: str | None = _server_log(
        "for the records that the learner sets aside (in DIR/rejected)", "FILE", needs="data"
    )
    decisions: str | None = _server_log("kafka://HOST:PORT/TOPIC, from which `linucb stream` learns", "TOPIC")
    rewards: str | None = _server_log("the same for rewards", "TOPIC")
    kafka_config: str | None = _server_log(_KAFKA_CONFIG, "FILE", needs="decisions")
    # The server writes the log itself, as JSON with the standard fields. Only its callers' times vary,
    # and the name of a catalogue's key.
    reading: Reading = part(Reading, "arm_column", "time_format", "time_unit", "reward_weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model or self.config):
            raise UsageError("--model is required")

    @property
    def is_joining(self) -> bool:
        return True
