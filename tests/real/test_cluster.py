"""Replicas on a real valkey-server. The model servers are simulated, so that they can count."""

import asyncio
import contextlib
import itertools
import signal
from collections import Counter

import httpx
import openai
import pytest
from valkey import ValkeyError

from proxy.cluster.valkey import Valkey
from proxy.simulator.model import Script
from tests.support.certificates import make_certificate
from tests.support.client import assistant, user, words
from tests.support.lab import config_text
from tests.support.processes import free_port, serving, turnout
from tests.support.valkey import ValkeyServer
from tests.support.waiting import until


@pytest.fixture
async def valkey(lab):
    async with ValkeyServer(lab.folder).running() as server:
        yield server


async def replicas(lab, valkey, *servers, **config):
    pair = [await lab.proxy(*servers, cluster=valkey.url, state=n, **config) for n in "xy"]
    for each in pair:
        await each.until_metric("cluster_replicas", 2)
    return pair


@contextlib.asynccontextmanager
async def process(lab, name, config):
    (folder := lab.folder / name).mkdir(exist_ok=True)
    (folder / "routes.yaml").write_text(config_text(config | {"state": "state"}))
    async with serving(folder) as (program, url):
        yield program, await lab.client(url)


class Load:
    """Callers that keep asking one replica, until it is dead or they are told to stop."""

    def __init__(self, client):
        self.outcomes, self._goes_on = Counter(), True
        self._callers = asyncio.gather(*(self._call(client, n) for n in range(8)))

    async def _call(self, client, caller):
        for number in itertools.takewhile(lambda _: self._goes_on, range(20_000)):
            try:
                reply = await client.chat(f"{caller} {number}", stream=number % 2 == 0)
            except httpx.TransportError:
                self.outcomes["cut"] += 1
                return
            self.outcomes[reply.error["message"] if reply.error else reply.content] += 1

    async def until_more(self, count):
        wanted = self.outcomes.total() + count
        await until(lambda: self.outcomes.total() >= wanted, 60)

    async def stop(self):
        self._goes_on = False
        await self._callers
        return self.outcomes


async def test_under_load_a_replica_is_killed_and_valkey_is_restarted(lab, valkey):
    script = Script(seconds_per_token=0.01)
    servers = [await lab.server(engine, script, slots=16) for engine in ("llamacpp", "vllm")]
    backends = {name: {"url": each, "slots": 2} for name, each in zip("ab", servers, strict=True)}
    config = {"backends": backends, "cluster": valkey.url, "poll": "1s"}

    async def most_active_during(load):
        """From when what was admitted without Valkey has ended."""
        await load.until_more(30)
        for server in servers:
            server.most_active = 0
        await load.until_more(100)
        return [server.most_active for server in servers]

    async with process(lab, "x", config) as (living, client):
        steady = Load(client)
        async with process(lab, "y", config) as (_, other):
            doomed = Load(other)
            await doomed.until_more(100)
            assert [server.most_active for server in servers] == [2, 2]

            valkey.stop()
            await client.until_metric("cluster_connected", 0)
            await asyncio.gather(steady.until_more(50), doomed.until_more(50))
            assert max(server.most_active for server in servers) > 2  # so the check above can fail
            await valkey.start()
            for each in (client, other):
                await each.until_metric("cluster_replicas", 2)
            assert await most_active_during(doomed) == [2, 2]
        assert (await doomed.stop()).keys() == {"Paris.", "cut"}

        await client.until_metric("cluster_replicas", 1)
        assert await most_active_during(steady) == [2, 2]
        assert (await steady.stop()).keys() == {"Paris."}
        assert living.output.count("goes on alone") == 1
        assert living.output.count("joined the cluster") == 2
        assert "Traceback" not in living.output


async def test_a_dead_replicas_slots_come_back_and_a_frozen_valkey_loses_no_request(lab, valkey):
    server = await lab.server(script=Script(pause_at=0), slots=1)
    config = {"backends": {"a": server}, "cluster": valkey.url}
    proxy = await lab.proxy(**config, timeouts={"queue": "15s"})
    async with process(lab, "y", config) as (_, other):
        holding = asyncio.create_task(other.chat())
        await until(lambda: server.active)
        waiting = asyncio.create_task(proxy.chat())
        await proxy.until_queued(1)
    await asyncio.gather(holding, return_exceptions=True)
    server.gate.set()
    assert (await waiting).status == 200

    valkey.program.process.send_signal(signal.SIGSTOP)
    assert [r.status for r in await asyncio.gather(proxy.chat(), proxy.chat())] == [200, 200]
    valkey.program.process.send_signal(signal.SIGCONT)
    await proxy.until_metric("cluster_connected", 1)


async def test_cut_connections_to_a_living_valkey_overfill_nothing(lab, valkey, caplog):
    server = await lab.server(script=Script(seconds_per_token=0.01), slots=2)
    loads = list(map(Load, await replicas(lab, valkey, server)))
    for _ in range(10):
        valkey.call("CLIENT", "KILL", "TYPE", "normal")
        await loads[0].until_more(3)
    await asyncio.gather(*(load.stop() for load in loads))
    assert server.most_active == 2 and "goes on alone" not in caplog.text


async def test_small_prompts_elsewhere_do_not_keep_a_large_one_out_of_a_pool(lab, valkey):
    server = await lab.server(script=Script(seconds_per_token=0.03), slots=16, window=4000)
    config = {"backends": {"a": {"url": server, "shared_context": True}}}
    one, other = await replicas(lab, valkey, model={"defaults": {"max_tokens": 400}}, **config)
    small = Load(other)
    await small.until_more(10)
    assert (await asyncio.wait_for(one.chat(words(3400)), 30)).status == 200
    assert (await small.stop()).keys() == {"Paris."}


