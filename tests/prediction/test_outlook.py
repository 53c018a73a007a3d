import random
from dataclasses import fields

import pytest

from proxy.prediction.load_snapshot import Outlook, Standing, totals_on


@pytest.mark.parametrize("cached", [0, None])
def test_the_totals_of_a_fleet_are_the_sums_of_its_predictions(cached):
    chance = random.Random(1)
    outlooks = [
        Outlook(
            Standing(), *(chance.choice((0, chance.uniform(0, 9))) for _ in fields(Outlook)[1:])
        )
        for _ in range(1000)
    ]
    request = (4000, cached, 0.3, 200, 5)
    sums = [sum(outlook.predict(*request)) for outlook in outlooks]
    assert totals_on(outlooks, *request) == pytest.approx(sums)
