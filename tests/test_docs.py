"""The manual must keep up with the product."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.config import schema
from proxy.config.marker_families import FAMILIES
from proxy.config.repair_names import Repair
from tests.conformance import table, test_features
from tests.conformance.subjects import SUBJECTS
from tests.support.isolation import on_loopback_only

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def missing_from(page, names, form="`{}`"):
    text = (ROOT / "docs" / page).read_text()
    return [name for name in names if form.format(name) not in text]


def test_every_key_is_in_the_reference():
    sections = [
        s for s in vars(schema).values() if isinstance(s, type) and issubclass(s, schema.Section)
    ]
    assert missing_from("configuration.md", {key for s in sections for key in s.model_fields}) == []


def test_every_family_and_command_is_described():
    assert missing_from("reasoning.md", FAMILIES.keys() - {"none"}) == []
    assert missing_from("tool-calls.md", missing_from("repairs.md", Repair)) == []
    assert missing_from("commands.md", main.list_commands(None), "`turnout {}") == []


async def test_every_metric_is_described(lab):
    _, proxy = await lab.pair()
    names = re.findall(r"# TYPE turnout_(?!process)(\w+)", (await proxy.http.get("/metrics")).text)
    assert missing_from("metrics.md", names) == []


@on_loopback_only
def test_every_yaml_example_passes_check(tmp_path, monkeypatch):
    """With only loopback, since `check` asks each backend and exporter that an example names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    checked = 0
    for page in PAGES:
        text = re.sub(r"## Hermes Agent\n.*?\n## ", "", page.read_text(), flags=re.DOTALL)
        for example in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
            for name in re.findall(r"\$\{(\w+)\}", example):
                monkeypatch.setenv(name, f"value-of-{name}")
            for file in map(Path, re.findall(r"\$\{file:(\w.*?)\}", example)):
                file.parent.mkdir(exist_ok=True)
                file.write_text(f"value-of-{file}")
            Path("routes.yaml").write_text(example)
            result = CliRunner().invoke(main, ["check"])
            assert result.exit_code == 0, (page.name, example, result.output)
            checked += 1
    assert checked > 25


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text()
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_table_of_engines_has_a_good_result_for_every_feature_and_server():
    tests = (test for name, test in vars(test_features).items() if name.startswith("test_"))
    rows = table.published()
    assert list(rows) == [test.__doc__ for test in tests]
    for row in rows.values():
        assert list(row) == [subject.title for subject in SUBJECTS.values()]
        assert set(row.values()) <= {"Real", "Front end", "Simulator", "None"}
