"""`linucb serve --data`, as its callers see it."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from linucb.io.store import ModelStore
from tests.serving import PATIENCE, QUICK, Server, call, installed, joined, logged, play_shop
from tests.support import ROOT, assert_is_ridge, attempt, linucb, write_jsonl

KEY = "open-sesame"
MARKUP = "\"><img src=x onerror=document.title='ran'>\n} {{ 7*7 }}"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "either --data"),
        (["--data", "d", "--rewards", "kafka://127.0.0.1:1/r"], "either --data"),
        (["--decisions", "d", "--rewards", "r"], "kafka://"),
        (["--decisions", "kafka://127.0.0.1:1/t", "--rewards", "kafka://127.0.0.1:1/t"], "of their own"),
        (["--keep-logs", "1d"], "needs --data"),
        (["--data", "d", "--keep-logs", "1m", "--port", "0"], "as long as --reward-wait"),
        (["--data", "d", "--host", "0.0.0.0"], "LINUCB_API_KEY"),
        (["--data", "d", "--port", "70000"], "a port"),
        (["--data", "d", "--format", "csv"], "unknown option"),
        (["--data", "d", "--apprentice-until", "2025-01-01"], "unknown option"),
    ],
)
def test_a_wrong_call_names_its_cause(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LINUCB_API_KEY", raising=False)
    result = attempt("serve", "--model", "live.avro", *words)
    assert result.code == 2 and cause in result.err


def readmes_server():
    """The options of its `linucb serve` beside the places, and the route and body of each `curl`."""
    readme = (ROOT / "README.md").read_text()
    (options,) = re.findall(r"^linucb serve --model live.avro --data loop/ (.*)--port 8080$", readme, re.M)
    return options.split(), re.findall(r"^curl localhost:8080(\S+) -d '(.*)'$", readme, re.M)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A server whose shop has been played, and all of whose joins have closed."""
    words = "--features", "young,mobile", "--intercept", "--epsilon", 0.05, "--workers", 2, *QUICK
    with Server(tmp_path_factory.mktemp("shop"), *words, key=KEY) as server:
        server.rates = play_shop(3, server.url, key=KEY)
        server.until(lambda: server.metrics()["linucb_decisions_total"] == 1800)
        yield server
        assert server.stop()["decisions"] >= 1800


@pytest.mark.slow
def test_the_shops_click_rate_rises(shop):
    # Offers at random get 0.21, and the best ones 0.6. A round's standard error is 0.02.
    assert shop.rates[0] < 0.32 and shop.rates[-1] > 0.45


@pytest.mark.slow
def test_the_model_is_the_ridge_solution_of_the_log_which_train_and_evaluate_take(shop, tmp_path):
    log = shop.data / "decisions", "--rewards", shop.data / "rewards", "--reward-wait", "3s"
    assert_is_ridge(shop.model, joined(shop, 3, lambda decision: [decision["young"], decision["mobile"], 1]))
    trained = linucb(
        "train", *log, "--model", tmp_path / "m.avro", "--features", "young,mobile", "--intercept"
    )
    assert (trained["learned"], trained["rejected"]) == (1800, 0)
    assert linucb("evaluate", *log, "--model", tmp_path / "m.avro")["events"] == 1800


@pytest.mark.slow
def test_the_model_is_described_as_inspect_does(shop):
    expected = linucb("inspect", shop.model)
    del expected["effects"]
    for arm in expected["arms"].values():
        del arm["a_inv"]
    assert shop("/v1/model").body == expected | {"match_rate": pytest.approx(1, abs=0.1), "lift": None}


@pytest.mark.slow
def test_the_metrics_count_what_all_workers_did(shop):
    rewards = len(logged(shop.data / "rewards"))
    shop.until(lambda: shop.metrics()["linucb_rewards_total"] == rewards)
    metrics = shop.metrics()
    assert metrics["linucb_http_requests_total /v1/rewards 202"] == rewards
    assert (
        metrics["linucb_http_request_seconds_bucket +Inf /v1/decisions"]
        == metrics["linucb_model_events"]
        == 1800
    )
    assert (metrics["linucb_learner_up"], metrics["linucb_open_joins"]) == (1, 0)
    assert call(shop.port, "/healthz").body["status"] == "ok" and call(shop.port, "/metrics").status == 401


