"""Starts a Beam Python worker for the task manager that runs this script.

Beam's own starter is a program in its container image, which also installs packages. Here the
interpreter already has them, so all that is left is to ask the task manager where to connect.
"""

import argparse
import gc
import json
import os
import sys

import grpc
from apache_beam.portability.api import beam_provision_api_pb2, beam_provision_api_pb2_grpc
from apache_beam.runners.worker import bundle_processor, sdk_worker_main, statecache
from google.protobuf import json_format, text_format

from pipeline.runners.flink_state import OFFER, commit_together, put_if_small, weight

_CACHE_OPTION, _CACHE_MEGABYTES = "beam:option:max_cache_memory_usage_mb:v1", 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    args, _ = parser.parse_known_args()

    with grpc.insecure_channel(args.provision_endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        answer, call = service.GetProvisionInfo.with_call(request, 60, [("worker_id", args.id)])
        info, headers = answer.info, dict(call.initial_metadata())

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
    if OFFER in headers:  # a job server jar of the user's own lacks it
        bundle_processor.FnApiUserStateContext.commit = commit_together
    sdk_worker_main.main([])


if __name__ == "__main__":
    main()
