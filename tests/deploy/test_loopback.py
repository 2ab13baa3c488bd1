"""The ports that Beam opens for local workers. tests/flink checks those of its Java servers."""

import subprocess
import sys

import pytest

from tests.flink.cluster import is_loopback
from tests.support import ROOT

SCRIPT = """
import os
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcServer
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer
from pipeline.runners.launch import make_runner
from tests.flink.cluster import listening

make_runner(PipelineOptions(["--runner=FnApiRunner"]))
servers = GrpcServer(None, None, None), BeamFnExternalWorkerPoolServicer.start()
print(*listening(), flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_the_worker_pool_and_the_servers_for_worker_processes_listen_on_loopback():
    command = [sys.executable, "tests/isolated.py", sys.executable, "-c", SCRIPT]
    addresses = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert len(addresses) >= 5 and all(map(is_loopback, addresses))
