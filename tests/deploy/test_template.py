"""The template's parameters against the command line, and its script against a fake gcloud."""

import json
import re
import runpy
import sys
from importlib.metadata import version

import pytest
import yaml
from google.cloud.dataflow_v1beta3 import TemplateMetadata

from linucb.errors import UsageError
from pipeline.options import command_parser, parse
from tests.support import ROOT

FOLDER = ROOT / "deploy" / "dataflow"
FLEX = [sys.executable, str(FOLDER / "flex.py")]
_bridge = runpy.run_path(str(FOLDER / "parameters.py"))
metadata, to_parameters, to_command_line = map(_bridge.get, ("metadata", "to_parameters", "to_command_line"))

IMAGE = "registry.example/shop/linucb:1"
AWKWARD = "a,b=c ^:^ $(touch made) `touch made` 'é\" \\ 😀\n\x85\x7f--update"
TRAIN = ["train", "gs://shop/log", "--model", "gs://shop/model.avro"]
STREAM = ["stream", "--events", "pubsub://projects/shop/subscriptions/events", "--model", "gs://shop/m.avro"]
LINES = [
    TRAIN,
    ["train", "gs://shop/a,b.csv", f"gs://shop/{AWKWARD}", "--model=gs://shop/m.avro", "--intercept"],
    [*TRAIN, "--features", "a,b*", "--features", "c", "--hashed", "city:64", "--half_life", "7d"],
    [*TRAIN, "--rewards", "gs://shop/r1", "gs://shop/r2", "--rewards", "gs://shop/r3", "--default-reward=-1"],
    [*TRAIN, "--features", "[kg]", "--arm-column", AWKWARD, "--id-column", "[id]", "--delimiter", "\t"],
    ["score", "gs://shop/new/*.avro", "--model", "gs://shop/m.avro", "--output", "gs://shop/out.csv"],
    [*STREAM, "--alpha", "0.5", "--snapshot-interval", "10s", "--dimension", "3"],
]


def as_launched(parameters):
    return [f"--{name}={value}" for name, value in sorted(parameters.items())]


@pytest.mark.parametrize("command", ["train", "score", "stream"])
def test_the_metadata_names_every_option_and_input(command):
    described = TemplateMetadata.from_json(json.dumps(metadata(command))).parameters
    usage = command_parser(command).format_usage()
    options = {name.replace("-", "_") for name in re.findall(r"--([a-z-]+)", usage)} - {"json"}
    inputs = {"train": {"events"}, "score": {"requests"}, "stream": set()}[command]
    assert sorted(parameter.name for parameter in described) == sorted({"command", *options, *inputs})
    required = {"requests", "output"} if command == "score" else {"events"}
    assert {p.name for p in described if not p.is_optional} == {"command", "model", *required}
    assert all(parameter.label and parameter.help_text for parameter in described)


@pytest.mark.parametrize("line", LINES)
def test_a_command_line_means_the_same_after_the_template(line):
    parameters = to_parameters(line)
    assert parse(to_command_line(as_launched(parameters))) == parse(line)
    patterns = {p["name"]: p.get("regexes", []) for p in metadata(line[0])["parameters"]}
    assert all(re.fullmatch(regex, value) for name, value in parameters.items() for regex in patterns[name])


def test_parameters_as_typed_into_a_form():
    given = {"command": "train", "events": '["gs://shop/a", "gs://shop/b"]', "model": "gs://shop/m.avro"}
    given |= {"intercept": "true", "dedup": "false", "half_life": "7d", "ridge": ""}
    assert to_command_line(["--no_use_public_ips", "--job_name=j", *as_launched(given)]) == [
        *("train", "gs://shop/a", "gs://shop/b", "--no_use_public_ips", "--job_name=j"),
        *("--half-life=7d", "--intercept", "--model=gs://shop/m.avro"),
    ]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"model": "gs://shop/m.avro"}, "`command` must be one of"),
        ({"command": "train", "intercept": "yes"}, "true or false"),
        ({"command": "train", "events": "[gs://shop/a]"}, "JSON list"),
        ({"command": "train", "events": '["gs://shop/a", "--update"]'}, "must start with gs://"),
        ({"command": "train", "model": "model.avro"}, "must start with gs://"),
        ({"command": "stream", "events": "inbox"}, "must start with pubsub://"),
    ],
)
def test_a_wrong_parameter_is_named(parameters, message):
    with pytest.raises(UsageError, match=message):
        to_command_line(as_launched(parameters))


