import json
import os
import resource
import subprocess
import sys

import pytest

from proxy.config.atomic_save import save
from proxy.config.loader import parse_config
from proxy.config.schema import Switchable
from proxy.config.switch_edits import with_switch
from proxy.config.text_edits import NotEditable

LAYOUTS = [
    (
        "a:\n    url: x\n    enabled: yes   # 开关\n",
        "a:\n    url: x\n    enabled: false   # 开关\n",
    ),
    (
        "a:\n    url: x  # here\n    slots: 1\n",
        "a:\n    url: x  # here\n    enabled: false\n    slots: 1\n",
    ),
    ("a:\n    url: x", "a:\n    url: x\n    enabled: false"),
    ("a:\n    url: x\n    enabled:\n", "a:\n    url: x\n    enabled: false\n"),
    (
        "a:\n    command: >\n      run {port}\n",
        "a:\n    enabled: false\n    command: >\n      run {port}\n",
    ),
    (
        "a: {url: x, gpus: [04:00.0]}  # 😀\n",
        "a: {url: x, gpus: [04:00.0], enabled: false}  # 😀\n",
    ),
    ("a: ${HOST:-x}:80 # short\n", 'a: {url: "${HOST:-x}:80", enabled: false} # short\n'),
    ("b: &b {url: x}\n  a: *b\n", "b: &b {url: x}\n  a: {<<: *b, enabled: false}\n"),
    (
        "a: &a {url: x, enabled: true}\n  b:\n    <<: *a\n    slots: 1\n",
        "a: &a {url: x, enabled: false}\n  b:\n    <<: *a\n    slots: 1\n    enabled: true\n",
    ),
]


def with_enabled(content, name, enabled):
    edited, config = with_switch(
        content, parse_config(content, ""), "backends", name, Switchable(enabled=enabled)
    )
    assert config == parse_config(edited, "")
    return edited


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize(("before", "after"), LAYOUTS)
def test_only_the_switch_changes(before, after, encoding, line_end):
    def saved(entries):
        return f"# 我的配置 😀\nbackends:\n  {entries}".replace("\n", line_end).encode(encoding)

    assert with_enabled(saved(before), "a", False) == saved(after)
    assert with_enabled(saved(before), "a", True) == saved(before)


@pytest.mark.parametrize(
    "text",
    [
        "backends:\n  a:\n    url: x\n    enabled: ${ON:-true}",
        "x-all: &all {a: x}\nbackends: {<<: *all}",
        "backends:\n  a: {url: x, enabled: &on true}\ndiscover: *on",
    ],
)
def test_what_cannot_be_edited_safely_is_refused(text):
    with pytest.raises(NotEditable):
        with_enabled(text.encode(), "a", False)


@pytest.mark.parametrize("entry", ['"x"', '{"url": "x"}'])
def test_json_stays_json(entry):
    edited = with_enabled(b'{"backends": {"a": %b}}' % entry.encode(), "a", False)
    assert json.loads(edited) == {"backends": {"a": {"url": "x", "enabled": False}}}


def test_saving_keeps_the_mode_and_every_link(tmp_path):
    real, soft, hard = (tmp_path / name for name in ("real", "soft", "hard"))
    real.write_text("a long first version")
    real.chmod(0o640)
    soft.symlink_to(real)
    with real.open() as reader:
        save(soft, b"second")
        assert reader.read() == "a long first version"  # so it was replaced, not rewritten
    os.link(real, hard)
    save(soft, b"third")
    assert (soft.is_symlink(), real.stat().st_mode & 0o777, hard.read_text()) == (
        True,
        0o640,
        "third",
    )
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize(("room", "size"), [(4096, 4110), (2000, 4110), (2000, 4080)])
def test_a_save_that_runs_out_of_room_changes_nothing(tmp_path, linked, room, size):
    path, old = tmp_path / "routes.yaml", b"o" * 4090
    path.write_bytes(old)
    if linked:
        os.link(path, tmp_path / "link")
    saving = f"save(Path({str(path)!r}), b'n' * {size})"
    program = f"from pathlib import Path; from proxy.config.atomic_save import save; {saving}"
    result = subprocess.run(
        [sys.executable, "-B", "-c", program],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
    )
    assert b"File too large" in result.stderr
    assert (path.read_bytes(), len(list(tmp_path.iterdir()))) == (old, 1 + linked)


def test_every_backend_that_inherits_keeps_its_value():
    heirs = "".join(f"  b{n}: &b{n} {{<<: *{f'b{n - 1}' if n else 'a'}}}\n" for n in range(5))
    edited = with_enabled(f"backends:\n  a: &a {{url: x}}\n{heirs}".encode(), "a", False)
    assert [b.enabled for b in parse_config(edited, "").backends.values()] == [False] + [True] * 5
