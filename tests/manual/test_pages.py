"""The manual must keep up with the product."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy.cli import main
from tests.conformance import table, test_features
from tests.conformance.subjects import SUBJECTS
from tests.manual.update import stale_pages
from tests.support.isolation import on_loopback_only

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


async def test_the_reference_and_the_shown_output_are_current(lab):
    assert not list(await stale_pages(lab)), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_no_commit_and_is_listed_in_the_readme(page):
    assert not re.findall(r"\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7}\b", page.read_text())
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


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
    assert checked > 15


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
