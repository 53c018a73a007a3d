import asyncio
import contextlib
import csv
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from proxy.config.values import DAY
from proxy.state.folder import StateFolder
from proxy.usage.daily_totals import DailyTotals
from proxy.usage.database import RequestFilter, UsageDatabase, record_row
from proxy.usage.report import UsageQuery, report
from tests.support.client import bearer, user
from tests.support.processes import serving, turnout
from tests.support.waiting import until

TEAM = {"clients": {"ann": "hers", "bo": "his"}, "state": "state"}
VERSION_1 = Path(__file__).parent.parent / "data" / "usage-v1.sqlite"


def select(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "state" / "usage.sqlite")) as file:
        return file.execute(statement).fetchall()


def requests_by(answer):
    return {tuple(row[key] for key in answer["by"]): row["requests"] for row in answer["rows"]}


async def test_usage_is_what_the_callers_were_told_and_holds_no_text(lab):
    _, proxy = await lab.pair(config=TEAM, keeps_last_prompt=True)
    replies = [await proxy.chat("Zanzibar " * 9, bearer("hers"), stream=s) for s in (True, False)]
    await proxy.chat("Zanzibar", bearer("his"), model="Zanzibar")
    await proxy.chat("Zanzibar", bearer("wrong"))
    ann, bo = (await proxy.usage())["rows"]
    for name in ("prompt_tokens", "completion_tokens"):
        assert ann[name] == sum(reply.usage[name] for reply in replies)
    assert ann["cached_tokens"] == replies[1].usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert [(row["requests"], row["failed"]) for row in (ann, bo)] == [(2, 0), (1, 1)]
    assert (await proxy.usage(since="1h"))["rows"] == [ann, bo]
    assert (await proxy.usage(since="yesterday", until="today"))["rows"] == [ann, bo]
    await proxy.stop()
    assert select(lab.folder, "SELECT id FROM records")[0] == (replies[0].headers["x-request-id"],)
    saved = b"".join(file.read_bytes() for file in (lab.folder / "state").glob("usage*"))
    assert not any(text in saved for text in (b"Zanzibar", b"Paris", b"hers", b"wrong"))


async def test_end_users_are_named_by_each_api_and_by_open_webui(lab):
    _, proxy = await lab.pair()
    await proxy.chat(user="one")
    await proxy.chat(user="ignored", headers={"X-OpenWebUI-User-Name": "Zo%C3%AB"})
    await proxy.chat(user=["odd"])
    asked = {"model": "sim", "messages": [user("Hi")], "max_tokens": 9}
    await proxy.anthropic().messages.create(**asked, metadata={"user_id": "two"})
    await proxy.sdk().responses.create(model="sim", input="Hi", user="one")
    answer = await proxy.usage(by="user,backend")
    assert requests_by(answer) == {
        ("one", "a"): 2,
        ("Zoë", "a"): 1,
        (None, "a"): 1,
        ("two", "a"): 1,
    }
    assert "no `state`" in answer["warnings"][0]


def test_made_up_users_take_bounded_room():
    totals = DailyTotals("run")
    for number in range(6000):
        totals.add((1, "ann", "m", "b", str(number)), (1,))
    rows = totals.take_changes()
    assert (len(rows), sum(row[-1] for row in rows)) == (5001, 6000)


async def test_usage_and_quotas_outlast_a_kill_and_can_be_read_with_no_proxy(lab):
    server, folder = await lab.server(), lab.folder
    clients = "clients: {anonymous: {limits: {requests: 5/hour}}}"
    (folder / "routes.yaml").write_text(
        f"backends: {{a: '{server.url}'}}\nstate: state\nlisten: 127.0.0.1:1\n{clients}"
    )
    names = ["=1+1", "007", 'a;"b",\nc']
    async with serving(folder) as (_, url):
        client = await lab.client(url)
        for name in names:
            await client.chat(user=name)
        await until(lambda: select(folder, "SELECT count(*) FROM records") == [(3,)])
    printed = await asyncio.to_thread(turnout, "usage", "--by", "user", "--csv", cwd=folder)
    assert "no Turnout is running" in printed.stderr
    rows = list(csv.DictReader(printed.stdout.splitlines()))
    assert sorted(row["user"] for row in rows) == ["'007", "'=1+1", 'a;"b",\\nc']
    async with serving(folder) as (_, url):
        client = await lab.client(url)
        assert [(await client.chat()).status for _ in range(3)] == [200, 200, 429]
        printed = await asyncio.to_thread(turnout, "usage", "--url", url)
        assert printed.stdout.splitlines()[-1].split()[:4] == ["anonymous", "5", "1", "0"]


@pytest.mark.parametrize(
    ("query", "cause"),
    [("by=clint", "client"), ("since=1M", "such as 7d"), ("since=1d&until=2d", "later than")],
)
async def test_a_wrong_question_is_explained(lab, query, cause):
    _, proxy = await lab.pair()
    response = await proxy.http.get(f"/admin/usage?{query}")
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


