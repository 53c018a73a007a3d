import random
from dataclasses import fields

import pytest

from proxy.prediction.load_snapshot import LoadSnapshot, TieBreak, totals_on


@pytest.mark.parametrize("cached", [0, None])
def test_the_totals_of_a_fleet_are_the_sums_of_its_predictions(cached):
    chance = random.Random(1)
    snapshots = [
        LoadSnapshot(
            TieBreak(),
            *(chance.choice((0, chance.uniform(0, 9))) for _ in fields(LoadSnapshot)[1:]),
        )
        for _ in range(1000)
    ]
    request = (4000, cached, 0.3, 200, 5)
    sums = [sum(snapshot.predict(*request)) for snapshot in snapshots]
    assert totals_on(snapshots, *request) == pytest.approx(sums)
