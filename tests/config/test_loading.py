import re
from pathlib import Path

import pytest

from proxy.config.loader import Startup, config_for, parse_config
from proxy.config.problems import ConfigError
from proxy.config.schema import Section

ROOT = Path(__file__).parents[2]
BACKENDS = "backends:\n  a: {url: 'http://127.0.0.1:1'}\n"
CLEAN = """\
# 我的配置
gpus:
  蓝宝石: {pci: 04:00.0}
backends:
  a:
    url: http://127.0.0.1:8080
    engine: llamacpp
    enabled: false
    gpus: [蓝宝石]
    min_free_vram: 1536MiB
    context: 131072
models:
  "3.10":
    backends: [a]
    reasoning: {mode: hide}
    context: {limit: 32768}
timeouts: {idle: 90s}
"""


def parse(text):
    return parse_config(text.encode() if isinstance(text, str) else text, "routes.yaml")


def problems(text):
    with pytest.raises(ConfigError) as caught:
        parse(text)
    return str(caught.value)


def test_the_committed_example_is_valid():
    assert (
        Startup.from_file(ROOT / "routes.yaml").config.backends["main"].url
        == "http://127.0.0.1:8080"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(encoding, line_end):
    assert parse(CLEAN.replace("\n", line_end).encode(encoding)) == parse(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("http://127.0.0.1:8080", "127.0.0.1:8080"),
        ("http://127.0.0.1:8080", "http://127.0.0.1:8080/"),
        ("http://127.0.0.1:8080", "http://127.0.0.1:8080/v1/"),
        ("llamacpp", "Llama.cpp"),
        ("false", "no"),
        ("false", "Off"),
        ("[蓝宝石]", "蓝宝石"),
        ("1536MiB", "1.5 GB"),
        ("1536MiB", "1.5g"),
        ("131072", "128K"),
        ("131072", "131,072"),
        ('"3.10"', "3.10"),
        ("[a]", "a"),
        ("[a]", "[{backend: a}]"),
        ("{mode: hide}", "HIDE"),
        ("{limit: 32768}", "32k"),
        ("90s", "1m30s"),
        ("90s", "90"),
        ("{pci: 04:00.0}", "{pci: '00000000:04:00.0'}"),
        ("{pci: 04:00.0}", "04:00.0"),
        ("timeouts:", "clients:\nlimits:\nmodel_defaults: {}\ntimeouts:"),
        ("backends:\n  a:\n", "x-on: &on {enabled: true}\nbackends:\n  a:\n    <<: *on\n"),
    ],
)
def test_ways_of_typing_a_value_change_nothing(clean, typed):
    assert clean in CLEAN
    assert parse(CLEAN.replace(clean, typed)) == parse(CLEAN)


def test_a_uuid_that_looks_like_a_number_stays_as_written():
    config = parse(BACKENDS + "gpus:\n  x: {uuid: 0123e45678901234}")
    assert config.gpus["x"].uuid == "GPU-0123e45678901234"


def test_request_parameters_keep_their_types():
    text = "models:\n  m:\n    overrides: {t: 0.7, n: 2, s: '2', b: false, w: off, x: null, l: [1]}"
    overrides = parse(BACKENDS + text).models["m"].overrides
    assert overrides == {"t": 0.7, "n": 2, "s": "2", "b": False, "w": "off", "x": None, "l": [1]}


def test_an_output_limit_may_be_written_like_any_number_of_tokens():
    config = parse(BACKENDS + "model_defaults: {defaults: {max_tokens: 4K}}")
    assert config.model_defaults.defaults == {"max_tokens": 4096}


def test_variables_are_filled_in_as_text(monkeypatch):
    monkeypatch.setenv("KEY", "a: b # c")
    text = "backends:\n  a:\n    url: ${HOST:-box}:80\n    api_key: ${KEY}$${KEY}"
    backend = parse(text).backends["a"]
    assert (backend.url, backend.api_key) == ("http://box:80", "a: b # c${KEY}")


