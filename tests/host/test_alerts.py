"""Each alert rule under promtool: silent before its fault has lasted, and firing after."""

import subprocess

import pytest
import yaml

from support import peers
from support.servers import ROOT

RULES = ROOT / "compose/monitoring/alerts.yaml"
FIRST_TOKEN = "vllm:time_to_first_token_seconds_bucket"
# Series with a value a minute, a minute at which the alert is silent, and one at which it fires.
CASES = {
    "ServerDown": ({'up{job="anycard"}': "1 0 0 1 0x9"}, 8, 10),
    "EngineUnhealthy": ({"anycard_healthy": "1 0 1 0x9"}, 4, 6),
    "EngineRestarted": ({"anycard_engine_restarts": "2 2 stale 3x70"}, 70, 4),
    "RequestsWaiting": ({"vllm:num_requests_waiting": "4x8 0 4x20"}, 15, 21),
    "QueueFull": ({'anycard_refused_requests_total{status="429"}': "0x5 3x20"}, 20, 7),
    "CacheFull": ({"vllm:kv_cache_usage_perc": "0.9x15 0.99x15"}, 15, 28),
    "SlowFirstToken": (
        {
            f'{FIRST_TOKEN}{{le="20"}}': "0+10x20 200x20",
            f'{FIRST_TOKEN}{{le="80"}}': "0+10x41",
            f'{FIRST_TOKEN}{{le="+Inf"}}': "0+10x41",
        },
        20,
        40,
    ),
}


def test_every_rule_has_a_case():
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(CASES)


@pytest.mark.parametrize("alert", CASES)
def test_alert(alert, tmp_path):
    peers.require("promtool")
    series, silent, fires = CASES[alert]
    query = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{silent}m", "exp_samples": []},
            {
                "expr": query,
                "eval_time": f"{fires}m",
                "exp_samples": [{"labels": "{}", "value": 1}],
            },
        ],
    }
    (tmp_path / "case.yaml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [case]}))
    done = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "case.yaml"], capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