async def test_a_damaged_file_is_set_aside(lab):
    (state := lab.folder / "state").mkdir()
    (state / "usage.sqlite").write_bytes(b"not a database" * 100)
    _, proxy = await lab.pair(config=TEAM)
    await proxy.chat(headers=bearer("hers"))
    assert requests_by(await proxy.usage()) == {("ann",): 1}
    assert (state / "usage.sqlite.damaged").read_bytes() == b"not a database" * 100


async def test_a_file_that_is_deleted_while_it_runs_is_written_again(lab):
    _, proxy = await lab.pair(config=TEAM)
    await proxy.chat(headers=bearer("hers"))
    await proxy.usage()
    shutil.rmtree(lab.folder / "state")
    await proxy.chat(headers=bearer("his"))
    await proxy.usage()
    assert requests_by(await proxy.usage()) == {("ann",): 1, ("bo",): 1}


async def test_a_file_that_is_out_of_reach_at_the_start_is_used_once_it_is_back(lab):
    config = {"clients": {"anonymous": {"limits": {"requests": "1/hour"}}}, "state": "state"}
    server, earlier = await lab.pair(config=config)
    await earlier.chat()
    await earlier.stop()
    kept = (file := lab.folder / "state" / "usage.sqlite").rename(lab.folder / "kept")
    file.mkdir()
    proxy = await lab.proxy(server, **config)
    file.rmdir(), kept.rename(file)
    await proxy.until_metric("client_limit_used", 1)
    assert (await proxy.chat()).status == 429


async def test_a_file_of_a_later_release_is_left_alone(lab):
    (lab.folder / "state").mkdir()
    select(lab.folder, "PRAGMA user_version = 99")
    before = (lab.folder / "state" / "usage.sqlite").read_bytes()
    _, proxy = await lab.pair(config=TEAM)
    assert (await proxy.chat(headers=bearer("hers"))).status == 200
    assert "later release" in (await proxy.usage())["warnings"][0]
    await proxy.stop()
    assert (lab.folder / "state" / "usage.sqlite").read_bytes() == before


def test_a_file_of_version_1_opens_whole(tmp_path):
    shutil.copy(VERSION_1, tmp_path / "usage.sqlite")
    with contextlib.closing(UsageDatabase(StateFolder(tmp_path))) as file:
        for since in ("2026-12-29", "2026-12-29T01:00"):  # from the totals, and from the records
            answer = report(file, UsageQuery.of(since, None, ["day,client,user"]))
            assert requests_by(answer) == {
                ("2026-12-29", "ann", None): 0,
                ("2026-12-29", "ann", "zoe"): 2,
                ("2026-12-29", "bo", None): 1,
            }
        counts = {count.meter: count.amount for count in file.counts(0)}
        assert counts["ann", "requests", "month"] == 2


@pytest.mark.parametrize("count", [1, 63, 64, 65, 200])
def test_every_record_of_a_write_is_kept_whatever_its_names_hold(tmp_path, count):
    keys = ("zoë", "half-\ud800", "b", "")
    records = [
        record_row(1 + n, f"id{n}", keys, (1, 0, 0, n, 0, 5), {"id": f"id{n}", "model": keys[1]})
        for n in range(count)
    ]
    with contextlib.closing(UsageDatabase(StateFolder(tmp_path))) as file:
        file.write(records, [], [])
        found = file.records(RequestFilter(client="zoë", model="half-\ufffd"), 1000)
    assert [each["id"] for each in found] == [f"id{n}" for n in reversed(range(count))]


def test_old_records_go_by_age_and_by_size_and_their_totals_stay(tmp_path):
    now, keys, figures = time.time(), ("ann", "m", "b", ""), (1, 0, 0, 10, 0, 5)
    moments, totals = [now - 10 * DAY + n * 80 for n in range(10_000)], DailyTotals("run")
    for moment in moments:
        totals.add((int(moment // DAY), *keys), figures)
    with contextlib.closing(UsageDatabase(StateFolder(tmp_path / "state"))) as file:
        records = [record_row(moment, "id", keys, figures, "x" * 500) for moment in moments]
        file.write(records, totals.take_changes(), [])
        while file.prune(now, 5 * DAY, 1 << 30):
            pass
        assert select(tmp_path, "SELECT min(ended) FROM records") == [(now - 5 * DAY,)]
        while file.prune(now, 5 * DAY, 2 << 20):
            pass
        assert select(tmp_path, "SELECT max(ended) FROM records") == [(moments[-1],)]
        assert requests_by(report(file, UsageQuery.of("10d", None, []))) == {("ann",): 10_000}
    assert (tmp_path / "state" / "usage.sqlite").stat().st_size <= 2 << 20
