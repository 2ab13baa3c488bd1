"""Every use of a private Beam API, each with its reason. Beam's minor version is pinned for their sake."""

import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

import apache_beam as beam
import grpc._server
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pipeline import AppliedPTransform, ComponentIdMap
from apache_beam.runners.direct.test_stream_impl import _TestStream
from apache_beam.runners.direct.transform_evaluator import TransformEvaluatorRegistry, _TestStreamEvaluator
from apache_beam.runners.direct.watermark_manager import _TransformWatermarks
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms import core
from apache_beam.transforms.sideinputs import SIDE_INPUT_PREFIX
from apache_beam.typehints.decorators import get_signature


class _IdsByLabel(ComponentIdMap):
    def _unique_ref(self, obj: Any = None, obj_type: Any = None, label: Any = None) -> str:
        if isinstance(obj, AppliedPTransform):
            return f"{self.namespace}_transform_{obj.full_label}"
        return str(super()._unique_ref(obj, obj_type, label))


def use_stable_ids(pipeline: Any) -> Any:
    """Beam numbers its transforms in order, and a Flink savepoint would not outlive one more of them."""
    pipeline.component_id_map = _IdsByLabel()
    return pipeline


_timer_coders = beam.ParDo._get_key_and_window_coder


def _timer_coders_of_main_input(transform: Any, inputs: dict[str, Any] | None) -> Any:
    """Beam may take a timer's key coder from a side input, by the order of a set, and Flink then fails."""
    main = inputs and {tag: one for tag, one in inputs.items() if not tag.startswith(SIDE_INPUT_PREFIX)}
    return _timer_coders(transform, main)


beam.ParDo._get_key_and_window_coder = _timer_coders_of_main_input


class LeanDoFn(beam.DoFn):
    """For each bundle the DirectRunner inspects all that `dir` lists, which can be most of its work."""

    def __dir__(self) -> list[str]:
        return [name for name in vars(type(self)) if not name.startswith("_")]


class _Call(LeanDoFn):
    def __init__(self, function: Any) -> None:
        self._function = function

    def process(self, element: Any, *more: Any) -> Any:
        return self._function(element, *more)


def lean_flat_map(function: Any, *more: Any) -> Any:
    return beam.ParDo(_Call(function), *more)


class _Script:
    """Stands in for `TestStream`'s list of events, to which Beam adds some at either end."""

    def __init__(self, events: Iterable[Any]) -> None:
        self._events = events

    def __iter__(self) -> Iterator[Any]:
        return iter(self._events)

    def __add__(self, after: list[Any]) -> Self:
        return type(self)(itertools.chain(self._events, after))

    def __radd__(self, before: list[Any]) -> Self:
        return type(self)(itertools.chain(before, self._events))


class _ScriptEvaluator(_TestStreamEvaluator):
    """Beam keeps the events in a class attribute, so two pipelines in a process would read each other's."""

    def start_bundle(self) -> None:
        super().start_bundle()
        if isinstance(self.test_stream._events, _Script):
            self.event_stream = iter(self.test_stream._events)


_extract_timers = _TransformWatermarks.extract_transform_timers


def _extract_set_timers(watermarks: Any) -> Any:
    """After each bundle Beam asks every key for its timers, though no arm of the folder stream has one."""
    every = watermarks._keyed_states
    watermarks._keyed_states = {key: state for key, state in every.items() if state.timers}
    try:
        return _extract_timers(watermarks)
    finally:
        watermarks._keyed_states = every


_signatures: dict[Any, Any] = {}


def _signature(function: Any) -> Any:
    """For each bundle Beam inspects every method of a DoFn anew, several times over."""
    if not inspect.ismethod(function):
        return get_signature(function)
    if function.__func__ not in _signatures:
        _signatures[function.__func__] = get_signature(function)
    return _signatures[function.__func__]


def live_test_stream(events: Iterator[Any]) -> Any:
    """No other unbounded source carries a stateful graph on the DirectRunner, and this one wants a list.

    Its public alternative, an endpoint, would open a port and ends after 30 quiet seconds.
    """
    TransformEvaluatorRegistry._test_evaluators_overrides[_TestStream] = _ScriptEvaluator
    _TransformWatermarks.extract_transform_timers = _extract_set_timers
    core.get_signature = _signature
    stream = TestStream(output_tags=[None])
    stream._events = _Script(events)
    return stream


def declare_options(parser: Any) -> None:
    """Beam only warns of an option that it does not know, and has no public list of those that it does."""
    parser.add_value_provider_argument = parser.add_argument
    for kind in PipelineOptions.__subclasses__():
        if "_add_argparse_args" in vars(kind):
            kind._add_argparse_args(parser)


_add_port = grpc._server._Server.add_insecure_port


def listen_on_loopback() -> None:
    """Beam's servers for local workers ask for no login, and no option keeps them off the network."""

    def add_port(server: Any, address: str) -> Any:
        return _add_port(server, address.replace("[::]:", "localhost:"))

    grpc._server._Server.add_insecure_port = add_port


def quiet_worker() -> None:
    """A worker prints the traceback of each failure, past the log, which has it too."""
    from apache_beam.runners.worker import sdk_worker

    sdk_worker.print = lambda *_, **__: None


def batch_runner(workers: Any = None) -> Any:
    """Its state cache walks every loaded module to weigh each entry, and no option turns it off."""
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers

    quiet_worker()
    worker_handlers.STATE_CACHE_SIZE_MB = 0
    return FnApiRunner(workers)
