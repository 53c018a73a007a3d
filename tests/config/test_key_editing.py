import pytest

from proxy.config.key_edits import clients_in, lets_anyone_in, with_key_added, with_keys_revoked
from proxy.config.keys import digest
from proxy.config.loader import parse_config
from proxy.config.problems import ConfigError

NEW = digest("new")
HEAD = "# ours\nbackends:\n  a: http://127.0.0.1:1  # the attic\n"
WITH_ANN = [
    "clients:\n  ann: old  # hers\n",
    "clients:\n  ann: old",
    "clients:\n  ann: ${ANN}\n",
    "clients: {ann: old, bo: other}\n",
    "clients:\n  ann: {api_key: old, priority: 1}\n",
    "clients:\n    ann:\n        api_key: 'old'  # hers\n        priority: 1\n    bo: other\n",
    "clients:\n  ann:\n    api_key: [old]\n",
    "clients:\n  ann:\n    api_key:\n      - old  # hers\n    priority: 1\n",
    "clients:\n  ann:\n    api_key:\n    - old\nlog: {level: info}\n",
]
WITHOUT_ANN = ["", "clients:\n", "clients: {}\n", "clients:\n  bo: other\n", "log: {level: info}"]
SAVED_AS = [
    lambda text: text.encode(),
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.encode("utf-16"),
]


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setenv("ANN", "old")


def keys_of_ann(content):
    return parse_config(content, "routes.yaml").clients["ann"].api_key


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("clients", WITH_ANN)
def test_a_key_is_replaced_in_two_steps_and_then_revoked(clients, saved):
    both = with_key_added(saved(HEAD + clients), "ann", NEW)
    assert keys_of_ann(both) == ("old", NEW)
    assert both.startswith(saved(HEAD))
    assert keys_of_ann(with_keys_revoked(both, "ann", keep_newest=True)) == (NEW,)
    closed = with_keys_revoked(both, "ann", keep_newest=False)
    assert keys_of_ann(closed) == ()
    assert not parse_config(closed, "routes.yaml").is_open_to_anyone
    assert keys_of_ann(with_key_added(closed, "ann", NEW)) == (NEW,)


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("clients", WITHOUT_ANN)
def test_a_new_client_gets_an_entry(clients, saved):
    edited = with_key_added(saved(HEAD + clients), "ann", NEW)
    assert keys_of_ann(edited) == (NEW,)
    assert edited.startswith(saved(HEAD))


@pytest.mark.parametrize("name", ["007", "no", "a: b", "# c", "*d", "Zoë", "e@example.org", "'"])
def test_any_name_stays_that_name(name):
    edited = with_key_added(HEAD.encode(), name, NEW)
    assert clients_in(edited, "") == {name: [NEW]}
    assert list(parse_config(edited, "").clients) == [name]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{api_key: 'sha256:9f2c'}", "64 hex digits"),
        ("{api_key: '${file:/no/such/file}'}", "cannot be read"),
        ("{api_key: '${file:/}'}", "not a plain file"),
        ("{api_key: k, limits: {requests: 60}}", "like 60/min"),
        ("{api_key: k, limits: {requests: 5/week}}", "like 60/min"),
        ("{api_key: k, limits: {tokens: 100.000/day}}", "leave out the dot"),
        ("{api_key: k, limits: {token: 5/day}}", "tokens"),
        (f"new\n  bo: '{NEW}'", "same"),
    ],
)
def test_a_wrong_entry_is_explained(entry, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_config(f"{HEAD}clients:\n  ann: {entry}\n".encode(), "routes.yaml")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("60/min", (60, "minute")),
        ("2M/day", (2_000_000, "day")),
        ("1.5k per hour", (1500, "hour")),
        ("'1,000,000 / Month'", (1_000_000, "month")),
    ],
)
def test_limits_as_people_write_them(written, meant):
    text = f"{HEAD}clients:\n  ann:\n    api_key: k\n    limits:\n      tokens: {written}\n"
    assert parse_config(text.encode(), "").clients["ann"].limits.tokens == (meant,)


@pytest.mark.parametrize(
    ("entry", "is_open"),
    [("", True), ("{priority: 1}", True), ("{api_key: []}", False), ("k", False)],
)
def test_an_anonymous_client_whose_keys_were_revoked_lets_nobody_in(entry, is_open):
    assert lets_anyone_in(f"clients:\n  anonymous: {entry}\n".encode()) == is_open