async def test_two_backends_with_one_url_keep_their_own_slots(lab, valkey):
    server = await lab.server(script=Script(pause_at=0), slots=1)
    proxy = await lab.proxy(server, server, cluster=valkey.url)
    asking = asyncio.gather(proxy.chat("One"), proxy.chat("Two"))
    await until(lambda: server.active == 2)
    server.gate.set()
    assert {reply.backend for reply in await asking} == {"a", "b"}


async def test_limits_and_usage_hold_across_replicas_and_outlast_valkey(lab, valkey):
    clients = {"anonymous": {"limits": {"requests": "10/hour"}}}
    pair = await replicas(lab, valkey, await lab.server(), clients=clients)
    replies = await asyncio.gather(*(each.chat() for each in pair * 15))
    assert Counter(reply.status for reply in replies) == {200: 10, 429: 20}
    valkey.stop()
    await valkey.start()
    newcomer = await lab.proxy(await lab.server(), cluster=valkey.url, clients=clients)
    await newcomer.until_metric("client_limit_used", 10)

    async def all_agree():
        rows = [row for each in (*pair, newcomer) for row in (await each.usage())["rows"]]
        return [(row["requests"], row["refused"]) for row in rows] == [(10, 20)] * 3

    await until(all_agree)
    assert (await newcomer.chat()).status == 429


async def test_tokens_and_max_concurrent_count_at_once_on_the_other_replica(lab, valkey):
    server = await lab.server(script=Script(pause_at=0))
    clients = {"anonymous": {"max_concurrent": 1, "limits": {"tokens": "100/hour"}}}
    one, other = await replicas(lab, valkey, server, clients=clients)
    asking = asyncio.create_task(one.chat(words(100)))
    await until(lambda: server.active)
    assert (await other.chat()).error["code"] == "too_many_requests"
    server.gate.set()
    assert (await asking).status == 200
    assert (await other.chat()).error["code"] == "rate_limit_exceeded"


async def test_a_stored_response_is_used_and_deleted_through_any_replica(lab, valkey):
    server = await lab.server()
    one, other = (each.sdk().responses for each in await replicas(lab, valkey, server))
    first = await one.create(model="sim", input="Zanzibar")
    await other.create(model="sim", input="More", previous_response_id=first.id)
    said = [message["content"] for message in server.requests[-1].body["messages"]]
    assert said == ["Zanzibar", "Paris.", "More"]
    assert (await other.retrieve(first.id)).output_text == "Paris."
    await other.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        await one.retrieve(first.id)


async def test_a_conversation_finds_its_backend_through_any_replica(lab, valkey):
    pair = await replicas(lab, valkey, *[await lab.server() for _ in range(3)])
    homes = []
    for number in range(6):
        messages, backends = [user(f"Topic {number}{words(2000)}")], set()
        for replica in (pair[::-1] if number % 2 else pair) * 2:
            backends.add((await replica.chat(messages)).backend)
            messages = [*messages, assistant("Paris."), user("Go on.")]
        homes.append(backends)
    assert list(map(len, homes)) == [1] * 6
    assert len(set.union(*homes)) > 1


async def test_check_warns_and_a_wrong_password_is_never_shown(lab):
    async with ValkeyServer(lab.folder, "--requirepass", "right").running() as valkey:
        url = valkey.url.replace("//", "//:mistaken@")
        proxy = await lab.proxy(await lab.server(), cluster=url)
        assert (await proxy.chat()).status == 200
        status = (await proxy.http.get("/admin/status")).text
        assert "password" in status and "mistaken" not in status
        config = {"cluster": url, "backends": {"own": {"command": "true {port}"}}}
        (lab.folder / "routes.yaml").write_text(config_text(config | {"listen": "127.0.0.1:1"}))
        warnings = (await asyncio.to_thread(turnout, "check", cwd=lab.folder)).stderr
        assert "belong to one replica (backend own)" in warnings
        assert "password" in warnings and "mistaken" not in warnings


async def test_without_valkey_each_replica_has_only_its_share_of_what_is_left(lab, valkey):
    clients = {"anonymous": {"limits": {"requests": "12/hour"}}}
    pair = await replicas(lab, valkey, await lab.server(), clients=clients)
    for _ in range(4):
        await pair[0].chat()
    await pair[1].until_metric("client_limit_used", 4)
    valkey.stop()
    for each in pair:
        await each.until_metric("cluster_connected", 0)
    statuses = [(await each.chat()).status for each in pair * 10]
    assert Counter(statuses) == {200: 8, 429: 12}


@pytest.mark.parametrize(("host", "is_trusted"), [("127.0.0.1", True), ("localhost", False)])
async def test_valkeys_certificate_must_be_for_its_name(lab, host, is_trusted):
    (cert, key), port = make_certificate(lab.folder), free_port()
    flags = ("--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key)
    async with ValkeyServer(lab.folder, *flags, "--tls-auth-clients", "no").running():
        url = f"valkeys://{host}:{port}?ssl_ca_certs={cert}"
        proxy = await lab.proxy(await lab.server(), cluster=url)
        assert await proxy.metric("cluster_connected") == is_trusted
        if not is_trusted:
            assert "Hostname mismatch" in (await proxy.http.get("/admin/status")).text
            with pytest.raises(ValkeyError, match="Hostname mismatch"):
                await asyncio.to_thread(Valkey(url).blocking.ping)