def test_build_makes_one_pinned_image_and_three_templates(with_fake):
    done, (submit, *templates) = with_fake(
        "gcloud", [*FLEX, "build", "--image", IMAGE, "--templates", "gs://shop/t/", "--project", "p"]
    )
    assert done.returncode == 0, done.stderr
    assert submit["words"][:2] == ["builds", "submit"]
    config, dockerfile = json.loads(submit["files"][0]), (FOLDER / "Dockerfile").read_text()
    assert config["images"] == [IMAGE]
    given = dict(word.split("=", 2)[1:] for word in config["steps"][0]["args"] if "build-arg" in word)
    assert set(given) == set(re.findall(r"^ARG (\w+)$", dockerfile, re.MULTILINE))
    assert given["LINUCB_IMAGE"] == IMAGE
    assert given["BEAM_IMAGE"].endswith(f":{version('apache-beam')}")
    assert all(re.search(r":.*\d", image) for image in given.values())

    uploaded = set(submit["folders"][0])
    for line in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE):
        assert set(line.split()) <= uploaded
    packaged = (path for name in ("linucb", "pipeline", "transforms") for path in (ROOT / name).rglob("*"))
    assert {str(path.relative_to(ROOT)) for path in packaged if "__pycache__" not in path.parts} <= uploaded
    assert not any(name.startswith((".", "tests")) for name in uploaded)

    for call, command in zip(templates, ["train", "score", "stream"], strict=True):
        assert call["words"][:4] == ["dataflow", "flex-template", "build", f"gs://shop/t/{command}.json"]
        assert {f"--image={IMAGE}", "--sdk-language=PYTHON", "--project=p"} <= set(call["words"])
        assert json.loads(call["files"][0]) == metadata(command)


def test_a_failed_build_writes_no_template(with_fake):
    done, calls = with_fake("gcloud", [*FLEX, "build", "--image", IMAGE, "--templates", "gs://shop/t"], 3)
    assert (done.returncode, len(calls)) == (1, 1)
    assert done.stderr == "linucb: error: `gcloud builds submit` failed with exit code 3\n"


RUN = ["run", "daily", "--templates", "gs://shop/t", "--region", "europe-west1"]


def test_run_hands_over_text_as_it_was_given(with_fake, tmp_path):
    line = [*TRAIN, "--features", "a,b", "--arm-column", AWKWARD, "--seed", "007", "--intercept"]
    done, (call,) = with_fake("gcloud", [*FLEX, *RUN, "--max-workers", "9", "--", *line])
    assert done.returncode == 0, done.stderr
    assert [word for word in call["words"] if not word.startswith("--flags-file=")] == [
        *("dataflow", "flex-template", "run", "daily", "--template-file-gcs-location=gs://shop/t/train.json"),
        *("--region=europe-west1", "--max-workers", "9"),
    ]
    assert yaml.safe_load(call["files"][0])["--parameters"] == {
        **{"command": "train", "events": "gs://shop/log", "model": "gs://shop/model.avro"},
        **{"features": "a,b", "arm_column": AWKWARD, "seed": "007", "intercept": "true"},
    }
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["build", "--image", "registry.example/a:latest", "--templates", "gs://shop/t"], "a tag of its own"),
        (["build", "--image", "registry.example/$X:1", "--templates", "gs://shop/t"], "REGISTRY/NAME:TAG"),
        (RUN, "a template runs one of"),
        ([*RUN, "--", *TRAIN, "--ridge", "0"], "a number above 0"),
        ([*RUN, "--", *TRAIN, "--num_workers", "3"], "go to gcloud"),
        ([*RUN, "--", *TRAIN, "--resume", "model.avro"], "must start with gs://"),
    ],
)
def test_a_wrong_call_never_reaches_gcloud(with_fake, words, message):
    done, calls = with_fake("gcloud", [*FLEX, *words])
    assert (done.returncode, calls) == (2, [])
    assert message in done.stderr and done.stderr.count("\n") == 1