def test_a_model_adds_to_model_defaults_key_by_key():
    config = parse(
        BACKENDS + "model_defaults: {reasoning: hide, defaults: {a: 1}, strategy: ordered}\n"
        "models:\n  m: {reasoning: off, defaults: {b: 2}}"
    )
    own, discovered = config.settings_for("m"), config.settings_for("other")
    assert (own.reasoning.mode, own.reasoning.thinking, own.strategy) == ("hide", "off", "ordered")
    assert own.defaults == {"a": 1, "b": 2}
    assert (discovered.reasoning.mode, discovered.reasoning.thinking) == ("hide", "auto")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "backends: add at least one server|routes.yaml: add at least one server"),
        (
            "backends:\n  a:\n    urll: x",
            r":3: backends.a.urll: unknown key; did you mean `url`\?$",
        ),
        ("backends:\n  a:\n    slots: 1", ":2: backends.a: `url` is missing"),
        ("backends:\n  a: ftp://x", ":2: backends.a: this is not a usable URL"),
        ("backends:\n\ta: x", ":2: .*does not allow a tab"),
        ("backends:\n  a: x\n  a: y", ":3: backends.a: this key is already on line 2"),
        ("backends:\n  a: {url: x\nmodels:\n", ":2: .*missing colon, bracket or quote"),
        ("backends:\n  a: {url: ${X}}", r':2: .*in quotes: "\$\{NAME\}"'),
        ("backends:\n  a:\n    url: ${TURNOUT_UNSET}", ":3: .*TURNOUT_UNSET is not set"),
        ("backends:\n  a: {url: x, slots: two}", ":2: backends.a.slots: expected a whole number"),
        ("backends:\n  a: {url: x, engine: vlm}", "did you mean `vllm`"),
        ("backends:\n  a: {url: x, gpus: [0]}", r":2: backends.a.gpus\[0\]: `0` is a card's index"),
        ("backends:\n  a: {url: x, gpus: card1}", "`card1` is a card's index"),
        ("backends:\n  a: {url: x, gpus: [big]}", "no card under `gpus` is named `big`"),
        ("backends:\n  a: {url: x, min_free_vram: 4}", "needs a unit: write 4GiB"),
        ("backends:\n  a: {url: x, min_free_vram: 4G}", "needs `gpus` beside it"),
        ("backends:\n  a: {command: run}", "have it listen on {port}"),
        ("backends:\n  a:\n    command: run {port} > log", ":3: .*`>` would not work"),
        ("backends:\n  a:\n    command: X=1 run {port}", "put variables under `env`"),
        ("backends:\n  a:\n    command: [run, {port}]", "put a placeholder in quotes"),
        ("backends:\n  a: {url: x, gpus: 04:00.0, vram: auto}", "only a server that it starts"),
        ("backends:\n  a: {command: 'run {port} -c {context}'}", "for a llama-server with `-m`"),
        ("backends:\n  a: {url: x, group: desk}", "add a `command`"),
        (
            "backends:\n  a: {url: x, disabled_until: tomorrow}",
            "write it like 2027-01-04T18:00:00Z",
        ),
        ("folders:\n  {path: m, contxt: 8K}", "did you mean `context`?"),
        ("folders:\n  - {path: m, place_on: [0]}", "is a card's index"),
        ("folders:\n  - {path: m, command: llama-server --port 1}", "Turnout adds them"),
        ("backends:\n  a: {command: 'run {port}', gpu_count: 2}", "at least 2 cards"),
        ("backends:\n  a: {url: x, idle_stop: 5m}", "add a `command`"),
        ("backends: [a]", ":1: backends: expected `name: value` lines"),
        ("```yaml\nbackends:\n  a: x\n```", ":1: .*remove the ``` lines"),
        ("backends:\n\xa0\xa0a: x", ":2: .*no-break or wide space"),
        (BACKENDS + "models:\n  m: {defaults: {max_tokens: lots}}", ":4: .*number of tokens"),
        ("- a", "expected `key: value` lines"),
        ("a: &x [*x]", "refers to itself"),
        (b"# caf\xe9\nbackends:", ":1: .*save the file as UTF-8"),
        (BACKENDS + "gpus:\n  x: 1", ":4: gpus.x: `1` is a card's index"),
        (BACKENDS + "gpus:\n  x: {index: 1}", ":4: gpus.x: `1` is a card's index"),
        (BACKENDS + "models:\n  m: {backends: [aa]}", ":4: .*no backend is named `aa`"),
        (BACKENDS + "models:\n  m: {reasoning: hid}", ":4: models.m.reasoning: .*mean `hide`"),
        (BACKENDS + "models:\n  m: {reasoning: {markers: qwn}}", "did you mean `qwen`"),
        (BACKENDS + "models:\n  m: {backends: [{backend: a, modle: x}]}", "did you mean `model`"),
        (BACKENDS + "models:\n  m: {aliases: n}\n  n: a", ":4: .*`n` already names the model `n`"),
        (BACKENDS + "models:\n  m: {fallback: n}\n  n: {fallback: m}", r":5: .*\(m -> n -> m\)"),
        (BACKENDS + "models:\n  m: {fallback: z}", "no entry under `models` is named `z`"),
        (BACKENDS + "clients:\n  x: {}", ":4: clients.x: add an `api_key`"),
        (BACKENDS + "clients:\n  x: k\n  y: k", ":5: .*`x` has the same key"),
        (BACKENDS + "poll: soon", ":3: poll: `soon` is not a duration"),
        (BACKENDS + "listen: nowhere", ":3: listen: `nowhere` is not an address"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_fix(text, expected):
    with pytest.raises(ConfigError, match=expected):
        parse(text)


def test_every_mistake_is_reported_at_once():
    assert len(problems("backends:\n  a: {url: x, slots: 0}\npol: 1s\n").splitlines()) == 2


@pytest.mark.parametrize(
    "text",
    [
        "backends:\n  a: {url: x, api_key: 'hunter2}",
        "backends:\n  a: {url: x, api_key: hunter2é}",
        "backends:\n  a: {url: x, api_key: *hunter2}",
        "backends: {a: x}\nclients: {me: hunter2}\nadmin_key: hunter2",
        "backends:\n  a: {url: 'ftp://me:hunter2@x'}",
    ],
)
def test_errors_never_repeat_a_key(text):
    assert "hunter2" not in problems(text)


def test_backend_flags_are_named_after_their_address():
    config = config_for(["localhost:8080/v1", "http://me:secret@box:1"])
    assert list(config.backends) == ["localhost:8080", "box:1"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("backends:\n  a: {url: x, enabled:false}", ":2: backends.a: a space is missing"),
        (BACKENDS + "clients:\n  c: {api_key: k, models:other}", ":4: clients.c: a space is"),
        (BACKENDS + "clients:\n  c: {api_key:hunter2}", "write `api_key: …`"),
        (BACKENDS + "clients:\n  c:\n    api_key:hunter2", "write `api_key: …`"),
        (BACKENDS + "clients: {c:hunter2}", "write `c: …`"),
        (BACKENDS + "models:\n  m: {defaults: {top_k:5}}", "write `top_k: …`"),
        (BACKENDS + "models:\n  m:\n    stratgy:", ":5: models.m.stratgy: unknown key; did you"),
        (BACKENDS + "clients:\n  c: {api_key=hunter2}", ":4: clients.c: unknown key; "),
        (BACKENDS + "clients:\n  c: {api_key: k, hunter2}", ":4: clients.c: unknown key; "),
        (BACKENDS + "clients:\n  c: {api_key: k, models:[x]}", "write `models: …`"),
        (BACKENDS + "admin_key:hunter2\npoll: 1s", "write `admin_key: …`"),
        (BACKENDS + "admin_ky:", ":3: admin_ky: unknown key"),
    ],
)
def test_a_key_with_no_value_must_still_be_known(text, expected):
    assert expected in problems(text)
    assert "hunter2" not in problems(text)


