"""Choosing Beam's runner and options, and turning a failed job back into a plain message."""

import atexit
import difflib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    DebugOptions,
    DirectOptions,
    FlinkRunnerOptions,
    GoogleCloudOptions,
    PipelineOptions,
    PortableOptions,
    StandardOptions,
    WorkerOptions,
)
from apache_beam.runners.runner import create_runner
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from linucb.errors import LinUCBError, UsageError
from linucb.io import storage
from pipeline.options import Parser, flags_of
from pipeline.options.base import JobOptions
from pipeline.runners import flink, jars
from transforms._compat import batch_runner, declare_options, listen_on_loopback

# Beam's DirectRunner is a switch that first tries to download Prism, so the choice is made here.
_LOCAL = ("direct", "switchingdirect", "fnapi", "bundlebaseddirect")
_OUR_ERROR = re.compile(r"linucb\.errors\.(\w+): (.*?)(?: \[while running .*)?$", re.MULTILINE)
_ENGINE_ERROR = re.compile(
    r"failed in state|\n\tat |^Java (is not|must be)|^Service failed|^Unable to parse jar"
)


def runner_name(options: PipelineOptions) -> str:
    """Such as `direct`, `flink` or `dataflow`."""
    name = (
        (options.view_as(StandardOptions).runner or "direct")
        .rpartition(".")[2]
        .lower()
        .removesuffix("runner")
    )
    return "direct" if name in _LOCAL else name


def beam_options(job: JobOptions, *, streaming: bool = False, job_name: str | None = None) -> PipelineOptions:
    _refuse_unknown(job)
    runner = runner_name(PipelineOptions(job.beam_args))
    defaults = [f"--job_name={job_name}"] if job_name else []
    defaults += flink.STREAM_DEFAULTS if streaming and runner == "flink" else ()
    if runner == "flink":
        given = [word.partition("=")[0].removeprefix("--") for word in job.beam_args]
        defaults += [f"--{name}={value}" for name, value in jars.options(given).items()]
    options = PipelineOptions([*defaults, *job.beam_args])
    standard = options.view_as(StandardOptions)
    if standard.streaming and not streaming:
        raise UsageError(f"`{job.command}` is a batch job; for a stream use `linucb stream`")
    standard.streaming = streaming
    if runner == "direct":
        standard.runner = "BundleBasedDirectRunner" if streaming else "FnApiRunner"
    elif runner == "prism":
        # Prism splits a bundle that stalls, as one does while Numba loads, and a stateful stage loses data.
        options.view_as(DebugOptions).add_experiment("prism_disable_sdf_split")
    elif runner == "dataflow":
        for path in filter(storage.is_local, job.paths):
            raise UsageError(f"Dataflow's workers cannot see {path} on this machine; use a gs:// path")
    return options


def new_pipeline(options: PipelineOptions, *, with_java: bool = False) -> Any:
    """Beam gives each a temporary folder, which only Java transforms use and only a finished run removes."""
    pipeline = beam.Pipeline(make_runner(options), options)
    remove = partial(shutil.rmtree, pipeline.local_tempdir, ignore_errors=True)
    atexit.register(remove) if with_java else remove()
    return pipeline


def _local_workers(direct: DirectOptions) -> Any:
    if direct.direct_running_mode != "multi_processing":
        return None
    direct.direct_running_mode = "in_memory"  # or the runner would start Beam's own module all the same
    command = shlex.join([sys.executable, "-m", "pipeline.runners.worker"])
    return SubprocessSDKEnvironment.from_command_string(command)


def make_runner(options: PipelineOptions) -> Any:
    listen_on_loopback()
    name = options.view_as(StandardOptions).runner
    if name == "FnApiRunner":
        return batch_runner(_local_workers(options.view_as(DirectOptions)))
    if cluster := flink_cluster(options):
        cluster.ask("/overview")  # Flink's own client would try for minutes
    try:
        return create_runner(name)
    except (ValueError, ImportError) as error:
        raise UsageError(f"cannot use --runner {name}: {error}") from None


