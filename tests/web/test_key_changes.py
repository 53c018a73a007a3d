import asyncio
import json
from functools import partial

import pytest

from proxy.config.keys import digest
from tests.support.client import bearer
from tests.support.processes import serving, turnout
from tests.support.waiting import until


async def statuses(proxy, *keys):
    return [(await proxy.chat(headers=key and bearer(key))).status for key in keys]


async def until_statuses(proxy, **wanted):
    async def are_so():
        return await statuses(proxy, *wanted) == list(wanted.values())

    await until(are_so)


async def test_keys_are_added_replaced_and_revoked_while_it_serves(lab):
    server, path = await lab.server(), lab.folder / "routes.yaml"
    path.write_text(f"backends:\n  a: {server.url}\n")
    async with serving(lab.folder) as (program, url):
        client = await lab.client(url)

        async def key(*arguments):
            done = await asyncio.to_thread(turnout, "key", *arguments, "--url", url, cwd=lab.folder)
            assert done.returncode == 0, done.stderr
            return done.stdout.strip()

        first = await key("add", "ann")
        assert await statuses(client, first, None) == [200, 401]
        second = json.loads(await key("add", "ann", "--json"))["key"]
        assert await statuses(client, first, second) == [200, 200]
        await key("revoke", "ann", "--keep-newest")
        assert await statuses(client, first, second) == [401, 200]
        assert digest(second) in path.read_text() and second not in path.read_text()
        await key("revoke", "ann")
        assert await statuses(client, first, second, None) == [401, 401, 401]
        assert first not in program.output and second not in program.output


async def test_with_no_admin_key_at_hand_a_change_is_still_awaited(lab):
    server, path = await lab.server(), lab.folder / "routes.yaml"
    path.write_text(
        f"backends: {{a: '{server.url}'}}\nadmin_key: ${{BOSS}}\nclients: {{bo: $BO}}\n"
    )
    async with serving(lab.folder, env={"BOSS": "boss"}) as (program, url):
        add = partial(turnout, "key", "add", "ann", "--url", url, cwd=lab.folder)
        key = (await asyncio.to_thread(add)).stdout.strip()
        await until_statuses(await lab.client(url), **{key: 200})
        path.write_text(path.read_text() + "pol: 2s\n")
        assert "has rejected its file" in (await asyncio.to_thread(add)).stderr
        assert "a key of client bo looks like a reference" in program.output


async def test_keys_that_are_added_at_once_are_all_kept(tmp_path):
    (path := tmp_path / "routes.yaml").write_text("admin_key: ${NOT_SET_HERE}\n")
    adding = (asyncio.to_thread(turnout, "key", "add", name, cwd=tmp_path) for name in "abc")
    for done in await asyncio.gather(*adding):
        assert digest(done.stdout.strip()) in path.read_text()
    wrong = turnout("key", "revoke", "d", cwd=tmp_path)
    assert wrong.returncode and "no client is named `d`" in wrong.stderr


async def test_a_hash_is_not_itself_a_key(lab):
    _, proxy = await lab.pair(config={"clients": {"ann": {"api_key": [digest("one"), "two"]}}})
    assert await statuses(proxy, "one", "two", digest("one")) == [200, 200, 401]


async def test_a_file_that_holds_keys_is_watched(lab):
    (file := lab.folder / "ann").write_bytes(b"\xef\xbb\xbfone\r\n")
    _, proxy = await lab.pair(config={"clients": {"ann": f"${{file:{file}}}", "bo": "his"}})
    assert await statuses(proxy, "one", "two") == [200, 401]
    file.write_text("#ann\none  # old\ntwo\n")
    await until_statuses(proxy, one=200, two=200)
    assert await statuses(proxy, "#ann") == [401]
    file.write_text("#two")
    await until_statuses(proxy, two=401)
    assert (await statuses(proxy, "#two"), await proxy.metric("config_valid")) == ([401], 1)
    file.write_text("two")
    await until_statuses(proxy, two=200)
    file.unlink()
    await until_statuses(proxy, one=401, two=401, his=200)
    file.write_text("three")
    await until_statuses(proxy, one=401, three=200)


@pytest.mark.parametrize("fault", ["  cy: ${NOT_SET_HERE}\n", "  cy: [\n", "  # bo: his\nbogus: 1"])
async def test_a_deleted_key_stops_working_though_the_file_is_rejected(lab, fault):
    server, proxy = await lab.pair(config={"clients": {"ann": digest("hers"), "bo": "his"}})
    start = f"backends: {{a: '{server.url}'}}\nclients:\n  ann: '{digest('hers')}'\n"
    proxy.path.write_text(start + fault)
    await until_statuses(proxy, hers=200, his=401)
    await proxy.until_metric("config_valid", 0)  # Keys apply before the rest is looked at.
    problems = (await proxy.http.get("/admin/status")).json()["config"]["problems"]
    assert "a key of client bo is gone from the file" in problems[-1]
    proxy.path.write_text(start + "  bo: his\n" + fault)
    await until_statuses(proxy, hers=200, his=200)


async def test_deleting_every_client_from_a_rejected_file_closes_the_door(lab):
    server, proxy = await lab.pair(config={"clients": {"ann": "hers"}})
    proxy.path.write_text(f"backends: {{a: '{server.url}'}}\nadmin_key: ${{NOT_SET_HERE}}")
    await until_statuses(proxy, hers=401, other=401)


def test_revoke_says_when_it_cannot_keep_someone_out(tmp_path):
    (tmp_path / "routes.yaml").write_text("clients:\n  anonymous: {}\n  ann: ${file:ann}\n")
    assert (
        "older ones there" in turnout("key", "revoke", "ann", "--keep-newest", cwd=tmp_path).stderr
    )
    assert "gets in as that client" in turnout("key", "revoke", "ann", cwd=tmp_path).stderr


async def test_the_viewer_looks_and_cannot_steer_or_ask_a_model(lab):
    keys = {"admin_key": "boss", "viewer_key": digest("eye"), "clients": {"ann": "hers"}}
    _, proxy = await lab.pair(config=keys)

    async def status(method, path, key="eye"):
        return (await proxy.http.request(method, f"/admin/{path}", headers=bearer(key))).status_code

    for path in ("status", "usage", "explain?model=sim"):
        assert [await status("GET", path, key) for key in ("eye", "hers")] == [200, 401]
    for path in ("reload", "backends/a/disable", "unload", "models/sim/load", "profiles/day"):
        assert await status("POST", path) == 403
    assert await status("GET", "backends/a/log") == 403
    assert await statuses(proxy, "eye") == [401]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/admin/reload", "/api/show"])
async def test_a_wrong_key_is_logged_by_address(lab, caplog, path):
    _, proxy = await lab.pair(config={"admin_key": "boss", "clients": {"ann": "hers"}})
    headers = bearer("guess-123") | {"x-forwarded-for": "not-one, 203.0.113.9"}
    assert (await proxy.post(path, {}, headers)).status == 401
    (fields,) = await until(lambda: [r.fields for r in caplog.records if hasattr(r, "fields")])
    assert (fields["caller"], fields["forwarded_for"]) == ("127.0.0.1", "203.0.113.9")
    assert "guess-123" not in str(fields) + caplog.text
