from datetime import UTC, datetime

import pytest

from proxy.config.loader import parse_config
from proxy.config.problems import ConfigError
from proxy.config.schema import Switchable
from proxy.config.switch_edits import with_profile, with_switch

FILE = """\
gpus:
  xfx: 07:00.0  # the second
backends:
  a: http://a
  b: {url: "http://b", timeouts: {connect: 1s}, slots: 2}
folders: ~/models
models:
  m: {backends: [a, b], defaults: {top_k: 5, temperature: 1}}
profiles:
  day:
  render:
    gpus: {xfx: {reserve: 20GiB}}
    backends:
      a: {enabled: false}
      b: {timeouts: {idle: 9s}, slots: null}
      c: http://c
    folders: [{context: 8K}, ~/more]
    models: {m: {backends: c, defaults: {temperature: 0.5}}}
    model_defaults: {reasoning: hide}
"""
NOON = datetime(2027, 1, 4, 12, tzinfo=UTC)


def parsed(text):
    return parse_config(text.encode(), "routes.yaml")


def test_a_profile_changes_only_what_it_names():
    assert list(parsed(FILE).backends) == list(parsed(f"{FILE}profile: day").backends) == ["a", "b"]
    config = parsed(f"{FILE}profile: render")
    a, b, c = config.backends.values()
    assert (config.gpus["xfx"].pci, config.gpus["xfx"].reserve) == ("0000:07:00.0", 20 << 30)
    assert (a.url, a.enabled, c.url) == ("http://a", False, "http://c")
    assert (b.timeouts.connect, b.timeouts.idle, b.slots) == (1, 9, None)
    assert [(f.path, f.context) for f in config.folders] == [("~/models", 8192), ("~/more", None)]
    model = config.settings_for("m")
    assert (model.defaults, model.reasoning.mode) == ({"top_k": 5, "temperature": 0.5}, "hide")
    assert [entry.backend for entry in model.backends] == ["c"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("20GiB", "lots", ":12: profiles.render.gpus.xfx.reserve: `lots` is not a size"),
        (
            "{enabled: false}",
            "{enabeld: no}",
            ":14: profiles.render.backends.a.enabeld: unknown key",
        ),
        ("{enabled: false}", "{gpus: xfy}", ":14: profiles.render.backends.a.gpus: no card under"),
        ("    model_defaults", "    clients", ":19: profiles.render.clients: a profile cannot set"),
        ("profiles:", "profile: rendr\nprofiles:", ":9: profile: no entry under `profiles`"),
        ("[{context: 8K}, ~/more]", "[[x]]", ":17: profiles.render.folders"),
    ],
)
def test_a_mistake_in_a_profile_that_is_not_in_force_is_named(old, new, message):
    with pytest.raises(ConfigError) as caught:
        parsed(FILE.replace(old, new))
    assert message in str(caught.value)


def test_choosing_a_profile_changes_one_line():
    content, config = with_profile(FILE.encode(), parsed(FILE), "render")
    assert (content.decode().replace("profile: render\n", ""), "c" in config.backends) == (
        FILE,
        True,
    )
    again, config = with_profile(content, config, "none")
    assert (again, "c" in config.backends) == (content.replace(b": render", b": none"), False)


@pytest.mark.parametrize(
    ("name", "wish", "old", "new"),
    [
        ("a", True, "a: {enabled: false}", "a: {enabled: true}"),
        ("b", False, "slots: 2}", "slots: 2, enabled: false}"),
        ("c", False, "c: http://c", 'c: {url: "http://c", enabled: false}'),
    ],
)
def test_a_toggle_is_written_where_it_takes_effect(name, wish, old, new):
    text = f"{FILE}profile: render\n"
    content, _ = with_switch(
        text.encode(), parsed(text), "backends", name, Switchable(enabled=wish)
    )
    assert content.decode() == text.replace(old, new)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (FILE, "xfx"),
        (FILE, "0000:04:00.0"),
        ("folders: ~/models\n", "0000:04:00.0"),
        ("gpus:\nfolders: m\n", "0000:04:00.0"),
        ("folders: m\ngpus: {}\n", "GPU-1a2b3c4d5e6f7081"),
        ('{"folders": "m", "gpus": {"x": {"pci": "04:00.0", "enabled": false}}}', "x"),
        ("folders: m\ngpus:\n  x:\n    pci: 04:00.0\n    comfyui:\n      url: c\n", "x"),
    ],
)
def test_a_card_is_disabled_for_a_while_and_enabled_again(text, name):
    content, config = with_switch(
        text.encode(), parsed(text), "gpus", name, Switchable(disabled_until=NOON.isoformat())
    )
    assert (config.gpus[name].enabled, config.gpus[name].disabled_until) == (True, NOON)
    assert b"2027-01-04T12:00:00Z" in content
    content, config = with_switch(content, config, "gpus", name, Switchable())
    assert (config.gpus[name].disabled_until, content.count(b"#")) == (None, text.count("#"))
    assert b"disabled_until" not in content
