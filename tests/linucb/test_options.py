"""Typed options are built from a mapping with the checks of the command line."""

import pytest

from linucb.errors import UsageError
from linucb.io.options import Training
from linucb.options import build, changed
from pipeline.options import COMMANDS, command_parser, parse, typed
from pipeline.options.learning import TrainOptions

TRAIN = {"events": ["log.csv"], "model": "m.avro"}


def test_a_mapping_means_what_the_command_line_does():
    line = "train log.csv --model m.avro --features a,b --features c --hashed city:64 --ridge 2 --intercept"
    line += " --term words:title --term hour:a,b --rewards r.csv --reward-wait 1h --alpha 0.5"
    given = TRAIN | {"features": ["a", "b", "c"], "hashed": {"city": 64}, "ridge": 2, "intercept": True}
    given |= {"terms": ["words:title", "hour:a,b"], "rewards": ["r.csv"], "reward_wait": "1h", "alpha": 0.5}
    options = build(TrainOptions, given, command="train", beam_args=[])
    assert options == typed(parse(line.split()))
    named = {"features": ["a", "b", "c"], "hashed": {"city": 64}, "terms": given["terms"]}
    assert options.training.policy["alpha"] == 0.5
    assert options.training == Training(**named, ridge=2.0, intercept=True, policy=options.training.policy)
    assert (options.join.wait, options.policy.alpha) == (3_600_000_000, 0.5)
    assert changed(options) == given


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"rigde": 1}, "no option 'rigde'"),
        ({"model": None}, "--model is required"),
        ({"ridge": 0}, "--ridge must be a number above 0"),
        ({"slots": 2.5}, "--slots must be a whole number"),
        ({"intercept": "no"}, "--intercept must be true or false"),
        ({"learn": "fast"}, "--learn must be among auto, per-event, summed"),
        ({"default_reward": 0}, "--default-reward needs --rewards"),
        ({"extend_items": True}, "--extend-items needs --resume"),
    ],
)
def test_a_wrong_mapping_is_refused(given, said):
    with pytest.raises(UsageError, match=said):
        build(TrainOptions, TRAIN | given, command="train")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_terms_where_it_takes_hashed_columns(command):
    text = command_parser(command).format_help()
    assert ("--term KIND:COLUMN" in text) == ("--hashed A:64" in text)
