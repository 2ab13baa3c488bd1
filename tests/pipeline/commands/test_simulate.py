"""`linucb simulate` as users run it."""

import csv
import gzip
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread

from linucb.evaluation.simulation import generator
from tests.support import attempt, linucb, read_jsonl, shared, write_jsonl

SMALL = ("--rounds", 100, "--runs", 3)


def explicit_mistakes(contexts, labels):
    """LinUCB with a solve in every round. Among tied arms it takes the first."""
    count, dimension = labels.max() + 1, contexts.shape[1]
    a, b, mistakes = np.tile(np.eye(dimension), (count, 1, 1)), np.zeros((count, dimension)), 0
    for x, label in zip(contexts, labels, strict=True):
        solved = np.linalg.solve(a, x)
        arm = np.argmax((solved * b).sum(axis=1) + np.sqrt(solved @ x))
        a[arm] += np.outer(x, x)
        b[arm] += x * (arm == label)
        mistakes += arm != label
    return mistakes


def fruit(count=300):
    """Sorted by label. Only `colour` tells a lemon, and only `weight` a melon from a lime."""
    random = np.random.default_rng(0)
    kinds = [("lemon", "yellow", 1), ("lime", "green", 1), ("melon", "green", 5)]
    return [
        {"weight": round(weight + random.normal(scale=0.1), 3), "colour": colour, "kind": kind}
        for kind, colour, weight in kinds
        for _ in range(count // 3)
    ]


def write_csv(path, rows, **dialect):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def labelled(path, label="kind"):
    return ("simulate", "--labelled", path, "--label-column", label)


# Mean and spread between worlds, from another implementation.
@pytest.mark.parametrize(
    ("policy", "rounds", "mean", "spread"),
    [
        ("linucb", 1000, 48, 10),
        ("linucb", 4000, 49, 10),
        ("epsilon-greedy", 1000, 225, 36),
        ("epsilon-greedy", 4000, 763, 105),
        ("ucb1", 1000, 1800, 230),
        ("ucb1", 4000, 7190, 890),
        ("random", 1000, 1800, 230),
        ("random", 4000, 7190, 890),
    ],
)
def test_the_default_world_agrees_with_independent_figures(policy, rounds, mean, spread):
    (found,) = linucb("simulate", "--policy", policy, "--rounds", rounds, "--alpha", 1)
    assert (found["policy"], found["rounds"], found["runs"]) == (policy, rounds, 10)
    assert found["regret"] == pytest.approx(mean, abs=2.5 * spread / 10**0.5)
    assert spread / 2 < found["regret_sd"] < 2 * spread
    assert found["regret_high"] - found["regret"] == pytest.approx(
        2.262 * found["regret_sd"] / 10**0.5, rel=1e-3
    )


@pytest.mark.slow
def test_in_a_noisy_world_regret_grows_no_faster_than_the_root_of_the_rounds():
    regrets = [
        linucb("simulate", "--noise", 1, "--runs", 5, "--rounds", rounds)[0]["regret"]
        for rounds in (1000, 4000, 16_000)
    ]
    assert regrets[0] < regrets[1] < 2 * regrets[0]
    assert regrets[1] < regrets[2] < 2 * regrets[1]


def test_each_alpha_goes_with_each_policy_that_has_one():
    rows = linucb("simulate", *SMALL, "--policy", "linucb,random,thompson,epsilon-greedy", "--alpha", "0,2")
    assert [(row["policy"], row["alpha"], row["epsilon"]) for row in rows] == [
        ("linucb", 0, 0),
        ("linucb", 2, 0),
        ("random", None, 0),
        ("thompson", 0, 0),
        ("thompson", 2, 0),
        ("epsilon-greedy", None, 0.1),
    ]
    # They all meet the same worlds, so the best possible reward is the same.
    assert np.ptp([row["reward"] + row["regret"] for row in rows]) < 1e-9


def test_the_seed_fixes_the_result_whatever_else_is_compared():
    (alone,) = linucb("simulate", *SMALL, "--policy", "thompson")
    assert linucb("simulate", *SMALL, "--policy", "random,thompson")[1] == alone
    assert linucb("simulate", *SMALL, "--policy", "thompson", "--seed", 1)[0]["regret"] != alone["regret"]


def test_the_theoretical_alpha_takes_the_rounds_as_its_horizon():
    assert linucb("simulate", "--alpha", "theory", "--runs", 1)[0]["alpha"] == pytest.approx(2.4704, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "standing"),
    [
        (("--policy", "random,linucb"), "Best: linucb, alpha auto"),
        (("--alpha", "1,1.001"), "Too close to call in 10 runs: linucb, alpha 1"),
        (("--policy", "random,linucb", "--runs", 1), "One run cannot tell"),
    ],
)
def test_a_winner_is_named_only_when_it_is_clear(options, standing):
    assert attempt("simulate", "--rounds", 200, *options).out.splitlines()[-1].startswith(standing)


def test_a_plot_is_a_picture(tmp_path):
    linucb("simulate", *SMALL, "--plot", tmp_path / "new" / "regret.png")
    assert imread(tmp_path / "new" / "regret.png").std() > 0.05


