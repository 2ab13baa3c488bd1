"""Tables, rows and sparse matrices in `Bandit`, and copies of one."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pytest import approx
from scipy import sparse

from linucb import BadRecord, Bandit
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.store import ModelStore
from linucb.model.model import Model

TABLES = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
NAMED = Encoder.of(numeric=["age", "member"], categorical={"new": ["false", "true"]})
COLUMNS = {
    "new": [True, False, None, True],
    "Member": [0, 1, 1, 0],
    "note": list("wxyz"),
    "age": [3.0, 1, 2, 5],
}
MATRIX = np.array([[3, 0, 0, 1], [1, 1, 1, 0], [2, 1, 0, 0], [5, 0, 0, 1.0]])
ARMS, REWARDS = list("abab"), [1.0, 0.0, 0.5, 1.0]


def opened(folder, encoder=NAMED, **options):
    ModelStore(folder / "model.avro").save(Model(Settings(encoder)))
    return Bandit.load(folder / "model.avro", **options)


def assert_learned(bandit, ask=lambda row: row):
    for arm, rows in (("a", slice(0, None, 2)), ("b", slice(1, None, 2))):
        x = MATRIX[rows]
        theta = np.linalg.solve(np.eye(4) + x.T @ x, x.T @ REWARDS[rows])
        assert [bandit.scores(ask(row))[arm].mean for row in MATRIX] == approx(MATRIX @ theta)


@TABLES
@pytest.mark.parametrize("more", [{}, {"candidates": [["a", "b"]] * 4}], ids=["by column", "by row"])
def test_a_table_is_read_by_name(tmp_path, table, more):
    bandit, log = (
        opened(tmp_path),
        table(COLUMNS | more | {"arm": ARMS, "r": REWARDS, "event_id": [1, 2, 3, 4]}),
    )
    bandit.learn_many(log["arm"], log, log["r"])
    assert_learned(bandit)
    decisions = bandit.choose_many(log)
    assert decisions.scores == approx(bandit.choose_many(MATRIX).scores)
    assert list(decisions.event_ids) == list("1234")
    assert {"new": None, "Member": 1, "note": "y", "age": 2}.items() <= decisions[2].to_record().items()
    with pytest.raises(BadRecord, match="no column 'new'"):
        bandit.choose_many(table({"age": [1], "member": [1]}))
    with pytest.raises(BadRecord, match="age"):
        bandit.choose_many(table(COLUMNS | {"age": [1, None, 2, 3]}))


@TABLES
def test_one_row_of_a_table_is_a_request(tmp_path, table):
    bandit, log = opened(tmp_path), table(COLUMNS)
    for row in range(4):
        bandit.learn(ARMS[row], log[row : row + 1], REWARDS[row])
    assert_learned(bandit)
    decision = bandit.choose(log[1:2], table({"arm": ["a", "b"]})["arm"])
    assert decision.score == approx(bandit.choose(MATRIX[1]).score) == bandit.explain(log[1:2]).decision.score
    assert decision.to_record()["note"] == "x"
    with pytest.raises(BadRecord, match="one row was expected, not 4"):
        bandit.choose(log)


def test_pandas_rows_and_gaps(tmp_path):
    log = pd.DataFrame(COLUMNS, index=[9, 8, 7, 6]).convert_dtypes()
    for rows in ([row for _, row in log.iterrows()], pd.DataFrame(COLUMNS).itertuples()):
        bandit = opened(tmp_path)
        for arm, row, reward in zip(ARMS, rows, REWARDS, strict=True):
            bandit.learn(arm, row, reward)
        assert_learned(bandit)
    decisions = bandit.choose_many(log)
    log.loc[9, "age"] = 77
    assert decisions[0].to_record()["age"] == 3
    assert bandit.choose_many(pd.DataFrame(MATRIX)).scores == approx(decisions.scores)
    encoded = pd.DataFrame(MATRIX, columns=bandit.features).iloc[:, ::-1]
    assert bandit.choose_many(encoded).scores == approx(decisions.scores)


@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix, sparse.csr_array, pd.DataFrame, pl.DataFrame])
def test_without_names_any_matrix_is_read_by_position(form):
    many, single = Bandit(4), Bandit(4)
    many.learn_many(ARMS, form(MATRIX), REWARDS)
    for row in range(4):
        single.learn(ARMS[row], form(MATRIX[row : row + 1]), REWARDS[row])
    assert_learned(many, pd.Series)
    assert_learned(single, lambda row: form(row[None]))
    for decision in (many.choose(form(MATRIX[1:2])), many.choose_many(form(MATRIX))[1]):
        assert decision.to_record()["context"] == [1, 1, 1, 0]


@TABLES
def test_a_shared_only_model_takes_tables_of_visitors_and_items(table):
    visitors, items = {"segment": ["x", "y"], "age": [1.0, 2.0]}, {"price": [1.5, 2.0], "arm": ["a", "b"]}
    bandit = Bandit(shared_only=True)
    bandit.learn("a", table(visitors)[:1], 1, arm_features=table({"price": [1.5]}))
    expected = bandit.choose_many(pl.DataFrame(visitors).to_dicts(), pl.DataFrame(items).to_dicts())
    assert bandit.choose_many(table(visitors), table(items)).means == approx(expected.means)
    assert bandit.scores(table(visitors)[:1], table(items))["a"].mean > 0.8


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_decides_alike_and_learns_apart(tmp_path, duplicate):
    (tmp_path / "items.csv").write_text("arm\na\nb\nc\n")
    bandit = opened(tmp_path, policy="thompson", control=0.3, watch="1h", catalogue=tmp_path / "items.csv")
    bandit.retire("c")
    for event in zip(ARMS, MATRIX, REWARDS, strict=True):
        bandit.learn(*event)
    twin = duplicate(bandit)
    for number in range(20):
        assert twin.choose(MATRIX[0], None, number)[:2] == approx(bandit.choose(MATRIX[0], None, number)[:2])
    twin.learn("a", MATRIX[0], 9)
    twin.reinstate("c")
    assert (twin.model_version, twin.reload(), bandit.retired) == (5, False, ["c"])
    assert_learned(bandit)


def test_bandit_needs_nothing_that_only_linux_has(tmp_path):
    program = """
import os, sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
import numba, scipy.linalg, random, threading, logging  # which have their own ways on each system
del os.register_at_fork, os.fork, os.sched_getaffinity
from linucb import Bandit
bandit = Bandit(1)
bandit.learn("a", [1], 1)
bandit.save("model.avro")
assert Bandit.load("model.avro").choose([1]).arm == "a"
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
