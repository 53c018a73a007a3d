"""Import rules cannot see who assigns to whose fields, so this does."""

import ast

from proxy.fleet.lifecycle import NEXT_PHASES, Phase
from tests.support.engines import ROOT

# An object that is reached by one of these names has its fields set only in these modules.
OWNERS = {
    "backend": (),
    "health": (),
    "lifecycle": (),
    "server": (),
    "sizer": (),
    "ledger": (),
    "wait": ("relay/acquire.py", "usage/admission.py"),
    "waiter": ("scheduling/scheduler.py",),
}


def assignments():
    for path in sorted((ROOT / "proxy").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                holder = ast.unparse(node.value).rpartition(".")[2].lstrip("_")
                yield path.relative_to(ROOT / "proxy").as_posix(), holder, node.attr


def test_only_its_owner_sets_a_field():
    found = [each for each in assignments() if not each[0].startswith("simulator/")]
    assert [each for each in found if each[0] not in OWNERS.get(each[1], each[:1])] == []
    assert {file for file, _, name in found if name == "phase"} == {"hosting/managed_server.py"}


def test_every_phase_leads_to_every_other():
    for start in Phase:
        reached = [start]
        for phase in reached:
            reached += NEXT_PHASES[phase] - {*reached}
        assert set(reached) == set(Phase)