@pytest.mark.slow
def test_only_the_learner_loads_beam(shop):
    def has_beam(pid):
        return "apache_beam" in Path(f"/proc/{pid}/maps").read_text()

    assert list(map(has_beam, [shop.process.pid, *shop.children("worker")])) == [False] * 3
    assert list(map(has_beam, shop.children("learner"))) == [True]


@pytest.mark.slow
def test_a_second_server_is_refused_the_port_and_the_folder(shop, tmp_path):
    words = "serve", "--model", tmp_path / "other.avro", "--dimension", 1
    assert "cannot listen" in attempt(*words, "--data", tmp_path, "--port", shop.port).err
    assert "another server" in attempt(*words, "--data", shop.data, "--port", 0).err


@pytest.mark.slow
def test_a_body_or_headers_past_the_limit_are_refused_before_they_end(shop):
    start = f"POST /v1/rewards HTTP/1.1\r\nHost: shop\r\nAuthorization: Bearer {KEY}\r\n".encode()
    with socket.create_connection(("127.0.0.1", shop.port), PATIENCE) as caller:
        caller.sendall(start + b"Content-Length: 2000000\r\n\r\n")
        assert caller.recv(12) == b"HTTP/1.1 413"
    with (
        socket.create_connection(("127.0.0.1", shop.port), PATIENCE) as caller,
        pytest.raises(ConnectionError),
    ):
        caller.sendall(start + b"Long: " + b"x" * 2**26)


