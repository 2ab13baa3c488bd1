"""The server's image, manifest and alert rules against the command line and the metrics."""

import json
import re
import subprocess
from collections import Counter

import yaml

from linucb.evaluation.groups import GroupSums
from linucb.evaluation.lift import lift
from linucb.server import app, metrics
from linucb.server.reports import LearnerReport
from pipeline.options import parse, typed
from pipeline.options.loops import server_of
from tests.serving import installed, monitor
from tests.support import ROOT

FOLDER = ROOT / "deploy" / "serve"


def test_the_manifest_runs_a_server_for_the_stream_of_the_other_manifest():
    deployment, service = yaml.safe_load_all((FOLDER / "serve.yaml").read_text())
    claim, flink, _ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes" / "stream.yaml").read_text())
    (builder,) = flink["spec"]["jobManager"]["podTemplate"]["spec"]["initContainers"]
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    entry = json.loads(re.search(r"^ENTRYPOINT (.*)", (FOLDER / "Dockerfile").read_text(), re.MULTILINE)[1])
    ours = typed(parse([*entry[1:], *container["args"]]))
    job = typed(parse([*builder["command"][1:], *builder["args"]]))
    assert (ours.model, ours.decisions, ours.rewards, ours.training.dimension) == (
        job.model,
        job.events,
        job.rewards,
        job.training.dimension,
    )
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert container["ports"] == [
        {"name": service["spec"]["ports"][0]["targetPort"], "containerPort": server_of(ours).port}
    ]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    probes = [probe["httpGet"]["path"] for name, probe in container.items() if name.endswith("Probe")]
    assert len(probes) == 3 and not any(app.ROUTES[path].guarded for path in probes)


def test_the_rules_and_the_manual_name_only_metrics_that_exist(tmp_path):
    loop = monitor(tmp_path)
    loop.hear_learner(LearnerReport(Counter(), 0, 0, lift=lift(GroupSums())))
    found, ruled, listed = (
        set(re.findall(r"linucb_\w+", text))
        for text in (
            metrics.exposition([loop]).decode(),
            (FOLDER / "alerts.yaml").read_text(),
            (ROOT / "docs" / "serve.md").read_text(),
        )
    )
    assert ruled < found and listed == {re.sub("_(bucket|count|sum)$", "", name) for name in found}


def test_prometheus_fires_the_rules_when_it_should(tmp_path):
    promtool = installed("promtool")
    cases = {
        "": {
            "linucb_log_writable": "1x90",
            "linucb_decisions_total": "0+100x90",
            "linucb_rewards_total": "0+10x90",
            'linucb_rewards_settled_total{outcome="joined"}': "0+9x90",
            'linucb_rewards_settled_total{outcome="late"}': "0+1x90",
        },
        "LinUCBLoopDown": {'linucb_loop_up{loop="a"}': "0x90", 'linucb_loop_up{loop="b"}': "1x90"},
        "LinUCBLogUnwritable": {"linucb_log_writable": "0x90"},
        "LinUCBNotLearning": {"linucb_learner_up": "1x90", "linucb_model_overdue": "1x90"},
        "LinUCBRewardsStopped": {"linucb_decisions_total": "0+100x90", "linucb_rewards_total": "5x90"},
        "LinUCBRewardsNotJoining": {
            'linucb_rewards_settled_total{outcome="joined"}': "0x90",
            'linucb_rewards_settled_total{outcome="unmatched"}': "0+9x90",
        },
        "LinUCBRequestsRefused": {'linucb_http_requests_total{route="/v1/rewards",status="422"}': "0+9x90"},
    }
    tests = [
        {
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "interval": "1m",
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "90m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] * bool(alert),
                }
            ],
        }
        for alert, series in cases.items()
    ]
    (path := tmp_path / "test.yaml").write_text(
        json.dumps({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests})
    )
    done = subprocess.run([promtool, "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
