"""The manual's table of engines against features. A run rewrites the cells that it has tried."""

import re

from tests.conformance.subjects import SUBJECTS
from tests.support.engines import ROOT

PAGE = ROOT / "docs/engines.md"
_TABLE = re.compile(r"^\| Feature \|.*\n(?:\|.*\n)+", re.MULTILINE)
_outcomes = {}


def published():
    """The cell for each feature and title."""
    lines = _TABLE.search(PAGE.read_text())[0].splitlines()
    (_, *titles), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {feature: dict(zip(titles, cells, strict=True)) for feature, *cells in rows}


def note(name, feature, report):
    """A skipped test gives its cell as the reason."""
    if report.skipped:
        cell = report.longrepr[2].removeprefix("Skipped: ")
    else:
        cell = SUBJECTS[name].seen_on if report.passed else "Fails"
    if _outcomes.get((feature, name)) != "Fails":
        _outcomes[feature, name] = cell


def publish():
    if not _outcomes:
        return
    cells, titles = published(), [subject.title for subject in SUBJECTS.values()]
    for (feature, name), cell in _outcomes.items():
        cells.setdefault(feature, {})[SUBJECTS[name].title] = cell
    rows = [["Feature", *titles], ["---"] * (len(titles) + 1)]
    rows += ([feature, *(row.get(t, "Not run") for t in titles)] for feature, row in cells.items())
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    PAGE.write_text(_TABLE.sub(lambda _: text, PAGE.read_text()))