@pytest.mark.slow
@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_follows_the_server_in_a_browser(shop, width):
    """These add to the log, and so come after the tests that count it."""
    program = installed("chromium")
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser, troubles = playwright.chromium.launch(executable_path=program, args=[rules]), []
        page = browser.new_page(
            viewport={"width": width, "height": 740}, http_credentials={"username": "", "password": KEY}
        )
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.goto(shop.url)
        facts = dict(
            zip(*(page.locator(f"#live {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True)
        )
        settled = [
            shop.metrics()[f"linucb_rewards_settled_total {o}"] for o in ("joined", "late", "unmatched")
        ]
        assert facts["match rate"] == f"{settled[0] / sum(settled):.1%}" and "model's age" in facts
        means = [float(text) for text in page.locator("#rewards circle title").all_text_contents()]
        assert len(means) >= 3 and min(means) < 0.35 < max(means)
        rows = [row.split("\t") for row in page.locator("#shares tr").all_inner_texts()]
        assert {arm for arm, *_ in rows[:2]} == {"sneakers", "teapot"}
        assert sum(float(share[:-1]) for _, share, *_ in rows) == pytest.approx(100, abs=0.5)

        # With no reload the page takes in a new arm, whose name stays text.
        arm = f"{width}{MARKUP}" + "W" * 150
        shop("/v1/decisions", {"young": 1, "mobile": 1, "candidates": [arm]})
        for part in ("#shares", "#arms"):
            expect(page.locator(part)).to_contain_text(f'{width}"><img src=x', timeout=1000 * PATIENCE)
        page.get_by_role("button", name="mean reward").click()
        assert page.locator("#arms summary bdi").first.inner_text() in ("sneakers", "teapot")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (page.locator("img").count(), page.title(), troubles) == (0, "live.avro · LinUCB model", [])
        assert "img" not in shop("/metrics").body

        page.route("**/*", lambda route: route.abort())
        expect(page.locator("#stale")).to_be_visible(timeout=1000 * PATIENCE)


@pytest.mark.slow
def test_the_readmes_calls_are_answered_and_learned(tmp_path):
    options, calls = readmes_server()
    with Server(tmp_path, *options, *QUICK) as server:
        decision, receipt = (server(path, body.encode()) for path, body in calls)
        assert (decision.status, receipt.status) == (200, 202)
        server.await_learned(1)
        ledger = ModelStore(server.model).load().ledger(decision.body["arm"])
        assert (ledger.count, ledger.reward_sum) == (1, 1)


@pytest.mark.slow
def test_pages_from_a_catalogue_that_changes_and_from_candidates_as_objects(tmp_path):
    items = [{"arm": f"{kind}{n}", "kind": kind} for kind in ("hat", "shoe") for n in range(4)]

    def keyed(path, items):
        return write_jsonl(tmp_path / path, [{"sku": item["arm"], "kind": item["kind"]} for item in items])

    catalogue = keyed("items.jsonl", items)
    words = "--shared-only", "--hash-dimension", 256, "--catalogue", catalogue, "--slots", 2, "--alpha", 0.1
    with Server(tmp_path, *words, "--arm-column", "sku", "--epsilon", 0.01, "--seed", 1, *QUICK) as server:
        assert server("/v1/decisions", {"sku": "hat0"}).body["reason"] == "bad_fields"
        asked = [{"event_id": n, "timestamp": time.time(), "visitor": {"city": "Oslo"}} for n in range(100)]
        pages = server("/v1/decisions", [request | {"slots": 8} for request in asked]).body
        assert all(
            sorted(slot["arm"] for slot in page["slots"]) == [i["arm"] for i in items] for page in pages
        )
        clicks = [
            {"event_id": n, "timestamp": asked[n]["timestamp"], "reward": 1}
            | ({"slot": k} if k % 2 else {"arm": slot["arm"]})
            for n, page in enumerate(pages)
            for k, slot in enumerate(page["slots"])
            if slot["arm"].startswith("hat")
        ]
        assert server("/v1/rewards", {"event_id": 0, "reward": 1}).body["reason"] == "missing_slot"
        assert server("/v1/rewards", [*clicks, clicks[0] | {"arm": "other", "slot": None}]).status == 202
        server.await_learned(800)
        server.until(lambda: server.metrics().get("linucb_learner_rejected_total not_on_page") == 1)
        assert server.metrics()["linucb_rewards_settled_total joined"] == 400

        fresh = [
            {"arm": "boot", "kind": "shoe"},
            {"arm": "cap", "kind": "hat"},
            {"arm": "clog", "kind": "shoe"},
        ]
        keyed("next.jsonl", fresh).replace(catalogue)
        visitor = {"visitor": {"city": "Oslo"}}
        server.until(lambda: server("/v1/decisions", visitor).body["model_version"] >= 800)
        server.until(lambda: server("/v1/decisions", visitor).body["arm"] in ("boot", "cap", "clog"))
        page = server("/v1/decisions", visitor | {"event_id": "listed"}).body
        assert page["arm"] == "cap" and page["slots"][1]["arm"] in ("boot", "clog")
        learned_from = ModelStore(server.model).load().settings.encoder.fitted.columns
        assert [column.name for column in learned_from] == [
            "visitor.city"
        ]  # and not how many slots it asked for
        own = [{"arm": "sandal", "kind": "shoe"}, {"arm": "beret", "kind": "hat"}]
        assert (
            server("/v1/decisions", visitor | {"event_id": "own", "candidates": own}).body["arm"] == "beret"
        )
        assert [server(path).status for path in ("/", "/openapi.json")] == [200, 200] and "cap" in server(
            "/"
        ).body
        server.stop()
        assert server.log.count("first not_on_page") == 1


@pytest.mark.slow
def test_the_lift_is_that_of_the_log_and_outlives_its_files_and_a_restart(tmp_path):
    control = "--control", 0.3, "--control-policy", "first", "--control-by", "user"
    words = "--dimension", 1, "--alpha", "auto", *control, *QUICK, "--reward-wait", "1s"

    def visit(server, start):
        now = {"timestamp": time.time()}
        ask = now | {"context": [1], "candidates": ["old", "new"]}
        asked = [ask | {"event_id": n, "user": n % 700} for n in range(start, start + 1000)]
        clicks = [now | {"event_id": r["event_id"], "reward": 1} for r in asked]
        made = server("/v1/decisions", asked).body
        odds = {"old": 4, "new": 2}
        server(
            "/v1/rewards",
            [c for c, d in zip(clicks, made, strict=True) if c["event_id"] % 11 % odds[d["arm"]] == 0],
        )
        server.await_learned(start + 1000)
        return made

    def measured(server, count):
        groups = "linucb_lift_decisions_total control", "linucb_lift_decisions_total treatment"
        server.until(lambda: sum(map(server.metrics().get, groups)) == count)
        return {part: server.metrics()[f"linucb_lift {part}"] for part in ("value", "low", "high")}

    with Server(tmp_path, *words) as server:
        made = visit(server, 0) + visit(server, 1000)
        assert {d["arm"] for d in made if d["group"] == "control"} == {"old"}
        assert len({(d["user"], d["group"]) for d in made}) == 700
        log = server.data / "decisions", "--rewards", server.data / "rewards", "--reward-wait", "1s"
        expected = linucb("lift", *log)
        assert measured(server, 2000) == pytest.approx(expected["lift"]) and expected["verdict"] == "better"
        decision = server("/openapi.json").body["components"]["schemas"]["Decision"]
        assert decision["properties"]["group"]["enum"] == ["control", "treatment"]
        server.stop()
    with Server(tmp_path, *words, "--keep-logs", "1s") as server:
        server.until(lambda: not list(server.data.glob("[dr]e[cw]*/*.jsonl")))
        assert measured(server, 2000) == pytest.approx(expected["lift"])
        assert '<strong id="verdict">Better</strong>' in server("/").body
        server("/v1/decisions", [{"context": [1], "candidates": ["old"]}] * 20)
        server.until(lambda: "lack the field that --control-by names" in server.log)


@pytest.mark.slow
def test_an_arm_is_retired_while_it_runs_and_a_restart_changes_the_features(tmp_path):
    def shown(server, count, **visitor):
        made = server("/v1/decisions", [visitor | {"candidates": ["a", "b"]}] * count).body
        clicks = [{name: d[name] for name in ("event_id", "timestamp")} for d in made[::3]]
        server("/v1/rewards", [click | {"reward": 1, "reward_id": "u"} for click in clicks])
        return {decision["arm"] for decision in made}

    words = "--policy", "random", *QUICK
    with Server(tmp_path, "--features", "x,y", *words) as server:
        assert shown(server, 40, x=1, y=2) == {"a", "b"}
        server.await_learned(40)
        linucb("retire", server.model, "a")
        server.until(lambda: shown(server, 40, x=2, y=1) == {"b"})
        refusal = server("/v1/decisions", {"x": 1, "y": 1, "candidates": ["a"]})
        assert (refusal.status, refusal.body["reason"]) == (422, "no_candidates")
        assert server("/v1/model").body["retired"] == ["a"] and "retired" in server("/").body
        server.stop()  # with joins open, and the last decisions unread
    with Server(tmp_path, "--features", "x,z", "--drop-features", "y", *words) as server:
        assert shown(server, 40, x=1, z=3) == {"b"}
        linucb("reinstate", server.model, "a")
        server.until(lambda: shown(server, 40, x=3, z=1) == {"a", "b"})
        events = joined(server, 3, lambda decision: [decision["x"], decision.get("z", 0), 1])
        server.await_learned(len(events))
        assert server.metrics()["linucb_restarts_total learner"] == 0
        assert_is_ridge(server.model, events)


@pytest.mark.slow
def test_schemathesis_finds_no_failure_and_the_learner_takes_all_that_it_sent(tmp_path):
    with Server(tmp_path, "--dimension", 2, "--top-k", 2, "--control", 0.3, *QUICK, key=KEY) as server:
        server("/v1/decisions", {"context": [1, 0], "candidates": ["a"]})
        server.await_learned(1)
        checks = (
            "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        )
        done = subprocess.run(
            [
                *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
                *("--header", f"Authorization: Bearer {KEY}", "--checks", f"{checks},ignored_auth"),
                *("--max-examples", os.environ.get("LINUCB_EXAMPLES", "50"), "--seed", "1"),
                *("--suppress-health-check", "all", "--request-timeout", str(PATIENCE)),
            ],
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        server("/v1/decisions", {"context": [1, 0], "candidates": ["the last"]})
        server.until(lambda: "the last" in server("/v1/model").body["arms"])
        metrics = server.metrics()
        assert metrics["linucb_decisions_total"] > 5 and metrics["linucb_restarts_total learner"] == 0
        reasons = {name.split()[1] for name in metrics if name.startswith("linucb_learner_rejected")}
        assert reasons <= {"late_decision", "late_reward", "unmatched_reward"}
