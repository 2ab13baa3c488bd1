"""`linucb report` and a server's pages, opened in a real browser."""

import shutil
from collections import Counter

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from linucb import Bandit
from linucb.evaluation.uncertainty import fit
from linucb.io.store import ModelStore
from linucb.report.page import loops_page
from linucb.server.reports import Traffic, WorkerReport
from tests.serving import PATIENCE, QUICK, Server, monitor
from tests.support import attempt, explicit_ridge, linucb, random_events, write_jsonl

MARKUP = [
    "<script>document.title='ran'</script>",
    "\"><img src=x onerror=document.title='ran'>",
    "</title></svg><h1>{{ 7*7 }} &amp;",
]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        # It may resolve no name, so it reaches nothing but the page's own file or server.
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a model's report, which must load nothing else and log no error."""
    page, troubles = browser.new_page(), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url.endswith("/report.html") or troubles.append(request.url))

    def open_(model):
        linucb("report", model, "--output", tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_
    page.close()
    assert troubles == []


def saved(folder, arms, contexts, rewards):
    bandit = Bandit(np.shape(contexts)[1])
    bandit.learn_many(arms, contexts, rewards)
    bandit.save(folder / "model.avro")
    return folder / "model.avro"


def of_events(folder, events):
    return saved(folder, *([event[name] for event in events] for name in ("arm", "context", "reward")))


@pytest.mark.slow
def test_each_arm_shows_its_count_reward_coefficients_and_ellipse(opened, tmp_path):
    events = random_events(900)
    page, expected = opened(of_events(tmp_path, events)), explicit_ridge(events)
    assert page.locator("#ellipses svg").count() == 3 and page.locator("#ellipses ellipse").count() == 9
    assert page.locator("details").count() == 3
    for details in page.locator("details").all():
        arm, count, reward = details.locator("summary > *").all_inner_texts()[:3]
        assert int(count) == expected[arm][0]
        assert float(reward) == pytest.approx(
            np.mean([e["reward"] for e in events if e["arm"] == arm]), rel=1e-3
        )
        rows = sorted(row.split("\t")[:3] for row in details.locator("tbody tr").all_inner_texts())
        assert [row[0] for row in rows] == [f"context[{i}]" for i in range(3)]
        assert [float(row[1]) for row in rows] == pytest.approx(expected[arm][1], rel=1e-3)
        # The events' noise is 0.1, and the ridge's pull widens that a little.
        least = 1.96 * 0.1 * np.diagonal(expected[arm][2]) ** 0.5
        assert all(0.9 * bound < float(row[2]) < 2 * bound for row, bound in zip(rows, least, strict=True))
        assert details.locator("ellipse").is_visible()


@pytest.mark.slow
def test_names_stay_text(opened, tmp_path):
    events = [
        {"arm": MARKUP[i % 3], "reward": i % 2, "x": i % 5, "city": MARKUP[i // 3 % 3]} for i in range(90)
    ]
    model = tmp_path / "<b>.avro"
    linucb(
        "train",
        write_jsonl(tmp_path / "e.jsonl", events),
        "--model",
        model,
        "--features=x",
        "--categorical=city",
    )
    page = opened(model)
    assert page.title() == "<b>.avro · LinUCB model" and page.locator("h1").all_inner_texts() == ["<b>.avro"]
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert sorted(page.locator("summary > bdi").all_inner_texts()) == sorted(MARKUP)
    assert set(page.locator("td:first-child").all_inner_texts()) == {
        "x",
        *(f"city={name.casefold()}" for name in MARKUP),
    }


@pytest.mark.slow
def test_a_thousand_arms_can_be_paged_found_and_sorted(opened, tmp_path):
    random = np.random.default_rng(0)
    arms = random.integers(1000, size=30_000)
    page = opened(saved(tmp_path, arms, random.normal(size=(30_000, 8)), arms == 417))
    shown = page.locator("details:visible > summary > bdi")
    assert (shown.count(), page.inner_text("#shown")) == (50, "50 of 1,000 shown")
    page.click("#more")
    assert shown.count() == 250
    page.click("[data-by=reward]")
    assert shown.first.inner_text() == "417"
    page.fill("#search", "99")
    assert set(shown.all_inner_texts()) == {str(arm) for arm in range(1000) if "99" in str(arm)}
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_warnings_are_on_the_page(opened, tmp_path):
    events = [event | {"context": [*event["context"][:2], 0.0], "reward": 0} for event in random_events(300)]
    health = opened(of_events(tmp_path, events)).inner_text("#health")
    assert "were always zero teach nothing: “context[2]”" in health and "Every reward is 0" in health


@pytest.mark.slow
def test_hybrid_forgetting_and_empty_models_have_a_page(opened, tmp_path):
    bandit, model = Bandit(2, shared_dimension=1, half_life="1h"), tmp_path / "model.avro"
    bandit.save(model)
    assert "learned nothing yet" in opened(model).inner_text("#health")
    bandit.learn("a", [1, 0], 1, shared_context=[1])
    bandit.save(model)
    assert opened(model).locator("#shared td").all_inner_texts()[:2] == ["shared_context[0]", "0.3333"]


@pytest.fixture
def phone(browser):
    page, errors = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.set_default_timeout(1000 * PATIENCE)
    expect.set_options(timeout=1000 * PATIENCE)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 390 and errors == []
    page.close()


@pytest.mark.slow
def test_one_of_several_loops_moves_its_numbers_and_not_its_reader(phone, tmp_path):
    """The browser is given the supervisor's pages directly."""
    bandit, names = Bandit(1), ["帽子\u3000赤", "x" * 150 + "1", "x" * 150 + "2", *map(str, range(30))]
    bandit.learn_many(names, [[1]] * 33, [1] * 33)
    bandit.retire("7")
    loop, status = monitor(tmp_path, bandit), [200]
    row = {"status": "ok", "problem": "", "decisions": 0, "events": 33}
    rows = [row | {"name": name, "href": f"/v1/loops/{name}/"} for name in ("banner", MARKUP[0])]
    rows[1] |= {"status": "down", "problem": MARKUP[1]}
    phone.route("**/", lambda route: route.fulfill(body=loops_page(rows), content_type="text/html"))
    phone.route(
        "**/v1/loops/banner/",
        lambda route: route.fulfill(status=status[0], body=loop.page(), content_type="text/html"),
    )
    phone.goto("http://127.0.0.1/")
    assert phone.locator("a").all_inner_texts() == ["banner", MARKUP[0]] and not phone.locator("img").count()
    assert phone.evaluate("document.documentElement.scrollWidth") <= 390
    phone.click("text=banner")
    expect(phone.locator(".gone")).to_have_text("7")
    phone.click("[data-key='arm 20'] summary")
    place = (
        "[document.activeElement.parentNode.dataset.key, document.activeElement.getBoundingClientRect().top]"
    )
    key, top = phone.evaluate(place)

    bandit.learn("20", [1], 1)
    bandit.save(loop.config.model)
    loop.open_model()
    loop.hear_worker(0, WorkerReport(Traffic(records=Counter(decisions=3)), Counter(names[:3]), ""))
    expect(phone.locator("[data-key='arm 20'][open]")).to_have_attribute("data-count", "2")
    assert phone.evaluate(place) == [key, pytest.approx(top, abs=2)]
    assert phone.locator("#shares td:first-child").all_text_contents() == names[:3]
    phone.screenshot(path=tmp_path / "loop.png", full_page=True)

    status[0] = 401
    expect(phone.locator("#stale")).to_contain_text("refuses this key")
    expect(phone.locator("#stale")).to_be_in_viewport()
    status[0] = 200
    expect(phone.locator("#stale")).to_be_hidden()


@pytest.mark.slow
def test_a_catalogues_page_from_empty_through_its_faults(phone, tmp_path):
    catalogue = tmp_path / "items.csv"
    items = "arm,kind,price\n" + "".join(
        f"item{i},{'hat' if i % 2 else 'shoe'},{10 + i}\n" for i in range(20)
    )
    catalogue.write_text(items)
    with Server(tmp_path, "--catalogue", catalogue, "--slots", 2, "--workers", 1, *QUICK) as server:
        phone.goto(server.url)
        command, body, _ = phone.inner_text("#first pre").split("'")
        assert command == f"curl {server.url}/v1/decisions -d "
        assert server("/v1/decisions", body.encode()).status == 200
        requests = [{"event_id": str(i), "device": ("ios", "web")[i % 2]} for i in range(200)]
        for _ in range(2):
            decisions = server("/v1/decisions", requests).body
        server("/v1/rewards", [{"event_id": d["event_id"], "slot": 0, "reward": 1} for d in decisions[::2]])
        assert server("/v1/decisions", [{}, {"timestamp": "soon"}]).status == 422
        server("/v1/rewards", [{"event_id": f"stray{i}", "slot": 0, "reward": 1} for i in range(50)])
        catalogue.write_text(items + "novelty,hat,12\n")
        for part, text in {
            "#health": "50 of the last 150 rewards name no decision",
            "#shares": "latest 402 arms",
            "#refusals": "1 since the start",
            "#new": "novelty",
            "#most-shown": "item",
            "#best": "item",
            "#positions": "slot 1",
        }.items():
            expect(phone.locator(part)).to_contain_text(text)
        catalogue.write_text("arm,kind,price\n")
        expect(phone.locator("#health")).to_contain_text("last good catalogue")
        assert not {"*", "#"} & set(phone.inner_text("body"))
        phone.screenshot(path=tmp_path / "catalogue.png", full_page=True)
    expect(phone.locator("#stale")).to_contain_text("does not answer")


def test_intervals_and_ellipses_hold_the_true_coefficients(tmp_path):
    random = np.random.default_rng(0)
    thetas, arms = random.normal(size=(400, 2)), np.arange(40_000) % 400
    contexts = random.normal(size=(40_000, 2)) @ [[1, 0.8], [0, 0.6]]
    rewards = (thetas[arms] * contexts).sum(axis=1) + random.normal(scale=3, size=40_000)
    found = fit(ModelStore(saved(tmp_path, arms, contexts, rewards)).load()).arms
    within = [np.abs(own.values - thetas[int(arm)]) <= own.margins for arm, own in found.items()]
    ellipses = {int(arm): own.ellipse([0, 1]) for arm, own in found.items()}
    inside = [
        np.linalg.norm(np.linalg.solve(e.axes, thetas[arm] - e.centre)) <= 1 for arm, e in ellipses.items()
    ]
    assert 0.93 <= np.mean(within) <= 0.98 and 0.93 <= np.mean(inside) <= 0.98


def test_the_output_must_be_a_page(tmp_path):
    result = attempt("report", of_events(tmp_path, random_events(5)), "--output", tmp_path / "model.avro")
    assert result.code == 2 and ".html" in result.err
