"""Starts a Beam Python worker for the task manager that runs this script.

Beam's own starter is a program in its container image, which also installs packages. Here the
interpreter already has them, so all that is left is to ask the task manager where to connect.
"""

import argparse
import gc
import json
import os
import sys
from typing import Any

import grpc
from apache_beam.portability.api import beam_provision_api_pb2, beam_provision_api_pb2_grpc
from apache_beam.runners.worker import bundle_processor, sdk_worker_main, statecache
from google.protobuf import json_format, text_format

from pipeline.allocator import keep_freed_memory

_CACHE_OPTION, _CACHE_MEGABYTES = "beam:option:max_cache_memory_usage_mb:v1", 256
_ENTRY_BYTES = 500  # for a cached state's key, and what holds it
_LARGEST_CACHED = 2**23
_put = statecache.StateCache.put


def weight(state: Any) -> int:
    """In place of Beam's, which walks every loaded module. Our state is bytes and flags, so it is flat."""
    return _ENTRY_BYTES + sum(map(sys.getsizeof, getattr(state, "head", state)))


def put_if_small(cache: Any, key: Any, state: Any) -> None:
    """In place of Beam's `put`, by which a few bags of events, each read once, would push out every arm."""
    if weight(state) <= _LARGEST_CACHED:
        _put(cache, key, state)
    else:
        cache.invalidate(key)


def commit_together(context: Any) -> None:
    """In place of Beam's private commit, which awaits the answer to each key's write before the next."""
    answers = []
    for state in context._all_states.values():
        bag = getattr(state, "_underlying_bag_state", state)
        if type(bag) is not bundle_processor.SynchronousBagRuntimeState:
            state.commit()
            continue
        handler, key = bag._state_handler, bag._state_key
        if bag._cleared:
            answers.append(handler.clear(key))
        if bag._added_elements:
            answers.append(handler.extend(key, bag._value_coder.get_impl(), bag._added_elements))
    for answer in answers:
        if error := answer.get().error:
            raise RuntimeError(f"the runner did not store a bundle's state: {error}")


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    args, _ = parser.parse_known_args()

    with grpc.insecure_channel(args.provision_endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        info = service.GetProvisionInfo(request, metadata=[("worker_id", args.id)], timeout=60).info

    # With a cache, a state that this worker has written is not fetched again by a call that waits.
    options = json_format.MessageToDict(info.pipeline_options)
    options[_CACHE_OPTION] = int(options.get(_CACHE_OPTION) or 0) or _CACHE_MEGABYTES
    statecache.get_deep_size, statecache.StateCache.put = weight, put_if_small
    os.environ.update(
        WORKER_ID=args.id,
        PIPELINE_OPTIONS=json.dumps(options),
        CONTROL_API_SERVICE_DESCRIPTOR=text_format.MessageToString(info.control_endpoint),
        LOGGING_API_SERVICE_DESCRIPTOR=text_format.MessageToString(info.logging_endpoint),
        RUNNER_CAPABILITIES=" ".join(info.runner_capabilities),
    )
    # Each read of state passes through three threads, and each would wait 5 ms for a busy one to yield.
    sys.setswitchinterval(0.0005)
    # A pack makes some objects for each message, and at the default of 700 each would set off many scans.
    gc.set_threshold(100_000)
    bundle_processor.FnApiUserStateContext.commit = commit_together
    sdk_worker_main.main([])


if __name__ == "__main__":
    main()
