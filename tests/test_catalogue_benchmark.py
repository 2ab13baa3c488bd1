"""The benchmark's worlds are as it says, and its rival is driven correctly."""

import numpy as np
import pytest
import vowpalwabbit

from benchmarks import catalogue_worlds as worlds
from benchmarks.catalogue_players import Ours, VowpalWabbit


@pytest.mark.parametrize("kind", worlds.WORLDS)
def test_a_world_has_its_click_rate_and_its_turnover(kind):
    world = worlds.make(kind, 1, 8000)
    assert np.mean([request.chances for request in world.requests]) == pytest.approx(0.02, rel=0.2)
    offered = np.array([request.candidates for request in world.requests]).reshape(worlds.DAYS, -1)
    yesterday, today = set(offered[-2]), set(offered[-1])
    assert (len(today), len(today - yesterday)) == pytest.approx((2000, 100), abs=2)


def test_regret_is_0_for_the_best_pages_and_1_for_random_ones():
    world = worlds.make("not linear", 1, 4000)
    best = [np.argsort(-request.chances)[:3] for request in world.requests]
    assert worlds.regret(world, best)[0] == pytest.approx(0)
    assert worlds.regret(world, [[0, 1, 2]] * 4000)[0] == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize(("player", "options"), [(Ours, {"alpha": 0.3}), (VowpalWabbit, "--squarecb")])
def test_a_player_learns_an_easy_world(player, options, slots):
    world = worlds.make("linear", 1, 1000)
    liked = np.array([item["category"] in ("c0", "c1", "c2") for item in world.items], float)
    easy = world._replace(requests=[r._replace(chances=liked[r.candidates]) for r in world.requests])
    assert worlds.regret(easy, list(player(easy, slots, 1, options).answers()))[0] < 0.5


@pytest.mark.parametrize("slots", [1, 3])
def test_labelling_parsed_text_teaches_as_labelled_text_does(slots):
    world = worlds.make("linear", 1, 60)
    world = world._replace(requests=[r._replace(chances=r.chances * 30) for r in world.requests])
    player = VowpalWabbit(world, slots, 1, "--epsilon 1")
    plain = vowpalwabbit.Workspace(f"--{'cb' if slots == 1 else 'ccb'}_explore_adf -q vi --epsilon 1 --quiet")
    for visitor, request, page in zip(player.visitors, world.requests, player.answers(), strict=True):
        lines = [visitor, *(player.items[place] for place in request.candidates)]
        for slot, place in enumerate(page):
            label = f"{place}:{-int(request.luck[slot] < request.chances[place])}:{1 / (50 - slot)}"
            if slots == 1:
                lines[1 + place] = label + lines[1 + place]
            else:
                lines.append(f"ccb slot {label} |")
        plain.learn(lines)
    weights = [[model.get_weight(i) for i in range(2**15)] for model in (player.model, plain)]
    assert np.count_nonzero(weights[1]) > 20
    np.testing.assert_allclose(*weights, atol=1e-5)
