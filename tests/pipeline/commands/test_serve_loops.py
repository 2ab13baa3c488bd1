"""One server runs examples/loops.toml for examples/loops.mjs."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from linucb.io.store import ModelStore
from linucb.model.model import Model
from tests.serving import Server, logged, run_example
from tests.support import ROOT, linucb

pytestmark = pytest.mark.slow
LOOPS = "banner", "carousel", "mail"


def trained_like(live, folder, name, *words):
    """What `train` learns from the loop's log, under the live model's encoding."""
    encoder = live.settings.encoder
    terms = (replace(term, final=True) if term is encoder.fitted else term for term in encoder.terms)
    ModelStore(empty := folder / f"empty-{name}.avro").save(
        Model(replace(live.settings, encoder=encoder.with_terms(terms)))
    )
    log = folder / name / "decisions", "--rewards", folder / name / "rewards", "--reward-wait", "3s"
    linucb("train", *log, "--resume", empty, "--model", trained := folder / f"trained-{name}.avro", *words)
    return ModelStore(trained).load()


def test_three_placements_learn_and_after_a_kill_each_model_equals_train(tmp_path):
    config = shutil.copy(ROOT / "examples" / "loops.toml", tmp_path)
    (catalogue := tmp_path / "items.jsonl").write_text(run_example("loops.mjs", "items"))
    with Server(tmp_path, "--config", config) as server:
        printed = run_example("loops.mjs", "3", server.url)
        # Leaving is a kill -9, and these joins are open then.
        for name in LOOPS:
            last = {"segment": "parent", "device": "phone", "candidates": ["item-1", "item-2", "item-3"]}
            assert server(f"/v1/loops/{name}/decisions", [last] * 5).status == 200
        metrics = server.metrics()
        assert metrics["linucb_impressions_total carousel"] > 700
        assert metrics["linucb_not_shown_total carousel"] > 100
    for name in LOOPS:  # at random the rates are under 0.19, and at best 0.5 or more
        rates = [float(rate) for rate in re.findall(rf"{name}, round \d+: rate (\S+)", printed)]
        assert rates[-1] > 0.35 and rates[-1] > rates[0], (name, rates)
    for page in logged(tmp_path / "carousel" / "decisions")[:-5]:
        numbers = [int(slot["arm"].removeprefix("item-")) for slot in page["slots"]]
        assert all(n % 11 for n in numbers) and len({n % 7 for n in numbers}) == 3

    with Server(tmp_path, "--config", config) as server:
        seen = {
            "banner": 1205,
            "mail": 1205,
            "carousel": 3 * (metrics["linucb_impressions_total carousel"] + 5),
        }
        server.until(lambda: all(server.metrics()[f"linucb_model_events {n}"] >= seen[n] for n in LOOPS))
        server.stop()
    for name in LOOPS:
        live = ModelStore(tmp_path / f"{name}.avro").load()
        words = ("--catalogue", catalogue, "--slots", 3) if name == "carousel" else ()
        trained = trained_like(live, tmp_path, name, *words)
        assert (live.events, live.arms.keys()) == (trained.events, trained.arms.keys())
        for arm in live.arms:
            ours, theirs = (model.ledger(arm).triangle for model in (live, trained))
            np.testing.assert_allclose(ours.T @ ours, theirs.T @ theirs, rtol=1e-9, atol=1e-7)
