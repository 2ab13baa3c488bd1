"""The code keeps all that docs/python.md and fixtures/surface.md list as public. It may have more."""

import ast
import dataclasses
import inspect
import re
from functools import reduce
from importlib import import_module

import apache_beam as beam
import pytest

import transforms
from linucb import BadRecord, Bandit, Events, LinUCBError, UsageError
from linucb.io.store import ModelStore
from pipeline.options import command_parser, parse
from tests.support import ROOT, attempt, linucb, random_events, read_jsonl, write_jsonl

PAGE = "\n".join((ROOT / name).read_text() for name in ("docs/python.md", "tests/fixtures/surface.md"))


def table(heading):
    """For each name in the first column of the table with that heading, the names in its last."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1].splitlines()
    listed = {}
    for cells in (row.split(" | ") for row in rows):
        for name in re.findall("`(.+?)`", cells[0]):
            listed.setdefault(name, []).extend(re.findall("`(.+?)`", cells[-1]))
    return listed


CALLS = {
    f"{package}.{name}": parameters
    for package, block in re.findall(r"From `(\w+)`:\n\n```text\n(.*?)```", PAGE, re.DOTALL)
    for name, parameters in re.findall(r"^([\w.]+)\((.*?)\)$", block, re.MULTILINE | re.DOTALL)
}
OPTIONS = table("commands")


def breaks(parameters, function):
    """The ways in which a call written for these parameters would fail, or mean something else."""
    listed = ast.parse(f"def f({parameters}): ...").body[0].args
    found = inspect.signature(function).parameters
    found = {name: own for name, own in found.items() if own.kind is not own.VAR_KEYWORD}
    defaults = {name: parameter.default for name, parameter in found.items()}
    if dataclasses.is_dataclass(function):
        made = (field for field in dataclasses.fields(function) if callable(field.default_factory))
        defaults |= {field.name: field.default_factory() for field in made}
    by_place = [name for name in found if found[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    names = [argument.arg for argument in [*listed.args, *listed.kwonlyargs]]
    given = [*[None] * (len(listed.args) - len(listed.defaults)), *listed.defaults, *listed.kw_defaults]
    faults = [] if by_place[: len(listed.args)] == names[: len(listed.args)] else ["order"]
    for name, default in zip(names, given, strict=True):
        if name not in found or (default and defaults[name] != ast.literal_eval(default)):
            faults.append(name)
    return faults + [name for name in found if name not in names and defaults[name] is inspect._empty]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_keeps_its_parameters(call):
    package, *path = call.split(".")
    assert breaks(CALLS[call], reduce(getattr, path, import_module(package))) == []


def test_a_signature_may_grow_and_may_not_shrink():
    assert breaks("a, b=1, *, c=2", lambda a, b=1, c=2, d=3: ...) == []
    assert breaks("a, b=1, *, c=2", lambda a, d, b=2: ...) == ["order", "b", "c", "d"]


@pytest.mark.parametrize("package", ["linucb", "transforms"])
def test_what_a_package_exports_is_listed(package):
    listed = {call.split(".")[1] for call in CALLS if call.startswith(package)}
    listed |= set(table("in `linucb`")) if package == "linucb" else set()
    assert listed == set(import_module(package).__all__)


def test_results_keep_their_attributes(tmp_path):
    bandit = Bandit(1)
    bandit.learn("a", [1], 1)
    bandit.save(tmp_path / "model.avro")
    examples = [
        *(bandit, bandit.choose([1]), bandit.choose_many([[1]]), bandit.scores([1])["a"]),
        bandit.explain([1]),
        *(Events.of(["a"], [[1]], [1]), ModelStore(tmp_path / "model.avro").load().arms["a"]),
        *(BadRecord("reason", "message"), UsageError(), LinUCBError()),
    ]
    for name, attributes in table("in `linucb`").items():
        (example,) = (found for found in examples if type(found) is getattr(import_module("linucb"), name))
        assert [attribute for attribute in attributes if not hasattr(example, attribute)] == []
    assert all(
        issubclass(kind, base) for kind in (BadRecord, UsageError) for base in (LinUCBError, ValueError)
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("surface")
    events = [event | {"propensity": 1 / 3, "shared_context": [1]} for event in random_events(100)]
    log, model = write_jsonl(folder / "log.jsonl", events), folder / "model.avro"
    linucb("train", log, "--model", model)
    return str(log), str(model)


def test_transforms_keep_their_outputs(files):
    pipeline, (path, model) = beam.Pipeline("BundleBasedDirectRunner"), files
    log = pipeline | transforms.ReadEvents(path, with_ids=True)
    stages = {"ReadEvents": log, "ReadModel": pipeline | transforms.ReadModel(model)}
    for name in ("ReadRewards", "ReadRequests"):
        stages[name] = pipeline | getattr(transforms, name)(path, log.settings)
    stages["JoinRewards"] = log.events | transforms.JoinRewards(stages["ReadRewards"].blocks)
    stages["DropDuplicates"] = log.events | transforms.DropDuplicates()
    stages["LearnArms"] = log.events | transforms.LearnArms(log.settings)
    stages["ScoreRequests"] = stages["ReadRequests"].blocks | transforms.ScoreRequests(*stages["ReadModel"])
    for name, outputs in table("transform").items():
        assert name.startswith("Write") or set(outputs) <= set(stages[name]._fields)


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_keeps_its_options(command):
    assert set(OPTIONS[command]) <= set(command_parser(command)._option_string_actions)


def test_the_manual_names_every_public_option():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    public = {option for options in OPTIONS.values() for option in options}
    assert public - set(re.findall(r"--[\w-]+", manual)) == set()


def test_an_option_keeps_its_choices():
    for option, choices in table("option").items():
        for choice in choices:
            args = parse(["train", "log.csv", "--model", "model.avro", option, choice])
            assert getattr(args, option[2:].replace("-", "_")) == choice


def has(value, path):
    if not path:
        return True
    if path[0] == "*":
        items = list(value.values() if isinstance(value, dict) else value)
        return bool(items) and all(has(item, path[1:]) for item in items)
    return path[0] in value and has(value[path[0]], path[1:])


@pytest.mark.parametrize(("command", "keys"), table("command").items())
def test_a_json_result_keeps_its_keys(files, tmp_path, command, keys):
    log, model = files
    words = {
        "train": [log, "--model", tmp_path / "model.avro"],
        "score": [log, "--model", model, "--output", tmp_path / "out.jsonl"],
        "inspect": [model],
        "simulate": ["--rounds", 10, "--runs", 2],
        "replay": [log],
        "evaluate": [log, "--model", model],
    }
    result = linucb(command, *words[command])
    assert [key for key in keys if not has(result, key.split("."))] == []


@pytest.mark.slow
def test_records_keep_their_fields(tmp_path):
    """A field that is read is shown to be so by a value that it cannot hold."""
    fields, model, bad = table("record"), tmp_path / "model.avro", tmp_path / "bad.jsonl"
    event = random_events(1)[0] | {"weight": 1, "propensity": 1, "shared_context": [1], "reward_id": "u"}
    request = {name: event[name] for name in ("event_id", "timestamp", "context", "shared_context")}
    request |= {"candidates": ["a"], "candidate_contexts": [[1, 2, 3]], "candidate_shared_contexts": [[1]]}
    common = {name: value for name, value in request.items() if not name.startswith("candidate")}

    def spoilt(kind, sound):
        records = [
            (common if kind == "request" and name in common else sound) | {name: {"a": 1}}
            for name in fields[kind]
        ]
        return write_jsonl(tmp_path / f"{kind}.jsonl", [sound, *records])

    lenient = "--model", model, "--max-rejected", 1, "--rejected", bad
    log, output = write_jsonl(tmp_path / "log.jsonl", [event]), tmp_path / "out.jsonl"
    summary = linucb(
        *("train", log, "--rewards", spoilt("reward", event), *lenient),
        *("--requests", spoilt("request", request), "--output", output, "--top-k", 1),
    )
    assert summary["rewards_rejected"] == len(fields["reward"])
    assert summary["requests_rejected"] == len(fields["request"])
    (decision,) = read_jsonl(output)
    assert {*fields["decision"], *request} <= set(decision)
    assert set(fields["ranking"]) <= set(decision["ranking"][0])
    assert set(fields["rejected"]) <= set(read_jsonl(bad)[0])

    attempt("evaluate", spoilt("event", event), "--dedup", *lenient)
    assert len(read_jsonl(bad)) == len(fields["event"])
