import random

import pytest

from proxy.prediction.speeds import Rates, Speeds, Work


@pytest.mark.parametrize("uncached", [0, 13])
@pytest.mark.parametrize("share_of_decoding", [None, 1, 1e-6])
def test_rates_that_the_replies_leave_open_never_drift_out_of_range(uncached, share_of_decoding):
    """Each doubt makes the last fit the next guess, so an error could compound without end."""
    chance, speeds = random.Random(1), Speeds()
    for _ in range(3000):
        if chance.random() < 0.5:
            speeds.doubt()
        seconds = chance.choice([0.003, 0.02, 0.35]) * (0.5 + chance.random())
        work = Work(uncached, 35, queue=chance.choice([0, 100]), others=chance.random() * 4)
        speeds.learn(work, seconds, share_of_decoding and share_of_decoding * seconds)
        assert all(1e-9 < rate < 1e4 for rate in speeds.rates[:3]), speeds.rates
    for _ in range(100):
        speeds.learn(work := Work(chance.randrange(9000), 200), 4 + work.uncached / 1000, 4)
    assert speeds.rates.seconds(Work(5000, 200)) == pytest.approx((5, 4), rel=0.1)


@pytest.mark.parametrize("rate", [1e-300, 1e300])
def test_it_recovers_from_saved_rates_that_had_drifted(rate):
    speeds = Speeds(Rates(*[rate] * 6))
    for _ in range(300):
        speeds.learn(Work(1000, 200), 5, 4)
    assert speeds.rates.seconds(Work(1000, 200)) == pytest.approx((1, 4), rel=0.1)
