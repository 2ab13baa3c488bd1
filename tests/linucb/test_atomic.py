"""Drafts that nobody will finish are cleared away, and no others."""

import os
import subprocess
import sys

from linucb.io import atomic
from tests.support import ROOT


def test_a_draft_goes_once_its_process_has_ended_or_it_is_a_week_old(tmp_path):
    program = "from linucb.io.atomic import draft_name; print(draft_name('m.avro'))"
    dead = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip()
    elsewhere = dead.replace(atomic._machine(), "0" * 8)
    kept = {atomic.draft_name("m.avro"), elsewhere, dead.replace("m.avro", "other.avro"), ".m.avro.tmp"}
    for name in (*kept, old := atomic.draft_name("old.avro")):
        (tmp_path / name).touch()
    (tmp_path / dead / "part").mkdir(parents=True)
    for name in (old, ".m.avro.tmp"):
        os.utime(tmp_path / name, (0, 0))
    with atomic.replacing(tmp_path / "m.avro"):
        pass
    assert set(os.listdir(tmp_path)) == {*kept, "m.avro"}
