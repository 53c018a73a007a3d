"""Grafana itself is not run. A real Prometheus answers the dashboard's queries in its place."""

import asyncio
import contextlib
import json
import re
import subprocess
from itertools import combinations
from pathlib import Path

from grafana.build_dashboard import OUTPUT, dashboard
from tests.support.client import assistant, bearer, tool, user, words
from tests.support.engines import ROOT, until_answers
from tests.support.processes import TURNOUT, Program, free_port
from tests.support.waiting import until

BOARD = json.loads(OUTPUT.read_text())
FILTERS = {v["name"]: v["query"] for v in BOARD["templating"]["list"] if v["type"] == "query"}


def filled_in(query):
    query = re.sub(rf"\$({'|'.join(FILTERS)})\b", ".*", query)
    return re.sub(r"\$__(rate_interval|range)", "1m", query)


def test_the_committed_dashboard_is_the_generated_one_and_no_panels_overlap():
    assert OUTPUT.read_text() == dashboard(), "run: python -m grafana.build_dashboard"
    for a, b in combinations((panel["gridPos"] for panel in BOARD["panels"]), 2):
        assert any(
            a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in ("xw", "yh")
        )


def test_the_alert_rules():
    subprocess.run(["promtool", "test", "rules", ROOT / "grafana/alerts_test.yaml"], check=True)


def test_with_two_replicas_use_is_summed_and_what_they_share_is_not(tmp_path):
    limit = 'client="ann",kind="tokens",period="day"'
    on_each = {
        'prompt_tokens_total{client="ann",': "0+10x8",
        f"client_limit{{{limit},": "100x8",
        f"client_limit_used{{{limit},": "40x8",
        "config_valid{": "1x8",
    }
    given = [(f'{name}instance="{n}"}}', v) for name, v in on_each.items() for n in "ab"]
    given += [('cluster_connected{instance="b"}', "0x8")]
    wanted = {
        "Prompt tokens by client": ('{client="ann"}', 80),
        "Limits used": (f"{{{limit}}}", 0.4),
        "Replicas": ("{}", 1),
    }
    queries = {p["title"]: p["targets"][0]["expr"] for p in BOARD["panels"] if "targets" in p}
    checks = [
        {
            "expr": filled_in(queries[title]),
            "eval_time": "2m",
            "exp_samples": [{"labels": labels, "value": value}],
        }
        for title, (labels, value) in wanted.items()
    ]
    series = [{"series": f"turnout_{name}", "values": values} for name, values in given]
    test = {"interval": "15s", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], check=True)


async def keep_busy(client):
    """More callers than slots, with limits that get clamped, for a model that only thinks."""
    named = {"type": "function", "function": {"name": "clock"}}  # which takes a repair
    fields = {"max_tokens": 65536, "tools": [tool("clock")], "tool_choice": named}

    async def caller(**own):
        while True:
            assert (await client.chat(model="demo", stream=True, **fields, **own)).content

    await asyncio.gather(*(caller() for _ in range(12)), caller(thinking_budget_tokens=2))


async def converse(client):
    """Its system prompt changes at each turn, and the engine is idle after the last."""
    history = []
    for turn in range(3):
        history.append(user(words(300)))
        system = {"role": "system", "content": f"It is turn {turn}."}
        history.append(assistant((await client.chat([system, *history], model="demo")).content))


async def test_every_query_has_data_from_the_demo_under_traffic(lab):
    with Program([*TURNOUT, "demo", "--listen", "127.0.0.1:0"], lab.folder / "demo.log") as demo:
        address = (await demo.says(r"Status page: http://(.*)/ui"))[1]
        # As from another container, Prometheus gets in only by its key.
        with Path((await demo.says("when you save it: (.*)"))[1]).open("a") as config:
            config.write("public_metrics: false\nviewer_key: viewing\n")
        await demo.says("reloaded")
        (lab.folder / "viewer_key").write_text("viewing")
        shipped = (ROOT / "deploy/prometheus.yaml").read_text().replace("/run/secrets/", "")
        (lab.folder / "prometheus.yml").write_text(
            shipped.replace("turnout:4000", address).replace("5s", "1s")
        )
        (lab.folder / "alerts.yaml").symlink_to(ROOT / "grafana/alerts.yaml")
        listen = f"127.0.0.1:{free_port()}"
        command = [
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={listen}",
        ]
        with contextlib.ExitStack() as stack:
            program = stack.enter_context(
                Program(command, lab.folder / "prometheus.log", cwd=lab.folder)
            )
            await until_answers(program, f"http://{listen}/-/ready")
            client, prometheus = [await lab.client(f"http://{at}") for at in (address, listen)]

            async def series(query):
                query = filled_in(query)
                answer = (
                    await prometheus.http.get("/api/v1/query", params={"query": query})
                ).json()
                assert answer["status"] == "success", (query, answer)
                return [s["metric"] for s in answer["data"]["result"] if float(s["value"][1]) > 0]

            targets = [t for panel in BOARD["panels"] for t in panel.get("targets", ())]
            of_caches = [t for t in targets if re.search("reread|read_ahead", t["expr"])]
            await until(lambda: series("turnout_config_valid"), 60)
            await converse(client)
            traffic = None
            for target in sorted(targets, key=lambda each: each not in of_caches):
                if target not in of_caches and not traffic:
                    stack.callback((traffic := asyncio.create_task(keep_busy(client))).cancel)
                found = await until(lambda target=target: series(target["expr"]), 60)
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0].keys()
            for name, query in FILTERS.items():
                assert (
                    name in (await series(re.fullmatch(r"label_values\((\w+), \w+\)", query)[1]))[0]
                )

            page = (await client.http.get("/metrics", headers=bearer("viewing"))).text
            alerts = (ROOT / "grafana/alerts.yaml").read_text()
            names = re.findall(r"turnout_(?!cluster)\w+", alerts)  # the demo has no cluster
            assert all(f"# TYPE {name} " in page for name in names)
            subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
            assert not traffic.done()
