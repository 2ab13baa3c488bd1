"""One supervisor and one worker for several loops. The tests of `linucb serve` cover a single loop."""

import re
import subprocess
import sys

import pytest

from linucb import Bandit
from tests.serving import PATIENCE, call, logged
from tests.support import ROOT

PROGRAM = """
import sys
from pathlib import Path
from linucb.server.config import Config
from linucb.server.log import RecentIds
from linucb.server.monitor import Monitor
from linucb.server.supervisor import Supervisor, listen

loops = []
for folder in map(Path, sys.argv[1:]):
    config = Config(name=folder.name, model=f"{folder}.avro", log=folder, state=folder, choosing={}, lag=600)
    RecentIds.create(config.recent_ids, 64)
    loops.append(Monitor(config))
Supervisor(loops, listen("127.0.0.1", 0, keyed=False), 1, "", print).run()
"""


@pytest.mark.slow
def test_each_loop_has_its_own_model_log_and_metrics(tmp_path):
    sizes = {"banner": 1, "mail": 2}
    for name, size in sizes.items():
        Bandit(size).save(tmp_path / f"{name}.avro")
    command = [sys.executable, "-uc", PROGRAM, *(tmp_path / name for name in sizes)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            port = int(re.search(r":(\d+);", server.stdout.readline())[1])
            for name, size in sizes.items():
                asked = [{"context": [1] * size, "candidates": [name]}] * size
                assert call(port, f"/{name}/v1/decisions", asked).body == logged(
                    tmp_path / name / "decisions"
                )
            for name, size in sizes.items():
                assert f"linucb_decisions_total {size}.0" in call(port, f"/{name}/metrics").body
                assert len(call(port, f"/{name}/v1/model").body["features"]) == size
            (tmp_path / "mail.avro").write_bytes(b"junk")
            assert server.stdout.readline().startswith("warning: mail: answers come from the last good model")
            assert [call(port, f"/{name}/healthz").body["status"] for name in sizes] == ["ok", "degraded"]
        finally:
            server.terminate()
        assert server.wait(PATIENCE) == 0
