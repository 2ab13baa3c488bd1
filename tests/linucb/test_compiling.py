import os
import subprocess
import sys

import pytest

PROGRAM = """
import numpy as np
from linucb.model.learner import _step_through, load_step
load_step()
theta = np.zeros(1)
_step_through(np.eye(1), theta, np.ones((3, 1)), np.ones(3), np.ones(3))
print(round(theta[0], 9))
"""


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_of_compiled_code_is_rebuilt(tmp_path, pattern):
    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return float(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))

    run()
    (cached,) = tmp_path.rglob(pattern)
    cached.write_bytes(damaged := cached.read_bytes()[:40])
    assert run() == 0.75
    assert cached.read_bytes() != damaged
