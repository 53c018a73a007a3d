import contextlib
import random
import time

import pytest

from proxy.config.values import DAY
from proxy.state.folder import StateFolder
from proxy.usage.daily_totals import DailyTotals
from proxy.usage.database import RequestFilter, UsageDatabase, despite_damage, record_row
from proxy.usage.quotas import REQUESTS, QuotaCounters
from proxy.usage.report import UsageQuery, report
from tests.support.client import bearer
from tests.usage.test_recorder import TEAM, requests_by

PAGE, COUNT = 4096, 300


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The bytes of a file in which each of three clients has made 100 requests today."""
    totals, quotas, records, figures = (
        DailyTotals("run"),
        QuotaCounters("run"),
        [],
        (1, 0, 0, 10, 0, 5),
    )
    for number in range(COUNT):
        moment, keys = time.time() // DAY * DAY + number / 1000, (f"c{number % 3}", "m", "b", "")
        totals.add((int(moment // DAY), *keys), figures)
        quotas.add(keys[0], REQUESTS, 1, int(moment))
        records.append(record_row(moment, f"id{number}", keys, figures, {"error": "x" * 200}))
    with contextlib.closing(UsageDatabase(StateFolder(tmp_path_factory.mktemp("whole")))) as file:
        file.write(records, totals.take_changes(), quotas.all_counts())
    return file.path.read_bytes()


def what_is_left(folder, content):
    folder.mkdir()
    (folder / "usage.sqlite").write_bytes(content)
    with contextlib.closing(UsageDatabase(StateFolder(folder))) as file:
        counts = despite_damage(file.counts, int(time.time()))
        records = despite_damage(file.records, RequestFilter(), COUNT)
        answer = report(file, UsageQuery.of("today", None, []))
        despite_damage(file.write, [record_row(time.time(), "id", "abcd", [1] * 6, {})], [], counts)
    used = sum(c.amount for c in counts if c.meter[1:] == (REQUESTS, "day"))
    return sum(requests_by(answer).values()), used, len(records), answer["warnings"]


@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
def test_no_one_bad_page_loses_the_totals_or_the_limits(tmp_path, whole, fill):
    warned = 0
    for start in range(0, len(whole), PAGE):
        content = whole[:start] + fill * PAGE + whole[start + PAGE :]
        requests, used, records, warnings = what_is_left(tmp_path / str(start), content)
        assert (requests, used) == (COUNT, COUNT), start
        assert records == COUNT or "was damaged" in warnings[0]
        warned += bool(warnings)
    assert warned > 20


def test_a_file_that_was_cut_short_keeps_its_totals(tmp_path, whole):
    requests, used, records, _ = what_is_left(tmp_path / "cut", whole[: len(whole) // 2])
    assert (requests, used, 0 < records < COUNT) == (COUNT, COUNT, True)


def test_a_file_that_was_emptied_is_not_taken_for_a_new_one(tmp_path):
    assert "was damaged" in what_is_left(tmp_path / "empty", b"")[-1][0]


def test_changed_bytes_never_stop_it_from_being_read(tmp_path, whole):
    chance, exact = random.Random(1), 0
    for number in range(60):
        content = bytearray(whole)
        for _ in range(chance.randint(1, 4)):
            page = chance.randrange(8) * PAGE
            content[page + chance.choice([*range(120), *range(PAGE - 900, PAGE)])] = (
                chance.randrange(256)
            )
        content[60:64] = whole[60:64]  # Another version would be taken for a later release's.
        requests, *_ = what_is_left(tmp_path / str(number), content)
        exact += requests == COUNT
    assert exact > 0.9 * number


async def test_a_changed_letter_in_a_quota_costs_neither_the_start_nor_the_limit(lab):
    config = TEAM | {"clients": {"ann": {"api_key": "hers", "limits": {"requests": "1/day"}}}}
    server, earlier = await lab.pair(config=config)
    await earlier.chat(headers=bearer("hers"))
    await earlier.stop()
    file = lab.folder / "state" / "usage.sqlite"
    file.write_bytes(file.read_bytes().replace(b"requestsday", b"requestsdby"))
    proxy = await lab.proxy(server, **config)
    assert (await proxy.chat(headers=bearer("hers"))).status == 429
    answer = await proxy.usage()
    assert (requests_by(answer), "was damaged" in answer["warnings"][0]) == ({("ann",): 1}, True)
    assert "was damaged" in (await proxy.http.get("/admin/status")).text


async def test_it_needs_no_shared_memory_which_a_network_disk_lacks(lab):
    _, proxy = await lab.pair(config=TEAM)
    await proxy.chat(headers=bearer("hers"))
    assert requests_by(await proxy.usage()) == {("ann",): 1}
    assert not list((lab.folder / "state").glob("*-shm"))
