"""The commands as functions of tables."""

import shlex
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import linucb
from linucb import Bandit, LinUCBError, UsageError
from tests import support


def shop(count, seed):
    random = np.random.default_rng(seed)
    arms, devices = random.choice(["hat", "boot"], count), random.choice(["ios", "web"], count)
    liked = (arms == "hat") == (devices == "ios")
    return pd.DataFrame(
        {
            "event_id": np.arange(count),
            "timestamp": pd.to_datetime(1_700_000_000 + seed * 10_000 + np.arange(count), unit="s", utc=True),
            "arm": arms,
            "device": devices,
            "reward": (random.random(count) < 0.1 + 0.5 * liked).astype(int),
            "propensity": 0.5,
        }
    )


def experiment():
    return shop(400, 2).assign(group=["control", "treatment"] * 200, control_share=0.5)


@pytest.fixture(autouse=True)
def leaves_no_file(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not list(folder.glob("linucb-*"))


@pytest.mark.slow
def test_fit_and_evaluate_give_what_the_commands_do(tmp_path):
    past, later, model = shop(600, 0), shop(600, 1), tmp_path / "model.avro"
    past.to_parquet(tmp_path / "past.parquet")
    later.to_parquet(tmp_path / "later.parquet")
    support.linucb("train", tmp_path / "past.parquet", "--model", model, "--alpha", 0.1, "--epsilon", 0.2)
    bandit = Bandit.fit(pl.from_pandas(past), alpha=np.float64(0.1), epsilon=0.2)
    assert bandit.scores({"device": "ios"}) == Bandit.load(model).scores({"device": "ios"})
    assert bandit.training["learned"] == 600
    words, found = ("evaluate", tmp_path / "later.parquet", "--model", model), linucb.evaluate(bandit, later)
    assert found == support.linucb(*words) and found["verdict"] == "better"
    assert f"{found!r}\n" == support.attempt(*words).out
    assert linucb.evaluate(model, tmp_path / "later.parquet", baseline=bandit)["difference"]["value"] == 0


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.table, lambda t: t.set_index("event_id")])
def test_lift_takes_tables_of_decisions_and_rewards(kind, tmp_path):
    log = experiment()
    clicks = log[log.reward > 0][["event_id", "timestamp"]].assign(metric="<b>$x$")
    log.drop(columns="reward").to_parquet(tmp_path / "log.parquet")
    clicks.to_parquet(tmp_path / "clicks.parquet")
    found = linucb.lift(kind(log.drop(columns="reward")), rewards=kind(clicks), reward_value=1)
    files = tmp_path / "log.parquet", "--rewards", tmp_path / "clicks.parquet"
    assert found == support.linucb("lift", *files, "--reward-value", 1)
    assert found["control"]["mean_reward"] == pytest.approx(log.reward[::2].mean())
    assert "<td>&lt;b&gt;$x$</td>" in found._repr_html_()


def test_rejected_rows_are_kept_and_named_by_row(capsys):
    log = experiment().astype({"reward": object})
    log.loc[4, "reward"] = "many"
    found = linucb.lift(log)
    assert [(r["source"], r["record"]["reward"]) for r in found.rejected] == [("the table, row 5", "many")]
    with pytest.raises(LinUCBError, match="the table, row 5") as failure:
        linucb.lift(log, max_rejected=0)
    assert failure.value.rejected == found.rejected
    told = capsys.readouterr().err
    assert "the table, row 5" in told and "linucb-" not in told + str(failure.value)


def test_wrong_calls_name_their_cause():
    with pytest.raises(UsageError, match="there is no option 'controll'"):
        linucb.lift(experiment(), controll=0.5)
    with pytest.raises(UsageError, match="the table has no column 'group'"):
        linucb.lift(shop(50, 0))
    with pytest.raises(UsageError, match="must be a pandas, Polars or Arrow table"):
        linucb.lift([{"arm": "a"}])


@pytest.mark.slow
def test_tune_gives_a_command_that_trains_an_automatic_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = shop(600, 0)
    log.to_parquet("table.parquet")
    found = linucb.tune(log)
    assert found == support.linucb("tune", "table.parquet")
    assert support.linucb(*shlex.split(found["command"])[1:])["learned"] == 600
    assert support.linucb("replay", "table.parquet")[0]["mean_reward"] > 0.45
