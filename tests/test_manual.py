"""The manual's commands run as they are written and print what it shows, and its links lead somewhere."""

import re
import shlex

import pytest

from tests.support import ROOT, attempt, linucb, read_jsonl

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@pytest.fixture
def demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    linucb("demo")
    return tmp_path


def run_text(text):
    for commands, shown in COMMANDS.findall(text):
        for line in commands.replace("\\\n", "").splitlines():
            program, *words = shlex.split(line)
            result = attempt(*words)
            assert (program, result.code) == ("linucb", 0), result.err
        if shown:
            assert result.out.split() == shown.split()


@pytest.mark.slow
def test_the_readme(demo):
    readme, names = (ROOT / "README.md").read_text(), {}
    run_text(readme)
    assert "".join((demo / "linucb-demo/events.csv").read_text().splitlines(keepends=True)[:3]) in readme
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert names["decision"].arm == "sneakers"  # the shop's best offer for that visitor
    assert all((demo / name).stat().st_size for name in ("decisions.csv", "report.html"))


@pytest.mark.slow
def test_the_page_on_judging_prints_what_it_shows(demo):
    text = (ROOT / "docs/evaluating.md").read_text()
    for program in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(program, {})
    run_text(text)
    assert all((demo / name).stat().st_size for name in ("report.html", "regret.png"))


@pytest.mark.slow
def test_the_catalogues_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts, names = (
        re.split(r"```python\n(.*?)```", (ROOT / "docs/catalogue.md").read_text(), flags=re.DOTALL),
        {},
    )
    for text, program in zip(parts[::2], parts[1::2], strict=False):
        run_text(text)
        exec(program, names)
    categories = {arm: category for arm, category, _ in names["items"]}
    pages = [[categories[slot["arm"]] for slot in page["slots"]] for page in read_jsonl("served.jsonl")]
    assert pages == [["hat"] * 3, ["boot"] * 3]


@pytest.mark.slow
def test_the_page_on_training(demo):
    text = (ROOT / "docs/training.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    run_text(text)
    days = [f"shown/2025-01-0{day}.csv" for day in range(1, 4)]
    options = ["--reward-value", 1, "--features", "age", "--model", "once.avro"]
    linucb("train", *days, "--rewards", *(day.replace("shown", "clicks") for day in days), *options)
    hours = "--since", "2025-01-02T10:00", "--until", "2025-01-02T12:00"
    linucb("forget", "once.avro", "--log", "shown", "--rewards", "clicks", *hours)
    daily, once = (linucb("inspect", name)["arms"] for name in ("shop.avro", "once.avro"))
    for arm, own in once.items():
        assert daily[arm]["count"] == own["count"]
        assert daily[arm]["mean_reward"] == pytest.approx(own["mean_reward"], abs=1e-12)
    assert linucb("inspect", "both.avro")["events"] == (4 * 24 - 2) * 60


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
