import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from proxy.config.loader import parse_config
from tests.support.processes import turnout

ROOT = Path(__file__).parents[2]
PUBLISHED = json.loads((ROOT / "routes.schema.json").read_text())
EXAMPLES = [
    *(path.read_text() for path in [ROOT / "routes.yaml", *ROOT.glob("deploy/*/routes.yaml")]),
    *(
        example
        for page in sorted(ROOT.glob("docs/*.md"))
        for example in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        if re.search(r"^backends:", example, re.MULTILINE)
    ),
    "x-a: 1\nbackends: {a: x, b: {url: x, enabled: no}}\nmodels: {m: {reasoning: off}, n: a}",
]


def complaints(text):
    return [
        e.message for e in Draft202012Validator(PUBLISHED).iter_errors(YAML(typ="safe").load(text))
    ]


def test_the_published_schema_is_current():
    Draft202012Validator.check_schema(PUBLISHED)
    assert json.loads(turnout("schema").stdout) == PUBLISHED, (
        "run: turnout schema > routes.schema.json"
    )


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_it_accepts_every_example_that_turnout_does(example, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", example):
        monkeypatch.setenv(name, name)
    keyed = re.sub(r"\$\{file:(.*?)\}", r"\1", example)
    assert parse_config(keyed.encode(), "example").backends
    assert complaints(example) == []


@pytest.mark.parametrize(
    "text",
    ["bakends: {}", "backends: {a: {slots: two}}", "models: {m: {reasoning: {mode: hid}}}"],
)
def test_it_flags_mistakes(text):
    assert complaints(text)
