"""What the supervisor knows of each loop."""

from collections import Counter

import pytest

from linucb import Bandit
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.server.reports import LearnerReport, Traffic, WorkerReport
from tests.serving import monitor


@pytest.mark.parametrize(
    ("counts", "words"),
    [
        ({"rewards_joined": 90, "rewards_late": 10, "reason:late_reward": 10}, []),
        ({"rewards_unmatched": 5}, []),
        ({"rewards_joined": 10, "rewards_late": 30}, ["only 25%", "--reward-wait"]),
        ({"rewards_joined": 10, "rewards_unmatched": 90}, ["only 10%", "event_id"]),
        ({"reason:late_decision": 2}, ["rejected 2", "late_decision"]),
        ({"rewards_other_arm": 3}, ["3 rewards", "set aside"]),
        ({"rewards_slot_lower": 30, "rewards_slot_past": 9}, ["caller count slots from 0"]),
    ],
)
def test_a_join_that_goes_badly_is_told_of(tmp_path, counts, words):
    loop = monitor(tmp_path)
    loop.hear_learner(LearnerReport(Counter(counts), 0, 0))
    warnings = list(loop.warnings())
    assert len(warnings) == bool(words) and all(word in warnings[0] for word in words)


@pytest.mark.slow
def test_stray_rewards_are_told_of_at_once_after_a_healthy_hour_and_then_no_more(tmp_path):
    loop, records, warned = monitor(tmp_path), Counter(), []
    for second in range(0, 5400, 5):
        records.update(decisions=50, rewards=255 if second == 3600 else 5, strays=250 * (second == 3600))
        loop.hear_worker(0, WorkerReport(Traffic(records=records.copy()), Counter(), ""))
        # The join gives up on them 20 minutes later, when they are no news.
        settled = Counter(rewards_joined=second, rewards_unmatched=250 * (second >= 4800))
        loop.hear_learner(LearnerReport(settled, 0, 0))
        if warnings := loop.warnings(second):
            warned.append(second)
            assert len(warnings) == 1 and "250 of the last" in warnings[0]
    assert warned[0] == 3600 and 3660 <= warned[-1] <= 3720


def test_a_quiet_shops_strays_add_up_to_a_warning(tmp_path):
    loop = monitor(tmp_path)
    for count in range(1, 21):
        loop.hear_worker(
            0, WorkerReport(Traffic(records=Counter(rewards=count, strays=count)), Counter(), "")
        )
        assert bool(loop.warnings(30 * count)) == (count == 20)


def test_the_page_outlives_a_restart_and_the_metrics_start_again(tmp_path):
    monitor(tmp_path).hear_worker(0, report_of("aaab"))
    loop = monitor(tmp_path)
    loop.hear_learner(LearnerReport(Counter(not_shown=7), 0, 0))
    page = loop.page().decode()
    assert "<dt>decisions</dt><dd>4<" in page and "<td>a<td>75.0%" in page and not loop.traffic.records
    assert "<dt>never shown</dt><dd>7<" in page


def report_of(arms, problem=""):
    return WorkerReport(Traffic(records=Counter(decisions=len(arms))), Counter(arms), problem)


def test_the_counts_of_a_dead_worker_stay_and_its_problem_goes(tmp_path):
    loop, other = monitor(tmp_path / "one"), monitor(tmp_path / "other")
    for number, report in [(0, report_of("a")), (0, report_of("aab", "full")), (1, report_of("b"))]:
        loop.hear_worker(number, report)
    assert (loop.health()["log"], other.health()["status"]) == ("unwritable", "ok")
    loop.lose_worker(0)
    loop.hear_worker(0, report_of("c"))
    assert (loop.traffic.records, loop.health()["status"]) == ({"decisions": 5}, "ok")
    assert (loop.restarts["worker"], other.restarts["worker"], other.traffic.records) == (1, 0, {})


def test_the_page_has_the_share_of_the_busiest_arms_and_names_the_retired(tmp_path):
    bandit = Bandit(1)
    bandit.retire(*(f"gone{number:02}" for number in range(15)))
    loop = monitor(tmp_path, bandit)
    loop.hear_worker(0, report_of(["<b>"] * 7 + list("abcdefghijklm")))
    page = loop.page().decode()
    assert "<td>&lt;b&gt;<td>35.0%<td>" in page and "<td>all others<td>10.0%<td>" in page
    assert "latest 20 arms" in page and "gone11" in page and "gone12" not in page and "and 3 more" in page


def test_the_models_alarm_is_in_health_and_on_the_page(tmp_path):
    loop, alarm = monitor(tmp_path), "most rewards are outliers; give --reward-range"
    assert loop.health() == dict.fromkeys(("status", "model", "learner", "log"), "ok")
    ModelStore(loop.config.model).save(Model(loop.model.settings, alarm=alarm))
    loop.open_model()
    assert (loop.health()["status"], loop.health()["alarm"]) == ("degraded", alarm)
    assert alarm in loop.page().decode().lower()