@pytest.mark.parametrize("command", ["run\xa0--port {port}", "run --port\u3000{port}"])
def test_a_command_that_was_copied_with_odd_spaces_is_refused(command):
    assert "no-break or wide space" in problems(f"backends:\n  a:\n    command: {command}")


def test_known_keys_x_keys_and_models_need_no_value():
    text = "x-a:\nx-b: {c:d}\nclients:\nbackends:\n  a: {url: x, slots: , x-note: }\n"
    config = parse(text + "models: {qwen3:8b, m: {overrides: {seed: }}}")
    assert list(config.models) == ["qwen3:8b", "m"]


@pytest.mark.parametrize("url", ["../models", "./models", "a..b", "~/models", "a%00", "x" * 64])
def test_what_cannot_be_a_host_is_refused(url):
    assert "not a usable URL" in problems(f"backends:\n  a: '{url}'")


@pytest.mark.parametrize("host", ["my_box", "box.lan.", "[::1]", "[fe80::1%eth0]", "büro"])
def test_unusual_hosts_are_taken(host):
    assert parse(f"backends:\n  a: '{host}:80'").backends["a"].url == f"http://{host}:80"


def test_a_full_file_of_version_1_opens_whole():
    path = ROOT / "tests/data/routes-v1.yaml"
    sections, config = [], Startup.from_file(path).config

    def visit(value):
        if isinstance(value, Section):
            sections.append(value)
            value = dict(value)
        if isinstance(value, dict | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                visit(each)

    visit(config)
    keys_read = {key for section in sections for key in section.model_fields_set}
    keys_written = set(re.findall(r"(?<![\w-])([a-z_]+):(?=\s)", path.read_text()))
    assert keys_written - keys_read == set()
    assert config.backends["Attic"].timeouts.first_token == 1800
    assert config.clients["Ann"].models == ("Qwen",)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cache_disk: 5GB", "it belongs under `limits`"),
        ("repair: false", "it belongs on a model"),
        ("model_defaults: {heartbeat_whole: true}", "it belongs at the top level"),
        ("model_defaults: {repair: flase}", "`false`"),
        ("model_defaults: {repair: {late_system: 3}}", "takes true or false"),
        ("model_defaults: {repair: {late_sistem: yes}}", "`late_system`"),
    ],
)
def test_a_key_in_the_wrong_place_or_form_gets_the_fix(line, words):
    with pytest.raises(ConfigError, match=words):
        parse_config(f"backends: {{a: x}}\n{line}".encode(), "routes.yaml")
