import logging

import pytest
from hypothesis import settings

from tests.support.lab import Lab

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("long", deadline=None, database=None, max_examples=600)
settings.load_profile("quick")


@pytest.fixture
async def lab(tmp_path, caplog):
    """Simulated servers and a real proxy. No test may leak a slot or log a traceback."""
    caplog.set_level(logging.INFO, "turnout")
    async with Lab(tmp_path) as lab:
        yield lab
        await lab.assert_nothing_leaked()
    crashes = [r for r in caplog.get_records("call") if r.exc_info]
    assert not crashes, [logging.Formatter().format(record) for record in crashes]
