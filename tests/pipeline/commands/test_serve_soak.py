"""A shop with bad records, kills, an outage and a rollback, beside the same shop on a good day.

LINUCB_SOAK_ROUNDS sets its length, from 10 up, and LINUCB_SEED its visitors and the order of its faults.
"""

import http.client
import os
import random
import signal
import time
from contextlib import ExitStack

import numpy as np
import pytest

from tests.serving import Server
from tests.support import inspected, linucb

pytestmark = pytest.mark.slow
ROUNDS, SEED = int(os.environ.get("LINUCB_SOAK_ROUNDS", 10)), int(os.environ.get("LINUCB_SEED", 0))
VISITORS, BAD = 1000, 10
MODEL = "--features", "young,mobile", "--reward-wait", "1s"
FAULTS = "worker", "learner", "all", "outage", "rollback"
APPEAL = {
    "sneakers": lambda visitor: 0.05 + 0.6 * visitor["young"],
    "teapot": lambda visitor: 0.55 - 0.5 * visitor["young"],
    "charger": lambda visitor: 0.05 + 0.2 * visitor["mobile"],
}


class Shop:
    def __init__(self, folder, stack):
        folder.mkdir()
        self.folder, self.stack, self.clicks, self.visitors = folder, stack, 0, 0
        self.start()

    def start(self, grace="2s"):
        words = *MODEL, "--grace", grace, "--snapshot-interval", "200ms"
        self.server = self.stack.enter_context(Server(self.folder, *words))

    def send(self, path, body=None):
        def answer():
            try:
                return self.server(path, body)
            except (OSError, http.client.HTTPException):
                return None

        return self.server.until(answer)

    def show(self, name, count=VISITORS):
        """Gives the clicks, which are yet to be sent. Both shops have the same visitors and luck."""
        chance = random.Random(f"{SEED}-{name}")
        asked = [request(f"{name}-{n}", chance) for n in range(count)]
        made = self.send("/v1/decisions", asked).body
        clicked = [decision for decision in made if chance.random() < APPEAL[decision["arm"]](decision)]
        self.clicks += len(clicked)
        self.visitors += count
        return [click(decision) for decision in clicked]

    def reward(self, clicks):
        assert self.send("/v1/rewards", clicks).status == 202

    def await_learned(self):
        self.server.until(lambda: self.send("/v1/model").body["events"] >= self.visitors)

    def send_bad_records(self, name):
        chance = random.Random(f"{SEED}-bad-{name}")
        for number in range(BAD):
            asked = request(f"bad-{name}-{number}", chance)
            path, body, status = chance.choice(
                [
                    ("/v1/rewards", click(asked) | {"reward": chance.choice([4999, 1e15])}, 202),
                    ("/v1/decisions", asked | {"young": 1.7e9}, 200),
                    ("/v1/decisions", asked | {"weight": 1e15}, 422),
                    ("/v1/decisions", asked | {"timestamp": time.time() + 3600}, 422),
                    ("/v1/decisions", asked | {"candidates": ["x" * 1000]}, 413),
                    ("/v1/decisions", asked | {"event_id": f"{name}-0", "young": 7}, 409),
                    ("/v1/decisions", b'{"young": ', 400),
                ]
            )
            if path == "/v1/rewards":
                self.send("/v1/decisions", asked)
            assert self.send(path, body).status == status

    def suffer(self, fault, name):
        if fault == "rollback":
            self.server.until(lambda: linucb("rollback", self.server.model, "--list")["kept"])
            linucb("rollback", self.server.model, "--relearn")
        elif fault == "outage":  # longer than the wait, after which the caller sends what it could not
            held = [one | {"timestamp": time.time()} for one in self.show(f"held-{name}", 100)]
            self.server.kill()
            time.sleep(3)
            self.start(grace="1m")  # so that the joins are still open, however slowly it starts
            assert self.send("/v1/rewards", held).status in (202, 422)
            self.server.stop()
            self.start()
        elif fault == "all":
            self.server.kill()
            self.start()
        else:
            os.kill(self.server.until(lambda: self.server.children(fault))[0], signal.SIGKILL)


def request(event_id, chance):
    visitor = {"young": chance.randrange(2), "mobile": chance.randrange(2)}
    return {"event_id": event_id, **visitor, "candidates": list(APPEAL)}


def click(decision):
    return {"event_id": decision["event_id"], "reward": 1, "reward_id": "click"}


def test_a_bad_day_costs_few_clicks_and_no_memory_and_the_model_equals_train(tmp_path):
    # The faults fall in the first half, so that the same processes live through the second.
    faults = random.Random(SEED).sample(FAULTS * (ROUNDS // 10), ROUNDS // 10 * len(FAULTS))
    megabytes = []
    with ExitStack() as stack:
        clean, troubled = Shop(tmp_path / "clean", stack), Shop(tmp_path / "troubled", stack)
        for number in range(ROUNDS):
            for shop in (clean, troubled):
                shop.reward(shop.show(number))
            troubled.send_bad_records(number)
            if number < len(faults):
                troubled.suffer(faults[number], number)
            for shop in (clean, troubled):
                shop.await_learned()
            if number > len(faults):
                megabytes.append(troubled.server.megabytes())
        server = troubled.server
        log = server.data / "decisions", "--rewards", server.data / "rewards"
        linucb("train", *log, *MODEL, "--max-rejected", 1, "--model", tmp_path / "trained.avro")
        trained = inspected(tmp_path / "trained.avro")
        server.until(lambda: server("/v1/model").body["events"] >= trained["events"])
        assert server("/healthz").body["status"] == "ok"
        server.stop()

    rate, clean_rate = (shop.clicks / shop.visitors for shop in (troubled, clean))
    print(f"click rates {rate:.3f} and {clean_rate:.3f}, {megabytes[0]:.0f} to {megabytes[-1]:.0f} MB")
    assert clean_rate > 0.5 and rate == pytest.approx(clean_rate, rel=0.05)  # offers at random get 0.27
    assert megabytes[-1] < 1.1 * megabytes[0]
    live = inspected(server.model)
    assert live["events"] == trained["events"] == troubled.visitors
    for arm, own in live["arms"].items():
        np.testing.assert_allclose(own["theta"], trained["arms"][arm]["theta"], rtol=0, atol=1e-9)
