"""`python -m benchmarks [PART...]` prints Markdown tables. It needs Linux and 10 GB of scratch space."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

PARTS = ("library", "auto", "quality", "score", "jobs", "scaling", "stream", "catalogue", "serve")

for part in sys.argv[1:] or PARTS:
    if part not in (*PARTS, "flink"):  # which needs a running cluster
        raise SystemExit(f"there is no part {part!r}; choose from {', '.join(PARTS)}, flink")
    with tempfile.TemporaryDirectory(prefix="linucb-bench-") as folder:
        import_module(f"benchmarks.{part}").main(Path(folder))