def test_a_file_name_stays_text_in_the_plot(tmp_path):
    table = write_csv(tmp_path / r"$\oops$ <b>&.csv", fruit())
    linucb(*labelled(table), *SMALL, "--plot", tmp_path / "regret.svg")
    texts = [text.text for text in ElementTree.parse(tmp_path / "regret.svg").findall(".//{*}text")]
    assert any(text.startswith(r"$\oops$ <b>&.csv: 3 classes, ") for text in filter(None, texts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--policy", "linucb,best"), "must be among"),
        (("--alpha", "1,-1"), "0 or more"),
        (("--rounds", 0), "1 or more"),
        (("--plot", "regret.gif"), ".png, .svg or .pdf"),
        (("--standardize",), "needs --labelled"),
        (("--labelled", "table.csv"), "needs --label-column"),
        (("--labelled", "table.csv", "--label-column", "kind", "--arms", 3), "does not go with --labelled"),
        (("--horizon", 5), "--alpha theory"),
        (("--rounds", 10**12), "fewer --rounds"),
        (("--runner", "FlinkRunner"), "unknown option"),
    ],
)
def test_wrong_calls(options, message):
    result = attempt("simulate", *options)
    assert (result.code, result.out) == (2, "") and message in result.err


@pytest.mark.slow
def test_magic_makes_the_mistakes_of_explicit_solves():
    path = shared("data/uci/magic.csv.gz")
    options = ("--standardize", "--intercept", "--alpha", 1, "--rounds", 10_000)
    # One run's mistakes have a standard deviation of 29, so the mean of 40 is good to about 5.
    (ours,) = linucb(*labelled(path, "class"), *options, "--runs", 40)
    (context_free,) = linucb(*labelled(path, "class"), *options, "--policy", "ucb1")
    assert ours["regret"] == pytest.approx(2100, abs=15)
    assert ours["regret"] + ours["reward"] == 10_000
    # Always guessing the commoner class is wrong for 6,688 of the 19,020 rows.
    assert context_free["regret"] == pytest.approx(10_000 * 6688 / 19_020, rel=0.02)

    with gzip.open(path, "rt") as file:
        cells = np.array(list(csv.reader(file))[1:])
    numbers, labels = cells[:, :-1].astype(float), np.unique(cells[:, -1], return_inverse=True)[1]
    contexts = np.column_stack([(numbers - numbers.mean(axis=0)) / numbers.std(axis=0), np.ones(len(labels))])
    rows = generator(0, 0).permutation(len(labels))[:10_000]
    (first,) = linucb(*labelled(path, "class"), *options, "--runs", 1)
    assert first["regret"] == pytest.approx(explicit_mistakes(contexts[rows], labels[rows]), abs=15)


@pytest.mark.slow
def test_mushrooms_are_learned_from_their_categories():
    words = labelled(shared("data/uci/mushroom.csv.gz"), "class")
    ours, context_free = linucb(*words, "--runs", 2, "--policy", "linucb,ucb1")
    assert ours["rounds"] == 8124
    assert ours["regret"] < 100 and context_free["regret"] > 3800


def test_every_other_column_is_a_feature_in_any_format(tmp_path):
    (found,) = linucb(*labelled(write_csv(tmp_path / "fruit.csv", fruit())))
    assert found["rounds"] == 300 and found["regret"] < 15
    assert linucb(*labelled(write_jsonl(tmp_path / "fruit.jsonl", fruit()))) == [found]
    german = [row | {"weight": str(row["weight"]).replace(".", ",")} for row in fruit()]
    path = write_csv(tmp_path / "obst.csv", german, delimiter=";")
    assert linucb(*labelled(path), "--delimiter", ";", "--decimal", ",") == [found]


def test_named_columns_are_the_only_features(tmp_path):
    (found,) = linucb(*labelled(write_csv(tmp_path / "fruit.csv", fruit())), "--categorical", "colour")
    assert found["regret"] == pytest.approx(100, abs=10)


def test_a_list_named_context_is_the_features(tmp_path):
    rows = [{"context": [row["weight"], row["colour"] == "green", 1], "kind": row["kind"]} for row in fruit()]
    result = attempt(*labelled(write_jsonl(tmp_path / "fruit.jsonl", rows)), *SMALL)
    assert "3 classes, 3 features" in result.out


def test_a_column_of_ids_is_left_out_and_named(tmp_path):
    rows = [row | {"serial": f"F{i}"} for i, row in enumerate(fruit())]
    result = attempt(*labelled(write_csv(tmp_path / "fruit.csv", rows)), "--rounds", 1000)
    assert "features; 300 rounds" in result.out
    assert "'serial' is left out" in result.err and "has 300 rows" in result.err


def test_bad_rows_are_rejected_and_kept(tmp_path):
    rows = fruit()
    rows[3]["kind"], rows[7]["weight"] = "", "heavy"
    words = *labelled(write_csv(tmp_path / "fruit.csv", rows)), "--features", "weight"
    assert linucb(*words, "--rejected", tmp_path / "bad.jsonl")[0]["rounds"] == 298
    assert [record["source"].rpartition(":")[2] for record in read_jsonl(tmp_path / "bad.jsonl")] == [
        "5",
        "9",
    ]
    result = attempt(*words, "--max-rejected", 0)
    assert result.code == 1 and "2 of 300 rows were rejected" in result.err


@pytest.mark.parametrize(
    ("rows", "label", "code", "message"),
    [
        (fruit(), "class", 2, "has no column 'class'"),
        (fruit(), "weight", 2, "holds no classes"),
        (fruit()[:100], "kind", 1, "nothing to choose"),
        ([{"kind": "a"}, {"kind": "b"}], "kind", 2, "no column of features"),
    ],
)
def test_tables_that_make_no_bandit(tmp_path, rows, label, code, message):
    result = attempt(*labelled(write_csv(tmp_path / "table.csv", rows), label))
    assert result.code == code and message in result.err