def worker_count(options: PipelineOptions) -> int:
    """How many workers the job may have at once, as far as its options say."""
    if (runner := runner_name(options)) == "direct":
        return int(options.view_as(DirectOptions).direct_num_workers or os.cpu_count() or 1)
    if runner == "dataflow":
        workers = options.view_as(WorkerOptions)
        return int(workers.max_num_workers or workers.num_workers or 1)
    return max(1, int(options.view_as(FlinkRunnerOptions).parallelism))


def flink_cluster(options: PipelineOptions) -> flink.Cluster | None:
    """None unless the job is to run on a Flink cluster that has an address."""
    master = options.view_as(FlinkRunnerOptions).flink_master.strip()
    if runner_name(options) != "flink" or master in ("[auto]", "[local]") or only_builds(options):
        return None
    return flink.Cluster(master, options.view_as(GoogleCloudOptions).job_name)


def is_dry_run(options: PipelineOptions) -> bool:
    experiments = options.view_as(DebugOptions).experiments or ()
    return bool(options.get_all_options().get("dry_run") or "dry_run" in experiments)


def builds_jar(options: PipelineOptions) -> bool:
    return bool(options.view_as(PortableOptions).output_executable_path)


def only_builds(options: PipelineOptions) -> bool:
    """Whether running only builds the job: a dry run, a Dataflow template or a jar for Flink."""
    template = options.view_as(GoogleCloudOptions).template_location
    return bool(template) or builds_jar(options) or is_dry_run(options)


def restores_state(job: JobOptions, options: PipelineOptions) -> bool:
    """Whether Beam's options ask for an earlier job's state."""
    dataflow = options.view_as(GoogleCloudOptions)
    from_savepoint = any(word.partition("=")[0] == "--savepoint_path" for word in job.beam_args)
    return from_savepoint or bool(dataflow.update or dataflow.create_from_snapshot)


def beam_parser(command: str) -> Parser:
    """A parser of every option that Beam knows."""
    parser = Parser(prog=f"linucb {command}", add_help=False, conflict_handler="resolve")
    declare_options(parser)
    for option in flink.OPTIONS:
        parser.add_argument(f"--{option}")
    for option in flink.SWITCHES:
        parser.add_argument(f"--{option}", action="store_true")
    return parser


def _refuse_unknown(job: JobOptions) -> None:
    """Beam only warns about an option that it does not know, and a mistyped one of ours lands there."""
    parser = beam_parser(job.command)
    given, unknown = parser.parse_known_args(job.beam_args)
    for word in unknown[:1]:
        name = word.partition("=")[0]
        if not name.startswith("-"):
            parser.error(f"unexpected argument {word!r}; inputs go together, and lists take commas")
        known = [*flags_of(job.command), *parser._option_string_actions]
        close = difflib.get_close_matches(name, known, 1, 0.75)
        parser.error(f"unknown option {name}" + (f"; did you mean {close[0]}?" if close else ""))
    for option in (name for name, value in vars(given).items() if name.startswith("s3_") and value):
        parser.error(
            f"--{option} does not apply to linucb's files. Set AWS_ENDPOINT_URL, AWS_DEFAULT_REGION, "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on the launcher and the workers"
        )
    if runner_name(PipelineOptions(job.beam_args)) not in ("flink", "portable"):
        for option in filter(vars(given).get, [*flink.OPTIONS, *flink.SWITCHES]):
            parser.error(f"--{option} needs --runner FlinkRunner")


def _was_interrupted(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))


@contextmanager
def plain_failures(clean: Callable[[str], str] = str) -> Iterator[None]:
    """A worker's error reaches the launcher wrapped by the runner or, from another process, only as text.

    `clean` takes secrets out of an engine's message.
    """
    try:
        yield
    except LinUCBError as error:
        kind = UsageError if isinstance(error, UsageError) else LinUCBError
        raise kind(str(error.args[-1]).partition(" [while running ")[0]) from None
    except Exception as error:
        if _was_interrupted(error):
            raise KeyboardInterrupt from None
        told = clean(str(error))
        if found := _OUR_ERROR.search(told):
            raise (UsageError if found[1] == "UsageError" else LinUCBError)(found[2]) from None
        if told.startswith("Pipeline has validations errors"):
            raise UsageError(" ".join(told.split())) from None
        if _ENGINE_ERROR.search(told):
            raise LinUCBError(
                f"the runner failed: {flink.root_cause(told.partition('FAILED: ')[2] or told)}"
            ) from None
        raise
